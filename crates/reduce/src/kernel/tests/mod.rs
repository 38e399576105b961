//! Every kernel, on every instruction set that this processor has, against a serial fold.

mod model;

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::{bytes_of, pod_read_unaligned};
use fastrand::Rng;
use model::{Format, Kind};

use super::*;
use crate::*;

/// A kernel on the given instruction set, or else as the engine calls it.
type Forced = fn(&[Source<'_>], &[Sink<'_>], Stores, Option<Isa>) -> bool;

struct Subject {
    name: &'static str,
    size: usize,
    id: u32,
    identity: Option<Vec<u8>>,
    kernel: Forced,
}

fn subject<T: Element, O: Operator<T>>() -> Subject {
    Subject {
        name: O::NAME,
        size: size_of::<T>(),
        id: id::<T, O>(),
        identity: O::IDENTITY.map(|identity| bytes_of(&identity).to_vec()),
        kernel: |sources, sinks, stores, isa| match isa {
            Some(isa) if sources.len() > 1 => fold_any::<T, O>(sources, sinks, stores, isa),
            _ => fold::<T, O>(sources, sinks, stores),
        },
    }
}

fn built_ins() -> Vec<(Format, Subject)> {
    let mut all = Vec::new();
    macro_rules! add {
        ($($t:ty: $kind:expr),*; $more:tt) => {$(
            let format = Format { kind: $kind, bits: 8 * size_of::<$t>() as u32 };
            add!(format, $t, [Sum, Product, Min, Max]);
            add!(format, $t, $more);
            add!(format, Located<$t>, [MinLoc, MaxLoc]);
        )*};
        ($format:ident, $t:ty, [$($operator:ty),*]) => {
            $(all.push(($format, subject::<$t, $operator>()));)*
        };
    }
    use Kind::*;
    add!(u8: Unsigned, u16: Unsigned, u32: Unsigned, u64: Unsigned; [And, Or, Xor]);
    add!(i8: Signed, i16: Signed, i32: Signed, i64: Signed; [And, Or, Xor]);
    add!(f16: Float(10), bf16: Float(7), f32: Float(23), f64: Float(52); []);
    all
}

/// Folds `inputs` in every way, each time with other sinks and alignments.
fn check(subject: &Subject, inputs: &[Vec<u8>], expected: &[u8], rng: &mut Rng) {
    const GUARD: u8 = 0xa5;
    for isa in Isa::all().map(Some).chain([None]) {
        let (sinks, offset) =
            (rng.usize(1..4), rng.choice([None, Some(0), Some(3), Some(24)]).unwrap());
        let mut memory = vec![vec![GUARD; expected.len() + 192]; inputs.len() + sinks];
        let place = |bytes: &Vec<u8>| {
            let start = bytes.as_ptr().align_offset(64) + offset.unwrap_or_else(|| rng.usize(..64));
            start..start + expected.len()
        };
        let places: Vec<_> = memory.iter().map(place).collect();
        let views = memory.iter_mut().zip(&places);
        let views: Vec<_> = views.map(|(bytes, at)| Sink::from(&mut bytes[at.clone()])).collect();
        inputs.iter().zip(&views).for_each(|(input, view)| view.copy_from(input[..].into()));
        let mut outputs: Vec<_> = (inputs.len()..views.len()).collect();
        if rng.bool() {
            outputs[rng.usize(..sinks)] = rng.usize(..inputs.len());
        }
        let sources: Vec<_> = views[..inputs.len()].iter().map(|view| view.source()).collect();
        let sinks: Vec<_> = outputs.iter().map(|&index| views[index]).collect();
        let stores = [Stores::Cached, Stores::Streaming, Stores::Mixed][rng.usize(..3)];
        assert!((subject.kernel)(&sources, &sinks, stores, isa));
        for (index, (bytes, at)) in memory.iter().zip(places).enumerate() {
            let mut wanted = vec![GUARD; bytes.len()];
            if outputs.contains(&index) {
                wanted[at].copy_from_slice(expected);
            } else if let Some(input) = inputs.get(index) {
                wanted[at].copy_from_slice(input);
            }
            assert!(
                *bytes == wanted,
                "{} ({:#x}) on {isa:?}: {inputs:x?}",
                subject.name,
                subject.id
            );
        }
    }
}

