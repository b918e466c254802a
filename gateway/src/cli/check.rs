//! `ebbgate check`

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::print::{self, count};
use crate::{config::Config, lifecycle};

/// Validate a configuration file, and the certificates that it names
#[derive(clap::Args)]
pub(super) struct Check {
    file: PathBuf,
}

impl Check {
    pub(super) fn run(self) -> Result<ExitCode> {
        let config = Config::load(&self.file)?;
        lifecycle::check_certificates(&config)?;
        config.warnings().for_each(print::warning);
        let backends = config.pools.values().map(|pool| pool.backends.len());
        print::line(format_args!(
            "{} is valid: {}, {}, {}",
            self.file.display(),
            count(config.listeners.len() as u64, "listener"),
            count(config.pools.len() as u64, "pool"),
            count(backends.sum::<usize>() as u64, "backend"),
        ));
        Ok(ExitCode::SUCCESS)
    }
}
