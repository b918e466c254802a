//! The provider's side of TCP and Dubbo. Calls on one link run side by side.

use std::io;

use bytes::BytesMut;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::server::{Link, Phase};
use crate::demo::call::split_message;
use crate::demo::wire::{Stream, Wire, split_frame};
use crate::demo::{Call, Reply};
use crate::proxy::dubbo::codec::{self, Event, Header, Invocation, Serialization, status};

/// After a half-close it finishes the calls that it has, then closes.
pub(super) async fn serve_tcp(link: &Link, stream: impl Stream) -> io::Result<()> {
    let mut wire = Wire::new(stream);
    let mut running = FuturesUnordered::new();
    loop {
        while let Some(message) = split_message(&mut wire.input)? {
            let call = Call::parse(&message).ok_or_else(|| io::Error::other("not a call"))?;
            running.push(link.begin(call).work());
        }
        tokio::select! {
            biased;
            Some(reply) = running.next() => reply.encode(&mut wire.output),
            open = wire.exchange() => if !open? { break },
        }
    }
    wire.flush().await?;
    while let Some(reply) = running.next().await {
        reply.encode(&mut wire.output);
        wire.flush().await?;
    }
    wire.shutdown().await
}

pub(super) async fn serve_dubbo(link: &Link, stream: impl Stream) -> io::Result<()> {
    let mut wire = Wire::new(stream);
    let mut running = FuturesUnordered::new();
    let mut phase = link.phase.clone();
    loop {
        while let Some((header, body)) = split_frame(&mut wire.input)? {
            if header.is_event() {
                if header.is_request() && header.is_two_way() {
                    wire.send(&codec::heartbeat_reply(&header, &body));
                }
            } else if let Some(call) = call_in(header, &body) {
                let begun = link.begin(call);
                if call.delay.is_zero() {
                    answer(header, begun.finish(), &mut wire.output);
                } else {
                    running.push(async move { (header, begun.work().await) });
                }
            } else {
                let (id, serialization) = (header.id, header.serialization());
                let cause = "not a sample call";
                wire.send(&codec::error_reply(
                    id,
                    serialization,
                    status::BAD_REQUEST,
                    cause,
                ));
            }
        }
        tokio::select! {
            biased;
            Some((header, reply)) = running.next() => answer(header, reply, &mut wire.output),
            open = wire.exchange() => if !open? { return Ok(()) },
            // A kill says nothing.
            Ok(()) = phase.changed() => if *phase.borrow() == Phase::Stopping {
                wire.send(&codec::event_frame(Event::ReadOnly, Serialization::HESSIAN2, 0));
            }
        }
    }
}

fn call_in(header: Header, body: &[u8]) -> Option<Call> {
    let invocation = Invocation::parse(header.serialization(), body).ok()?;
    Call::parse(invocation.string_argument().ok()?.as_bytes())
}

fn answer(request: Header, reply: Reply, output: &mut BytesMut) {
    if request.is_two_way() {
        let frame = codec::string_reply(request.id, request.serialization(), &reply.message());
        output.extend_from_slice(&frame);
    }
}
