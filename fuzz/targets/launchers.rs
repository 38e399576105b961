//! See [`verbcast_fuzz::LAUNCHERS`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::LAUNCHERS.run(bytes);
});
