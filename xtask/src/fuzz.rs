//! Runs the fuzz targets under libFuzzer, on stable Rust.

use anyhow::Result;
use xshell::{Shell, cmd};

/// The instrumentation by which libFuzzer tells that an input did something new.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

pub(crate) fn run(sh: &Shell, target: &str, seconds: u64, mut names: Vec<String>) -> Result<()> {
    // Naming the target keeps the instrumentation out of build scripts.
    let host = cmd!(sh, "rustc --print host-tuple").read()?;
    cmd!(
        sh,
        "cargo build --locked --profile fuzz --target {host} --features fuzz --example fuzz"
    )
    .env("RUSTFLAGS", COVERAGE)
    .run()?;
    let fuzzer = format!("{target}/{host}/fuzz/examples/fuzz");
    if names.is_empty() {
        names.extend(cmd!(sh, "{fuzzer}").read()?.lines().map(String::from));
    }
    let seconds = seconds.to_string();
    for name in names {
        let corpus = sh.create_dir(format!("{target}/corpus/{name}"))?;
        cmd!(
            sh,
            "{fuzzer} {corpus} -max_total_time={seconds} -timeout=10 -artifact_prefix={corpus}-"
        )
        .env("EBBGATE_FUZZ", name)
        .run()?;
    }
    Ok(())
}
