//! Cuts a byte stream into frames.

use std::{
    io::{self, ErrorKind},
    mem,
    ops::Deref,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::codec::{HEADER_LEN, Header};
use crate::proxy::stream::{SCRATCH, Stream};

/// A frame that has this much, and lacks as much, is read in place rather than through the scratch buffer.
const LARGE: usize = 32 << 10;
/// A declared length beyond this is garbage, and not worth skipping.
const LONGEST_SKIPPED: u32 = 1 << 30;

/// Holds only the frame that is partly read, in a buffer that grows as its bytes arrive.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Inbox {
    #[serde(with = "serde_bytes")]
    partial: Vec<u8>,
    /// What is left of a refused frame.
    skipping: usize,
}

/// Takes a link's frames.
pub(super) trait Reader {
    /// Whether a frame may be kept, asked again whenever it needs `more` bytes of buffer.
    /// A refused frame is skipped, so this is the time to answer it.
    fn admit(&mut self, header: Header, more: usize) -> bool;

    fn frame(&mut self, header: Header, body: Body<'_>);
}

pub(super) enum Body<'a> {
    Borrowed(&'a [u8]),
    Owned(Bytes),
}

impl Body<'_> {
    pub(super) fn into_owned(self) -> Bytes {
        match self {
            Self::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Self::Owned(bytes) => bytes,
        }
    }
}

