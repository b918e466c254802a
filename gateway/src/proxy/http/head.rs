//! A request's head: checked, and rid of what concerns only the hop that it came over.

use std::time::Duration;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use smallvec::SmallVec;

use super::{caller::Caller, grpc};

pub(super) static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub(super) static FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
/// Marks a request that an older process passes on. Its link is not a consumer's own, so it may be sent a GOAWAY.
pub(super) static RELAYED: HeaderName = HeaderName::from_static("ebbgate-relayed");

pub(super) struct Head {
    pub(super) method: Method,
    pub(super) uri: Uri,
    pub(super) version: Version,
    /// Without framing, and with `Host` only if the URI has no authority.
    pub(super) headers: HeaderMap,
    pub(super) traits: Traits,
    /// Why it must not be forwarded.
    pub(super) fault: Option<(StatusCode, &'static str)>,
    pub(super) forwarded_for: HeaderValue,
    pub(super) forwarded_proto: HeaderValue,
}

/// What the headers say of a request.
#[derive(Clone, Copy, Default)]
pub(super) struct Traits {
    pub(super) grpc: bool,
    pub(super) triple: bool,
    pub(super) relayed: bool,
    pub(super) upgrade: Option<Upgrade>,
    /// The client will send nothing after it.
    pub(super) last: bool,
    pub(super) expects_continue: bool,
    pub(super) takes_trailers: bool,
    /// Of the target and the headers, as HTTP/2 counts it.
    pub(super) size: usize,
    pub(super) length: Option<u64>,
    pub(super) timeout: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Upgrade {
    WebSocket,
    Opaque,
}

impl Head {
    pub(super) fn new(parts: Parts, has_body: bool, caller: &Caller, trusted: bool) -> Self {
        let scheme = if caller.client.origin.secure {
            "https"
        } else {
            "http"
        };
        let mut head = Self {
            method: parts.method,
            uri: parts.uri,
            version: parts.version,
            headers: parts.headers,
            traits: Traits::default(),
            fault: None,
            forwarded_for: caller.peer.clone(),
            forwarded_proto: HeaderValue::from_static(scheme),
        };
        head.sift(has_body, trusted);
        head.fault = head.fault.or_else(|| head.check_target());
        if trusted {
            head.extend_forwarding();
        }
        head
    }

    /// With its port, if it has one.
    pub(super) fn authority(&self) -> Option<&[u8]> {
        let named = self
            .uri
            .authority()
            .map(|authority| authority.as_str().as_bytes());
        named.or_else(|| self.headers.get(HOST).map(HeaderValue::as_bytes))
    }

    /// Whether it is one of the requests that may be sent again when a reused link closes under it.
    pub(super) fn is_safe(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD | Method::OPTIONS)
    }

    /// Reads the traits and drops the headers that end here, in one pass.
    fn sift(&mut self, has_body: bool, trusted: bool) {
        let traits = &mut self.traits;
        let mut dropped = SmallVec::<[HeaderName; 4]>::new();
        let (mut hosts, mut codings, mut asks_upgrade) = (0, 0, false);
        traits.size = self
            .uri
            .path_and_query()
            .map_or(0, |target| target.as_str().len());
        for (name, value) in &self.headers {
            traits.size += name.as_str().len() + value.len() + 32;
            match name.as_str() {
                "host" => {
                    hosts += 1;
                    if hosts > 1 || !value.as_bytes().iter().all(is_authority_byte) {
                        self.fault = Some((
                            StatusCode::BAD_REQUEST,
                            "the Host header is repeated or malformed",
                        ));
                    }
                    if self.uri.authority().is_none() {
                        continue;
                    }
                }
                "content-length" => {
                    let length = parse_number(value.as_bytes());
                    if length.is_none() || traits.length.is_some_and(|first| Some(first) != length)
                    {
                        self.fault =
                            Some((StatusCode::BAD_REQUEST, "the Content-Length is ambiguous"));
                    }
                    traits.length = length;
                }
                "transfer-encoding" => {
                    codings += 1;
                    if codings > 1 || !value.as_bytes().eq_ignore_ascii_case(b"chunked") {
                        self.fault = Some((
                            StatusCode::NOT_IMPLEMENTED,
                            "the only transfer coding supported is chunked",
                        ));
                    }
                }
                "connection" => {
                    traits.last |= has_token(value.as_bytes(), "close");
                    asks_upgrade |= has_token(value.as_bytes(), "upgrade");
                    dropped.extend(named_by(value.as_bytes()));
                }
                "te" => traits.takes_trailers |= has_token(value.as_bytes(), "trailers"),
                "expect" => {
                    traits.expects_continue = value.as_bytes().eq_ignore_ascii_case(b"100-continue")
                }
                "upgrade" => traits.upgrade = upgrade_to(value.as_bytes()),
                "ebbgate-relayed" => traits.relayed = true,
                "keep-alive" | "proxy-connection" | "http2-settings" => {}
                "content-type" => {
                    traits.grpc = grpc::is_content_type(value);
                    continue;
                }
                "grpc-timeout" => {
                    traits.timeout = grpc::parse_timeout(value);
                    continue;
                }
                name if !trusted && is_forwarding(name) => {}
                name => {
                    traits.triple |= name.starts_with("tri-");
                    continue;
                }
            }
            dropped.push(name.clone());
        }
        let may_upgrade = asks_upgrade && !has_body && self.version == Version::HTTP_11;
        traits.upgrade = traits.upgrade.filter(|_| may_upgrade);
        traits.length = traits.length.filter(|_| codings == 0);
        traits.timeout = traits.timeout.filter(|_| traits.grpc);
        for name in dropped {
            if name != UPGRADE || traits.upgrade.is_none() {
                self.headers.remove(name);
            }
        }
    }

