//! Dubbo's wire format, apart from any I/O.
//!
//! A frame is a 16-byte [`Header`] and a body. The proxy passes bodies through, and decodes only
//! what a route or a resend needs, in the two serializations that Dubbo ships by default:
//! hessian2 and fastjson2. No input causes a panic, and decoding takes time linear in the body.

mod cursor;
mod event;
mod fastjson2;
mod header;
mod hessian2;
mod reply;
mod request;
#[cfg(test)]
mod tests;
mod value;

pub use cursor::DecodeError;
pub use event::{Event, event_frame, heartbeat_reply};
pub use header::{BadMagic, HEADER_LEN, Header, MAX_PAYLOAD, Serialization, status};
pub use reply::{error_message, error_reply, never_ran, reply_string, string_reply};
pub use request::{Call, Invocation, has_callback, request_frame};

/// Every frame captured from Java, with its name.
#[cfg(any(test, feature = "fuzz"))]
pub(super) fn captures() -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    include_str!("captured.txt").lines().skip(1).map(|line| {
        let (name, hex) = line.rsplit_once(' ').unwrap();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        (name, (0..hex.len()).step_by(2).map(byte).collect())
    })
}
