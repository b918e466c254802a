//! `ebbgate roll`

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    num::NonZeroUsize,
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use console::style;
use futures_util::{StreamExt, future::join_all};
use indicatif::{MultiProgress, ProgressBar};
use rustix::process::Signal;
use serde::{Serialize, de::IgnoredAny};
use tokio::process::Command;

use super::{
    client::{Call, Gateways, Target},
    drain::{Subject, exit_code, with_progress},
    print::{self, count},
    signals::catch,
};
use crate::{
    admin::{DrainParams, Period, PoolStatus, ResumeParams},
    control::Readiness,
    drain::{Outcome, Verdict},
};

/// Restart a pool's backends in turn: drain, run a command, await health, resume
///
/// Stops at the first failure, and leaves the rest untouched. A backend whose drain was not clean
/// is resumed without being restarted; one whose restart failed stays drained. Backends that an
/// operator has drained are skipped.
#[derive(clap::Args)]
pub(super) struct Roll {
    pool: String,
    /// How many backends to restart at a time
    #[arg(long, short, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// When a drain ends the work that is left [default: the gateway's drain.timeout]
    #[arg(long, short, value_name = "DURATION")]
    timeout: Option<Period>,
    /// Drain even if that takes the pool below its min_active
    #[arg(long, short)]
    force: bool,
    /// Go on after a drain whose deadline ended some work
    #[arg(long)]
    allow_forced: bool,
    /// How far a backend must have come before the next is drained
    #[arg(long, short, value_name = "STATE", default_value = "healthy")]
    wait: Readiness,
    /// How long to wait for that
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    ready_timeout: Period,
    /// Print a line of JSON for each backend, and the command's output to standard error
    #[arg(long)]
    json: bool,
    /// Restarts one backend, and returns once its old process has gone. No shell is involved:
    /// {address}, {host} and {port} are replaced within each argument
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
    #[command(flatten)]
    target: Target,
}

impl Roll {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let mut interrupts = catch([Signal::INT, Signal::TERM])?;
        let rollout = Rollout {
            gateways: self.target.gateways().await?,
            held: RefCell::default(),
            returning: RefCell::default(),
            roll: self,
        };
        let ended = tokio::select! {
            ended = rollout.all() => ended,
            _ = interrupts.next() => Err(anyhow::anyhow!("interrupted")),
        };
        for address in rollout.returning.take() {
            rollout.drain_again(address).await;
        }
        for address in rollout.held.take() {
            print::note(format_args!(
                "{address} is left drained; `ebbgate resume {address}` puts it back"
            ));
        }
        ended
    }
}

struct Rollout {
    roll: Roll,
    gateways: Gateways,
    /// Drained by us, and not yet back in service.
    held: RefCell<BTreeSet<SocketAddr>>,
    /// Those of them that are restarted and resumed, and have yet to pass their checks.
    returning: RefCell<BTreeSet<SocketAddr>>,
}

/// What became of one backend.
#[derive(Serialize)]
struct Step {
    address: SocketAddr,
    drain: Option<Verdict>,
    /// It was restarted, and is back in service.
    rolled: bool,
    error: Option<String>,
}

/// A backend, over all gateways.
#[derive(Default)]
struct Condition {
    is_unhealthy: bool,
    is_held: bool,
}

