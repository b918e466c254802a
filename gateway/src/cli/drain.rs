//! `ebbgate drain` and `ebbgate leave`

use std::{fmt, process::ExitCode, time::Duration};

use anyhow::Result;
use http::Method;
use indicatif::ProgressBar;
use tokio::time::sleep;

use super::{
    client::{Call, Gateways, Target},
    print::{self, count},
};
use crate::{
    admin::{Accepted, Backends, DrainParams, ListenerStatus},
    drain::{Blocker, Outcome, Verdict},
};

const REFRESH: Duration = Duration::from_millis(150);

/// Drain a backend, and return the moment that it is safe to stop
///
/// Exits 0 if all its work finished (clean), 3 if the deadline ended some (forced), 4 if work may
/// remain (unconfirmed), and 1 if the drain was refused or resumed meanwhile.
#[derive(clap::Args)]
pub(super) struct Drain {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    options: Options,
}

impl Drain {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let subject = self.subject.into_subject();
        self.options.run(&subject, subject.call("drain")).await
    }
}

/// Drain a backend, and take it out of a pool
///
/// Exits as `drain` does.
#[derive(clap::Args)]
pub(super) struct Leave {
    pool: String,
    /// The backend's host:port
    #[arg(value_name = "ADDR")]
    address: String,
    #[command(flatten)]
    options: Options,
}

impl Leave {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let path = ["pools", &self.pool, "backends", &self.address];
        let call = Call::new(Method::DELETE, path);
        let subject = Subject::Backend(self.address);
        self.options.run(&subject, call).await
    }
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    params: DrainParams,
    /// The same as --wait=false
    #[arg(long, conflicts_with = "wait")]
    no_wait: bool,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

impl Options {
    async fn run(mut self, subject: &Subject, call: Call) -> Result<ExitCode> {
        let gateways = self.target.gateways().await?;
        self.params.wait = self.params.wait.or(self.no_wait.then_some(false));
        let call = call.with(self.params);
        if self.params.wait == Some(false) {
            let accepted = gateways.every::<Accepted>(&call).await?;
            match self.json {
                true => print::json(&accepted[0]),
                false => print::line(format_args!("{subject} is draining")),
            }
            return Ok(ExitCode::SUCCESS);
        }
        let verdict = with_progress(&gateways, subject, &call, ProgressBar::new_spinner()).await?;
        match self.json {
            true => print::json(&verdict),
            false => print::line(report(subject, &verdict)),
        }
        Ok(exit_code(verdict.outcome))
    }
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct SubjectArgs {
    /// The backend's host:port, or a bare host for all its ports
    #[arg(value_name = "ADDR")]
    address: Option<String>,
    /// A listener, in place of a backend
    #[arg(long, short, value_name = "NAME")]
    listener: Option<String>,
}

impl SubjectArgs {
    pub(super) fn into_subject(self) -> Subject {
        match self.listener {
            Some(name) => Subject::Listener(name),
            None => Subject::Backend(self.address.unwrap_or_default()),
        }
    }
}

/// As the operator wrote it. The gateway resolves it.
pub(super) enum Subject {
    Backend(String),
    Listener(String),
}

impl Subject {
    pub(super) fn call(&self, verb: &str) -> Call {
        match self {
            Self::Backend(address) => Call::post(["backends", address, verb]),
            Self::Listener(name) => Call::post(["listeners", name, verb]),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend(address) => f.write_str(address),
            Self::Listener(name) => write!(f, "listener {name}"),
        }
    }
}

pub(super) fn exit_code(outcome: Outcome) -> ExitCode {
    ExitCode::from(match outcome {
        Outcome::Clean => 0,
        Outcome::Cancelled => 1,
        Outcome::Forced => 3,
        Outcome::Unconfirmed => 4,
    })
}

pub(super) fn report(subject: &Subject, verdict: &Verdict) -> String {
    let meaning = match (verdict.outcome, subject) {
        (Outcome::Clean | Outcome::Forced, Subject::Listener(_)) => "It has no clients left.",
        (Outcome::Clean, _) => "It is safe to stop.",
        (Outcome::Forced, _) => "No caller is waiting, but it may still be running what was cut.",
        (Outcome::Unconfirmed, _) => "It is not known to be idle. Drain again to keep waiting.",
        (Outcome::Cancelled, _) => "It was resumed meanwhile.",
    };
    let mut lines = vec![format!("{subject}: {}. {meaning}", print::tally(verdict))];
    let members = verdict.members.iter();
    lines.extend(members.map(|it| format!("  {}: {}", it.name, print::tally(&it.verdict))));
    lines.extend(print::blockers(&verdict.blockers));
    lines.join("\n")
}

/// Awaits a verdict. On a terminal, shows meanwhile what is left and the time to the deadline.
pub(super) async fn with_progress(
    gateways: &Gateways,
    subject: &Subject,
    call: &Call,
    spinner: ProgressBar,
) -> Result<Verdict> {
    let show = async {
        while !spinner.is_hidden() {
            sleep(REFRESH).await;
            let left = Left::fetch(gateways, subject).await;
            spinner.set_message(format!("draining {subject}: {left}"));
            spinner.tick();
        }
        std::future::pending().await
    };
    let verdict = tokio::select! {
        verdict = gateways.verdict(call) => verdict,
        never = show => never,
    };
    spinner.finish_and_clear();
    verdict
}

/// What a drain still waits for, over all gateways.
#[derive(Default)]
struct Left {
    in_flight: Option<u64>,
    connections: u64,
    deadline_ms: Option<u64>,
    blockers: Vec<Blocker>,
}

impl Left {
    async fn fetch(gateways: &Gateways, subject: &Subject) -> Self {
        let mut left = Self::default();
        match subject {
            Subject::Backend(address) => {
                let call = Call::get(["backends", address]);
                for (_, answer) in gateways.each::<Backends>(&call).await {
                    for it in answer.iter().flat_map(Backends::as_slice) {
                        *left.in_flight.get_or_insert(0) += it.in_flight;
                        let connections = it.connections.max(it.kernel_connections.unwrap_or(0));
                        left.add(connections, it.deadline_ms, &it.blockers);
                    }
                }
            }
            Subject::Listener(name) => {
                let call = Call::get(["listeners"]);
                for (_, answer) in gateways.each::<Vec<ListenerStatus>>(&call).await {
                    for it in answer.iter().flatten().filter(|it| *it.name == **name) {
                        left.add(it.connections, it.deadline_ms, &it.blockers);
                    }
                }
            }
        }
        left
    }

    fn add(&mut self, connections: u64, deadline_ms: Option<u64>, blockers: &[Blocker]) {
        self.connections += connections;
        self.deadline_ms = self.deadline_ms.max(deadline_ms);
        self.blockers.extend_from_slice(blockers);
    }
}

impl fmt::Display for Left {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(in_flight) = self.in_flight {
            write!(f, "{in_flight} in flight, ")?;
        }
        f.write_str(&count(self.connections, "connection"))?;
        if let Some(deadline) = self.deadline_ms {
            write!(f, ", {} to the deadline", print::millis(deadline))?;
        }
        print::blockers(&self.blockers).try_for_each(|line| write!(f, "\n{line}"))
    }
}