/// A length in elements: often less than a line, and else up to several and a rest.
fn length(size: usize, rng: &mut Rng) -> usize {
    let most_bytes = if rng.bool() { 64 } else { 700 };
    rng.usize(..=most_bytes) / size
}

#[test]
fn built_in_operators_equal_a_serial_fold_bit_for_bit() {
    let rng = &mut Rng::with_seed(1);
    for (format, subject) in built_ins() {
        let located = subject.name.strip_suffix("Loc");
        let bytes = |[value, location]: [u64; 2]| match located {
            None => value.to_le_bytes()[..subject.size].to_vec(),
            Some(_) => {
                [value, location].map(|it| it.to_le_bytes()[..subject.size / 2].to_vec()).concat()
            }
        };
        let last_location = if format.bits == 64 { u64::MAX } else { u32::MAX.into() };
        for _ in 0..60 {
            let (mut inputs, mut expected) = (vec![Vec::new(); rng.usize(2..5)], Vec::new());
            for _ in 0..length(subject.size, rng) {
                let mut value = rng.u64(..);
                let pick = |_| {
                    value = format.pick(rng, value);
                    [value, rng.choice([0, 1, 2, last_location / 2 + 1, last_location]).unwrap()]
                };
                let column: Vec<_> = inputs.iter().map(pick).collect();
                let apply =
                    |[a, _]: [u64; 2], [b, _]: [u64; 2]| [format.apply(subject.name, a, b), 0];
                expected.extend(bytes(match located {
                    Some(operator) => format.locate(operator, &column),
                    None => column.iter().copied().reduce(apply).unwrap(),
                }));
                inputs.iter_mut().zip(column).for_each(|(input, it)| input.extend(bytes(it)));
            }
            check(&subject, &inputs, &expected, rng);
            // Now that its NaNs are canonical, the identity changes none of it, from either side.
            let identity = subject.identity.as_ref().unwrap().repeat(expected.len() / subject.size);
            let mut pair = [identity, expected.clone()];
            rng.shuffle(&mut pair);
            check(&subject, &pair, &expected, rng);
            check(&subject, &inputs[..1], &inputs[0], rng);
        }
    }
}

#[test]
fn every_16_bit_float_rounds_as_it_should() {
    let rng = &mut Rng::with_seed(2);
    for (format, subject) in built_ins() {
        if matches!(format.kind, Kind::Float(_)) && subject.size == 2 {
            let pairs: Vec<_> = (0..1 << 16).map(|bits| [bits, format.pick(rng, bits)]).collect();
            let bytes = |pick: &dyn Fn([u64; 2]) -> u64| -> Vec<u8> {
                pairs.iter().flat_map(|&pair| (pick(pair) as u16).to_le_bytes()).collect()
            };
            let expected = bytes(&|[a, b]| format.apply(subject.name, a, b));
            check(&subject, &[bytes(&|[a, _]| a), bytes(&|[_, b]| b)], &expected, rng);
        }
    }
}

#[test]
fn a_fold_starts_at_its_end_if_the_sinks_that_stream_lie_just_past_its_sources() {
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    /// Its left operands count from 1.
    struct Noting;
    impl Operator<u32> for Noting {
        const NAME: &str = "noting";

        fn apply(left: u32, right: u32) -> u32 {
            _ = FIRST.compare_exchange(0, left as usize, Relaxed, Relaxed);
            left + right
        }
    }
    let counted = Vec::from_iter(1..=160u32);
    let doubled = Vec::from_iter(counted.iter().map(|it| 2 * it));
    for (stores, gaps, is_backwards) in [
        (Stores::Streaming, [64, 64], true),
        (Stores::Streaming, [0, 0], false),
        (Stores::Streaming, [4032, 4032], false),
        (Stores::Mixed, [4032, 256], true),
        (Stores::Mixed, [64, 2048], false),
        (Stores::Cached, [64, 64], false),
    ] {
        for isa in Isa::all() {
            let mut memory = [<Line as bytemuck::Zeroable>::zeroed(); 5 * 64];
            let all = Sink::from(bytemuck::cast_slice_mut(&mut memory));
            let starts = [0, 4096 + gaps[0], 3 * 4096 + gaps[1]];
            let [input, sinks @ ..] = starts.map(|at| all.slice(at..at + 640).unwrap());
            input.copy_from(bytemuck::cast_slice(&counted).into());
            FIRST.store(0, Relaxed);
            assert!(fold_any::<u32, Noting>(&[input.source(); 2], &sinks, stores, isa));
            assert_eq!(FIRST.load(Relaxed), if is_backwards { 145 } else { 1 }, "{gaps:?}");
            let words: &[u32] = bytemuck::cast_slice(&memory);
            assert!(starts[1..].iter().all(|at| words[at / 4..][..160] == doubled));
        }
    }
}

