//! `verbcast copy`. Faults come from strace and from mount namespaces.

mod faults;
mod rig;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use super::{finish, start};
use rig::{Rig, assert_has, finish_all, strace};

/// A wrapper under which even root is bound by modes.
const AS_USER: &str = "unshare --map-user=1000 --map-group=1000";

fn every_kind_arrives(fabric: &str, wrapper: &str) {
    let rig = Rig::new();
    for len in [0, 1, 8192, 8193, (4 << 20) - 40, 5_000_003] {
        rig.write(format!("data/sizes/{len}"), len);
    }
    for name in [&b"\xff\xfe"[..], b"a b\n\x1b[2J", b"-rf", &[b'n'; 255], b".verbcast-mine"] {
        rig.write(OsStr::from_bytes(&[b"data/", name].concat()), 3);
    }
    rig.write("data/locked/deep/file", 5);
    rig.shell(
        "cd data; mkdir empty; ln -s sizes near; ln -s /nowhere/at/all far; ln sizes/1 hard
        chmod 1777 empty; chmod 751 sizes/1; chmod 400 locked/deep/file; chmod 555 locked/deep locked
        touch -h -d '1960-01-01 0:0:0.123456789' far empty sizes/0; touch -a -d @1234 sizes/8192",
    );
    let args = format!("data --to out --members 3 --fabric {fabric}");
    let (stdout, stderr) = finish(start(&mut rig.command(wrapper, &args)), 0);
    assert_has(&stdout, &["copied 13 files (8.784 MiB) to 2 folders", "skipped 0 files"]);
    assert_eq!(stderr, "");
    assert_eq!(fs::metadata(rig.path("out/rank-1/data/sizes/8192")).unwrap().atime(), 1234);
    rig.assert_copied(&["out/rank-1", "out/rank-2"]);

    rig.shell("chmod u+w data/locked/deep/file; echo new >data/locked/deep/file");
    let (stdout, _) = finish(start(&mut rig.command(wrapper, &args)), 0);
    assert_has(&stdout, &["copied 1 file (4 B)", "skipped 12 files"]);
    rig.assert_copied(&["out/rank-1", "out/rank-2"]);
    rig.shell("chmod -R u+w .");
}

