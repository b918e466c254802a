//! Measures ebbgate beside HAProxy, nginx and Envoy, in interleaved rounds of one run.

mod bench;
mod control;
mod cost;
mod drain;
mod fleet;
mod kernel;
mod latency;
mod machine;
mod memory;
mod operator;
mod plot;
mod proxy;
mod report;
mod scale;
mod shutdown;

use std::panic::{AssertUnwindSafe, resume_unwind};

use anyhow::Result;
use clap::Parser;
use futures_util::FutureExt;

use crate::bench::{Bench, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut bench = Bench::new(Options::parse())?;
    // What has been measured is reported even if a later row fails.
    let measured = AssertUnwindSafe(measure(&mut bench)).catch_unwind().await;
    bench.finish()?;
    measured.unwrap_or_else(|panic| resume_unwind(panic))
}

async fn measure(bench: &mut Bench) -> Result<()> {
    drain::run(bench).await?;
    cost::run(bench).await?;
    latency::run(bench).await?;
    memory::run(bench).await?;
    scale::run(bench).await?;
    kernel::run(bench).await?;
    fleet::run(bench).await?;
    control::run(bench).await?;
    shutdown::run(bench).await
}