    fn check_target(&self) -> Option<(StatusCode, &'static str)> {
        let path = self.uri.path();
        if self.method == Method::CONNECT {
            Some((StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported"))
        } else if !(path.starts_with('/') || path == "*" && self.method == Method::OPTIONS) {
            Some((
                StatusCode::BAD_REQUEST,
                "the request's target is not a path",
            ))
        } else if self
            .uri
            .authority()
            .is_some_and(|authority| authority.as_str().contains('@'))
        {
            Some((
                StatusCode::BAD_REQUEST,
                "the request's target has a user name",
            ))
        } else if self.version == Version::HTTP_11 && self.authority().is_none() {
            Some((StatusCode::BAD_REQUEST, "the Host header is missing"))
        } else {
            None
        }
    }

    fn extend_forwarding(&mut self) {
        let earlier = self.headers.get_all(&FORWARDED_FOR).iter();
        let hops: Vec<_> = earlier
            .chain([&self.forwarded_for])
            .map(HeaderValue::as_bytes)
            .collect();
        if let Ok(hops) = HeaderValue::try_from(hops.join(&b", "[..])) {
            self.forwarded_for = hops;
        }
        if let Some(scheme) = self.headers.get(&FORWARDED_PROTO) {
            self.forwarded_proto = scheme.clone();
        }
    }
}

/// Whether a header frames a message or manages a link, and so is never copied to the next hop.
pub(super) fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        *name,
        CONNECTION | CONTENT_LENGTH | TE | TRANSFER_ENCODING | UPGRADE
    ) || matches!(name.as_str(), "keep-alive" | "proxy-connection")
}

/// The further headers that a `Connection` header keeps to its own hop.
pub(super) fn named_by(connection: &[u8]) -> impl Iterator<Item = HeaderName> {
    tokens(connection)
        .filter(|token| {
            !token.eq_ignore_ascii_case(b"keep-alive") && !token.eq_ignore_ascii_case(b"close")
        })
        .filter_map(|token| HeaderName::from_bytes(token).ok())
}

pub(super) fn has_token(list: &[u8], wanted: &str) -> bool {
    tokens(list).any(|token| token.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// Decimal digits and nothing else.
pub(super) fn parse_number(digits: &[u8]) -> Option<u64> {
    let text = str::from_utf8(digits).ok()?;
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn tokens(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

/// An upgrade to h2c is ignored: the requests inside such a tunnel would pass the routes and the drain unseen.
fn upgrade_to(protocols: &[u8]) -> Option<Upgrade> {
    if protocols.eq_ignore_ascii_case(b"websocket") {
        Some(Upgrade::WebSocket)
    } else {
        (!has_token(protocols, "h2c")).then_some(Upgrade::Opaque)
    }
}

fn is_forwarding(name: &str) -> bool {
    name.starts_with("x-forwarded-") || matches!(name, "forwarded" | "x-real-ip")
}

fn is_authority_byte(byte: &u8) -> bool {
    byte.is_ascii_graphic() && !matches!(byte, b'/' | b'\\' | b'?' | b'#' | b'@')
}
