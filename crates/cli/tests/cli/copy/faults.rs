//! Members that die, disks that fail and sources that change, in the middle of a copy.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use super::rig::{Rig, assert_has, eventually, finish_all, midway, strace};
use crate::{finish, start};

const ARGS: &str = "data --to RANK";

fn signal(member: &Child, signal: Signal) {
    kill_process(Pid::from_child(member), signal).unwrap();
}

#[track_caller]
fn dies_by(member: Child, signal: Signal) {
    let output = member.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(signal.as_raw()), "{output:?}");
}

/// A rig in which these folders have an older `data/big`.
fn with_old_file(folders: &[&str]) -> Rig {
    let rig = Rig::with_large_file();
    for folder in folders {
        rig.shell(&format!("mkdir -p {folder}/data; echo old >{folder}/data/big"));
    }
    rig
}

/// The old file is as it was, and `data/a` is whole or absent. Returns any other names.
#[track_caller]
fn unharmed(rig: &Rig, folder: &str) -> Vec<String> {
    let read = |name| fs::read(rig.path(folder).join(name)).ok();
    assert_eq!(read("data/big").unwrap(), b"old\n");
    assert!(read("data/a").is_none_or(|a| a == fs::read(rig.path("data/a")).unwrap()));
    let mut names = rig.names(folder);
    names.retain(|it| !["data", "data/a", "data/big"].contains(&&**it));
    names
}

#[test]
fn the_others_finish_when_a_member_is_killed_and_a_rerun_clears_up_after_it() {
    for fabric in ["shm", "tcp"] {
        let (rig, args) = (with_old_file(&["2"]), format!("{ARGS} --fabric {fabric}"));
        let [sender, first, killed, last] = rig.start(["", "", &midway("KILL"), ""], &args);
        dies_by(killed, Signal::KILL);
        let (stdout, stderr) = finish(sender, 1);
        assert_has(&stdout, &["to 2 hosts"]);
        let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
        for stderr in [stderr, finish(first, 1).1, finish(last, 1).1] {
            assert_has(&stderr, &[&format!("failed on rank 2 ({host}, localhost); the others")]);
        }
        rig.assert_copied(&["1", "3"]);
        let left = unharmed(&rig, "2");
        assert!(left.len() > 1 && left.iter().all(|it| it.contains(".verbcast-")), "{left:?}");

        finish_all(rig.start([""; 4], &args), 0);
        rig.assert_copied(&["1", "2", "3"]);
    }
}

#[test]
fn the_others_finish_when_a_member_falls_silent() {
    let rig = with_old_file(&["1"]);
    let args = format!("{ARGS} --heartbeat-timeout 2");
    let [sender, silent, last] = rig.start(["", &midway("STOP"), ""], &args);
    assert_has(&finish(sender, 1).1, &["error: rank 1 (", "silent"]);
    finish(last, 1);
    rig.assert_copied(&["2"]);
    signal(&silent, Signal::CONT);
    finish(silent, 1);
    assert_eq!(unharmed(&rig, "1"), [""; 0]);
}

#[test]
fn the_others_finish_when_a_disk_fills() {
    let rig = Rig::with_large_file();
    let small =
        "unshare --map-root-user --mount sh -c 'mkdir 1 after; mount -t tmpfs -o size=9m none 1
        mkdir 1/data; echo old >1/data/big; \"$@\"; status=$?; cp -a 1/. after; exit $status' sh";
    let errors = finish_all(rig.start(["", small, ""], &format!("{ARGS} --fabric tcp")), 1);
    assert_has(&errors[0], &["rank 1 (", "cannot write \"1/data/big\": No space left on device"]);
    rig.assert_copied(&["2"]);
    assert_eq!(unharmed(&rig, "after"), [""; 0]);
    assert!(rig.path("after/data/a").exists());
}

#[test]
fn a_file_that_cannot_be_synced_does_not_get_its_name() {
    let rig = with_old_file(&["1"]);
    let broken = strace("--seccomp-bpf -e trace=fsync -e inject=fsync:error=EIO");
    let errors = finish_all(rig.start(["", &broken, ""], ARGS), 1);
    assert_has(&errors[0], &["rank 1 (", "cannot sync \"1\": Input/output error"]);
    rig.assert_copied(&["2"]);
    assert_eq!(unharmed(&rig, "1"), [""; 0]);
}

#[test]
fn the_others_finish_when_a_disk_stalls() {
    let rig = with_old_file(&["1"]);
    let stalled =
        strace("--seccomp-bpf -e trace=/fadvise -e inject=/fadvise:delay_enter=2s:when=1");
    let stalled = format!("env VERBCAST_DISK_TIMEOUT=0.5 {stalled}");
    let errors = finish_all(rig.start(["", &stalled, ""], ARGS), 1);
    assert_has(&errors[0], &["error: rank 1 (", "the disk has not answered for 500ms"]);
    rig.assert_copied(&["2"]);
    assert!(unharmed(&rig, "1").iter().all(|it| it.contains(".verbcast-")));
}

