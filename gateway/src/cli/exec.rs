//! `ebbgate exec`

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, bail};

use super::{client::Target, print};
use crate::{control::KernelStatus, kernel};

/// Run a client with its connections tracked and steered by the gateway on this host
#[derive(clap::Args)]
pub(super) struct Exec {
    /// The client and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    target: Target,
}

impl Exec {
    /// Becomes the command, so that its signals and exit status need no relaying.
    pub(super) async fn run(self) -> Result<ExitCode> {
        let gateways = self.target.gateways().await?;
        let [gateway] = gateways.all() else {
            bail!("a client can run under only one gateway; name it with --admin");
        };
        let cgroup = match gateway.status().await?.kernel {
            KernelStatus::On { exec_cgroup, .. } => exec_cgroup,
            KernelStatus::Off { reason } => {
                bail!("the gateway's kernel programs are off ({reason}); see `ebbgate doctor`")
            }
        };
        kernel::join(&cgroup).with_context(|| {
            format!(
                "cannot enter {}, which takes root on the gateway's host",
                cgroup.display()
            )
        })?;

        let program = &self.command[0];
        let error = Command::new(program).args(&self.command[1..]).exec();
        print::error(format_args!("cannot run {}: {error}", program.display()));
        // As a shell does.
        Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        }))
    }
}
