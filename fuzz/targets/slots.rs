//! See [`verbcast_fuzz::SLOTS`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::SLOTS.run(bytes);
});
