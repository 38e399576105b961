//! See [`verbcast_fuzz::RENDEZVOUS`].

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    verbcast_fuzz::RENDEZVOUS.run(bytes);
});
