//! See [`verbcast_fuzz::PROOF`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::PROOF.run(bytes);
});
