//! See [`verbcast_fuzz::KEY_FILE`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::KEY_FILE.run(bytes);
});
