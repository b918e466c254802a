//! Byte transport shared by the sample clients and providers.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::proxy::dubbo::codec::{HEADER_LEN, Header};

const READ_SIZE: usize = 4096;
/// Large enough that HTTP/2 flow control is not what a benchmark measures.
pub(super) const H2_WINDOW: u32 = 8 << 20;
/// A compression flag and a length precede each gRPC message.
pub(super) const GRPC_PREFIX: usize = 5;

/// A connection, in clear text or TLS.
pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// A stream with a buffer each way. Whatever gathers in `output` goes out in one write.
pub(super) struct Wire<S> {
    stream: S,
    pub(super) input: BytesMut,
    pub(super) output: BytesMut,
}

impl<S: Stream> Wire<S> {
    pub(super) fn new(stream: S) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: BytesMut::new(),
        }
    }

    /// Queues bytes for the next write.
    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    /// Writes while waiting for more input, and returns false at its end. Cancel-safe.
    pub(super) async fn exchange(&mut self) -> io::Result<bool> {
        poll_fn(|cx| {
            let _ = self.poll_flush(cx)?;
            self.input.reserve(READ_SIZE);
            let read = ready!(pin!(self.stream.read_buf(&mut self.input)).poll(cx))?;
            Poll::Ready(Ok(read > 0))
        })
        .await
    }

    pub(super) async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub(super) async fn shutdown(&mut self) -> io::Result<()> {
        self.flush().await?;
        self.stream.shutdown().await
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.output))?;
            self.output.advance(written);
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

/// Splits one Dubbo frame off the front of a byte stream, once all of it has arrived.
pub fn split_frame(input: &mut BytesMut) -> io::Result<Option<(Header, BytesMut)>> {
    let Some(header) = input.first_chunk() else {
        return Ok(None);
    };
    let header = Header::parse(header).map_err(io::Error::other)?;
    if input.len() < HEADER_LEN + header.len as usize {
        return Ok(None);
    }
    input.advance(HEADER_LEN);
    Ok(Some((header, input.split_to(header.len as usize))))
}

pub(super) fn grpc_frame(message: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(GRPC_PREFIX + message.len());
    frame.put_u8(0);
    frame.put_u32(message.len() as u32);
    frame.put_slice(message);
    frame.freeze()
}

/// Reads an HTTP/2 body to its end, returning the window as it goes.
pub(super) async fn read_h2_body(body: &mut h2::RecvStream) -> Result<Vec<u8>, h2::Error> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
