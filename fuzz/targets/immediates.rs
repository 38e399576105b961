//! See [`verbcast_fuzz::IMMEDIATES`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::IMMEDIATES.run(bytes);
});
