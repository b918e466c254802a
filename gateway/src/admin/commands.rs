//! The requests that change something.

use std::{net::SocketAddr, time::Duration};

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Response},
};
use futures_util::future::try_join_all;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use utoipa::{IntoResponses, ToSchema};

use super::{
    Backends, DrainParams, ErrorBody, Host, JoinParams, ListenerStatus, Period, Request,
    ResumeParams, Shared, Status,
    error::Error,
    guard::Caller,
    params::{NoParams, Path, Query},
    queries::{self, show},
    selector::Selector,
    status::Survey,
};
use crate::{
    config::Backend,
    control::{self, PoolView, Readiness},
    drain::{Name, Outcome, Subject, Verdict},
};

/// How long a resume or a join without `wait` waits for the first check.
const FIRST_CHECK: Duration = Duration::from_secs(3);

/// The drain has begun and is on disk. Its verdict comes as an event, or to a second request.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Accepted {
    pub state: crate::drain::State,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Upgraded {
    /// The process that serves now.
    pub pid: u32,
}

#[derive(IntoResponses)]
pub(super) enum Drained {
    /// `clean` or `forced`: no caller is waiting on it
    #[response(status = 200)]
    Ended(Verdict),
    /// Begun, with `wait=false`
    #[response(status = 202)]
    Begun(Accepted),
    /// `cancelled` by a resume; or an `error`, if it would break `min_active`
    #[response(status = 409)]
    Cancelled(Verdict),
    /// `unconfirmed`: see `blockers`
    #[response(status = 504)]
    Unconfirmed(Verdict),
}

impl Drained {
    async fn by(
        verdict: impl Future<Output = Result<Verdict, control::Error>>,
        params: DrainParams,
    ) -> Result<Self, Error> {
        if params.wait == Some(false) {
            let state = crate::drain::State::Draining;
            return Ok(Self::Begun(Accepted { state }));
        }
        let verdict = verdict.await?;
        Ok(match verdict.outcome {
            Outcome::Clean | Outcome::Forced => Self::Ended(verdict),
            Outcome::Unconfirmed => Self::Unconfirmed(verdict),
            Outcome::Cancelled => Self::Cancelled(verdict),
        })
    }
}

impl IntoResponse for Drained {
    fn into_response(self) -> Response {
        match self {
            Self::Ended(it) => Json(it).into_response(),
            Self::Begun(it) => (StatusCode::ACCEPTED, Json(it)).into_response(),
            Self::Cancelled(it) => (StatusCode::CONFLICT, Json(it)).into_response(),
            Self::Unconfirmed(it) => (StatusCode::GATEWAY_TIMEOUT, Json(it)).into_response(),
        }
    }
}

/// Drain a backend
///
/// Closes it to new work and answers the moment that it is safe to stop.
#[utoipa::path(post, path = "/v1/backends/{addr}/drain", tag = "backends", responses(Drained),
    params(("addr" = String, Path, description = "host:port, or a bare host for all its ports"), DrainParams))]
pub(super) async fn drain_backend(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path(addr): Path<String>,
    Query(params): Query<DrainParams>,
) -> Result<Drained, Error> {
    let host = &context.host;
    let selector = Selector::parse(&addr, &host.control.snapshot()).await?;
    let snapshot = host.control.snapshot();
    let subjects = subjects(&selector.select(&snapshot)?);
    let order = params.order(&snapshot.config);
    let pending = host.operator.drain(subjects, order, by).await?;
    Drained::by(pending.verdict(), params).await
}

/// Resume a backend
///
/// Lifts an operator's drain and a READONLY. `wait` counts only checks begun after this request,
/// and also waits for an address that no pool lists yet.
#[utoipa::path(post, path = "/v1/backends/{addr}/resume", tag = "backends",
    params(("addr" = String, Path, description = "host:port, or a bare host for all its ports"), ResumeParams),
    responses((status = 200, body = Backends),
        (status = 504, body = ErrorBody, description = "Resumed, but not yet as far as `wait` asks")))]
