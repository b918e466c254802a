//! HTTP/1.1 toward a backend: requests out, responses in. No I/O.
//!
//! A request is always framed anew, so nothing ambiguous that a client sent can reach a backend.

use std::{io::Write, mem::MaybeUninit, net::SocketAddr};

use bytes::{Buf, Bytes};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING, UPGRADE},
    response::Parts,
};
use httparse::{ParserConfig, Status};

use crate::proxy::http::{
    body::Piece,
    head::{
        FORWARDED_FOR, FORWARDED_PROTO, Head, has_token, is_hop_by_hop, named_by, parse_number,
    },
};

const MOST_HEADERS: usize = 256;

pub(super) type Fault = &'static str;

/// How a request's body is delimited.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Encoding {
    Absent,
    /// What is left of it.
    Length(u64),
    Chunked,
}

impl Encoding {
    /// `None` if the piece does not fit the declared length.
    pub(super) fn encode(&mut self, piece: &Piece, out: &mut Vec<u8>) -> Option<()> {
        let bytes = piece.bytes().map_or(&[][..], |bytes| bytes);
        if let Self::Length(left) = self {
            *left = left
                .checked_sub(bytes.len() as u64)
                .filter(|left| *left == 0 || !piece.is_final())?;
            out.extend_from_slice(bytes);
            return Some(());
        }
        if !bytes.is_empty() {
            _ = write!(out, "{:x}\r\n", bytes.len());
            put(out, [bytes, b"\r\n"]);
        }
        if piece.is_final() {
            out.extend_from_slice(b"0\r\n");
            if let Piece::Trailers(trailers) = piece {
                let allowed = trailers
                    .iter()
                    .filter(|(name, _)| !is_hop_by_hop(name) && *name != HOST);
                allowed.for_each(|(name, value)| put_header(out, name, value.as_bytes()));
            }
            out.extend_from_slice(b"\r\n");
        }
        Some(())
    }
}

/// Without a `backend` the request is for a newer process, which adds the forwarding headers itself.
pub(super) fn encode_head(head: &Head, encoding: Encoding, backend: Option<SocketAddr>) -> Vec<u8> {
    let mut out = Vec::with_capacity(1024);
    put(
        &mut out,
        [
            head.method.as_str().as_bytes(),
            b" ",
            head.uri.path().as_bytes(),
        ],
    );
    if let Some(query) = head.uri.query() {
        put(&mut out, [b"?", query.as_bytes()]);
    }
    out.extend_from_slice(b" HTTP/1.1\r\nhost: ");
    match (head.authority(), backend) {
        (None, Some(backend)) => _ = write!(out, "{backend}"),
        (authority, _) => out.extend_from_slice(authority.unwrap_or_default()),
    }
    let mut previous = None;
    for (name, value) in &head.headers {
        let is_forwarding = backend.is_some() && (name == FORWARDED_FOR || name == FORWARDED_PROTO);
        match name {
            // HTTP/2 splits cookies over several fields; HTTP/1.1 allows one.
            &COOKIE if previous == Some(name) => put(&mut out, [b"; ", value.as_bytes()]),
            name if name == HOST || is_forwarding => {}
            name => put(&mut out, [b"\r\n", name.as_ref(), b": ", value.as_bytes()]),
        }
        previous = Some(name);
    }
    out.extend_from_slice(b"\r\n");
    if backend.is_some() {
        put_header(&mut out, &FORWARDED_FOR, head.forwarded_for.as_bytes());
        put_header(&mut out, &FORWARDED_PROTO, head.forwarded_proto.as_bytes());
    }
    if head.traits.upgrade.is_some() {
        out.extend_from_slice(b"connection: upgrade\r\n");
    } else if head.traits.takes_trailers {
        out.extend_from_slice(b"connection: te\r\nte: trailers\r\n");
    }
    match encoding {
        Encoding::Absent => {}
        Encoding::Length(length) => _ = write!(out, "content-length: {length}\r\n"),
        Encoding::Chunked => out.extend_from_slice(b"transfer-encoding: chunked\r\n"),
    }
    out.extend_from_slice(b"\r\n");
    out
}

fn put<const N: usize>(out: &mut Vec<u8>, parts: [&[u8]; N]) {
    parts
        .into_iter()
        .for_each(|part| out.extend_from_slice(part));
}

