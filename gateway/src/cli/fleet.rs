//! `ebbgate fleet`

use std::process::ExitCode;

use anyhow::Result;
use console::style;
use http::Method;

use super::{
    client::Call,
    output::Output,
    print::{Table, inert},
};
use crate::fleet::Roll;

/// Show the fleet's members, or forget one
#[derive(clap::Subcommand)]
pub(super) enum Fleet {
    /// List the members, and the backends that are drained across the fleet
    Status {
        #[command(flatten)]
        output: Output,
    },
    /// Stop waiting for a member that vanished without leaving
    ///
    /// Be sure that it has stopped: a member that is only cut off may still be using a backend.
    Forget {
        name: String,
        #[command(flatten)]
        output: Output,
    },
}

impl Fleet {
    pub(super) async fn run(self) -> Result<ExitCode> {
        match self {
            Self::Status { output } => output.run(Call::get(["fleet"]), describe).await,
            Self::Forget { name, output } => {
                let call = Call::new(Method::DELETE, ["fleet", "members", &name]);
                output.run(call, |_: &Roll| format!("forgot {name}")).await
            }
        }
    }
}

fn describe(roll: &Roll) -> String {
    let mut table = Table::new(&["MEMBER", "STATE", ""]);
    for member in &roll.members {
        let (state, remark) = match (member.present, member.name == roll.name) {
            (true, true) => (style("present").green(), "this gateway"),
            (true, false) => (style("present").green(), ""),
            (false, _) => (style("vanished").red(), "drains are unconfirmed without it"),
        };
        table.row(&[&inert(&member.name), &state, &remark]);
    }
    let drains: Vec<_> = roll.drains.iter().map(ToString::to_string).collect();
    match drains.is_empty() {
        true => format!("{table}\nNo backend is drained."),
        false => format!("{table}\nDrained: {}", drains.join(", ")),
    }
}
