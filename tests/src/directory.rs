//! A test's temporary files, among them the log of the process that it runs.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// Dropping it deletes it.
pub(crate) struct Directory(TempDir);

impl Directory {
    pub(crate) fn create() -> Self {
        Self(TempDir::with_prefix("ebbgate-test-").expect("make a directory"))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Appends the command's standard output and error to the log.
    pub(crate) fn log_output<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut options = File::options();
        let log = options.create(true).append(true).open(self.path("log"));
        let log = log.expect("open the log");
        command
            .stdout(log.try_clone().expect("share the log"))
            .stderr(log)
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into()
    }
}