fn put_header(out: &mut Vec<u8>, name: &HeaderName, value: &[u8]) {
    put(out, [name.as_ref(), b": ", value, b"\r\n"]);
}

pub(super) struct ResponseHead {
    pub(super) parts: Parts,
    pub(super) body: Decoder,
    pub(super) keeps_alive: bool,
}

/// Takes a head off the front of `input`, once it is all there. Its values share the input's memory.
pub(super) fn decode_head(
    input: &mut Bytes,
    method: &Method,
) -> Result<Option<ResponseHead>, Fault> {
    let mut fields = [const { MaybeUninit::uninit() }; MOST_HEADERS];
    let mut response = httparse::Response::new(&mut []);
    let parsed = ParserConfig::default().parse_response_with_uninit_headers(
        &mut response,
        input,
        &mut fields,
    );
    let Status::Complete(size) = parsed.map_err(|_| "its head is malformed")? else {
        return Ok(None);
    };
    let (mut parts, ()) = Response::new(()).into_parts();
    parts.status = response
        .code
        .and_then(|code| code.try_into().ok())
        .ok_or("its status is malformed")?;
    parts.headers.reserve(response.headers.len());
    let is_switching = parts.status == StatusCode::SWITCHING_PROTOCOLS;
    let (mut keeps_alive, mut is_chunked, mut length) = (response.version == Some(1), false, None);
    let mut private = Vec::new();
    for field in &*response.headers {
        let (name, value) = share(input, field)?;
        match name {
            CONTENT_LENGTH => {
                let declared =
                    parse_number(field.value).ok_or("its Content-Length is malformed")?;
                match length.replace(declared) {
                    None => _ = parts.headers.insert(name, value),
                    Some(first) if first == declared => {}
                    Some(_) => return Err("its Content-Length is ambiguous"),
                }
            }
            TRANSFER_ENCODING if is_chunked || !field.value.eq_ignore_ascii_case(b"chunked") => {
                return Err("its transfer coding is not chunked");
            }
            TRANSFER_ENCODING => is_chunked = true,
            CONNECTION => {
                keeps_alive = (keeps_alive || has_token(field.value, "keep-alive"))
                    && !has_token(field.value, "close");
                private.extend(named_by(field.value).filter(|name| !is_hop_by_hop(name)));
            }
            _ if !is_hop_by_hop(&name) || is_switching && name == UPGRADE => {
                _ = parts.headers.append(name, value)
            }
            _ => {}
        }
    }
    if is_chunked && length.is_some() {
        keeps_alive = false;
        private.push(CONTENT_LENGTH);
    }
    private
        .into_iter()
        .for_each(|name| _ = parts.headers.remove(name));
    let has_no_body =
        method == Method::HEAD || matches!(parts.status.as_u16(), 100..200 | 204 | 304);
    let body = match length {
        _ if has_no_body => Decoder::Length(0),
        _ if is_chunked => Decoder::ChunkSize,
        Some(length) => Decoder::Length(length),
        None => Decoder::UntilClose,
    };
    input.advance(size);
    Ok(Some(ResponseHead {
        parts,
        keeps_alive: keeps_alive && body != Decoder::UntilClose,
        body,
    }))
}

fn share(input: &Bytes, field: &httparse::Header<'_>) -> Result<(HeaderName, HeaderValue), Fault> {
    let name = HeaderName::from_bytes(field.name.as_bytes()).ok();
    name.zip(HeaderValue::from_maybe_shared(input.slice_ref(field.value)).ok())
        .ok_or("a header is malformed")
}

/// Where a response's body has got to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decoder {
    /// What is left of it.
    Length(u64),
    UntilClose,
    ChunkSize,
    /// What is left of a chunk.
    Chunk(u64),
    Trailers,
}

