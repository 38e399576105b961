//! `verbcast run`, with shell scripts as members.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

const VERBCAST: &str = env!("CARGO_BIN_EXE_verbcast");

/// A run in a process group of its own, as a shell starts it.
struct Run {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Run {
    fn new(flags: &str, script: &str) -> Self {
        Self::after(":", flags, script)
    }

    /// A run that `sh` starts after `setup`.
    fn after(setup: &str, flags: &str, script: &str) -> Self {
        let mut command = Command::new("env");
        command.args(["--default-signal", "sh", "-c", &format!("{setup}; exec \"$@\""), "sh"]);
        command.args([VERBCAST, "run"]).args(flags.split(' ')).args(["--", "sh", "-c", script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn lines(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.stdout.next().unwrap().unwrap()).collect()
    }

    fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The rest of stdout, sorted, and stderr. They close only when every descendant has ended.
    fn end(mut self) -> (ExitStatus, Vec<String>, String) {
        let mut lines: Vec<_> = self.stdout.map(Result::unwrap).collect();
        lines.sort();
        let mut stderr = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        (self.child.wait().unwrap(), lines, stderr)
    }
}

/// Starts a grandchild in a session of its own, which says so if it is left alive.
const STRAY: &str = "setsid sh -c 'trap \"\" TERM; echo ready; sleep 60; echo survived' &";

#[test]
fn each_of_256_members_gets_its_rank_and_the_jobs_variables() {
    let script = "echo $VERBCAST_RANK $VERBCAST_SIZE $(ulimit -n) $VERBCAST_KEY $VERBCAST_JOB";
    let jobs = [256, 1].map(|members| {
        let (status, lines, stderr) =
            Run::after("ulimit -Sn 300", &format!("--members {members}"), script).end();
        assert!(status.success() && stderr.is_empty(), "{stderr}");
        let (ranks, shared): (HashSet<_>, HashSet<_>) =
            lines.iter().map(|line| line.split_once(' ').unwrap()).unzip();
        assert!((0..members).all(|rank| ranks.contains(&*rank.to_string())));
        assert_eq!((lines.len(), shared.len()), (members, 1));
        let words: Vec<_> = lines[0].split(' ').map(str::to_owned).collect();
        assert_eq!(words[1], members.to_string());
        assert!(words[2].parse::<usize>().unwrap() >= (4 * members).max(300));
        words[3].parse::<verbcast::Key>().unwrap();
        words
    });
    assert!(jobs[0][3] != jobs[1][3] && jobs[0][4] != jobs[1][4]);
}

#[test]
fn rank_0_gets_stdin_and_can_listen_at_the_rendezvous() {
    let mut run = Run::new("--members 3", "echo $VERBCAST_RENDEZVOUS; sed s/^/$VERBCAST_RANK:/");
    let listener = TcpListener::bind(&run.lines(3)[0]).unwrap();
    assert!(listener.local_addr().unwrap().ip().is_loopback());
    run.child.stdin.take().unwrap().write_all(b"a\nb\n").unwrap();
    assert_eq!(run.end().1, ["0:a", "0:b"]);
}

#[test]
fn a_signal_to_the_process_group_reaches_each_member_once() {
    let script = "for s in INT TERM HUP QUIT USR1; do trap \"echo $s\" $s; done; trap 'kill -9 $!; exit 0' USR2
        (trap '' INT TERM HUP QUIT; echo ready; exec sleep 60) & while ! wait; do :; done";
    let mut run = Run::new("--members 3", script);
    run.lines(3);
    use Signal as S;
    let names = ["INT", "TERM", "HUP", "QUIT", "USR1"];
    for (signal, name) in [S::INT, S::TERM, S::HUP, S::QUIT, S::USR1].into_iter().zip(names) {
        run.signal_group(signal);
        assert_eq!(run.lines(3), [name; 3]);
    }
    run.signal_group(Signal::USR2);
    let (status, lines, _) = run.end();
    assert!(status.success() && lines.is_empty(), "{status} {lines:?}");
}

#[test]
fn ctrl_z_stops_the_run_and_reaches_the_members() {
    let script = "trap 'echo stop' TSTP; trap 'kill -9 $!; exit 0' CONT
        (trap '' TSTP; echo ready; exec sleep 60) & while ! wait; do :; done";
    let mut run = Run::new("--members 2", script);
    run.lines(2);
    run.signal_group(Signal::TSTP);
    assert_eq!(run.lines(2), ["stop"; 2]);
    let stopped = waitpid(Some(Pid::from_child(&run.child)), WaitOptions::UNTRACED).unwrap();
    assert!(stopped.unwrap().1.stopped());
    run.signal_group(Signal::CONT);
    assert!(run.end().0.success());
}

#[test]
fn ctrl_c_ends_the_run_quietly_and_nohup_is_respected() {
    let mut run = Run::after("trap '' HUP", "--members 2", "exec tail -n1 -f Cargo.toml");
    run.lines(2);
    run.signal_group(Signal::HUP);
    run.signal_group(Signal::INT);
    let (status, _, stderr) = run.end();
    assert_eq!((status.signal(), &*stderr), (Some(Signal::INT.as_raw()), ""));
}

#[test]
fn nothing_outlives_a_killed_run_or_a_killed_keeper() {
    for kill_keeper in [false, true] {
        let mut run = Run::new("--members 3", &format!("echo $PPID; {STRAY} wait; echo survived"));
        let keeper = run.lines(6)[0].parse().unwrap();
        if kill_keeper {
            kill_process(Pid::from_raw(keeper).unwrap(), Signal::KILL).unwrap();
        } else {
            run.signal_group(Signal::KILL);
        }
        let (status, lines, _) = run.end();
        assert!(!status.success() && lines.is_empty(), "{lines:?}");
    }
}

#[test]
fn nothing_outlives_a_run_that_succeeds() {
    let mut run = Run::new("--members 1", &format!("{STRAY} cat"));
    run.lines(1);
    drop(run.child.stdin.take());
    let (status, lines, _) = run.end();
    assert!(status.success() && lines.is_empty(), "{lines:?}");
}

#[test]
fn a_failure_is_named_and_ends_the_others_by_term_and_then_kill() {
    let script = "case $VERBCAST_RANK in
        0) cat; exit 7;;
        1) trap 'echo term; exit 9' TERM; echo ready; sleep 60 & wait;;
        2) trap '' TERM; echo ready; sleep 60; echo survived;;
        esac";
    let mut run = Run::new("--members 4", script);
    run.lines(2);
    drop(run.child.stdin.take());
    let (status, lines, stderr) = run.end();
    assert_eq!((status.code(), lines), (Some(7), vec!["term".to_owned()]));
    assert_eq!(stderr, "verbcast: member 0 ended with exit status 7\n");
}

