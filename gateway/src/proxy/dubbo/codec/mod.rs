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

pub use cursor::{DecodeError, MAX_DEPTH};
pub use event::{Event, event_frame, heartbeat_reply};
pub use header::{BadMagic, HEADER_LEN, Header, MAX_PAYLOAD, Serialization, status};
pub use reply::{error_message, error_reply, never_ran, reply_string, string_reply};
pub use request::{Call, Invocation, has_callback, request_frame};
