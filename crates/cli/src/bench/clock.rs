//! The leader's clock, read at any member, so that one can time from its start to another's end.

use std::time::Instant;

use anyhow::Result;

use super::team::Team;

/// The quickest of this many round trips sets the clock, to within half of its time.
const ROUND_TRIPS: usize = 8;

pub struct Clock {
    origin: Instant,
    offset: f64,
}

impl Clock {
    /// Each member sets its clock by its parent's. Clocks drift, so this holds for one batch.
    pub fn agree(team: &mut impl Team) -> Result<Self> {
        let mut clock = Self { origin: Instant::now(), offset: 0.0 };
        if let Some(parent) = team.parent() {
            team.hear::<f64>()?;
            let mut quickest = f64::INFINITY;
            for _ in 0..ROUND_TRIPS {
                let asked = clock.now();
                team.tell(parent, &0u8)?;
                let (theirs, answered) = (team.hear::<f64>()?, clock.now());
                if answered - asked < quickest {
                    quickest = answered - asked;
                    clock.offset += theirs - asked.midpoint(answered);
                }
            }
        }
        for child in team.children() {
            team.tell(child, &clock.now())?;
            for _ in 0..ROUND_TRIPS {
                team.hear::<u8>()?;
                team.tell(child, &clock.now())?;
            }
        }
        Ok(clock)
    }

    /// In seconds.
    pub fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64() + self.offset
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use verbcast::{Key, Node};

    use super::*;

    #[test]
    fn members_that_start_late_read_the_leaders_time() {
        let settings = Node::builder().key(Key::generate().unwrap());
        let nodes = [(); 4].map(|()| settings.clone().build().unwrap());
        let members = nodes.each_ref().map(|node| node.address().clone());
        let groups = nodes.map(|node| node.start_join(1, 0, &members)).map(|it| it.wait().unwrap());
        let agree = |group: &verbcast::Group| {
            let mut group = group.clone();
            thread::spawn(move || Clock::agree(&mut group).unwrap())
        };
        let leader = agree(&groups[0]);
        thread::sleep(Duration::from_millis(200));
        let (begun, others) = (Instant::now(), groups[1..].iter().map(agree).collect::<Vec<_>>());
        let leader = leader.join().unwrap();
        for clock in others.into_iter().map(|other| other.join().unwrap()) {
            // No round trip can have taken longer than all of them.
            assert!((clock.now() - leader.now()).abs() <= begun.elapsed().as_secs_f64());
        }
    }
}
