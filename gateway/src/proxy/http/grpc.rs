//! The little that the proxy must know of gRPC and of Dubbo's Triple.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub(super) const CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
pub(super) static STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(super) static MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub(super) static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// A flag byte and a length stand before each message.
pub(super) const PREFIX: usize = 5;

#[derive(Clone, Copy)]
pub(super) enum Code {
    Cancelled = 1,
    DeadlineExceeded = 4,
    ResourceExhausted = 8,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

/// gRPC-Web is not: it needs no HTTP/2.
pub(super) fn is_content_type(value: &HeaderValue) -> bool {
    let rest = value.as_bytes().strip_prefix(b"application/grpc");
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

pub(super) fn trailers(code: Code, message: &str) -> HeaderMap {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let message = HeaderValue::try_from(utf8_percent_encode(message, ESCAPED).to_string());
    let mut trailers = HeaderMap::new();
    trailers.insert(&STATUS, (code as u16).into());
    trailers.extend(message.ok().map(|message| (MESSAGE.clone(), message)));
    trailers
}

/// Whether a Triple provider answered that it has not exported the service, and so ran nothing.
pub(super) fn is_unexported(head: &HeaderMap) -> bool {
    let says = |message: &HeaderValue| {
        let message = percent_encoding::percent_decode(message.as_bytes()).decode_utf8_lossy();
        ["Invoker for gRPC not found", "Invoker not found"]
            .iter()
            .any(|text| message.starts_with(text))
    };
    head.get(&STATUS).is_some_and(|status| status == "12") && head.get(&MESSAGE).is_some_and(says)
}

pub(super) fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let count = super::head::parse_number(digits).filter(|_| digits.len() <= 8)?;
    Some(match unit {
        b'H' => Duration::from_hours(count),
        b'M' => Duration::from_mins(count),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

/// `None` for a time of more than eight digits, which a short wait has not changed.
pub(super) fn format_timeout(left: Duration) -> Option<HeaderValue> {
    let millis = left.as_millis().max(1);
    HeaderValue::try_from(format!("{millis}m"))
        .ok()
        .filter(|_| millis < 100_000_000)
}

/// Follows a stream of messages, to know when it is between two.
#[derive(Default)]
pub(super) struct Messages {
    prefix_seen: usize,
    length: u32,
}

impl Messages {
    pub(super) fn is_between(&self) -> bool {
        self.prefix_seen == 0
    }

    pub(super) fn pass(&mut self, mut bytes: &[u8]) {
        while let [byte, rest @ ..] = bytes {
            if self.prefix_seen < PREFIX {
                // The flag is shifted out by the four bytes of the length.
                self.length = self.length << 8 | u32::from(*byte);
                self.prefix_seen += 1;
                bytes = rest;
            } else {
                let passed = bytes.len().min(self.length as usize);
                self.length -= passed as u32;
                bytes = &bytes[passed..];
            }
            if self.prefix_seen == PREFIX && self.length == 0 {
                self.prefix_seen = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_boundaries_are_found_wherever_the_stream_is_split() {
        let stream = b"\x01\0\0\0\x03abc\0\0\0\0\0\0\0\0\0\x01z";
        for split in 0..=stream.len() {
            let mut messages = Messages::default();
            messages.pass(&stream[..split]);
            assert_eq!(
                messages.is_between(),
                [0, 8, 13, 19].contains(&split),
                "at {split}"
            );
            messages.pass(&stream[split..]);
            assert!(messages.is_between());
        }
    }

    #[test]
    fn a_timeout_has_at_most_eight_digits_and_a_unit() {
        let parse = |text| parse_timeout(&HeaderValue::from_static(text));
        assert_eq!(parse("250m"), Some(Duration::from_millis(250)));
        assert_eq!(parse("99999999H"), Some(Duration::from_hours(99_999_999)));
        for bad in ["", "m", "5", "-1S", "+1S", "100000000n", "1s"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
