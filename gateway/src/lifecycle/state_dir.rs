//! The state directory, which one gateway and its successors hold at a time.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::{DirBuilderExt, FileExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Pid;

use crate::config::Config;

/// After a crash, older processes of the same gateway need a moment to follow it.
const TRIES: u32 = 40;
const PAUSE: Duration = Duration::from_millis(50);
const PID_FILE: &str = "ebbgate.pid";

pub(super) struct StateDir {
    pub(super) path: PathBuf,
    /// Locked for as long as any process has it open.
    pid_file: File,
}

impl StateDir {
    pub(super) async fn lock(path: &Path) -> Result<Self> {
        let cannot = || {
            format!(
                "cannot use the state directory {}; create it, or set state_dir",
                path.display()
            )
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .with_context(cannot)?;
        let pid_file = File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .open(path.join(PID_FILE))
            .with_context(cannot)?;
        let dir = Self {
            path: path.to_owned(),
            pid_file,
        };
        for _ in 0..TRIES {
            match dir.pid_file.try_lock() {
                Err(TryLockError::WouldBlock) => tokio::time::sleep(PAUSE).await,
                locked => return locked.with_context(cannot).map(|()| dir),
            }
        }
        let owner = dir
            .current_pid()
            .map(|pid| format!(" (pid {pid})"))
            .unwrap_or_default();
        bail!(
            "another gateway{owner} is using the state directory {}; give each a state_dir of its own",
            path.display()
        )
    }

    pub(super) fn inherit(path: PathBuf, lock: OwnedFd) -> Self {
        Self {
            path,
            pid_file: lock.into(),
        }
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.pid_file.as_fd()
    }

    /// Names the current process. The width is fixed so that one write replaces the last.
    pub(super) fn record_pid(&self, pid: u32) -> io::Result<()> {
        self.pid_file
            .write_all_at(format!("{pid:<10}\n").as_bytes(), 0)
    }

    pub(super) fn current_pid(&self) -> Option<Pid> {
        Pid::from_raw(
            fs::read_to_string(self.path.join(PID_FILE))
                .ok()?
                .trim()
                .parse()
                .ok()?,
        )
    }
}

/// Refuses a configuration that would move the state directory of a running gateway.
pub(super) fn ensure_unmoved(path: &Path, config: &Config) -> Result<()> {
    ensure!(
        path == config.state_dir()?,
        "state_dir cannot change while the gateway runs; stop it, and move the directory"
    );
    Ok(())
}
