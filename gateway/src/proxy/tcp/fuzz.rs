//! The fuzz target for WebSocket framing.

use super::websocket::{Frames, Parting, Toward};
use crate::fuzz::{Target, split};

/// The close frame's place must not depend on how the bytes arrive.
pub(crate) const WEBSOCKET: Target = Target {
    name: "websocket",
    run: |input| {
        let (step, input) = split(input);
        let (asked, bytes) = split(input);
        let (before, after) = bytes.split_at(asked.min(bytes.len()));
        for parting in [Parting::AtClose, Parting::AtBoundary] {
            let place = |step| {
                let mut frames = Frames::default();
                assert!(
                    before
                        .chunks(step)
                        .all(|read| frames.pass(read) == read.len())
                );
                frames.part(parting, 1012);
                (
                    after
                        .chunks(step)
                        .map(|read| frames.pass(read))
                        .sum::<usize>(),
                    frames.take_close(Toward::Client),
                )
            };
            assert_eq!(place(step), place(usize::MAX));
        }
    },
    seeds: || {
        vec![
            b"\x02\x03\x81\x03abc\x82\xfe\x00\x01maskx\x82\x7f\0\0\0\0\0\0\0\x01x\x88\x02\x03\xe8"
                .into(),
        ]
    },
};
