//! See [`verbcast_fuzz::BATCH`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::BATCH.run(bytes);
});
