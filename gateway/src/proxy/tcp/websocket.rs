//! Follows a WebSocket's frames in one direction, so that a close frame can go between two of them.

use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

const FINAL: u8 = 0x80;
const OPCODE: u8 = 0x0f;
const CLOSE: u8 = 0x08;
const MASKED: u8 = 0x80;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Frames {
    /// As much of the current frame's header as has passed.
    header: Vec<u8>,
    payload_left: u64,
    has_passed_close: bool,
    parting: Parting,
    code: u16,
    /// When [`Parting::Done`] was first noticed.
    #[serde(skip)]
    parted_at: Option<Instant>,
}

/// How near the gateway's own close frame is.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(super) enum Parting {
    #[default]
    No,
    /// It takes the place of the sender's.
    AtClose,
    AtBoundary,
    /// Nothing more passes.
    Done,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Toward {
    Client,
    Backend,
}

impl Frames {
    /// How many of these bytes come before the place for the close frame.
    pub(super) fn pass(&mut self, bytes: &[u8]) -> usize {
        let mut passed = 0;
        while let Some(&byte) = bytes.get(passed) {
            if self.is_between() && byte & OPCODE == CLOSE && self.parting == Parting::AtClose {
                self.parting = Parting::AtBoundary;
            }
            if self.is_between() && self.parting >= Parting::AtBoundary {
                break;
            }
            if self.payload_left > 0 {
                let skipped = self.payload_left.min((bytes.len() - passed) as u64);
                self.payload_left -= skipped;
                passed += skipped as usize;
                continue;
            }
            self.header.push(byte);
            passed += 1;
            if let Some(length) = payload_length(&self.header) {
                self.has_passed_close |= self.header[0] & OPCODE == CLOSE;
                self.payload_left = length;
                self.header.clear();
            }
        }
        passed
    }

    /// Brings the close frame nearer, and says whether that changed anything.
    pub(super) fn part(&mut self, parting: Parting, code: u16) -> bool {
        let is_nearer = parting > self.parting;
        if is_nearer {
            (self.parting, self.code) = (parting, code);
        }
        is_nearer
    }

    /// The close frame, if its place has been reached. It is empty if the sender's own has passed.
    pub(super) fn take_close(&mut self, toward: Toward) -> Option<Bytes> {
        if self.parting != Parting::AtBoundary || !self.is_between() {
            return None;
        }
        self.parting = Parting::Done;
        let [high, low] = self.code.to_be_bytes();
        let [a, b, c, d] = fastrand::u32(..).to_be_bytes();
        Some(match toward {
            _ if self.has_passed_close => Bytes::new(),
            Toward::Client => vec![FINAL | CLOSE, 2, high, low].into(),
            Toward::Backend => {
                vec![FINAL | CLOSE, MASKED | 2, a, b, c, d, high ^ a, low ^ b].into()
            }
        })
    }

    pub(super) fn is_parting(&self) -> bool {
        self.parting != Parting::No
    }

    pub(super) fn parted_at(&mut self) -> Option<Instant> {
        (self.parting == Parting::Done).then(|| *self.parted_at.get_or_insert_with(Instant::now))
    }

    fn is_between(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0
    }
}

/// `None` until the header is whole.
fn payload_length(header: &[u8]) -> Option<u64> {
    let [_, second, rest @ ..] = header else {
        return None;
    };
    let mask = if second & MASKED == 0 { 0 } else { 4 };
    let (length, rest) = match second & !MASKED {
        126 => rest
            .split_first_chunk()
            .map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))?,
        127 => rest
            .split_first_chunk()
            .map(|(length, rest)| (u64::from_be_bytes(*length), rest))?,
        short => (short.into(), rest),
    };
    (rest.len() == mask).then_some(length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(length: usize, masked: bool) -> Vec<u8> {
        let flag = if masked { MASKED } else { 0 };
        let mut frame = match length {
            ..126 => vec![0x82, flag | length as u8],
            126..65_536 => [&[0x82, flag | 126][..], &(length as u16).to_be_bytes()].concat(),
            _ => [&[0x82, flag | 127][..], &(length as u64).to_be_bytes()].concat(),
        };
        frame.resize(frame.len() + length + if masked { 4 } else { 0 }, CLOSE);
        frame
    }

    proptest! {
        #[test]
        fn the_close_frame_goes_at_the_next_boundary(
            shapes in prop::collection::vec((prop::sample::select(&[0, 1, 125, 126, 65_535, 65_536][..]), any::<bool>()), 1..5),
            asked in any::<prop::sample::Index>(),
        ) {
            let frames: Vec<_> = shapes.into_iter().map(|(length, masked)| frame(length, masked)).collect();
            let stream = frames.concat();
            let asked = asked.index(stream.len());
            let mut boundaries = (0..=frames.len()).map(|count| frames[..count].iter().map(Vec::len).sum());
            let mut follower = Frames::default();
            prop_assert_eq!(follower.pass(&stream[..asked]), asked);
            follower.part(Parting::AtBoundary, 1012);
            prop_assert_eq!(Some(asked + follower.pass(&stream[asked..])), boundaries.find(|at| *at >= asked));
            prop_assert_eq!(follower.take_close(Toward::Client).unwrap(), &b"\x88\x02\x03\xf4"[..]);
            prop_assert_eq!(follower.pass(&stream), 0);
        }

        #[test]
        fn garbage_passes_unchanged(bytes in any::<Vec<u8>>()) {
            prop_assert_eq!(Frames::default().pass(&bytes), bytes.len());
        }
    }
}
