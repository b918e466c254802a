//! The requests that change nothing.

use std::{future::ready, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    response::{
        IntoResponse,
        sse::{self, KeepAlive, Sse},
    },
};
use futures_util::{Stream, StreamExt, stream};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::time::{MissedTickBehavior, interval};
use tokio_stream::wrappers::{BroadcastStream, IntervalStream};

use super::{
    BackendStatus, Backends, Context, Host, ListenerStatus, PoolStatus, Shared, Status,
    error::Error,
    params::{EventParams, Path, Query},
    selector::Selector,
    status::Survey,
};
use crate::control::Event;

const FASTEST_SAMPLE: Duration = Duration::from_millis(50);

/// Everything about the gateway
#[utoipa::path(get, path = "/v1/status", tag = "gateway", responses((status = 200, body = Status)))]
pub(super) async fn status(State(context): Shared) -> Result<Json<Status>, Error> {
    Ok(Json(Survey::take(&context.host).await?.status().await?))
}

/// List the backends
#[utoipa::path(get, path = "/v1/backends", tag = "backends",
    responses((status = 200, body = [BackendStatus])))]
pub(super) async fn backends(State(context): Shared) -> Result<Json<Vec<BackendStatus>>, Error> {
    Ok(Json(Survey::take(&context.host).await?.backends()))
}

/// Show a backend
#[utoipa::path(get, path = "/v1/backends/{addr}", tag = "backends",
    params(("addr" = String, Path, description = "host:port, or a bare host for all its ports")),
    responses((status = 200, body = Backends)))]
pub(super) async fn backend(
    State(context): Shared,
    Path(addr): Path<String>,
) -> Result<Json<Backends>, Error> {
    let host = &context.host;
    let selector = Selector::parse(&addr, &host.control.snapshot()).await?;
    show(host, &selector).await
}

/// Once this returns, every holder has obeyed all earlier commands.
pub(super) async fn show(host: &Host, selector: &Selector) -> Result<Json<Backends>, Error> {
    let survey = Survey::take(host).await?;
    let known = selector.known(&survey.snapshot).into_iter();
    let mut found: Vec<_> = known.filter_map(|it| survey.backend(it)).collect();
    match found.len() {
        0 => Err(selector.unknown()),
        1 if selector.has_port() => Ok(Json(Backends::One(found.remove(0)))),
        _ => Ok(Json(Backends::Many(found))),
    }
}

/// List the pools
#[utoipa::path(get, path = "/v1/pools", tag = "pools", responses((status = 200, body = [PoolStatus])))]
pub(super) async fn pools(State(context): Shared) -> Result<Json<Vec<PoolStatus>>, Error> {
    Ok(Json(Survey::take(&context.host).await?.pools()))
}

/// List the listeners
#[utoipa::path(get, path = "/v1/listeners", tag = "listeners",
    responses((status = 200, body = [ListenerStatus])))]
pub(super) async fn listeners(State(context): Shared) -> Result<Json<Vec<ListenerStatus>>, Error> {
    Ok(Json(Survey::take(&context.host).await?.listeners()))
}

/// Follow what happens
///
/// Server-sent events named `backend`, `listener`, `drain` and `verdict`. The stream ends when the
/// process stops or is replaced, or the reader falls behind: connect again, and read the status.
#[utoipa::path(get, path = "/v1/events", tag = "gateway", params(EventParams),
    responses((status = 200, content_type = "text/event-stream", body = String)))]
pub(super) async fn events(
    State(context): Shared,
    Query(params): Query<EventParams>,
) -> impl IntoResponse {
    let changes = BroadcastStream::new(context.host.control.events()).map(|event| {
        let event = event.ok()?;
        let name = match event {
            Event::Backend { .. } => "backend",
            Event::Listener { .. } => "listener",
            Event::Drain { .. } => "drain",
            Event::Verdict(_) => "verdict",
        };
        sse::Event::default().event(name).json_data(event).ok()
    });
    let closed = context.closed.clone().cancelled_owned();
    let samples = stream::iter(params.sample).flat_map(move |it| samples(context.clone(), it.0));
    // The comment tells a client that nothing from now on will be missed.
    let opening = stream::iter([Some(sse::Event::default().comment("connected"))]);
    let events = opening
        .chain(stream::select(changes, samples))
        .scan((), |(), event| ready(event.map(Ok::<_, axum::Error>)))
        .take_until(closed);
    Sse::new(events).keep_alive(KeepAlive::default())
}

fn samples(context: Arc<Context>, period: Duration) -> impl Stream<Item = Option<sse::Event>> {
    let mut ticks = interval(period.max(FASTEST_SAMPLE));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    IntervalStream::new(ticks).then(move |_| {
        let context = context.clone();
        async move {
            let Json(sample) = status(State(context)).await.ok()?;
            sse::Event::default().event("status").json_data(sample).ok()
        }
    })
}

/// Whether to send it traffic
#[utoipa::path(get, path = "/ready", operation_id = "ready", tag = "probes", security(), responses(
    (status = 200, description = "Listeners are bound, first checks have run and any fleet is joined"),
    (status = 503, description = "It is starting or stopping")))]
pub(super) async fn readiness(State(context): Shared) -> Result<&'static str, Error> {
    let cause = "the gateway is starting or stopping";
    (context.host.is_ready().then_some("ready\n"))
        .ok_or_else(|| Error::new(StatusCode::SERVICE_UNAVAILABLE, cause))
}

/// Whether the process answers
#[utoipa::path(get, path = "/live", tag = "probes", security(), responses((status = 200)))]
pub(super) async fn live() -> &'static str {
    "live\n"
}

/// Metrics for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "probes", security(), responses((status = 200, body = String)))]
pub(super) async fn metrics(State(context): Shared) -> Result<impl IntoResponse, Error> {
    let survey = Survey::take(&context.host).await?;
    let format = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    Ok((format, super::metrics::render(&context.host, &survey)))
}
