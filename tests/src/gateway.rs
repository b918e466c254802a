//! The real `ebbgate` binary, running for one test.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use toml::{Table, Value};

use crate::directory::Directory;
use crate::{Api, Process, Signal, eventually, free_address, send_signal, soon};

/// How much of the log a failing test prints.
const LOG_TAIL: usize = 80;

/// The `ebbgate` binary that was built with the running test or benchmark.
pub fn binary() -> PathBuf {
    let current = std::env::current_exe().expect("find the running executable");
    let beside = current.ancestors().skip(1).take(2);
    let mut candidates = beside.map(|directory| directory.join("ebbgate"));
    candidates
        .find(|candidate| candidate.is_file())
        .expect("ebbgate is not built; run `cargo build --workspace` first")
}

/// A gateway with a directory and an admin port of its own. It dereferences to its [`Api`].
///
/// Dropping it stops it gracefully, and prints the end of its log if the test is failing.
pub struct Gateway {
    pub api: Api,
    /// The executable to run. An upgrade test may point it at a copy.
    pub binary: PathBuf,
    /// A command that it is run under, such as `["taskset", "-c", "0"]`.
    pub wrapper: Vec<String>,
    /// Added to its environment.
    pub env: Vec<(String, String)>,
    process: Option<Process>,
    directory: Directory,
}

impl Gateway {
    /// Starts a gateway and waits for `/ready`. See [`Self::write_config`] for the defaults.
    pub async fn start(config: &str) -> Self {
        let mut gateway = Self::prepare(config);
        gateway.launch().await;
        gateway
    }

    /// A gateway that has not been launched yet.
    pub fn prepare(config: &str) -> Self {
        let gateway = Self {
            api: Api::new(free_address()),
            binary: binary(),
            wrapper: Vec::new(),
            env: Vec::new(),
            process: None,
            directory: Directory::create(),
        };
        gateway.write_config(config);
        gateway
    }

    /// Writes its file, adding whichever of these `config` leaves out: two workers, its state
    /// directory, its admin address, and the kernel mode in `EBBGATE_TEST_KERNEL`.
    pub fn write_config(&self, config: &str) {
        let mut config: Table = config.parse().expect("the test's config is TOML");
        let state_dir = self.state_dir().display().to_string();
        config.entry("workers").or_insert(2.into());
        config.entry("state_dir").or_insert(state_dir.into());
        set_default(&mut config, "admin", "listen", self.address.to_string());
        if let Ok(mode) = std::env::var("EBBGATE_TEST_KERNEL") {
            set_default(&mut config, "kernel", "mode", mode);
        }
        fs::write(self.config_path(), config.to_string()).expect("write the config");
    }

    /// A path in its temporary directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path(name)
    }

    pub fn config_path(&self) -> PathBuf {
        self.path("ebbgate.toml")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    /// The standard output and error of all its runs.
    pub fn log(&self) -> String {
        self.directory.log()
    }

    /// Starts it without waiting.
    pub fn spawn(&mut self) {
        let mut words = self.wrapper.iter().map(PathBuf::from);
        let mut command = Command::new(words.next().unwrap_or(self.binary.clone()));
        command
            .args(words)
            .args((!self.wrapper.is_empty()).then_some(&self.binary))
            .args(["run", "--config"])
            .arg(self.config_path())
            .env("EBBGATE_TOKEN", &self.token)
            .env("NO_COLOR", "1")
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null());
        self.process = None;
        self.process = Some(Process::spawn(self.directory.log_output(&mut command)));
    }

    /// Starts it, or starts it again after [`Self::stop`] or [`Self::kill`], and waits for `/ready`.
    pub async fn launch(&mut self) {
        self.spawn();
        eventually("the gateway to be ready", async || {
            let status = self.process().exit_status();
            assert!(status.is_none(), "the gateway ended at start: {status:?}");
            self.is_ready().await
        })
        .await;
    }

    /// The process that was spawned. After an upgrade its successors are in its family.
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the gateway was launched")
    }

    /// The process that serves now, across upgrades.
    pub async fn pid(&self) -> u32 {
        let status = self.status().await;
        status["pid"].as_u64().expect("status has a pid") as u32
    }

    /// Signals the process that serves now.
    pub async fn signal(&self, signal: Signal) {
        send_signal(self.pid().await, signal);
    }

    /// Replaces the process that serves.
    pub async fn upgrade(&self) {
        let before = self.pid().await;
        self.post("/v1/upgrade").await.ok();
        assert_ne!(self.pid().await, before);
    }

    /// Waits until older processes have exited, and this many are left in all.
    pub async fn await_processes(&mut self, count: usize) {
        let process = self.process();
        let what = format!("{count} processes to be left");
        eventually(&what, async || process.family().len() == count).await;
    }

    /// Waits until all its processes have ended, and returns the status of the first.
    pub async fn wait(&mut self) -> ExitStatus {
        let process = self.process();
        eventually("the gateway to exit", async || {
            process.exit_status().is_some() && process.family().is_empty()
        })
        .await;
        process.wait().await
    }

    /// TERM, then [`Self::wait`].
    pub async fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM).await;
        self.wait().await
    }

    /// `kill -9` for all its processes.
    pub async fn kill(&mut self) {
        self.process().signal_family(Signal::KILL);
        self.wait().await;
    }

    /// An `ebbgate` command that finds this gateway through its environment.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .args(args)
            .env("EBBGATE_ADMIN", self.address.to_string())
            .env("EBBGATE_TOKEN", &self.token)
            .env("NO_COLOR", "1");
        command
    }

    /// Runs [`Self::command`] to its end.
    pub async fn cli(&self, args: &[&str]) -> Output {
        run(self.command(args)).await
    }
}

impl Deref for Gateway {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_TAIL)..].join("\n");
            eprintln!("---- log of the gateway at {} ----\n{tail}", self.address);
        }
    }
}

/// What a command printed, and its exit code (none if a signal ended it).
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end without blocking the test's runtime.
pub async fn run(command: Command) -> Output {
    let what = format!("{:?} to end", command.get_args());
    let mut command = tokio::process::Command::from(command);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = soon(&what, output).await.expect("run the command");
    Output {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

fn set_default(config: &mut Table, section: &str, key: &str, value: String) {
    if let Value::Table(section) = config.entry(section).or_insert(Table::new().into()) {
        section.entry(key).or_insert(value.into());
    }
}
