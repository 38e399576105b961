//! See [`verbcast_fuzz::PMI`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::PMI.run(bytes);
});