impl Decoder {
    /// Takes the next piece off the front of `input`. `None` asks for more input.
    pub(super) fn decode(&mut self, input: &mut Bytes) -> Result<Option<Piece>, Fault> {
        let take = |input: &mut Bytes, left: &mut u64| {
            let bytes = input.split_to((*left).min(input.len() as u64) as usize);
            *left -= bytes.len() as u64;
            bytes
        };
        while !input.is_empty() {
            match self {
                Self::UntilClose => return Ok(Some(Piece::Data(std::mem::take(input)))),
                Self::Length(left) => {
                    let bytes = take(input, left);
                    return Ok(Some(if *left == 0 {
                        Piece::Last(bytes)
                    } else {
                        Piece::Data(bytes)
                    }));
                }
                Self::ChunkSize if !input[0].is_ascii_hexdigit() => return Err(BAD_CHUNK),
                Self::ChunkSize => {
                    let Status::Complete((line, size)) =
                        httparse::parse_chunk_size(input).map_err(|_| BAD_CHUNK)?
                    else {
                        break;
                    };
                    input.advance(line);
                    *self = if size == 0 {
                        Self::Trailers
                    } else {
                        Self::Chunk(size)
                    };
                }
                Self::Chunk(0) if input.len() < 2 => break,
                Self::Chunk(0) if !input.starts_with(b"\r\n") => return Err(BAD_CHUNK),
                Self::Chunk(0) => {
                    input.advance(2);
                    *self = Self::ChunkSize;
                }
                Self::Chunk(left) => return Ok(Some(Piece::Data(take(input, left)))),
                Self::Trailers => return decode_trailers(input),
            }
        }
        Ok(None)
    }
}

const BAD_CHUNK: Fault = "a chunk is malformed";

fn decode_trailers(input: &mut Bytes) -> Result<Option<Piece>, Fault> {
    if input.starts_with(b"\r\n") {
        input.advance(2);
        return Ok(Some(Piece::END));
    }
    let mut fields = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let Status::Complete((size, fields)) =
        httparse::parse_headers(input, &mut fields).map_err(|_| "its trailers are malformed")?
    else {
        return Ok(None);
    };
    let fields = fields.iter().map(|field| share(input, field));
    let trailers = fields
        .filter(|field| !field.as_ref().is_ok_and(|(name, _)| is_hop_by_hop(name)))
        .collect::<Result<HeaderMap, _>>()?;
    input.advance(size);
    Ok(Some(Piece::Trailers(trailers)))
}

/// The body of a response that arrives in reads of `step` bytes, if it is whole.
#[cfg(any(test, feature = "fuzz"))]
pub(super) fn read_body(response: &[u8], step: usize) -> Result<Option<Vec<u8>>, Fault> {
    let (mut input, mut decoder, mut body) = (Bytes::new(), None, Vec::new());
    for read in response.chunks(step) {
        input = crate::proxy::http::wire::joined(input, read);
        if decoder.is_none() {
            decoder = decode_head(&mut input, &Method::GET)?.map(|head| head.body);
        }
        while let Some(piece) = decoder
            .as_mut()
            .map_or(Ok(None), |decoder| decoder.decode(&mut input))?
        {
            body.extend(piece.bytes().into_iter().flatten());
            if piece.is_final() {
                return Ok(Some(body));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CHUNKED: &[u8] = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;x=y\r\nabc\r\nA\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n";

    #[test]
    fn a_response_is_whole_only_with_its_last_byte_however_it_is_split() {
        for response in [
            CHUNKED,
            b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\nabc0123456789",
        ] {
            for step in 1..=response.len() {
                assert_eq!(
                    read_body(response, step),
                    Ok(Some(b"abc0123456789".to_vec()))
                );
                assert_eq!(read_body(&response[..step - 1], 7), Ok(None));
            }
        }
    }

    #[test]
    fn ambiguous_framing_is_refused() {
        for rest in [
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            "Content-Length: +1\r\n\r\na",
            "Content-Length: 1, 1\r\n\r\na",
            "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n10000000000000000\r\n\r\n",
        ] {
            assert!(
                read_body(format!("HTTP/1.1 200 OK\r\n{rest}").as_bytes(), 100).is_err(),
                "{rest}"
            );
        }
    }

    proptest! {
        #[test]
        fn a_damaged_response_never_panics(damage in prop::collection::vec((0..CHUNKED.len(), any::<u8>()), 1..4), step in 1..100usize) {
            let mut response = CHUNKED.to_vec();
            damage.into_iter().for_each(|(at, byte)| response[at] = byte);
            _ = read_body(&response, step);
        }
    }
}
