//! The command line.

mod bench;
mod check;
mod client;
mod credentials;
mod demo;
mod describe;
mod doctor;
mod drain;
mod exec;
mod fleet;
mod log;
mod manage;
mod output;
mod print;
mod roll;
mod run;
mod signals;
mod status;
mod wrap;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Take a backend out under load without failing a call, and know when it is safe to stop
#[derive(Parser)]
#[command(name = "ebbgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Demo),
    Run(run::Run),
    Check(check::Check),
    Status(status::Show),
    Drain(drain::Drain),
    Resume(manage::Resume),
    Join(manage::Join),
    Leave(drain::Leave),
    Reload(manage::Reload),
    Upgrade(manage::Upgrade),
    Wrap(Box<wrap::Wrap>),
    Roll(roll::Roll),
    #[command(flatten)]
    Describe(describe::Describe),
    #[command(subcommand)]
    Fleet(fleet::Fleet),
    #[command(subcommand)]
    Bench(bench::Bench),
    Exec(exec::Exec),
    Doctor(doctor::Doctor),
}

pub fn main() -> ExitCode {
    let ended = match Cli::parse().command {
        Command::Demo(command) => block_on(command.run()),
        Command::Bench(command) => block_on(command.run()),
        Command::Fleet(command) => block_on(command.run()),
        Command::Run(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Status(command) => block_on(command.run()),
        Command::Drain(command) => block_on(command.run()),
        Command::Resume(command) => block_on(command.run()),
        Command::Join(command) => block_on(command.run()),
        Command::Leave(command) => block_on(command.run()),
        Command::Reload(command) => block_on(command.run()),
        Command::Upgrade(command) => block_on(command.run()),
        Command::Wrap(command) => block_on(command.run()),
        Command::Roll(command) => block_on(command.run()),
        Command::Describe(command) => command.run(),
        Command::Exec(command) => block_on(command.run()),
        Command::Doctor(command) => command.run(),
    };
    ended.unwrap_or_else(|error| {
        print::error(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(command)
}
