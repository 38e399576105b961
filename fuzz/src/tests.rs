use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

/// The samples get through, some edits do not, and none does harm.
fn check(decoder: &Decoder) {
    for sample in (decoder.samples)() {
        assert!((decoder.decode)(&sample), "{}", sample.escape_ascii());
    }
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let refused = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&vec(any::<u8>(), 0..22), |bytes| {
        refused.update(|count| count + u32::from(!decoder.run(&bytes)));
        Ok(())
    });
    outcome.unwrap();
    assert_ne!(refused.get(), 0);
}

macro_rules! properties {
    ($($test:ident $decoder:ident)*) => {$(
        #[test]
        fn $test() {
            check(&$decoder);
        }
    )*};
}

properties! {
    batch BATCH
    file_list FILE_LIST
    frames FRAMES
    gauge GAUGE
    handshake HANDSHAKE
    immediates IMMEDIATES
    key_file KEY_FILE
    launchers LAUNCHERS
    log LOG
    pmi PMI
    proof PROOF
    rendezvous RENDEZVOUS
    slots SLOTS
    text TEXT
}

fn sample(decoder: &Decoder) -> String {
    String::from_utf8((decoder.samples)().remove(0)).unwrap()
}

#[test]
fn a_log_is_framed_as_its_format_says() {
    assert_eq!(log::framed(&(LOG.samples)()[1]), log::FIXTURE);
}

#[test]
fn a_key_file_past_the_limit_is_refused_and_not_cut_short() {
    let padded = |len: usize| (KEY_FILE.decode)(format!("{:len$}", sample(&KEY_FILE)).as_bytes());
    assert!(padded(4096) && !padded(4097));
}

#[test]
fn a_pmi_line_past_the_limit_is_refused_and_not_cut_short() {
    let first = "cmd=response_to_init rc=0";
    let padded =
        |len: usize| (PMI.decode)(sample(&PMI).replace(first, &format!("{first:len$}")).as_bytes());
    assert!(padded(4095) && !padded(4096));
}

#[test]
fn a_grant_whose_number_skips_ahead_is_refused() {
    let mut slots = (SLOTS.samples)().remove(0);
    let terms = slots.windows(8).rposition(|it| it == [0, 0, 0, 0, 1, 0, 1, 0]).unwrap();
    slots[terms] = 1;
    assert!(!(SLOTS.decode)(&slots));
}

#[test]
fn an_address_is_refused_if_it_would_print_past_the_limit() {
    // Each IP address prints a byte longer than it is typed.
    let name = format!("{}.{0}.{0}.{0}", "n".repeat(61));
    let address =
        |port| format!("[1::2:3:4:5:6:7]+{name}+{name}+{name}+{name}+abcdefghijkl:{port}");
    assert_eq!(address(10).len(), 1024);
    assert!((TEXT.decode)(address(1).as_bytes()) && !(TEXT.decode)(address(10).as_bytes()));
}