#[test]
fn a_killed_member_is_named() {
    for flags in ["--members 3", "--members 3 --errors first"] {
        let (status, _, stderr) = Run::new(flags, "[ $VERBCAST_RANK != 2 ] || kill -9 $$").end();
        assert_eq!(status.code(), Some(137));
        assert_eq!(stderr, "verbcast: member 2 ended with signal 9 (SIGKILL)\n");
    }
}

#[test]
fn a_failure_that_all_report_can_be_shown_once() {
    let script = "printf 'error: no %s\\n  try this\\n' $VERBCAST_RANK >&2; exit 1";
    let (status, _, stderr) = Run::new("--members 5 --errors first", script).end();
    assert_eq!(status.code(), Some(1));
    assert!(stderr.starts_with("error: no ") && stderr.ends_with("\n  try this\n"), "{stderr}");
    assert_eq!(stderr.lines().count(), 2, "{stderr}");
}

#[test]
fn a_missing_program_is_one_message() {
    let args = ["run", "--members", "8", "no-such-program", "--its-flag"];
    let output = Command::new(VERBCAST).args(args).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{stderr}");
    assert!(stderr.contains("cannot start \"no-such-program\"") && stderr.contains("PATH"));
}

#[test]
fn a_killed_member_is_started_again_as_often_as_allowed() {
    let script = "[ $VERBCAST_RANK = 0 ] || exec sleep 60; read line; echo $line; kill -9 $$";
    let mut run = Run::new("--members 2 --restarts 2", script);
    run.child.stdin.take().unwrap().write_all(b"a\nb\nc\nd\n").unwrap();
    let (status, lines, stderr) = run.end();
    assert_eq!((status.code(), lines.concat()), (Some(137), "abc".into()));
    let killed = "verbcast: member 0 ended with signal 9 (SIGKILL)";
    assert_eq!(stderr, format!("{killed}, and is started again\n").repeat(2) + killed + "\n");

    let (status, lines, _) = Run::new("--members 1 --restarts 2", "echo once; exit 3").end();
    assert_eq!((status.code(), lines.concat()), (Some(3), "once".into()));
}

#[test]
fn spares_are_further_ranks_and_each_makes_up_for_one_death() {
    for (deaths, code) in [(1, 0), (2, 137)] {
        let script = format!(
            "echo $VERBCAST_SIZE $VERBCAST_SPARES; [ $VERBCAST_RANK -ge {deaths} ] || kill -9 $$"
        );
        let (status, lines, stderr) = Run::new("--members 2 --spares 1", &script).end();
        assert_eq!((status.code(), lines), (Some(code), vec!["3 1".to_owned(); 3]));
        assert!(stderr.contains("which leaves 0 of the spares"), "{stderr}");
    }
}
