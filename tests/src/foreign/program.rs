//! A peer's process, its directory and its log.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::directory::Directory;
use crate::{Process, Signal};

/// How much of the log a failing test prints. Peers log only faults, so the cause comes first.
const LOG_HEAD: usize = 10;

/// A command line that can be run again. Dropping it kills what is running.
pub(crate) struct Program {
    words: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    process: Option<Process>,
    directory: Directory,
}

impl Program {
    /// An empty command line, or one that begins with `wrapper`.
    pub(crate) fn under(wrapper: Option<&Command>) -> Self {
        let mut program = Self {
            words: Vec::new(),
            env: Vec::new(),
            process: None,
            directory: Directory::create(),
        };
        if let Some(wrapper) = wrapper {
            program.arg(wrapper.get_program()).args(wrapper.get_args());
            let set = |(name, value): (&OsStr, Option<&OsStr>)| Some((name.into(), value?.into()));
            program.env.extend(wrapper.get_envs().filter_map(set));
        }
        program
    }

    pub(crate) fn arg(&mut self, word: impl Into<OsString>) -> &mut Self {
        self.args([word])
    }

    pub(crate) fn args(&mut self, words: impl IntoIterator<Item: Into<OsString>>) -> &mut Self {
        self.words.extend(words.into_iter().map(Into::into));
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path(name)
    }

    pub(super) fn spawn(&mut self) {
        self.kill();
        let mut command = Command::new(&self.words[0]);
        command
            .args(&self.words[1..])
            .envs(self.env.iter().cloned())
            .stdin(Stdio::piped());
        self.process = Some(Process::spawn(self.directory.log_output(&mut command)));
    }

    pub(super) fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the peer has been started")
    }

    /// Sends `kill -9`, and returns once its sockets are closed.
    pub(super) fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            process.signal_family(Signal::KILL);
        }
    }

    pub(super) fn log(&self) -> String {
        self.directory.log()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines = log.lines().filter(|line| !line.starts_with('\t'));
            for line in lines.take(LOG_HEAD) {
                eprintln!("a peer logged: {line:.400}");
            }
        }
    }
}
