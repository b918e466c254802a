//! `ebbgate check`

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};

use super::print::{self, count};
use crate::{config::Config, proxy::tls, store};

/// Validate a configuration file, and the certificates that it names
#[derive(clap::Args)]
pub(super) struct Check {
    file: PathBuf,
}

impl Check {
    pub(super) fn run(self) -> Result<ExitCode> {
        let config = Config::load(&self.file)?;
        store::check(&config)?;
        if let Some(settings) = &config.admin.tls {
            tls::server_config(settings, &[]).context("admin.tls")?;
        }
        for (name, listener) in &config.listeners {
            if let Some(settings) = &listener.tls {
                tls::server_config(settings, &[]).with_context(|| format!("listener {name}"))?;
            }
        }
        for (name, pool) in &config.pools {
            if let Some(settings) = &pool.tls {
                tls::client_config(settings).with_context(|| format!("pool {name}"))?;
            }
        }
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
