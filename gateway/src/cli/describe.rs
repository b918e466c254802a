//! `ebbgate completions`, `man` and `openapi`: the program describes itself.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, print};
use crate::admin;

#[derive(clap::Subcommand)]
pub(super) enum Describe {
    /// Print a shell's completion script
    Completions { shell: Shell },
    /// Print the admin API's OpenAPI document
    Openapi,
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
}

impl Describe {
    pub(super) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "ebbgate", &mut script);
                print::line(String::from_utf8(script)?.trim_end());
            }
            Self::Openapi => print::json(&admin::openapi()),
            Self::Man { directory } => {
                clap_mangen::generate_to(Cli::command().disable_help_subcommand(true), &directory)
                    .with_context(|| format!("cannot write to {}", directory.display()))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
