//! The fuzz target for a backend's HTTP/1.1 responses.

use super::codec::read_body;
use crate::fuzz::{Target, split};

/// Whether a response is whole, and its body, must not depend on how the bytes arrive.
pub(crate) const RESPONSES: Target = Target {
    name: "http1-responses",
    run: |input| {
        let (step, bytes) = split(input);
        let body = |step| read_body(bytes, step).ok().flatten();
        assert_eq!(body(step), body(usize::MAX));
    },
    seeds: || {
        vec![
            b"\x05HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;x=y\r\nabc\r\n0\r\nSum: 1\r\n\r\n".into(),
            b"\x05HTTP/1.0 200 OK\r\nConnection: keep-alive, x\r\nX: 1\r\nContent-Length: 3\r\n\r\nabc".into(),
        ]
    },
};
