//! A provider's place in a pool, at every gateway.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use http::{Method, StatusCode};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    admin::{BackendStatus, DrainParams, JoinParams, Period, PoolStatus},
    cli::client::{Call, Gateway, Gateways, Refusal, Target},
    config::Address,
    drain::{Outcome, Until, Verdict},
};

/// How often gateways are asked while one of them has yet to put the provider in service.
const EAGER: Duration = Duration::from_millis(250);
/// And afterwards, to find those that are new or have lost their state.
const RELAXED: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Seat {
    /// The pool to join. Not needed where the gateways find the provider in etcd
    #[arg(long, required_unless_present = "etcd")]
    pool: Option<String>,
    /// Where gateways reach the provider, as host:port
    #[arg(long, value_name = "ADDR")]
    pub(super) address: Address,
    /// Its share of the pool's work [default: what the pool gives it, or 1]
    #[arg(long)]
    pub(super) weight: Option<u32>,
    /// When a drain ends the work that is left [default: the gateway's drain.timeout]
    #[arg(long, short, value_name = "DURATION")]
    timeout: Option<Period>,
    #[command(flatten)]
    target: Target,
}

/// How the provider stands with one gateway.
#[derive(Default)]
struct Standing {
    has_joined: bool,
    /// An operator took it out, so it stays out.
    is_dismissed: bool,
    /// It has been found healthy, or an operator holds it drained.
    is_settled: bool,
    /// Logged once, not at every try.
    trouble: Option<String>,
}

