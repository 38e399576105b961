//! Stored logs: they read back as they were, and no damage goes unnoticed.

use std::io::{self, ErrorKind, Read};

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use verbcast_schedule::engine::Log;

use super::job::{Job, Script};
use crate::seeds::seeds;

fn stored_logs(seed: u64, members: usize, words: usize) -> Vec<Vec<u8>> {
    let mut job = Job::start(seed, Script { members, words, ..Script::default() });
    job.run_while(|_| true);
    job.stored_logs()
}

#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let error = Log::read_from(bytes).expect_err("a damaged log was accepted");
    assert_eq!(error.kind(), ErrorKind::InvalidData);
    error.to_string()
}

#[test]
fn a_log_reads_back_as_it_was_and_leaves_what_follows_it() {
    for seed in seeds(6) {
        let (members, words) = (2 + seed as usize % 4, [1, 7, 2100][seed as usize % 3]);
        for (rank, stored) in stored_logs(seed, members, words).into_iter().enumerate() {
            let mut file = stored.chain(&b"more"[..]);
            let (log, mut again) = (Log::read_from(&mut file).unwrap(), Vec::new());
            log.write_to(&mut again).unwrap();
            assert!(again == stored && log.entries().count() > 3);
            assert_eq!((log.rank().index(), log.size()), (rank, members));
            assert_eq!(io::read_to_string(file).unwrap(), "more");
        }
    }
}

#[test]
fn a_log_that_is_torn_or_has_a_wrong_bit_at_any_byte_is_refused() {
    let mut stored = stored_logs(0, 2, 1).remove(0);
    for at in 0..stored.len() {
        assert!(refusal(&stored[..at]).contains("ends too soon"));
        stored[at] ^= 1 << (at % 8);
        let says = match at {
            0..8 => "not the start of a verbcast log",
            8..12 => "format version",
            _ => "the log is damaged",
        };
        assert!(refusal(&stored).contains(says), "{at}");
        stored[at] ^= 1 << (at % 8);
    }
}

/// As when a write stops half-way through an older checkpoint, or a disk loses or misplaces a block.
#[test]
fn a_log_with_pieces_of_another_or_of_itself_is_refused() {
    let logs = stored_logs(1, 3, 5);
    let edits = vec((any::<[Index; 3]>(), 0..3usize, any::<bool>()), 1..3);
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&edits, |edits| {
        let mut bytes = logs[0].clone();
        for ([to, from, len], other, overwrites) in edits {
            let (to, piece) =
                (to.index(bytes.len()), &logs[other][from.index(logs[other].len())..]);
            let piece = &piece[..=len.index(piece.len())];
            let end = bytes.len().min(to + if overwrites { piece.len() } else { 0 });
            bytes.splice(to..end, piece.iter().copied());
        }
        if !logs.iter().any(|whole| bytes.starts_with(whole)) {
            refusal(&bytes);
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_writer_that_runs_out_of_room_gives_its_error() {
    let stored = stored_logs(0, 2, 1).remove(0);
    let (log, mut room) = (Log::read_from(&stored[..]).unwrap(), vec![0; stored.len() - 1]);
    assert_eq!(log.write_to(&mut room[..]).unwrap_err().kind(), ErrorKind::WriteZero);
}
