//! Sends one request to every gateway, and prints the answers.

use std::process::ExitCode;

use anyhow::{Result, bail};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    client::{Call, Target},
    print,
};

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
