//! `ebbgate bench drain`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::client::{Call, Gateways, Target};
use super::print::{self, Table};
use super::signals::interruption;
use crate::admin::{Backends, DrainParams, Period, ResumeParams};
use crate::control::Readiness;
use crate::demo::{millis, percentile};
use crate::drain::{Outcome, Tally};

/// The deadline that the gateway is given. It is resumed long before, so it cuts nothing.
const NEVER: Period = Period(Duration::from_hours(24));
/// How long a resume may take to pass its checks and, if asked, to warm up.
const RETURN_LIMIT: Period = Period(Duration::from_hours(1));

/// Measure a running gateway
#[derive(clap::Subcommand)]
pub(super) enum Bench {
    Drain(Drain),
}

impl Bench {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let Self::Drain(drain) = self;
        drain.run().await
    }
}

/// Drain and resume one backend many times, and print percentiles
///
/// It adds no load of its own and cuts no call: a drain that outlasts --timeout is cancelled and
/// ends the run. The backend is left in service.
#[derive(clap::Args)]
pub(super) struct Drain {
    /// The backend's host:port [default: the first that is in service]
    #[arg(value_name = "ADDR")]
    backend: Option<String>,
    /// How many drains
    #[arg(long, short = 'n', default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long the backend serves between drains
    #[arg(long, default_value = "200ms", value_name = "DURATION")]
    pause: Period,
    /// What each resume waits for. With `active`, every drain meets the backend's full load
    #[arg(long, default_value = "healthy", value_name = "STATE")]
    wait: Readiness,
    /// How long to wait for each verdict
    #[arg(long, short, default_value = "10s", value_name = "DURATION")]
    timeout: Period,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// One drain and the resume after it.
#[derive(Serialize)]
struct Round {
    drain_ms: f64,
    resume_ms: f64,
    #[serde(flatten)]
    tally: Tally,
}

impl Drain {
    async fn run(self) -> Result<ExitCode> {
        let gateways = self.target.gateways().await?;
        let backend = self.choose(&gateways).await?;
        let mut rounds = Vec::new();
        let measured = tokio::select! {
            measured = self.measure(&gateways, &backend, &mut rounds) => measured,
            () = interruption()? => Err(anyhow!("interrupted")),
        };
        if measured.is_err() {
            let resume = Call::post(["backends", &backend, "resume"]);
            if let Err(error) = gateways.every::<Backends>(&resume).await {
                print::note(format_args!("{backend} may still be drained: {error:#}"));
            }
        }
        if !rounds.is_empty() {
            self.report(&backend, &rounds);
        }
        measured.map(|()| ExitCode::SUCCESS)
    }

    /// Refuses a backend that is closed, since resuming it would undo someone's drain.
    async fn choose(&self, gateways: &Gateways) -> Result<String> {
        let backend = match &self.backend {
            Some(backend) => backend.clone(),
            None => (gateways.first().status().await?.backends.iter())
                .find(|it| it.healthy && it.reasons.is_empty())
                .map(|it| it.address.to_string())
                .context("no backend is in service")?,
        };
        let known: Vec<Backends> = gateways.every(&Call::get(["backends", &backend])).await?;
        for it in known.iter().flat_map(Backends::as_slice) {
            ensure!(
                it.reasons.is_empty(),
                "{} is {}; choose one in service",
                it.address,
                it.state
            );
            ensure!(
                it.healthy,
                "{} is unhealthy; choose one in service",
                it.address
            );
        }
        Ok(backend)
    }

    async fn measure(
        &self,
        gateways: &Gateways,
        backend: &str,
        rounds: &mut Vec<Round>,
    ) -> Result<()> {
        let drain = Call::post(["backends", backend, "drain"]).with(DrainParams {
            timeout: Some(NEVER),
            ..DrainParams::default()
        });
        let resume = Call::post(["backends", backend, "resume"]).with(ResumeParams {
            wait: Some(self.wait),
            timeout: Some(RETURN_LIMIT),
        });
        let progress = ProgressBar::new(self.rounds.into());
        for _ in progress
            .with_finish(indicatif::ProgressFinish::AndClear)
            .wrap_iter(0..self.rounds)
        {
            sleep(self.pause.0).await;
            let asked = Instant::now();
            let verdict = timeout(self.timeout.0, gateways.verdict(&drain)).await;
            let verdict = verdict
                .map_err(|_| anyhow!("{backend} still had work after {}", self.timeout))??;
            let drained = Instant::now();
            ensure!(
                verdict.outcome == Outcome::Clean,
                "a drain was {}",
                print::tally(&verdict)
            );
            gateways.every::<Backends>(&resume).await?;
            rounds.push(Round {
                drain_ms: millis(drained - asked),
                resume_ms: millis(drained.elapsed()),
                tally: verdict.tally,
            });
        }
        Ok(())
    }

    fn report(&self, backend: &str, rounds: &[Round]) {
        let spread = |read: fn(&Round) -> f64| {
            let samples: Vec<_> = rounds.iter().map(read).collect();
            [0.0, 50.0, 90.0, 99.0, 100.0].map(|it| percentile(&samples, it).unwrap_or_default())
        };
        let (drain, resume) = (spread(|it| it.drain_ms), spread(|it| it.resume_ms));
        if self.json {
            let [drain, resume] = [drain, resume].map(|[min, p50, p90, p99, max]| {
                json!({ "min": min, "p50": p50, "p90": p90, "p99": p99, "max": max })
            });
            let summary = json!({ "backend": backend, "drain_ms": drain, "resume_ms": resume, "rounds": rounds });
            return print::json(&summary);
        }
        let mut table = Table::new(&["MILLISECONDS", ">MIN", ">P50", ">P90", ">P99", ">MAX"]);
        for (name, spread) in [("drain to verdict", drain), ("resume to ready", resume)] {
            let [min, p50, p90, p99, max] = spread.map(|ms| format!("{ms:.2}"));
            table.row(&[&name, &min, &p50, &p90, &p99, &max]);
        }
        let busy = rounds.iter().filter(|it| it.tally.finished > 0).count();
        let drains = print::count(rounds.len() as u64, "clean drain");
        print::line(format_args!(
            "{table}\n{drains} of {backend}; {busy} waited for running work."
        ));
    }
}
