//! Kills a member while all use something that they have made on a group.

use rustix::process::Signal;
use verbcast::{Error, Group, Rank};

use crate::child::{self, Child};
use crate::rig::{Rig, addresses, each, join};

/// Three members `make` a thing and repeat `round` on it, until the last is killed. The others must
/// get an error that names it, again and again, and then go on `after` in a group of their own.
pub fn kill_the_last<T>(
    rig: &Rig,
    make: fn(&Group) -> T,
    round: fn(&mut T) -> Result<(), Error>,
    after: fn(T, &Group),
) {
    let repeat = |thing: &mut T| std::iter::repeat_with(|| round(thing)).find_map(Result::err);
    if child::is_child() {
        let (_node, group) = child::join(rig);
        panic!("the victim got an error: {:?}", repeat(&mut make(&group)));
    }
    let (nodes, mut victim) = (rig.nodes(2), Child::spawn(rig));
    let members = [addresses(&nodes), vec![victim.address.clone()]].concat();
    victim.join(&members);
    let joining: Vec<_> = nodes.iter().map(|node| node.start_join(1, 0, &members)).collect();
    let groups: Vec<_> = joining.into_iter().map(|handle| handle.wait().unwrap()).collect();
    let survivors = join(&nodes, 2);
    each(groups, |group| {
        let mut thing = make(group);
        if group.rank() == Rank(0) {
            (0..5).for_each(|_| round(&mut thing).unwrap());
            victim.signal(Signal::KILL);
        }
        let error = repeat(&mut thing);
        assert!(matches!(error, Some(Error::Failed { rank: Rank(2), .. })), "{error:?}");
        assert_eq!(round(&mut thing).err(), error);
        after(thing, &survivors[group.rank().index()]);
    });
}