#[test]
fn contents_modes_times_links_and_names_arrive_even_in_read_only_folders() {
    every_kind_arrives("shm", AS_USER);
    every_kind_arrives("tcp", "");
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_rxe_a_file_arrives() {
    let rig = Rig::new();
    rig.write("data/file", 1_000_003);
    rig.copy("data --to out --members 3 --fabric verbs", 0);
    rig.assert_copied(&["out/rank-1", "out/rank-2"]);
}

#[test]
fn a_rerun_skips_only_what_has_the_same_contents() {
    let rig = Rig::new();
    rig.write_all(["data/same", "data/rotten", "data/gone", "data/mode", "data/shared"], 1000);
    rig.copy("data --to out --members 3", 0);
    rig.shell(
        "cd out/rank-1/data; printf xx | dd of=rotten conv=notrunc; touch -r ../../../data/rotten rotten
        rm gone; chmod 600 mode shared; ln shared ../../../outside",
    );
    let inodes = |folder: &str| {
        let inode = |it| fs::metadata(rig.path(format!("out/{folder}/data/{it}"))).unwrap().ino();
        ["same", "mode", "rotten"].map(inode)
    };
    let (before, outside) = (["rank-1", "rank-2"].map(inodes), rig.tree("outside"));
    assert_has(&rig.copy("data --to out --members 3", 0).0, &["copied 3 files", "skipped 2 files"]);
    rig.assert_copied(&["out/rank-1", "out/rank-2"]);
    assert_eq!(inodes("rank-1")[..2], before[0][..2]);
    assert_eq!((inodes("rank-2"), rig.tree("outside")), (before[1], outside));
    assert_has(&rig.copy("data --to out --members 3", 0).0, &["copied 0 files", "skipped 5 files"]);
}

#[test]
fn sources_mean_what_they_mean_to_cp() {
    let rig = Rig::new();
    rig.write("top/data/file", 1);
    rig.shell("ln -s top/data latest; mkdir void");
    for (index, (sources, names)) in [
        ("top/data/", &["data", "data/file"][..]),
        ("./top//data top/data", &["data", "data/file"]),
        ("top/data/. void/./", &["file"]),
        ("top/data/..", &["data", "data/file"]),
        ("latest top/data/file", &["file", "latest"]),
        ("latest/", &["latest", "latest/file"]),
        ("void/.", &[]),
    ]
    .into_iter()
    .enumerate()
    {
        rig.copy(&format!("{sources} --to new/{index}/ --members 2"), 0);
        assert_eq!(rig.names(&format!("new/{index}/rank-1")), names, "{sources}");
    }
}

#[test]
fn what_cannot_be_copied_is_refused_before_anything_is_written() {
    let rig = Rig::new();
    rig.write_all(["a/x", "b/x", "odd/file"], 1);
    rig.shell("mkfifo \"odd/$(printf 'pipe\\033[2J')\"; mkdir -p out/rank-1");
    for (args, why) in [
        ("a absent --to out", "cannot read \"absent\""),
        ("a/x b/x --to out", "\"a/x\" and \"b/x\" would both become \"x\""),
        ("odd --to out", "\"odd/pipe\\u{1b}[2J\" is a device, pipe or socket"),
        ("/proc/version --to out", "\"/proc/version\" changed"),
        ("a out --to out", "\"out/rank-1\" is being copied to, and lies within a source"),
        ("b --to a/x", "cannot write to \"a/x/rank-1\""),
    ] {
        let (stdout, stderr) = rig.copy(&format!("{args} --members 2"), 1);
        assert_has(&stderr, &[why]);
        assert!(stdout.is_empty() && !stderr.contains('\x1b'), "{stdout}{stderr}");
        assert_eq!(rig.names("out"), ["rank-1"], "{args}");
    }
    assert_has(&rig.copy("a --to out", 2).1, &["nobody to copy to", "--members"]);
    for args in ["a --members 2", "--to out --members 2", "a --to out --members 1"] {
        rig.copy(args, 2);
    }
}

#[test]
fn nothing_lands_outside_and_no_folder_changes_places_with_a_file() {
    let rig = Rig::new();
    rig.write_all(["data/file", "data/folder/file", "outside/file"], 9);
    rig.write("out/rank-3/data/file/old", 1);
    rig.write("out/rank-4/data/folder", 1);
    rig.shell(
        "mkdir -p out/rank-1/data out/rank-2/data; ln -s \"$PWD/outside\" data/link
        ln -s \"$PWD/outside/file\" out/rank-1/data/file; ln -s \"$PWD/outside\" out/rank-2/data/folder",
    );
    let untouched = ["outside", "out/rank-3/data/file", "out/rank-4/data/folder"];
    let before = untouched.map(|it| rig.tree(it));
    let (_, stderr) = rig.copy("data --to out --members 5", 1);
    assert_has(
        &stderr,
        &[
            "\"out/rank-2/data/folder\": a file or link is in this folder's place",
            "\"out/rank-3/data/file\": a folder is in its place",
            "\"out/rank-4/data/folder\": a file or link",
        ],
    );
    rig.assert_copied(&["out/rank-1"]);

    // A link that one copy has sent is no way out for the next.
    rig.shell("rm data/link; mkdir data/link; echo new >data/link/file");
    assert_has(&rig.copy("data --to out --members 2", 1).1, &["data/link\": a file or link"]);
    assert_eq!(untouched.map(|it| rig.tree(it)), before);
}

#[test]
fn a_program_does_not_become_setuid_to_another_user() {
    let rig = Rig::new();
    rig.write("program", 1);
    rig.shell("chmod 6755 program");
    let other = "unshare --map-user=4321 --map-group=4321";
    for member in rig.start(["", "", other], "program --to RANK --fabric tcp") {
        finish(member, 0);
    }
    let mode = |path| fs::metadata(rig.path(path)).unwrap().mode() & 0o7777;
    assert_eq!(["1/program", "2/program"].map(mode), [0o6755, 0o755]);
}

#[test]
fn a_folder_has_one_writer_and_rank_0_s_own_has_none() {
    let rig = Rig::new();
    rig.write("data/file", 100_000);
    rig.shell("mkdir 1; ln -s 1 2; ln -s 1 3");
    let outputs = rig.start([""; 4], "data --to RANK").map(|member| finish(member, 0).0);
    assert_has(&outputs[0], &["to 1 host in"]);
    assert_eq!(outputs[1..], [""; 3]);
    rig.assert_copied(&["1"]);
    for member in rig.start([""; 2], "data --to out") {
        assert_has(&finish(member, 1).1, &["no member on another host"]);
    }
    assert!(!rig.path("out").exists());
}

/// Copies so many files, and returns the writer's calls that make them durable.
fn syncs(files: usize) -> Vec<String> {
    let rig = Rig::new();
    (0..files).for_each(|it| rig.write(format!("data/{}/{it}", it % 2), it % 100));
    let wrapper = strace("--seccomp-bpf --decode-fds=path -e trace=fsync,syncfs,/rename");
    let wrapper = format!("prlimit --nofile=200 {wrapper}");
    finish_all(rig.start(["", &wrapper], "data --to RANK"), 0);
    rig.assert_copied(&["1"]);
    let (log, top) = (fs::read_to_string(rig.path("trace")).unwrap(), rig.path("1"));
    let call = |line: &str| {
        let (call, rest) = line.split_once(' ')?.1.trim().split_once('(')?;
        let path = rest.split_once('<')?.1.split_once('>')?.0;
        let path = path.strip_prefix(top.to_str()?).unwrap_or("/..").split("/.verbcast-");
        Some(format!("{} .{}", call.replace("at2", "at"), Vec::from_iter(path.take(1)).concat()))
            .map(|it| if rest.contains("/.verbcast-") { it + "/scratch" } else { it })
    };
    log.lines().filter_map(call).collect()
}

#[test]
fn a_file_is_synced_before_it_gets_its_name_and_its_folders_after() {
    let file = ["fsync ./..", "fsync ./data/0/scratch", "renameat ./data/0"];
    assert_eq!(syncs(1), [file, ["fsync ./data/0", "fsync ./data", "fsync ."]].concat());
}

#[test]
fn many_files_need_few_syncs_and_descriptors() {
    let calls = syncs(2000);
    let count = |call| calls.iter().filter(|it| it.starts_with(call)).count();
    assert!(count("syncfs") > 0 && count("syncfs") + count("fsync") < 200, "{calls:?}");
    assert_eq!(count("renameat"), 2000);
    assert!(calls[1].contains("sync") && calls[calls.len() - 1] == "fsync .", "{calls:?}");
}

#[test]
fn memory_does_not_grow_with_the_file() {
    let rig = Rig::new();
    rig.shell("truncate --size=400M file");
    let wrapper = "time --format=%M";
    for member in rig.start([wrapper; 2], "file --to RANK") {
        let kib: usize = finish(member, 0).1.trim().parse().unwrap();
        assert!(kib < 128 << 10, "{kib} KiB");
    }
    assert_eq!(fs::metadata(rig.path("1/file")).unwrap().len(), 400 << 20);
}

#[test]
fn a_terminal_shows_a_bar_with_rate_and_time_left() {
    let rig = Rig::new();
    rig.write("file", 1 << 20);
    let wrapper = "env TERM=xterm script --quiet --return /dev/null --command \"$*\" #";
    let (shown, _) = finish(start(&mut rig.command(wrapper, "file --to out --members 2")), 0);
    assert_has(&shown, &["copying ░░", " of 1.00 MiB, ", "B/s, ", "s left", "copied 1 file"]);
}

#[test]
fn closed_output_changes_neither_the_copy_nor_the_status() {
    let rig = Rig::new();
    rig.write("data/file", 1);
    rig.write("out/rank-2", 1);
    for (members, status) in [(3, 1), (2, 0)] {
        let (_, pipe) = std::io::pipe().unwrap();
        let mut command = rig.command("", &format!("data --to out --members {members}"));
        let ended = command.stdout(pipe.try_clone().unwrap()).stderr(pipe).status().unwrap();
        assert_eq!(ended.code(), Some(status));
        rig.assert_copied(&["out/rank-1"]);
    }
}
