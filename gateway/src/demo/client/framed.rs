//! The client's side of TCP and Dubbo.

use std::io;

use rustc_hash::FxHashMap;

use super::{Notices, Received, Target, whole_reply};
use crate::demo::Call;
use crate::demo::call::split_message;
use crate::demo::wire::{Stream, Wire, split_frame};
use crate::proxy::dubbo::codec::{self, Event, Header, Serialization};

pub(super) struct Tcp {
    wire: Wire<Box<dyn Stream>>,
    /// Request numbers by call id, since the wire carries only the latter.
    numbers: FxHashMap<u64, u64>,
}

impl Tcp {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            wire: Wire::new(stream),
            numbers: FxHashMap::default(),
        }
    }

    pub(super) fn send(&mut self, number: u64, call: Call) -> bool {
        self.numbers.insert(call.id, number);
        self.wire.send(call.message().as_bytes());
        true
    }

    pub(super) async fn receive(&mut self) -> io::Result<Received> {
        loop {
            if let Some(message) = split_message(&mut self.wire.input)? {
                let reply = whole_reply(&message).map_err(io::Error::other)?;
                let number = (self.numbers.remove(&reply.id))
                    .ok_or_else(|| io::Error::other(format!("a reply to no call: {reply}")))?;
                return Ok(Received::Answer(number, Ok(reply)));
            }
            if !self.wire.exchange().await? {
                return Ok(Received::End);
            }
        }
    }
}

pub(super) struct Dubbo {
    wire: Wire<Box<dyn Stream>>,
    service: String,
}

impl Dubbo {
    pub(super) fn new(stream: Box<dyn Stream>, target: &Target) -> Self {
        Self {
            wire: Wire::new(stream),
            service: target.service.clone(),
        }
    }

    pub(super) fn send(&mut self, number: u64, call: Call) -> bool {
        let call = codec::Call {
            service: &self.service,
            version: "0.0.0",
            group: None,
            method: "call",
            argument: &call.message(),
            two_way: true,
        };
        let frame = codec::request_frame(number, Serialization::HESSIAN2, &call);
        self.wire.send(&frame);
        true
    }

    pub(super) async fn receive(&mut self, notices: &mut Notices) -> io::Result<Received> {
        loop {
            while let Some((header, body)) = split_frame(&mut self.wire.input)? {
                if !header.is_event() {
                    return Ok(answer(header, &body));
                }
                match Event::parse(&header, &body) {
                    Event::ReadOnly => notices.read_only += 1,
                    Event::Writeable => notices.writeable += 1,
                    _ if header.is_request() && header.is_two_way() => {
                        self.wire.send(&codec::heartbeat_reply(&header, &body));
                        continue;
                    }
                    _ => continue,
                }
                return Ok(Received::Notice);
            }
            if !self.wire.exchange().await? {
                return Ok(Received::End);
            }
        }
    }
}

fn answer(header: Header, body: &[u8]) -> Received {
    let result = match codec::reply_string(&header, body) {
        Some(message) => whole_reply(message.as_bytes()),
        None => {
            let message = codec::error_message(&header, body).unwrap_or_default();
            Err(format!("status {}: {message}", header.status))
        }
    };
    Received::Answer(header.id, result)
}
