//! Development tasks, run as `cargo xtask TASK`.

mod dist;
mod ebpf;
mod fuzz;
mod lint;
mod peers;
mod setup;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

/// Development tasks. Each installs what it needs, with apt.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the tests, the linters and the benchmark need
    Setup,
    /// Lint and build the kernel programs, and replace the object that the gateway embeds
    BuildEbpf {
        /// Fail if the object differs, instead of replacing it
        #[arg(long)]
        check: bool,
    },
    /// Run the linters of every language
    Lint,
    /// Build everything and run the tests
    Test {
        /// Passed on to `cargo test`, such as a filter
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run every protocol under load while drains, kills, reloads and upgrades arrive at random
    Soak {
        #[arg(long, default_value_t = 900)]
        seconds: u64,
        /// Decides what happens, and in what order
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Fuzz each parser in turn. An input that fails is kept in target/corpus
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 600)]
        seconds: u64,
        /// Only these targets
        targets: Vec<String>,
    },
    /// Build a Debian package and a tarball, into target/dist
    Dist {
        /// Package this binary, instead of a new release build
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Build in release mode and run the benchmark
    #[command(disable_help_flag = true)]
    Bench {
        /// Passed on to `ebbgate-bench`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> Result<()> {
    let sh = &Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    match Task::parse() {
        Task::Setup => setup::install(
            sh,
            &[setup::TESTS, setup::LINTS, setup::BENCHMARKS].concat(),
        )
        .map(|()| peers::install(sh, &target_directory(sh))),
        Task::BuildEbpf { check } => ebpf::build(sh, check),
        Task::Lint => setup::install(sh, setup::LINTS).and_then(|()| lint::all(sh)),
        Task::Test { args } => test(sh, &args),
        Task::Soak { seconds, seed } => soak(sh, seconds, seed),
        Task::Fuzz { seconds, targets } => fuzz::run(sh, &target_directory(sh), seconds, targets),
        Task::Dist { binary } => setup::install(sh, dist::NEEDS)
            .and_then(|()| dist::build(sh, target_directory(sh).as_ref(), binary)),
        Task::Bench { args } => bench(sh, &args),
    }
}

// These commands all name the whole workspace, so that they share one build of its dependencies.

fn test(sh: &Shell, args: &[String]) -> Result<()> {
    setup::install(sh, setup::TESTS)?;
    cmd!(sh, "cargo build --locked --workspace --all-targets").run()?;
    let target = target_directory(sh);
    cmd!(sh, "{target}/debug/build-fixtures").run()?;
    Ok(cmd!(sh, "cargo test --workspace --no-fail-fast {args...}").run()?)
}

fn soak(sh: &Shell, seconds: u64, seed: u64) -> Result<()> {
    setup::install(sh, &[("bpftool", "bpftool")])?;
    cmd!(sh, "cargo build --locked --workspace --all-targets").run()?;
    let test = cmd!(
        sh,
        "cargo test --workspace --test e2e soak:: -- --nocapture"
    )
    .env("EBBGATE_SOAK_SECONDS", seconds.to_string())
    .env("EBBGATE_SOAK_SEED", seed.to_string());
    Ok(test.run()?)
}

fn bench(sh: &Shell, args: &[String]) -> Result<()> {
    setup::install(sh, setup::BENCHMARKS)?;
    let build = cmd!(sh, "cargo build --locked --release --workspace");
    build.args(["--bin=ebbgate", "--bin=ebbgate-bench"]).run()?;
    let target = target_directory(sh);
    peers::install(sh, &target);
    Ok(cmd!(sh, "{target}/release/ebbgate-bench {args...}").run()?)
}

fn target_directory(sh: &Shell) -> String {
    let target = sh.var("CARGO_TARGET_DIR").unwrap_or("target".into());
    sh.current_dir().join(target).display().to_string()
}
