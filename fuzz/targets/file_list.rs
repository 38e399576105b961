//! See [`verbcast_fuzz::FILE_LIST`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::FILE_LIST.run(bytes);
});