pub(super) async fn resume_backend(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path(addr): Path<String>,
    Query(mut params): Query<ResumeParams>,
) -> Result<Json<Backends>, Error> {
    let host = &context.host;
    let selector = Selector::parse(&addr, &host.control.snapshot()).await?;
    if params.wait.is_some() && selector.known(&host.control.snapshot()).is_empty() {
        let left = await_listing(host, &selector, params.limit()).await?;
        params.timeout = Some(Period(left));
    }
    let addresses = selector.select(&host.control.snapshot())?;
    host.operator.resume(subjects(&addresses)).await?;
    for address in &addresses {
        tracing::info!(subject = %Subject::Backend(*address), by, "resumed");
    }
    await_return(host, &addresses, params).await?;
    show(host, &selector).await
}

/// Add a backend to a pool
///
/// Or changes its weight. The change survives a restart. It does not lift a drain.
#[utoipa::path(put, path = "/v1/pools/{pool}/backends/{addr}", tag = "pools",
    params(("pool" = String, Path), ("addr" = String, Path, description = "host:port"), JoinParams),
    responses((status = 200, body = Backends),
        (status = 504, body = ErrorBody, description = "Joined, but not yet as far as `wait` asks")))]
pub(super) async fn join(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path((pool, addr)): Path<(Name, String)>,
    Query(params): Query<JoinParams>,
) -> Result<Json<Backends>, Error> {
    let host = &context.host;
    let selector = Selector::parse(&addr, &host.control.snapshot()).await?;
    let address = selector.address()?;
    let JoinParams { wait, timeout, .. } = params;
    let usual = || usual_weight(host.control.snapshot().pools.get(&pool)?, address);
    let weight = params.weight.or_else(usual);
    let weight = weight.unwrap_or(Backend::default_weight());
    host.operator.join(pool.clone(), address, weight).await?;
    tracing::info!(subject = %Subject::Backend(address), %pool, weight, by, "joined");
    await_return(host, &[address], ResumeParams { wait, timeout }).await?;
    show(host, &selector).await
}

/// Drain a backend, and take it out of a pool
#[utoipa::path(delete, path = "/v1/pools/{pool}/backends/{addr}", tag = "pools", responses(Drained),
    params(("pool" = String, Path), ("addr" = String, Path, description = "host:port"), DrainParams))]
pub(super) async fn leave(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path((pool, addr)): Path<(Name, String)>,
    Query(params): Query<DrainParams>,
) -> Result<Drained, Error> {
    let host = &context.host;
    let snapshot = host.control.snapshot();
    let address = Selector::parse(&addr, &snapshot).await?.address()?;
    let order = params.order(&snapshot.config);
    let pending = host.operator.leave(pool, address, order, by).await?;
    Drained::by(pending.verdict(), params).await
}

/// Drain a listener
///
/// Sends its clients a read-only notice, and closes each link once it is quiet.
#[utoipa::path(post, path = "/v1/listeners/{name}/drain", tag = "listeners", responses(Drained),
    params(("name" = String, Path), DrainParams))]
pub(super) async fn drain_listener(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path(name): Path<Name>,
    Query(params): Query<DrainParams>,
) -> Result<Drained, Error> {
    let host = &context.host;
    let order = params.order(&host.control.snapshot().config);
    let subjects = vec![Subject::Listener(name)];
    let pending = host.operator.drain(subjects, order, by).await?;
    Drained::by(pending.verdict(), params).await
}

/// Resume a listener
#[utoipa::path(post, path = "/v1/listeners/{name}/resume", tag = "listeners",
    params(("name" = String, Path)), responses((status = 200, body = ListenerStatus)))]
pub(super) async fn resume_listener(
    State(context): Shared,
    Extension(Caller(by)): Extension<Caller>,
    Path(name): Path<Name>,
    // `ebbgate resume` may send these, though a listener is back at once.
    _: Query<ResumeParams>,
) -> Result<Json<ListenerStatus>, Error> {
    let subject = Subject::Listener(name.clone());
    context.host.operator.resume(vec![subject.clone()]).await?;
    tracing::info!(%subject, by, "resumed");
    let survey = Survey::take(&context.host).await?;
    let entry = survey.snapshot.listeners.get(&name);
    let entry = entry.ok_or(control::Error::UnknownSubject(subject))?;
    Ok(Json(survey.listener(entry)))
}

