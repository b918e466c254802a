//! `ebbgate resume`, `join`, `reload` and `upgrade`: one request each, to every gateway.

use std::process::ExitCode;

use anyhow::Result;
use http::Method;

use super::{
    client::Call,
    drain::{Subject, SubjectArgs},
    output::Output,
    print,
    status::remark,
};
use crate::admin::{Backends, JoinParams, ListenerStatus, ResumeParams, Status, Upgraded};

/// Put a drained backend back in service
#[derive(clap::Args)]
pub(super) struct Resume {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    params: ResumeParams,
    #[command(flatten)]
    output: Output,
}

impl Resume {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let subject = self.subject.into_subject();
        let call = subject.call("resume").with(self.params);
        let describe = |it: &ListenerStatus| format!("{subject} is {}", print::state(it.state));
        match subject {
            Subject::Backend(_) => self.output.run(call, describe_backends).await,
            Subject::Listener(_) => self.output.run(call, describe).await,
        }
    }
}

/// Add a backend to a pool, or change its weight
#[derive(clap::Args)]
pub(super) struct Join {
    pool: String,
    /// The backend's host:port
    #[arg(value_name = "ADDR")]
    address: String,
    #[command(flatten)]
    params: JoinParams,
    #[command(flatten)]
    output: Output,
}

impl Join {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let path = ["pools", &self.pool, "backends", &self.address];
        let call = Call::new(Method::PUT, path).with(self.params);
        self.output.run(call, describe_backends).await
    }
}

/// Make the gateway read its configuration file again
///
/// A file that cannot be used changes nothing.
#[derive(clap::Args)]
pub(super) struct Reload {
    #[command(flatten)]
    output: Output,
}

impl Reload {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let describe = |_: &Status| "reloaded".to_owned();
        self.output.run(Call::post(["reload"]), describe).await
    }
}

/// Make the gateway start its binary anew, and move the live connections to it
///
/// If that fails, the old process serves on.
#[derive(clap::Args)]
pub(super) struct Upgrade {
    #[command(flatten)]
    output: Output,
}

impl Upgrade {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let describe = |it: &Upgraded| format!("upgraded: process {} serves now", it.pid);
        self.output.run(Call::post(["upgrade"]), describe).await
    }
}

fn describe_backends(backends: &Backends) -> String {
    let lines = backends.as_slice().iter().map(|backend| {
        let state = format!("{} is {}", backend.address, print::state(backend.state));
        match remark(backend) {
            remark if remark.is_empty() => state,
            remark => format!("{state} ({remark})"),
        }
    });
    lines.collect::<Vec<_>>().join("\n")
}
