//! Stored logs. No edit gets past their checksums, so the harness edits the records, and then
//! frames them by itself as `docs/formats.md` says.

use verbcast::Log;

use crate::{Decoder, joined, messages};

pub(crate) const FIXTURE: &[u8] = include_bytes!("version-1.log");
const PREAMBLE: &[u8] = b"VCASTLOG\x01\0\0\0";
const CHECKSUM_BYTES: usize = 16;

/// A stored log, and the records of one.
pub const LOG: Decoder = Decoder {
    samples: || vec![FIXTURE.into(), joined(&records(&FIXTURE[PREAMBLE.len()..]))],
    decode: |bytes| reads_back(bytes) || reads_back(&framed(bytes)),
};

fn records(mut framed: &[u8]) -> Vec<&[u8]> {
    Vec::from_iter(std::iter::from_fn(|| {
        let (len, rest) = framed.split_first_chunk()?;
        let (body, rest) = rest.split_at(u64::from_le_bytes(*len) as usize);
        framed = &rest[CHECKSUM_BYTES..];
        Some(body)
    }))
}

pub(crate) fn framed(records: &[u8]) -> Vec<u8> {
    let (mut file, mut hash) = (PREAMBLE.to_vec(), blake3::Hasher::new());
    hash.update(PREAMBLE);
    for body in messages(records) {
        let record = [&(body.len() as u64).to_le_bytes(), body].concat();
        let checksum = hash.update(&record).finalize();
        file.extend(record.iter().chain(&checksum.as_bytes()[..CHECKSUM_BYTES]));
    }
    file
}

fn reads_back(bytes: &[u8]) -> bool {
    let Ok(log) = Log::read_from(bytes) else { return false };
    assert!(log.rank().index() < log.size());
    for log in [log.without_history(), log] {
        let mut stored = Vec::new();
        log.write_to(&mut stored).unwrap();
        assert!(Log::read_from(&stored[..]).unwrap().entries().eq(log.entries()));
    }
    true
}
