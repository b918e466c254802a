//! The fuzz target for a backend's HTTP/1.1 responses.

use bytes::Bytes;
use http::Method;

use super::codec::decode_head;
use crate::{
    fuzz::{Target, split},
    proxy::http::wire::joined,
};

/// Whether a response is whole, and its body, must not depend on how the bytes arrive.
pub(crate) const RESPONSES: Target = Target {
    name: "http1-responses",
    run: |input| {
        let (step, bytes) = split(input);
        assert_eq!(whole_body(bytes, step), whole_body(bytes, usize::MAX));
    },
    seeds: || {
        vec![
            b"\x05HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;x=y\r\nabc\r\n0\r\nSum: 1\r\n\r\n".into(),
            b"\x05HTTP/1.0 200 OK\r\nConnection: keep-alive, x\r\nX: 1\r\nContent-Length: 3\r\n\r\nabc".into(),
        ]
    },
};

fn whole_body(response: &[u8], step: usize) -> Option<Vec<u8>> {
    let (mut input, mut decoder, mut body) = (Bytes::new(), None, Vec::new());
    for read in response.chunks(step) {
        input = joined(input, read);
        if decoder.is_none() {
            decoder = decode_head(&mut input, &Method::GET)
                .ok()?
                .map(|head| head.body);
        }
        while let Some(decoder) = &mut decoder
            && let Some(piece) = decoder.decode(&mut input).ok()?
        {
            body.extend(piece.bytes().into_iter().flatten());
            if piece.is_final() {
                return Some(body);
            }
        }
    }
    None
}
