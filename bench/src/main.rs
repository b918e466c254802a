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

use anyhow::Result;
use clap::Parser;

use crate::bench::{Bench, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut bench = Bench::new(Options::parse())?;
    // What has been measured is reported even if a later row fails.
    let measured = measure(&mut bench).await;
    bench.finish()?;
    measured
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
