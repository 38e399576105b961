//! Members that are placed by `VERBCAST_*` variables.

use crate::rig::{User, assert_fails, assert_job};

fn with_files(limit: &str) -> [&str; 4] {
    ["sh", "-c", r#"ulimit -n "$0" && exec "$@""#, limit]
}

#[test]
fn without_a_placement_a_process_is_a_job_of_one() {
    let user = User::new();
    assert_job([user.start(&[], "")], 1);
    assert_job([user.start(&[], "VERBCAST_RANK=0 VERBCAST_SIZE=1")], 1);
    assert_eq!(user.home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn half_a_placement_names_the_other_half() {
    let user = User::new();
    for (variables, words) in [
        ("VERBCAST_RANK=1", "set VERBCAST_SIZE"),
        ("VERBCAST_SIZE=2", "set VERBCAST_RANK"),
        ("VERBCAST_RANK=1 VERBCAST_SIZE=2", "set VERBCAST_RENDEZVOUS"),
        ("VERBCAST_RENDEZVOUS=localhost:19740", "set VERBCAST_RANK and VERBCAST_SIZE"),
        ("VERBCAST_RANK=first", "VERBCAST_RANK: "),
        (&user.place(2, 2), "rank 2 from the settings is out of range"),
        (&user.place(0, 0), "must be from 1 to 65536"),
    ] {
        assert_fails(user.start(&[], variables), words);
    }
}

#[test]
fn two_hundred_and_fifty_six_members_meet_with_1024_files_each() {
    let user = User { program: "a_member_meets_its_job", ..User::new() };
    assert_job(
        (0..256).rev().map(|rank| user.start(&with_files("1024"), &user.place(rank, 256))),
        256,
    );
}

#[test]
fn too_few_files_for_the_job_say_what_to_raise() {
    let user = User::new();
    let first = user.start(&with_files("100"), &user.place(0, 256));
    assert_fails(first, "raise `ulimit -n` to at least 320");
    // Too few even to open the rendezvous.
    assert_fails(user.start(&with_files("9"), &user.place(0, 2)), "to at least 66");
}

#[test]
fn a_loopback_rendezvous_keeps_the_job_on_loopback() {
    let (user, more) = (User::new(), "VERBCAST_HOST_NAME=node7.invalid VERBCAST_INTERFACES=eth0");
    assert_job([1, 0].map(|rank| user.start(&[], &format!("{} {more}", user.place(rank, 2)))), 2);
}
