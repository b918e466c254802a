//! `ebbgate run`

use std::{borrow::Cow, num::NonZeroUsize, path::PathBuf, process::ExitCode};

use anyhow::{Result, anyhow};

use super::{credentials, log, print};
use crate::{
    admin::{Token, dialable},
    config::{Config, KernelMode, LogFormat, Protocol},
    lifecycle::{self, Started},
};

/// The name of the listener and of the pool that flags describe.
const NAME: &str = "default";

/// Run the gateway
///
/// TERM and INT stop it gracefully, HUP reloads the file, and USR2 upgrades it in place.
#[derive(clap::Args)]
pub(super) struct Run {
    /// The configuration file
    #[arg(long, short, value_name = "FILE")]
    #[arg(required_unless_present = "listen", conflicts_with = "Flags")]
    config: Option<PathBuf>,
    /// How to write logs, in place of the file's log.format
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Without a file")]
struct Flags {
    /// Where clients connect
    #[arg(long, short, value_name = "ADDR", requires = "protocol")]
    listen: Option<String>,
    /// What they speak
    #[arg(long, short)]
    protocol: Option<Protocol>,
    /// The backends of the pool `default`
    #[arg(long, short, value_name = "ADDR", num_args = 1.., value_delimiter = ',')]
    backend: Vec<String>,
    /// Where the admin API listens [default: 127.0.0.1:9900]
    #[arg(long, value_name = "ADDR")]
    admin: Option<String>,
    /// Where drains and the token are kept [default: ~/.local/state/ebbgate]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Worker threads [default: one for each CPU]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroUsize>,
    /// Whether to load the kernel programs [default: auto]
    #[arg(long, value_name = "MODE")]
    kernel: Option<KernelMode>,
}

impl Run {
    pub(super) fn run(self) -> Result<ExitCode> {
        let config = match &self.config {
            Some(path) => Config::load(path),
            None => self.flags.into_config(),
        };
        let configured = config.as_ref().ok().map(|config| config.log.format);
        let format = self.log_format.or(configured).unwrap_or_default();
        let _flushed_on_exit = log::start(format);
        lifecycle::run(self.config, config, |config, started| {
            credentials::advertise(started.admin, &started.state_dir);
            if format == LogFormat::Text && !started.is_successor {
                print::line(welcome(config, started));
            }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Flags {
    /// Goes by way of TOML, so that flags are checked by the same rules as a file.
    fn into_config(self) -> Result<Config> {
        let mut text = format!("listener.{NAME}.pool = '{NAME}'\n");
        let state_dir = self.state_dir.map(std::path::absolute).transpose()?;
        let settings = serde_json::json!({
            format!("listener.{NAME}.listen"): self.listen,
            format!("listener.{NAME}.protocol"): self.protocol,
            format!("pool.{NAME}.backends"): self.backend,
            "admin.listen": self.admin,
            "state_dir": state_dir,
            "workers": self.workers,
            "kernel.mode": self.kernel,
        });
        for (key, value) in settings.as_object().into_iter().flatten() {
            // These strings, numbers and lists are written alike in JSON and in TOML.
            if !value.is_null() {
                text += &format!("{key} = {value}\n");
            }
        }
        Config::parse(&text).map_err(|error| anyhow!("{}", error.message()))
    }
}

/// Says how to drain a backend of this very gateway.
fn welcome(config: &Config, started: &Started) -> String {
    let scheme = config.admin.tls.as_ref().map_or("http", |_| "https");
    let url = format!("{scheme}://{}", dialable(started.admin));
    let mut backends = config.pools.values().flat_map(|pool| &pool.backends);
    let backend = (backends.next()).map_or("HOST:PORT".into(), |it| it.address.to_string());
    let token = match Token::from_environment() {
        Ok(Some(_)) => format!("${}", Token::VARIABLE),
        _ => {
            let file = Token::file_in(&started.state_dir);
            format!("$(cat {})", quote(&file.to_string_lossy()))
        }
    };
    let drain = format!("{url}/v1/backends/{backend}/drain");
    // Without -g, curl reads the brackets of an IPv6 address as a range.
    let curl = if drain.contains('[') {
        "curl -g"
    } else {
        "curl"
    };
    format!(
        "ebbgate is ready. Its status page is at {url}/\n\
         To drain a backend, and hear when it is safe to stop:\n\n  \
         {curl} -X POST -H \"Authorization: Bearer {token}\" {}\n",
        quote(&drain)
    )
}

/// One word for a POSIX shell.
fn quote(word: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/:._-".contains(c);
    match word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")).into(),
    }
}