/// Neither commutative nor associative, so that any other order shows.
struct Mix;

impl<const N: usize> Operator<[u32; N]> for Mix {
    const NAME: &str = "mix";

    fn apply(left: [u32; N], right: [u32; N]) -> [u32; N] {
        std::array::from_fn(|at| left[(at + 1) % N].wrapping_mul(31).wrapping_add(right[at]))
    }
}

#[test]
fn a_users_operator_folds_elements_of_any_size_from_the_left() {
    fn of_words<const N: usize>() {
        let rng = &mut Rng::with_seed(3);
        for _ in 0..100 {
            let mut inputs = vec![vec![0; 4 * N * length(4 * N, rng)]; rng.usize(2..5)];
            inputs.iter_mut().for_each(|input| rng.fill(input));
            let column = |at| {
                let elements = inputs.iter().map(|it| pod_read_unaligned(&it[at..at + 4 * N]));
                elements.reduce(<Mix as Operator<[u32; N]>>::apply).unwrap()
            };
            let expected: Vec<_> = (0..inputs[0].len()).step_by(4 * N).map(column).collect();
            check(&subject::<[u32; N], Mix>(), &inputs, bytemuck::cast_slice(&expected), rng);
        }
    }
    [of_words::<1>, of_words::<3>, of_words::<4>, of_words::<16>, of_words::<18>, of_words::<32>]
        .iter()
        .for_each(|test| test());
}

#[test]
fn a_panic_in_a_users_operator_is_reported_and_ends_the_fold() {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    struct Panics;
    impl Operator<u32> for Panics {
        const NAME: &str = "panics";

        fn apply(_: u32, _: u32) -> u32 {
            panic!("panic {}", PANICS.fetch_add(1, Relaxed))
        }
    }
    for (before, len) in [4, 64, 4000].into_iter().enumerate() {
        let mut bytes = vec![0; len];
        let sink = Sink::from(&mut bytes[..]);
        assert!(!fold::<u32, Panics>(&[sink.source(); 2], &[sink], Stores::Streaming));
        assert_eq!(PANICS.load(Relaxed), before + 1);
    }
}

#[test]
fn ids_tell_operators_and_types_apart_but_not_programs() {
    macro_rules! program {
        ($program:ident, $type:ident, $words:literal, $name:literal, $commutative:literal) => {{
            mod $program {
                #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
                #[repr(C)]
                pub struct $type([u32; $words]);
                pub struct Mine;

                impl crate::Operator<[$type; 2]> for Mine {
                    const NAME: &str = $name;
                    const COMMUTATIVE: bool = $commutative;

                    fn apply(left: [$type; 2], _: [$type; 2]) -> [$type; 2] {
                        left
                    }
                }
            }
            id::<[$program::$type; 2], $program::Mine>()
        }};
    }
    let first = program!(first, Point, 3, "Sum", false);
    assert_eq!(first, program!(second, Point, 3, "Sum", false));
    let mut ids = vec![
        first,
        program!(other_type, Colour, 3, "Sum", false),
        program!(other_size, Point, 4, "Sum", false),
        program!(other_name, Point, 3, "Max", false),
        program!(other_law, Point, 3, "Sum", true),
    ];
    ids.extend(built_ins().iter().map(|(_, subject)| subject.id));
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), 5 + 8 * 9 + 4 * 6);
}
