//! See [`verbcast_fuzz::HANDSHAKE`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::HANDSHAKE.run(bytes);
});