impl Deref for Body<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl Inbox {
    /// Reads once. The end of the stream is an error.
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut Stream,
        reader: &mut impl Reader,
    ) -> Poll<io::Result<()>> {
        let read = match self.partial_header()? {
            Some(header)
                if self.missing(header).min(self.partial.len()) >= LARGE
                    && self.make_room(header, LARGE, reader) =>
            {
                let missing = self.missing(header);
                let read = ready!(
                    pin!(stream.read_buf(&mut (&mut self.partial).limit(missing))).poll(cx)
                )?;
                self.finish(header, reader);
                read
            }
            _ => ready!(SCRATCH.with_borrow_mut(|scratch| {
                let mut buffer = ReadBuf::new(scratch);
                ready!(Pin::new(stream).poll_read(cx, &mut buffer))?;
                Poll::Ready(
                    self.feed(buffer.filled(), reader)
                        .map(|()| buffer.filled().len()),
                )
            }))?,
        };
        Poll::Ready(if read == 0 {
            Err(ErrorKind::UnexpectedEof.into())
        } else {
            Ok(())
        })
    }

    pub(super) fn feed(&mut self, mut bytes: &[u8], reader: &mut impl Reader) -> io::Result<()> {
        while !bytes.is_empty() {
            let used = if self.skipping > 0 {
                let skipped = self.skipping.min(bytes.len());
                self.skipping -= skipped;
                skipped
            } else if let Some(whole) = self.whole_frame(bytes, reader)? {
                whole
            } else {
                self.extend(bytes, reader)?
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    pub(super) fn is_between_frames(&self) -> bool {
        self.partial.is_empty() && self.skipping == 0
    }

    pub(super) fn buffered(&self) -> usize {
        self.partial.capacity()
    }

    /// The common case: a frame that can be passed on from where it lies.
    fn whole_frame(&self, bytes: &[u8], reader: &mut impl Reader) -> io::Result<Option<usize>> {
        let Some((head, rest)) = bytes
            .split_first_chunk()
            .filter(|_| self.partial.is_empty())
        else {
            return Ok(None);
        };
        let header = parse(head)?;
        let Some(body) = rest.get(..header.len as usize) else {
            return Ok(None);
        };
        if reader.admit(header, body.len()) {
            reader.frame(header, Body::Borrowed(body));
        }
        Ok(Some(HEADER_LEN + body.len()))
    }

    /// Adds to the partial frame, and returns how many bytes that took.
    fn extend(&mut self, bytes: &[u8], reader: &mut impl Reader) -> io::Result<usize> {
        let known = self.partial_header()?;
        let used = known
            .map_or_else(
                || HEADER_LEN - self.partial.len(),
                |header| self.missing(header),
            )
            .min(bytes.len());
        if known.is_some_and(|header| !self.make_room(header, used, reader)) {
            return Ok(0);
        }
        self.partial.extend_from_slice(&bytes[..used]);
        if let Some(header) = self.partial_header()?
            && (known.is_some() || self.make_room(header, 0, reader))
        {
            self.finish(header, reader);
        }
        Ok(used)
    }

    /// Starts skipping the frame if the reader refuses it.
    fn make_room(&mut self, header: Header, wanted: usize, reader: &mut impl Reader) -> bool {
        if wanted > 0 && self.partial.capacity() - self.partial.len() >= wanted {
            return true;
        }
        // Growing fourfold keeps the copying small, and the buffer in proportion to what has arrived.
        let more = ((self.partial.len() + wanted) * 3).min(self.missing(header));
        let admitted = reader.admit(header, more);
        if admitted {
            self.partial.reserve_exact(more);
        } else {
            (self.skipping, self.partial) = (self.missing(header), Vec::new());
        }
        admitted
    }

    fn finish(&mut self, header: Header, reader: &mut impl Reader) {
        if self.missing(header) == 0 {
            reader.frame(
                header,
                Body::Owned(Bytes::from(mem::take(&mut self.partial)).slice(HEADER_LEN..)),
            );
        }
    }

    fn partial_header(&self) -> io::Result<Option<Header>> {
        self.partial.first_chunk().map(parse).transpose()
    }

    fn missing(&self, header: Header) -> usize {
        (HEADER_LEN + header.len as usize).saturating_sub(self.partial.len())
    }
}

fn parse(head: &[u8; HEADER_LEN]) -> io::Result<Header> {
    match Header::parse(head) {
        Ok(header) if header.len <= LONGEST_SKIPPED => Ok(header),
        Ok(header) => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("a frame claims {} bytes", header.len),
        )),
        Err(error) => Err(io::Error::new(ErrorKind::InvalidData, error)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const LIMIT: u32 = 200;

    /// Each frame's id, with its body unless it was refused.
    #[derive(Default)]
    struct Seen(Vec<(u64, Option<Vec<u8>>)>);

    impl Reader for Seen {
        fn admit(&mut self, header: Header, _: usize) -> bool {
            self.0
                .extend((header.len > LIMIT).then_some((header.id, None)));
            header.len <= LIMIT
        }

        fn frame(&mut self, header: Header, body: Body<'_>) {
            self.0.push((header.id, Some(body.to_vec())));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_any_splitting(bodies in vec(vec(any::<u8>(), 0..300), 0..8), step in 1..400usize) {
            let (mut wire, mut expected) = (Vec::new(), Vec::new());
            for (id, body) in (0..).zip(bodies) {
                let len = body.len() as u32;
                wire.extend(Header { flags: 0xc2, status: 0, id, len }.to_bytes().iter().chain(&body));
                expected.push((id, (len <= LIMIT).then_some(body)));
            }
            let (mut inbox, mut seen) = (Inbox::default(), Seen::default());
            wire.chunks(step).try_for_each(|chunk| inbox.feed(chunk, &mut seen)).unwrap();
            prop_assert_eq!(seen.0, expected);
            prop_assert!(inbox.is_between_frames() && inbox.buffered() == 0);
        }
    }

    #[test]
    fn a_declared_length_allocates_nothing() {
        struct Generous;
        impl Reader for Generous {
            fn admit(&mut self, _: Header, _: usize) -> bool {
                true
            }
            fn frame(&mut self, _: Header, _: Body<'_>) {}
        }
        let mut inbox = Inbox::default();
        inbox
            .feed(
                &Header {
                    flags: 0xc2,
                    status: 0,
                    id: 1,
                    len: 8 << 20,
                }
                .to_bytes(),
                &mut Generous,
            )
            .unwrap();
        assert!(inbox.buffered() < 100);
    }
}
