//! See [`verbcast_fuzz::GAUGE`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::GAUGE.run(bytes);
});
