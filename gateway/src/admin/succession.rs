//! Passes the requests that an upgrade overtook to the successor, so that no caller notices it.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use http::{
    HeaderValue, Method, Uri,
    header::{AUTHORIZATION, CONNECTION},
};
use tokio::time::{Instant, timeout};
use url::form_urlencoded;

use super::{
    CALLER, Context, Period, Shared,
    error::{Error, Unserved},
    guard::Caller,
};

/// How long a process may be between roles.
const HANDOVER: Duration = Duration::from_secs(10);

pub(super) async fn relay(
    State(context): Shared,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let began = Instant::now();
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let Caller(by) = Caller::of(request.headers(), peer);

    let mut response = match serves(&context).await {
        true => next.run(request).await,
        false => Error::Gone.into_response(),
    };
    if response.extensions().get::<Unserved>().is_some() && is_replaced(&context).await {
        let drain_timeout = context.host.control.snapshot().config.drain.timeout;
        let is_drain = match method {
            Method::DELETE => uri.path().starts_with("/v1/pools/"),
            _ => uri.path().ends_with("/drain"),
        };
        let target = with_time_left(&uri, is_drain.then_some(drain_timeout), began.elapsed());
        let url = format!("{}{target}", context.url);
        let repeated = match uri.path() {
            // Relaying an endless stream would keep this process alive.
            "/v1/events" => None,
            // This fails if the successor wants a client certificate, which only the caller has.
            _ => repeat(method, url, authorization, by).await.ok(),
        };
        response = repeated.unwrap_or_else(|| Redirect::temporary(&target).into_response());
    }
    if context.closed.is_cancelled() {
        let close = HeaderValue::from_static("close");
        response.headers_mut().insert(CONNECTION, close);
    }
    response
}

/// A process on standby is about to lead, or has just been replaced.
async fn serves(context: &Context) -> bool {
    let leads = context.host.control.until(|snapshot| !snapshot.standby);
    tokio::select! {
        biased;
        led = timeout(HANDOVER, leads) => led.is_ok(),
        () = context.closed.cancelled() => false,
    }
}

/// Until this server has closed, it might accept the repeated request itself.
async fn is_replaced(context: &Context) -> bool {
    context.host.control.snapshot().standby
        && timeout(HANDOVER, context.closed.cancelled()).await.is_ok()
}

/// The path and query, with the time already spent taken off the timeout.
fn with_time_left(uri: &Uri, mut limit: Option<Duration>, spent: Duration) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for (key, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        match (&*key, value.parse()) {
            ("timeout", Ok(Period(given))) => limit = Some(given),
            _ => _ = query.append_pair(&key, &value),
        }
    }
    if let Some(limit) = limit {
        let left = limit.saturating_sub(spent).as_millis();
        query.append_pair("timeout", &format!("{left}ms"));
    }
    format!("{}?{}", uri.path(), query.finish())
}

async fn repeat(
    method: Method,
    url: String,
    authorization: Option<HeaderValue>,
    by: String,
) -> reqwest::Result<Response> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .connect_timeout(HANDOVER)
        // The peer is whoever inherited our own socket, so a certificate would prove nothing more.
        .tls_danger_accept_invalid_certs(true)
        .build()?;
    let mut request = client.request(method, url).header(CALLER, by);
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    Ok(http::Response::from(request.send().await?).map(Body::new))
}
