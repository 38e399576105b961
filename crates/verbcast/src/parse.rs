//! The values of settings, as people type them.

use std::net::{IpAddr, SocketAddr};
use std::num::{IntErrorKind, ParseIntError};
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Fabric};

/// Parses a number of bytes such as `4096`, `64KiB`, `4k` or `1.5 MB`. All units are powers of 1,024.
pub fn parse_size(text: &str) -> Result<usize, Error> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    size.and_then(|size| size.try_into().ok()).ok_or_else(|| {
        Error::Invalid(format!("{text:?} is not a size such as 4096, 64KiB or 1.5MiB"))
    })
}

/// Parses a number of seconds such as `10` or `0.5`, or a time with its unit, from `ns` to `h`.
pub fn parse_seconds(text: &str) -> Result<Duration, Error> {
    let whole = text.trim();
    let number = whole.trim_end_matches(char::is_alphabetic);
    let unit_s = match whole[number.len()..].to_lowercase().as_str() {
        "ns" | "nsec" => Some(1e-9),
        // The micro sign, and the Greek letter.
        "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => Some(1e-6),
        "ms" | "msec" => Some(1e-3),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    };
    let seconds = unit_s.and_then(|unit_s| Some(unit_s * number.trim().parse::<f64>().ok()?));
    seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or_else(|| {
        Error::Invalid(format!(
            "{text:?} is not a number of seconds, or a time such as 500ms or 2min"
        ))
    })
}

/// Parses where to [listen](crate::NodeBuilder::listen): an IP address, with or without a port.
pub fn parse_listen(text: &str) -> Result<SocketAddr, Error> {
    let ip = |_| text.trim().trim_matches(['[', ']']).parse().map(|ip: IpAddr| (ip, 0).into());
    text.trim().parse().or_else(ip).map_err(|_| {
        Error::Invalid(format!(
            "{text:?} is not an IP address such as 192.0.2.1 or [2001:db8::1]:7400"
        ))
    })
}

pub(crate) fn parse_whole<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: ParseIntError| match error.kind() {
        IntErrorKind::PosOverflow => format!("{text} is too large"),
        _ => format!("{text:?} is not a whole number such as 0 or 1"),
    })
}

pub(crate) fn parse_fabric(text: &str) -> Result<Option<Fabric>, String> {
    match text.parse() {
        Ok(fabric) => Ok(Some(fabric)),
        Err(_) if text.eq_ignore_ascii_case("auto") => Ok(None),
        Err(error) => Err(format!("{error}, or auto")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        for text in ["4096", "4k", "4K", "4KB", "4KiB", " 4 KiB ", "4kib", "4_096", "4096B"] {
            assert_eq!(parse_size(text), Ok(4096), "{text}");
        }
        assert_eq!(parse_size("1.5m"), Ok(3 << 19));
        for text in ["", "-1", "4 bits", "k", "99999999999G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_may_have_a_unit_and_are_never_negative() {
        for text in
            ["90", " 90 s", "90sec", "90 Seconds", "90000ms", "9e7us", "1.5m", "1.5 min", ".025h"]
        {
            assert_eq!(parse_seconds(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "s", "-1", "nan", "inf", "1e99", "5 days", "1,5", "1m30s"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_address_to_listen_on_needs_no_port() {
        let parsed = ["192.0.2.1", " 192.0.2.1:7", "::1", "[::1]", "[::1]:7"]
            .map(|text| parse_listen(text).unwrap().to_string());
        assert_eq!(parsed, ["192.0.2.1:0", "192.0.2.1:7", "[::1]:0", "[::1]:0", "[::1]:7"]);
    }
}
