//! `ebbgate resume`, `join`, `reload` and `upgrade`: one request each, to every gateway.

use std::process::ExitCode;

use anyhow::{Result, bail};
use http::Method;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    client::{Call, Target},
    drain::{Subject, SubjectArgs},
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

#[derive(clap::Args)]
pub(super) struct Output {
    /// Print the answer as JSON; those of several gateways as an object, by address
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) target: Target,
}

impl Output {
    /// Prints each gateway's answer, and fails if any gateway did.
    pub(super) async fn run<T: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        describe: impl Fn(&T) -> String,
    ) -> Result<ExitCode> {
        let gateways = self.target.gateways().await?;
        let mut answers = gateways.each::<T>(&call).await;
        if answers.len() == 1 {
            let answer = answers.swap_remove(0).1?;
            match self.json {
                true => print::json(&answer),
                false => print::line(describe(&answer)),
            }
            return Ok(ExitCode::SUCCESS);
        }
        let mut by_address = serde_json::Map::new();
        for (gateway, answer) in &answers {
            let (text, value) = match answer {
                Ok(answer) => (describe(answer), json!(answer)),
                Err(error) => (format!("{error:#}"), json!({"error": format!("{error:#}")})),
            };
            by_address.insert(gateway.address.to_string(), value);
            if !self.json {
                print::line(format_args!("gateway {}: {text}", gateway.address));
            }
        }
        if self.json {
            print::json(&by_address);
        }
        match answers.iter().filter(|(_, it)| it.is_err()).count() {
            0 => Ok(ExitCode::SUCCESS),
            failed => bail!("{failed} of {} gateways failed", answers.len()),
        }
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