impl Seat {
    /// Finds a wrong token or pool before the provider starts. A gateway that is away is no error.
    pub(super) async fn check(&self) -> Result<()> {
        let Ok(gateways) = self.target.gateways().await else {
            return Ok(());
        };
        for (gateway, pools) in gateways
            .each::<Vec<PoolStatus>>(&Call::get(["pools"]))
            .await
        {
            match (pools, &self.pool) {
                (Ok(pools), Some(name)) => ensure!(
                    pools.iter().any(|pool| *pool.name == **name),
                    "the gateway at {} has no pool {name}; `ebbgate status` lists its pools",
                    gateway.address,
                ),
                (Err(error), _) if is_refusal(&error, StatusCode::UNAUTHORIZED) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Joins every gateway, and keeps it so. Calls `on_settled` once, when the first has checked it.
    pub(super) async fn keep(&self, on_settled: impl FnOnce()) -> ! {
        let mut on_settled = Some(on_settled);
        let mut standings = BTreeMap::<SocketAddr, Standing>::new();
        let mut trouble = None;
        loop {
            let gateways = self.gateways().await;
            complain(&mut trouble, gateways.as_ref().err());
            if let Ok(gateways) = gateways {
                let visits = gateways.all().iter().map(|gateway| {
                    let mut standing = standings.remove(&gateway.address).unwrap_or_default();
                    async move {
                        let visited = self.visit(gateway, &mut standing).await;
                        complain(&mut standing.trouble, visited.err().as_ref());
                        (gateway.address, standing)
                    }
                });
                standings = join_all(visits).await.into_iter().collect();
            }
            let settled = standings.values().filter(|it| it.is_settled).count();
            if let Some(on_settled) = on_settled.take_if(|_| settled > 0) {
                on_settled();
            }
            let is_done = settled >= standings.len().max(1);
            sleep(if is_done { RELAXED } else { EAGER }).await;
        }
    }

    /// Drains the provider at every gateway and leaves. Nothing stops it, since the stop is coming.
    pub(super) async fn give_up(&self) {
        let gateways = match self.gateways().await {
            Ok(gateways) => gateways,
            Err(error) => return warn!("cannot drain: {error:#}"),
        };
        let leave = async |gateway: &Gateway| match self.leave(gateway).await {
            Ok(None) => {}
            Ok(Some(verdict)) => {
                let Verdict {
                    outcome,
                    tally,
                    elapsed_ms,
                    ..
                } = verdict;
                let (gateway, finished, cut) = (gateway.address, tally.finished, tally.cut);
                match outcome {
                    Outcome::Clean => {
                        info!(%gateway, verdict = %outcome, elapsed_ms, finished, "drained")
                    }
                    _ => warn!(%gateway, verdict = %outcome, elapsed_ms, finished, cut, "drained"),
                }
            }
            Err(error) => warn!("cannot drain: {error:#}"),
        };
        join_all(gateways.all().iter().map(leave)).await;
    }

    async fn gateways(&self) -> Result<Gateways> {
        Ok(self.target.gateways().await?.across_token_changes())
    }

    /// Never resumes: an operator's drain outlasts the provider's restarts.
    async fn visit(&self, gateway: &Gateway, standing: &mut Standing) -> Result<()> {
        let known = self.look_up(gateway).await?;
        let is_due = !standing.has_joined || known.is_none() && !standing.is_dismissed;
        let backend = match (self.pool.as_deref().filter(|_| is_due), known) {
            (Some(pool), _) => self.join(gateway, pool).await?,
            (None, Some(known)) => known,
            (None, None) => return Ok(()),
        };
        let is_held = backend.reasons.iter().any(|reason| reason.is_intent());
        standing.has_joined = true;
        standing.is_dismissed = !backend.pools.iter().any(|pool| self.is_ours(pool));
        standing.is_settled |= is_held || backend.healthy && !backend.pools.is_empty();
        Ok(())
    }

    async fn join(&self, gateway: &Gateway, pool: &str) -> Result<BackendStatus> {
        let call = self.membership(Method::PUT, pool).with(JoinParams {
            weight: self.weight,
            ..JoinParams::default()
        });
        let joined = gateway.send::<BackendStatus>(&call).await?;
        info!(gateway = %gateway.address, pool, state = %joined.state, "joined");
        Ok(joined)
    }

    async fn leave(&self, gateway: &Gateway) -> Result<Option<Verdict>> {
        let Some(backend) = self.look_up(gateway).await? else {
            return Ok(None);
        };
        let drain = || Call::post(["backends", &self.address.to_string(), "drain"]);
        let (call, until) = match (&self.pool, &*backend.pools) {
            (_, [only]) if self.is_ours(only) => {
                (self.membership(Method::DELETE, only), Until::Gone)
            }
            (None, _) | (_, []) => (drain(), Until::Gone),
            // Another pool keeps listing it, so only its return can end the drain.
            _ => (drain(), Until::Restart),
        };
        let params = DrainParams {
            timeout: self.timeout,
            force: true,
            until: Some(until),
            wait: None,
        };
        gateway.send(&call.with(params)).await.map(Some)
    }

    async fn look_up(&self, gateway: &Gateway) -> Result<Option<BackendStatus>> {
        let call = Call::get(["backends", &self.address.to_string()]);
        match gateway.send(&call).await {
            Err(error) if is_refusal(&error, StatusCode::NOT_FOUND) => Ok(None),
            answer => answer.map(Some),
        }
    }

    fn is_ours(&self, pool: &str) -> bool {
        self.pool.as_deref() == Some(pool)
    }

    fn membership(&self, method: Method, pool: &str) -> Call {
        Call::new(
            method,
            ["pools", pool, "backends", &self.address.to_string()],
        )
    }
}

fn is_refusal(error: &anyhow::Error, status: StatusCode) -> bool {
    (error.downcast_ref::<Refusal>()).is_some_and(|refusal| refusal.status == status)
}

fn complain(last: &mut Option<String>, error: Option<&anyhow::Error>) {
    let trouble = error.map(|error| format!("{error:#}"));
    if let Some(cause) = trouble.as_ref().filter(|_| trouble != *last) {
        warn!("will keep trying: {cause}");
    }
    *last = trouble;
}
