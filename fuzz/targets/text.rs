//! See [`verbcast_fuzz::TEXT`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::TEXT.run(bytes);
});