/// Read the configuration file again
#[utoipa::path(post, path = "/v1/reload", tag = "gateway", responses((status = 200, body = Status),
    (status = 400, body = ErrorBody, description = "The file cannot be used, and nothing has changed")))]
pub(super) async fn reload(
    State(context): Shared,
    _: Query<NoParams>,
) -> Result<Json<Status>, Error> {
    let reloaded = ask(&context.host, Request::Reload).await?;
    reloaded.map_err(|error| Error::invalid(format!("{error:#}")))?;
    queries::status(State(context)).await
}

/// Start the binary anew, and move the live connections to it
#[utoipa::path(post, path = "/v1/upgrade", tag = "gateway", responses((status = 200, body = Upgraded),
    (status = 500, body = ErrorBody, description = "It failed, and the old process serves on")))]
pub(super) async fn upgrade(
    State(context): Shared,
    _: Query<NoParams>,
) -> Result<Json<Upgraded>, Error> {
    let failed = |error| Error::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"));
    let upgraded = ask(&context.host, Request::Upgrade).await?;
    upgraded.map(|pid| Json(Upgraded { pid })).map_err(failed)
}

async fn ask<T>(host: &Host, request: fn(oneshot::Sender<T>) -> Request) -> Result<T, Error> {
    let (reply, answer) = oneshot::channel();
    // A request that is not taken drops its reply.
    _ = host.requests.send(request(reply)).await;
    answer.await.map_err(|_| Error::Gone)
}

/// What it has or is configured to have. In a registry's pool, failing that, what a peer has:
/// Dubbo's default is 100, beside which a weight of 1 would get no work.
fn usual_weight(pool: &PoolView, address: SocketAddr) -> Option<u32> {
    let config = &pool.setup.config;
    let configured = (config.backends.iter()).find(|it| it.address.socket == address);
    let peer = pool.members.first().filter(|_| config.discovery.is_some());
    (pool.member(address).map(|it| it.weight))
        .or(configured.map(|it| it.weight))
        .or(peer.map(|it| it.weight))
}

fn subjects(addresses: &[SocketAddr]) -> Vec<Subject> {
    addresses.iter().copied().map(Subject::Backend).collect()
}

/// Waits for a pool to list the backend, and returns what is left of `limit`.
async fn await_listing(
    host: &Host,
    selector: &Selector,
    limit: Duration,
) -> Result<Duration, Error> {
    let began = Instant::now();
    let listed = (host.control).until(|it| it.standby || !selector.known(it).is_empty());
    let Ok(snapshot) = timeout(limit, listed).await else {
        let cause = format!("no pool lists {selector} after {}", Period(limit));
        return Err(Error::new(StatusCode::GATEWAY_TIMEOUT, cause));
    };
    if snapshot?.standby {
        return Err(Error::Gone);
    }
    // In whole milliseconds, since an error may quote it.
    let waited = Duration::from_millis(began.elapsed().as_millis() as u64);
    Ok(limit.saturating_sub(waited))
}

/// Even without `wait`, a healthy backend should be in service by the time its caller hears back.
async fn await_return(
    host: &Host,
    addresses: &[SocketAddr],
    params: ResumeParams,
) -> Result<(), Error> {
    let (readiness, limit) = match params.wait {
        Some(readiness) => (readiness, params.limit()),
        None => (Readiness::Checked, FIRST_CHECK),
    };
    let wait = |address: &SocketAddr| host.control.await_ready(*address, readiness, limit);
    match try_join_all(addresses.iter().map(wait)).await {
        Err(control::Error::NotReady { .. }) if params.wait.is_none() => Ok(()),
        other => Ok(other.map(drop)?),
    }
}
