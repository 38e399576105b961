//! Times, rates and sizes as people type and read them.

use std::time::Duration;

/// Splits `1.5 ms` into its number, which is not negative, and its unit.
fn split(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let number = text.trim_end_matches(|it: char| !it.is_ascii_digit() && it != '.');
    let value = number.parse().ok().filter(|&value| value >= 0.0)?;
    Some((value, text[number.len()..].trim_start()))
}

pub fn parse_latency(text: &str) -> Result<Duration, &'static str> {
    let has_unit = split(text).is_some_and(|(value, unit)| value == 0.0 || !unit.is_empty());
    let latency = verbcast::parse_seconds(text).ok().filter(|_| has_unit);
    latency.ok_or("give a time with its unit, such as 800ns, 2us or 1.5ms")
}

/// Bytes a second. `B` is a byte, and `b` or nothing is a bit; `G` is 10^9 and `Gi` is 2^30.
pub fn parse_bandwidth(text: &str) -> Result<f64, &'static str> {
    let bandwidth = split(text).filter(|(_, unit)| !unit.is_empty()).and_then(|(value, unit)| {
        let power = "kmgt".find(unit.chars().next()?.to_ascii_lowercase()).map_or(0, |at| at + 1);
        let unit = &unit[power.min(1)..];
        let (base, unit) = unit.strip_prefix(['i', 'I']).map_or((1e3, unit), |it| (1024_f64, it));
        let lower = unit.to_ascii_lowercase();
        let name = ["/s", "/sec", "ps"].iter().find_map(|per| lower.strip_suffix(per));
        let bytes = match name.unwrap_or(&lower) {
            "byte" | "bytes" => 1.0,
            "b" if unit.starts_with('B') => 1.0,
            "b" | "bit" | "bits" | "" => 0.125,
            _ => return None,
        };
        Some(value * base.powi(power as i32) * bytes).filter(|it| (0.125..1e18).contains(it))
    });
    bandwidth.ok_or("give a rate above 0 with its unit, such as 200mbit, 100Gb/s or 12.5GB/s")
}

/// A time with four digits, in the unit that suits it.
pub fn time_text(seconds: f64) -> String {
    let (scale, unit) = [(1.0, "s"), (1e3, "ms")]
        .into_iter()
        .find(|it| seconds * it.0 >= 1.0)
        .unwrap_or((1e6, "us"));
    format!("{} {unit}", rounded(seconds * scale))
}

/// A size with four digits, such as the `21.33 MiB` of a third of 64 MiB.
pub fn size_text(bytes: usize) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    format!("{} {unit}", rounded(bytes as f64 / (1_u64 << (10 * power)) as f64))
}

/// A number to four significant digits, or to a whole one if that has more.
pub fn rounded(value: f64) -> String {
    let decimals = (3.0 - value.log10().floor()).clamp(0.0, 12.0);
    let scale = 10_f64.powf(decimals);
    ((value * scale).round() / scale).to_string()
}

pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_are_read_as_people_type_them() {
        for text in ["2us", " 2 µs", "2μs", "2000ns", ".002ms", "2e-6s", "2 USEC"] {
            assert_eq!(parse_latency(text), Ok(Duration::from_micros(2)), "{text}");
        }
        assert_eq!(parse_latency("0"), Ok(Duration::ZERO));
        for text in ["", "2", "-2us", "us", "NaNs", "1e99s", "2 parsecs", "1,5ms"] {
            assert!(parse_latency(text).is_err(), "{text}");
        }
    }

    #[test]
    fn bandwidths_are_read_as_people_type_them() {
        let bits = ["100Gbit", "100 Gb/s", "100gbps", "100G", "100GBit/s", "1e5mbit", "0.1Tbps"];
        for text in bits.into_iter().chain(["12.5GB/s", "12500 MBps", "12.5 gbytes/sec"]) {
            assert_eq!(parse_bandwidth(text), Ok(12.5e9), "{text}");
        }
        assert_eq!(parse_bandwidth("1MiB/s"), Ok(1_048_576.0));
        assert_eq!(parse_bandwidth("800bit"), Ok(100.0));
        for text in ["", "100", "0Gbit", "-1Gbit", "fast", "1e999Gbit", "100µbit", "100 GHz"] {
            assert!(parse_bandwidth(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_and_sizes_are_shown_in_the_unit_that_suits_them() {
        let texts = [0.0, 8e-7, 0.005_432_19, 351_844.2].map(time_text);
        assert_eq!(texts, ["0 us", "0.8 us", "5.432 ms", "351844 s"]);
        let texts = [0, 1023, 1024, (64 << 20) / 3, usize::MAX].map(size_text);
        assert_eq!(texts, ["0 B", "1023 B", "1 KiB", "21.33 MiB", "16 EiB"]);
    }
}
