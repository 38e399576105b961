//! See [`verbcast_fuzz::LOG`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::LOG.run(bytes);
});