impl Rollout {
    async fn all(&self) -> Result<ExitCode> {
        let members = self.members().await?;
        let pool = &self.roll.pool;
        ensure!(!members.is_empty(), "pool {pool} has no backends");
        // Restarting the unhealthy first costs no capacity, and may bring some back.
        let mut order: Vec<_> = members.keys().copied().collect();
        order.sort_by_key(|address| !members[address].is_unhealthy);

        let total = count(order.len() as u64, "backend");
        let mut rolled = 0;
        for batch in order.chunks(self.roll.batch.get()) {
            let members = self.members().await?;
            let (due, skipped): (Vec<_>, Vec<_>) = (batch.iter())
                .partition(|address| members.get(address).is_some_and(|it| !it.is_held));
            for address in skipped {
                self.say(address, "skipped: it is drained, or has left the pool");
            }
            let steps = self.batch(&due).await;
            rolled += steps.iter().filter(|step| step.rolled).count();
            if self.roll.json {
                (steps.iter()).for_each(|step| print::line(serde_json::json!(step)));
            }
            if steps.iter().any(|step| step.error.is_some()) {
                for step in &steps {
                    if let Some(error) = &step.error {
                        print::error(format_args!("{}: {error}", step.address));
                    }
                }
                print::note(format_args!(
                    "stopped after {rolled} of {total}; the rest are untouched"
                ));
                let verdicts = steps.iter().filter_map(|step| step.drain.as_ref());
                let unfit = verdicts.filter(|it| !self.accepts(it)).map(|it| it.outcome);
                return Ok(unfit.max().map_or(ExitCode::FAILURE, exit_code));
            }
        }
        if !self.roll.json {
            print::line(format_args!("rolled {rolled} of {total} in pool {pool}"));
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn members(&self) -> Result<BTreeMap<SocketAddr, Condition>> {
        let name = &self.roll.pool;
        let mut members = BTreeMap::<_, Condition>::new();
        for pools in (self
            .gateways
            .every::<Vec<PoolStatus>>(&Call::get(["pools"])))
        .await?
        {
            let pool = pools.into_iter().find(|pool| *pool.name == **name);
            let pool = pool.with_context(|| {
                format!("there is no pool {name}; `ebbgate status` lists the pools")
            })?;
            for backend in pool.backends.into_iter().map(|member| member.backend) {
                let condition = members.entry(backend.address).or_default();
                condition.is_unhealthy |= !backend.healthy;
                condition.is_held |= backend.reasons.iter().any(|reason| reason.is_intent());
            }
        }
        Ok(members)
    }

    /// Restarts all of a batch or none of it.
    async fn batch(&self, addresses: &[SocketAddr]) -> Vec<Step> {
        let spinners = MultiProgress::new();
        let drain = |address: &_| self.drain(*address, spinners.add(ProgressBar::new_spinner()));
        let mut steps = join_all(addresses.iter().map(drain)).await;
        for step in &steps {
            (step.drain.iter()).for_each(|verdict| self.say(step.address, &print::tally(verdict)));
        }
        if steps.iter().any(|step| step.error.is_some()) {
            for address in self.held.clone().into_inner() {
                _ = self.resume(address, ResumeParams::default()).await;
            }
            return steps;
        }
        let restarts = steps
            .iter_mut()
            .map(async |step| match self.restart(step.address).await {
                Ok(()) => step.rolled = true,
                Err(error) => step.error = Some(format!("{error:#}")),
            });
        join_all(restarts).await;
        steps
    }

    async fn drain(&self, address: SocketAddr, spinner: ProgressBar) -> Step {
        let subject = Subject::Backend(address.to_string());
        let call = subject.call("drain").with(DrainParams {
            timeout: self.roll.timeout,
            force: self.roll.force,
            ..DrainParams::default()
        });
        self.held.borrow_mut().insert(address);
        let drained = with_progress(&self.gateways, &subject, &call, spinner).await;
        let error = match &drained {
            Ok(verdict) if self.accepts(verdict) => None,
            Ok(verdict) => Some(complaint(verdict)),
            Err(error) => Some(format!("{error:#}")),
        };
        Step {
            address,
            drain: drained.ok(),
            rolled: false,
            error,
        }
    }

    fn accepts(&self, verdict: &Verdict) -> bool {
        verdict.outcome == Outcome::Clean
            || verdict.outcome == Outcome::Forced && self.roll.allow_forced
    }

    async fn restart(&self, address: SocketAddr) -> Result<()> {
        let substitute = |word: &String| {
            word.replace("{address}", &address.to_string())
                .replace("{host}", &address.ip().to_string())
                .replace("{port}", &address.port().to_string())
        };
        let words: Vec<_> = self.roll.command.iter().map(substitute).collect();
        self.say(address, &format!("running {}", words.join(" ")));
        let mut command = Command::new(&words[0]);
        if self.roll.json {
            command.stdout(Stdio::from(io::stderr()));
        }
        let status = command.args(&words[1..]).status().await;
        let status = status.with_context(|| format!("cannot run {}", words[0]))?;
        ensure!(status.success(), "the command failed ({status})");

        let params = ResumeParams {
            wait: Some(self.roll.wait),
            timeout: Some(self.roll.ready_timeout),
        };
        self.returning.borrow_mut().insert(address);
        let returned = self.resume(address, params).await;
        if returned.is_err() {
            self.drain_again(address).await;
        }
        self.returning.borrow_mut().remove(&address);
        returned.inspect(|()| self.say(address, "back in service"))
    }

    /// Or it would enter service unwatched, whenever it first passed a check.
    async fn drain_again(&self, address: SocketAddr) {
        let call = Call::post(["backends", &address.to_string(), "drain"]).with(DrainParams {
            timeout: self.roll.timeout,
            force: true,
            wait: Some(false),
            until: None,
        });
        self.gateways.each::<IgnoredAny>(&call).await;
    }

    async fn resume(&self, address: SocketAddr, params: ResumeParams) -> Result<()> {
        let call = Call::post(["backends", &address.to_string(), "resume"]).with(params);
        self.gateways.every::<IgnoredAny>(&call).await?;
        self.held.borrow_mut().remove(&address);
        Ok(())
    }

    fn say(&self, address: SocketAddr, news: &str) {
        if !self.roll.json {
            print::line(format_args!("{}  {news}", style(address).bold()));
        }
    }
}

fn complaint(verdict: &Verdict) -> String {
    let summary = match verdict.outcome {
        Outcome::Forced => "its deadline ended some work; raise --timeout, or pass --allow-forced",
        Outcome::Cancelled => "someone resumed it",
        _ => "its drain is unconfirmed",
    };
    let lines = [summary.to_owned()].into_iter();
    let lines: Vec<_> = lines.chain(print::blockers(&verdict.blockers)).collect();
    lines.join("\n")
}
