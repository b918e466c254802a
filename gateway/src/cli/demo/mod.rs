//! `ebbgate demo`

mod show;
mod stage;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::timeout;

use self::stage::Stage;
use super::{print, signals::interruption};
use crate::demo::{Call, Client, Protocol, serve_until_terminated};

/// The show takes about a third of this.
const LIMIT: Duration = Duration::from_secs(18);

/// See it work: drain, kill and restart sample providers under load
///
/// Runs a real gateway in front of Dubbo, HTTP and TCP providers, all on loopback, and prints what
/// it observes. Exits 0 if no call failed. The kernel's part needs root.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Demo {
    /// Keep it all running afterwards, and print a link to the status page
    #[arg(long)]
    hold: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

/// The demo's own child processes.
#[derive(clap::Subcommand)]
enum Role {
    /// Serve sample calls until TERM
    #[command(hide = true)]
    Provider {
        #[arg(long)]
        protocol: Protocol,
        #[arg(long)]
        listen: SocketAddr,
        /// Print every event, and end when standard input does
        #[arg(long)]
        witness: bool,
    },
    /// Make one sample call, and print its reply
    #[command(hide = true)]
    Call {
        #[arg(long)]
        protocol: Protocol,
        #[arg(long, default_value_t = 0)]
        id: u64,
        address: SocketAddr,
    },
}

impl Demo {
    pub(super) async fn run(self) -> Result<ExitCode> {
        match self.role {
            None => return demonstrate(self.hold).await,
            Some(Role::Provider {
                protocol,
                listen,
                witness,
            }) => (serve_until_terminated(protocol, listen, witness).await)
                .with_context(|| format!("cannot serve on {listen}"))?,
            Some(Role::Call {
                protocol,
                id,
                address,
            }) => {
                let mut client = Client::connect(protocol, address).await?;
                let reply = client
                    .call(Call {
                        id,
                        ..Call::quick()
                    })
                    .await;
                print::line(reply.map_err(|cause| anyhow!(cause))?);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn demonstrate(hold: bool) -> Result<ExitCode> {
    let interrupted = interruption()?;
    let mut stage = Stage::build().await?;
    let mut passed = false;
    let play = async {
        let show = timeout(LIMIT, show::play(&mut stage)).await;
        passed = show.context("the demo ran out of time")??;
        if hold && passed {
            show::hold(&mut stage).await?;
        }
        anyhow::Ok(())
    };
    let played = tokio::select! {
        played = play => played,
        () = interrupted => Ok(()),
    };
    let log = stage.log();
    stage.strike().await;
    played.map_err(|error| anyhow!("{error:#}\n\nThe gateway's log ends:\n{log}"))?;
    Ok(ExitCode::from(u8::from(!passed)))
}
