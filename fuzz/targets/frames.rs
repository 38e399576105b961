//! See [`verbcast_fuzz::FRAMES`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::FRAMES.run(bytes);
});
