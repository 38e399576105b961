//! Counts and offsets that do not fit in 16 and 32 bits.

use verbcast::{Fabric, GroupOptions};

use crate::pattern;
use crate::rig::{Rig, join_with};

on_fabrics!(a_message_has_more_than_65535_blocks);

fn a_message_has_more_than_65535_blocks(rig: &Rig) {
    let (options, len) = (GroupOptions::default().block_size(3), 3 * 65_600 + 1);
    let groups = join_with(&rig.nodes(rig.scaled(3, 2)), 1, &options);
    groups[0].multicast(&pattern::bytes(1, len)).unwrap();
    groups[1..].iter().for_each(|group| _ = pattern::receive(group, 0, 1, len));
}

/// One test for both fabrics, so that they do not each hold 8 GiB at the same time.
#[test]
fn a_message_goes_beyond_4_gib_on_shm_and_tcp() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        Rig::run(fabric, module_path!(), |rig| {
            let (nodes, [sender, receiver]) = rig.group();
            let len = (4 << 30) + 1_000_003;
            // Its huge pages come far sooner than a million small ones.
            let mut payload = nodes[0].buffer(len).unwrap();
            pattern::fill(&mut payload, 1);
            let sending = sender.start_multicast(&payload.freeze());
            pattern::receive(&receiver, 0, 1, len);
            sending.wait().unwrap();
        });
    }
}