#[test]
fn a_source_that_changes_or_vanishes_is_an_error() {
    for change in [
        "touch -r data/big time; printf xx | dd of=data/big conv=notrunc; touch -r time data/big",
        "truncate --size=1000 data/big",
        "echo more >>data/big",
        "rm data/big",
    ] {
        let rig = with_old_file(&["1"]);
        let [sender, writer] = rig.start(["", &midway("STOP")], ARGS);
        rig.await_stop();
        rig.shell(change);
        signal(&writer, Signal::CONT);
        for member in [sender, writer] {
            assert_has(&finish(member, 1).1, &["\"data/big\" changed or vanished"]);
        }
        assert_eq!(unharmed(&rig, "1"), [""; 0]);
    }
}

#[test]
fn the_end_of_rank_0_leaves_nothing_unfinished() {
    for ending in [Signal::INT, Signal::TERM, Signal::KILL] {
        let rig = with_old_file(&["1", "2"]);
        let [sender, first, last] = rig.start(["", &midway("STOP"), ""], ARGS);
        rig.await_stop();
        signal(&sender, ending);
        // Rank 0 must have stopped reading before the stream flows again.
        eventually(|| ending == Signal::KILL || !has_thread(&sender, "disk"));
        signal(&first, Signal::CONT);
        dies_by(sender, ending);
        for (member, folder) in [(first, "1"), (last, "2")] {
            assert_has(&finish(member, 1).1, &["rank 0"]);
            assert_eq!(unharmed(&rig, folder), [""; 0]);
        }
    }
}

fn has_thread(member: &Child, name: &str) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", member.id())).unwrap().flatten();
    threads.flat_map(|it| fs::read_to_string(it.path().join("comm"))).any(|it| it.trim() == name)
}

#[test]
fn an_interrupted_writer_clears_up_and_the_others_finish() {
    let rig = with_old_file(&["1"]);
    let [sender, interrupted, last] = rig.start(["", &midway("INT"), ""], ARGS);
    dies_by(interrupted, Signal::INT);
    assert_eq!(unharmed(&rig, "1"), [""; 0]);
    finish_all([sender, last], 1);
    rig.assert_copied(&["2"]);
}

/// Starts a local group with a file that never ends, and waits until all write it.
fn start_endless(rig: &Rig) -> (Child, Vec<Pid>) {
    rig.shell("truncate --size=1T data/big");
    let slow = strace("--seccomp-bpf -e trace=/fadvise -e inject=/fadvise:delay_enter=100ms");
    let mut command =
        rig.command(&format!("prlimit --fsize=3000000000 {slow}"), "data --to . --members 3");
    let sender = start(std::os::unix::process::CommandExt::process_group(&mut command, 0));
    let children = format!("/proc/{0}/task/{0}/children", sender.id());
    let is_writing = |folder| {
        let mut entries = fs::read_dir(rig.path(folder)).unwrap().flatten();
        entries.any(|it| it.metadata().is_ok_and(|it| it.len() > 1000))
    };
    eventually(|| is_writing("rank-1/data") && is_writing("rank-2/data"));
    let children = fs::read_to_string(children).unwrap();
    (sender, children.split_whitespace().flat_map(|it| Pid::from_raw(it.parse().ok()?)).collect())
}

#[test]
fn ctrl_c_ends_a_local_group_quietly() {
    let rig = with_old_file(&["rank-1", "rank-2"]);
    let (sender, children) = start_endless(&rig);
    rustix::process::kill_process_group(Pid::from_child(&sender), Signal::INT).unwrap();
    let output = sender.wait_with_output().unwrap();
    assert!(output.status.signal() == Some(2) && output.stderr.is_empty(), "{output:?}");
    assert_eq!(["rank-1", "rank-2"].map(|it| unharmed(&rig, it).len()), [0, 0]);
    assert_eq!(children.len(), 2);
    assert!(children.into_iter().all(|it| rustix::process::test_kill_process(it).is_err()));
}

#[test]
fn a_running_copy_s_unfinished_files_are_neither_removed_nor_sent() {
    let rig = Rig::with_large_file();
    let [sender, writer] = rig.start(["", &midway("STOP")], ARGS);
    rig.await_stop();
    rig.shell("mkdir -p other/data; ln -s 1 rank-1");
    rig.copy("other/data --to . --members 2", 0);
    rig.copy("1 --to again --members 2", 0);
    assert!(!rig.names("again").concat().contains(".verbcast-"));
    signal(&writer, Signal::CONT);
    finish_all([sender, writer], 0);
    rig.assert_copied(&["1"]);
}
