//! Frames about the link itself: heartbeats and the read-only notice.

use super::header::{EVENT, Header, REQUEST, Serialization, TWO_WAY, status};
use super::value::{Reader, Value, frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A heartbeat, or the reply to one.
    Heartbeat,
    /// "Send me no new calls."
    ReadOnly,
    /// Takes back [`Event::ReadOnly`]. Consumers understand it since Dubbo 3.2.1.
    Writeable,
    /// An event that Dubbo ignores, or no event.
    Other,
}

impl Event {
    pub fn parse(header: &Header, body: &[u8]) -> Self {
        if !header.is_event() {
            return Self::Other;
        }
        // In any serialization, heartbeats are the only events that are answered.
        if header.is_two_way() || !header.is_request() {
            return Self::Heartbeat;
        }
        let letter = match Reader::new(header.serialization(), body).map(|mut body| body.string()) {
            Ok(Ok(None)) => return Self::Heartbeat,
            Ok(Ok(Some(text))) if text.len() == 1 => text.bytes().next(),
            Ok(_) => None,
            // A notice is a string of one letter, which other serializations put after their tags.
            Err(_) => body.iter().copied().rfind(u8::is_ascii_alphabetic),
        };
        match letter {
            Some(b'R') => Self::ReadOnly,
            Some(b'W') => Self::Writeable,
            _ => Self::Other,
        }
    }
}

/// Encodes an event. Only a heartbeat asks for a reply.
pub fn event_frame(event: Event, serialization: Serialization, id: u64) -> Vec<u8> {
    let (two_way, value) = match event {
        Event::Heartbeat => (TWO_WAY, Value::Null),
        Event::ReadOnly => (0, Value::String("R")),
        Event::Writeable => (0, Value::String("W")),
        Event::Other => (0, Value::String("")),
    };
    frame(REQUEST | EVENT | two_way, serialization, 0, id, &[value])
}

/// Answers a heartbeat with its own body, which is right in every serialization.
pub fn heartbeat_reply(heartbeat: &Header, body: &[u8]) -> Vec<u8> {
    let header = Header {
        flags: EVENT | heartbeat.serialization().0,
        status: status::OK,
        id: heartbeat.id,
        len: u32::try_from(body.len()).unwrap_or(u32::MAX),
    };
    [&header.to_bytes(), body].concat()
}
