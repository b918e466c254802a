//! Fuzz targets for Dubbo's frames, and for the hessian2 and JSONB inside them.

use super::{
    codec::{
        Event, HEADER_LEN, Header, Invocation, Serialization, error_message, error_reply,
        has_callback, heartbeat_reply, never_ran,
    },
    inbox::{Body, Inbox, Reader},
};
use crate::fuzz::{Target, split};

/// The frames found must not depend on how the bytes arrive.
pub(crate) const FRAMES: Target = Target {
    name: "dubbo-frames",
    run: |input| {
        let (step, bytes) = split(input);
        assert_eq!(Frames::read(bytes, step), Frames::read(bytes, usize::MAX));
    },
    seeds: || {
        captured()
            .map(|frame| [&[7][..], &frame, &frame].concat())
            .collect()
    },
};

pub(crate) const BODIES: Target = Target {
    name: "dubbo-bodies",
    run: |body| {
        for serialization in [Serialization::HESSIAN2, Serialization::FASTJSON2] {
            if let Ok(invocation) = Invocation::parse(serialization, body) {
                _ = (invocation.group(), invocation.string_argument());
            }
            decode(
                Header {
                    flags: serialization.0,
                    status: 70,
                    id: 0,
                    len: body.len() as u32,
                },
                body,
            );
        }
    },
    seeds: || {
        captured()
            .map(|frame| frame[HEADER_LEN..].to_vec())
            .collect()
    },
};

#[derive(Debug, Default, PartialEq)]
struct Frames(Vec<(Header, Option<Vec<u8>>)>);

impl Frames {
    fn read(bytes: &[u8], step: usize) -> (bool, Self) {
        let (mut inbox, mut frames) = (Inbox::default(), Self::default());
        (
            bytes
                .chunks(step)
                .all(|read| inbox.feed(read, &mut frames).is_ok()),
            frames,
        )
    }
}

impl Reader for Frames {
    fn admit(&mut self, header: Header, _: usize) -> bool {
        let fits = header.len <= 1000;
        self.0.extend((!fits).then_some((header, None)));
        fits
    }

    fn frame(&mut self, header: Header, body: Body<'_>) {
        decode(header, &body);
        self.0.push((header, Some(body.to_vec())));
    }
}

/// Everything that the proxy may do with a frame besides routing it.
fn decode(header: Header, body: &[u8]) {
    _ = (
        Event::parse(&header, body),
        heartbeat_reply(&header, body),
        never_ran(&header, body),
        has_callback(body),
    );
    if let Some(message) = error_message(&header, body) {
        error_reply(header.id, header.serialization(), header.status, &message);
    }
}

fn captured() -> impl Iterator<Item = Vec<u8>> {
    super::codec::captures().map(|(_, frame)| frame)
}
