//! What a request must pass before it reaches a handler under `/v1`.
//!
//! The token travels only in a header, never in a cookie, and no CORS preflight is granted. A page
//! from another origin therefore cannot make a request that passes.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Extension,
    body::{Body, to_bytes},
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{
    HeaderMap, HeaderName, StatusCode,
    header::{AUTHORIZATION, WWW_AUTHENTICATE},
};
use tokio::time::timeout;

use super::{Shared, error::Error};

/// A header in which a client may say who it acts for. It is logged with each drain.
pub const CALLER: HeaderName = HeaderName::from_static("ebbgate-caller");

const LONGEST_CALLER: usize = 100;
const LONGEST_BODY: usize = 4096;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Who asked: what they say of themselves, and where they connected from.
#[derive(Clone)]
pub(super) struct Caller(pub(super) String);

impl Caller {
    pub(super) fn of(headers: &HeaderMap, peer: SocketAddr) -> Self {
        let ip = peer.ip().to_canonical();
        Self(match headers.get(CALLER).and_then(|it| it.to_str().ok()) {
            Some(name) => format!("{name:.LONGEST_CALLER$} from {ip}"),
            None => ip.to_string(),
        })
    }
}

pub(super) async fn admit(
    State(context): Shared,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let (mut head, body) = request.into_parts();
    let is_admitted = match bearer(&head.headers) {
        Some(offered) => context.host.tokens.accept(offered).await,
        None => false,
    };
    if !is_admitted {
        let cause = "the token is missing or wrong; send `Authorization: Bearer` with the gateway's \
                     EBBGATE_TOKEN, or with the file `token` in its state directory";
        let refusal = Error::new(StatusCode::UNAUTHORIZED, cause);
        return ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response();
    }
    if let Err(refusal) = expect_no_body(body).await {
        return refusal.into_response();
    }
    head.extensions.insert(Caller::of(&head.headers, peer));
    next.run(Request::from_parts(head, Body::empty())).await
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Ignoring a body would turn `{"timeout": "5m"}` into a drain that cuts calls after ten seconds.
async fn expect_no_body(body: Body) -> Result<(), Error> {
    let status = match timeout(BODY_TIMEOUT, to_bytes(body, LONGEST_BODY)).await {
        Ok(Ok(bytes)) if matches!(bytes.trim_ascii(), b"" | b"{}") => return Ok(()),
        Ok(Ok(_)) => StatusCode::BAD_REQUEST,
        Ok(Err(_)) => StatusCode::PAYLOAD_TOO_LARGE,
        Err(_) => StatusCode::REQUEST_TIMEOUT,
    };
    let cause = "this API takes no request body; put the parameters in the query string";
    Err(Error::new(status, cause))
}
