//! Replies: what they say, and what they prove.

use std::borrow::Cow;

use super::header::{Header, Serialization, status};
use super::value::{Reader, Value, frame};

/// An error's text is cut here, so that a reply stays far below any payload limit.
const MAX_MESSAGE: usize = 64 << 10;

const VALUE: u8 = 1;
const VALUE_WITH_ATTACHMENTS: u8 = 4;

/// Encodes a failure, which a consumer raises as an `RpcException` with this message.
pub fn error_reply(id: u64, serialization: Serialization, status: u8, message: &str) -> Vec<u8> {
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE)];
    frame(0, serialization, status, id, &[Value::String(message)])
}

/// The text of a failure. A provider writes it in its own favourite serialization, which need not
/// be the call's.
pub fn error_message(header: &Header, body: &[u8]) -> Option<String> {
    if header.is_request() || header.status == status::OK {
        return None;
    }
    let mut body = Reader::new(header.serialization(), body).ok()?;
    body.string().ok()?.map(Cow::into_owned)
}

/// Whether this reply proves that the provider never invoked the service, so that the call may be
/// sent elsewhere.
pub fn never_ran(header: &Header, body: &[u8]) -> bool {
    match header.status {
        _ if header.is_request() => false,
        // Refused before dispatch; or not decoded, as when the service is not exported yet.
        status::THREADPOOL_EXHAUSTED | status::BAD_REQUEST => true,
        // Only the start counts: further on, the text may quote a call that the service made.
        status::SERVICE_ERROR => error_message(header, body).is_some_and(|message| {
            ["org.apache", "com.alibaba"].iter().any(|package| {
                message.strip_prefix(package).is_some_and(|rest| {
                    rest.starts_with(
                        ".dubbo.remoting.RemotingException: Not found exported service",
                    )
                })
            })
        }),
        _ => false,
    }
}

/// Encodes the reply of a method that returns a string.
pub fn string_reply(id: u64, serialization: Serialization, value: &str) -> Vec<u8> {
    let values = [Value::Flag(VALUE), Value::String(value)];
    frame(0, serialization, status::OK, id, &values)
}

/// The string that a call returned; `None` for a failure, an exception or any other value.
pub fn reply_string<'a>(header: &Header, body: &'a [u8]) -> Option<Cow<'a, str>> {
    if header.is_request() || header.is_event() || header.status != status::OK {
        return None;
    }
    let mut body = Reader::new(header.serialization(), body).ok()?;
    match u8::try_from(body.flag().ok()?) {
        Ok(VALUE | VALUE_WITH_ATTACHMENTS) => body.string().ok()?,
        _ => None,
    }
}
