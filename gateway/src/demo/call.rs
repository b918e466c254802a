//! What the sample clients and providers say to each other, whatever protocol carries it.
//!
//! A call reads `id=7&delay_ms=20&size=100&padding=0` and its reply
//! `id=7&provider=20881&padding=100`. As a message, each is one line followed by `padding` dots.

use std::fmt::{self, Write};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{BufMut, BytesMut};

const MAX_LINE: usize = 256;
const MAX_PADDING: u64 = 1 << 30;

/// A protocol that the sample peers speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Protocol {
    /// Bare messages.
    Tcp,
    /// The call is the query string, on any path; the reply is the body.
    Http1,
    /// As HTTP/1.1, with prior knowledge.
    Http2,
    /// One gRPC message each way, and trailers.
    Grpc,
    /// One hessian2 string each way.
    Dubbo,
}

impl Protocol {
    /// Its name on a command line.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Http1 => "http1",
            Self::Http2 => "http2",
            Self::Grpc => "grpc",
            Self::Tcp | Self::Dubbo => self.listener(),
        }
    }

    /// The `protocol` of a listener that accepts it.
    pub fn listener(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Http1 | Self::Http2 | Self::Grpc => "http",
            Self::Dubbo => "dubbo",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Http1 => "HTTP/1.1",
            Self::Http2 => "HTTP/2",
            Self::Grpc => "gRPC",
            Self::Dubbo => "Dubbo",
        })
    }
}

/// One request to a sample provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: u64,
    /// How long the provider works before it replies, in whole milliseconds.
    pub delay: Duration,
    /// The padding asked of the reply.
    pub reply_size: usize,
    /// The padding sent with the call.
    pub request_size: usize,
}

impl Call {
    /// A small, instant call whose id is unique in this process.
    pub fn quick() -> Self {
        Self::lasting(Duration::ZERO)
    }

    /// A small call that takes `delay`, whose id is unique in this process.
    pub fn lasting(delay: Duration) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            delay,
            reply_size: 0,
            request_size: 0,
        }
    }

    /// Reads a query string, or the first line of a message.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let line = first_line(text)?;
        Some(Self {
            id: field(line, "id")?,
            delay: Duration::from_millis(field(line, "delay_ms").unwrap_or(0)),
            reply_size: size(line, "size")?,
            request_size: size(line, "padding")?,
        })
    }

    pub fn message(&self) -> String {
        format!("{self}\n{}", ".".repeat(self.request_size))
    }

    /// The reply that this call is due from the provider on port `provider`.
    pub fn reply(&self, provider: u16) -> Reply {
        Reply {
            id: self.id,
            provider,
            size: self.reply_size,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "id={}&delay_ms={}&size={}&padding={}",
            self.id,
            self.delay.as_millis(),
            self.reply_size,
            self.request_size
        )
    }
}

/// A sample provider's answer to a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    pub id: u64,
    /// The port of the provider that ran the call.
    pub provider: u16,
    pub size: usize,
}

impl Reply {
    /// Reads a whole message. One that was cut short is not a reply.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let line = first_line(message)?;
        let reply = Self {
            id: field(line, "id")?,
            provider: field(line, "provider")?.try_into().ok()?,
            size: size(line, "padding")?,
        };
        (message.len() == line.len() + 1 + reply.size).then_some(reply)
    }

    pub fn message(&self) -> String {
        format!("{self}\n{}", ".".repeat(self.size))
    }

    /// Appends [`Self::message`] without building it first.
    pub(super) fn encode(&self, out: &mut BytesMut) {
        // Writing to a growable buffer cannot fail.
        let _ = writeln!(out, "{self}");
        out.put_bytes(b'.', self.size);
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, provider, size } = self;
        write!(f, "id={id}&provider={provider}&padding={size}")
    }
}

/// Splits one message off the front of a byte stream, once all of it has arrived.
pub(super) fn split_message(input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
    let Some(end) = memchr::memchr(b'\n', input) else {
        return match input.len() {
            ..MAX_LINE => Ok(None),
            _ => Err(io::Error::other("the line is too long")),
        };
    };
    let padding = first_line(input)
        .and_then(|line| size(line, "padding"))
        .ok_or_else(|| io::Error::other("not a message"))?;
    let length = end + 1 + padding;
    Ok((input.len() >= length).then(|| input.split_to(length)))
}

fn first_line(text: &[u8]) -> Option<&str> {
    let end = memchr::memchr(b'\n', text).unwrap_or(text.len());
    str::from_utf8(&text[..end]).ok()
}

fn field(line: &str, name: &str) -> Option<u64> {
    line.split('&')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?
        .parse()
        .ok()
}

fn size(line: &str, name: &str) -> Option<usize> {
    let size = field(line, name).unwrap_or(0);
    (size <= MAX_PADDING).then_some(size as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_was_cut_short_is_not_a_reply() {
        let reply = Reply {
            id: 7,
            provider: 20881,
            size: 10,
        };
        let message = reply.message().into_bytes();
        assert_eq!(Reply::parse(&message), Some(reply));
        for length in 0..message.len() {
            assert_eq!(Reply::parse(&message[..length]), None);
        }
    }
}
