//! The gateway's cgroups: where they are, entering them, and leaving none behind.
//!
//! ```text
//! <where the gateway was started>/ebbgate-<id>/gateway   its processes
//!                                             /exec      the clients that `ebbgate exec` runs
//! ```

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use procfs::process::Process;

const PREFIX: &str = "ebbgate-";
const GATEWAY: &str = "gateway";
const EXEC: &str = "exec";
/// How often the cgroups are created against other gateways' sweeps.
const ATTEMPTS: usize = 100;

/// The cgroup v2 tree, as this process sees it.
pub struct Hierarchy {
    pub mount: PathBuf,
    /// The directory of this process's cgroup.
    pub current: PathBuf,
}

impl Hierarchy {
    pub fn find() -> Result<Self> {
        let process = Process::myself()?;
        let cgroups = process.cgroups()?;
        let own = cgroups.0.iter().find(|cgroup| cgroup.hierarchy == 0);
        let found = process.mountinfo()?.into_iter().find_map(|mount| {
            let below = Path::new(&own?.pathname).strip_prefix(&mount.root).ok()?;
            (mount.fs_type == "cgroup2").then(|| Self {
                current: mount.mount_point.iter().chain(below).collect(),
                mount: mount.mount_point,
            })
        });
        found.context("cgroup v2 is not mounted")
    }

    /// The directory of a cgroup given either by its directory or as `/proc/PID/cgroup` shows it.
    pub(super) fn resolve(&self, cgroup: &Path) -> PathBuf {
        let below = cgroup
            .strip_prefix(&self.mount)
            .or_else(|_| cgroup.strip_prefix("/"));
        let directory = self.mount.join(below.unwrap_or(cgroup));
        directory.canonicalize().unwrap_or(directory)
    }
}

/// This process's place in the gateway's cgroups. The last process to drop it removes them.
pub(super) struct Home {
    parent: PathBuf,
    base: PathBuf,
    /// Every live process of the gateway holds a shared lock on `base`.
    lock: File,
}

impl Home {
    /// The state directory names the cgroups, so that a restart finds its `exec` clients again.
    pub(super) fn enter(hierarchy: &Hierarchy, state_dir: &Path) -> Result<Self> {
        let state = fs::metadata(state_dir)
            .with_context(|| format!("cannot read {}", state_dir.display()))?;
        let name = format!("{PREFIX}{:x}-{:x}", state.dev(), state.ino());
        let mut parent = hierarchy.current.clone();
        // A successor is born inside.
        if parent.ends_with(Path::new(&name).join(GATEWAY)) {
            parent.pop();
            parent.pop();
        }
        let base = parent.join(name);
        // Another gateway may take it for abandoned, and remove it before it is locked.
        let was_removed = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let mut attempts = (0..ATTEMPTS).map(|_| Self::create(&parent, &base));
        let home = attempts.find(|home| !home.as_ref().is_err_and(was_removed));
        let home = home.unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()));
        let home = home.with_context(|| format!("cannot create the cgroup {}", base.display()))?;
        home.sweep();
        Ok(home)
    }

    pub(super) fn base(&self) -> &Path {
        &self.base
    }

    pub(super) fn gateway(&self) -> PathBuf {
        self.base.join(GATEWAY)
    }

    pub(super) fn exec(&self) -> PathBuf {
        self.base.join(EXEC)
    }

    fn create(parent: &Path, base: &Path) -> io::Result<Self> {
        create(base)?;
        let lock = File::open(base)?;
        lock.lock_shared()?;
        let home = Self {
            parent: parent.to_owned(),
            base: base.to_owned(),
            lock,
        };
        create(&home.exec())?;
        create(&home.gateway())?;
        join(&home.gateway())?;
        Ok(home)
    }

    /// Removes what killed gateways left beside this one.
    fn sweep(&self) {
        for sibling in children(&self.parent) {
            let id = sibling
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix(PREFIX));
            if id.is_some_and(|id| {
                id.contains('-') && id.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
            }) && let Ok(lock) = File::open(&sibling)
            {
                remove_if_abandoned(&sibling, &lock);
            }
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Err(error) = join(&self.parent) {
            tracing::debug!(%error, "cannot leave the gateway's cgroup");
        }
        remove_if_abandoned(&self.base, &self.lock);
    }
}

/// Moves this process into `cgroup`. The sockets that it already has stay where they were made.
pub fn join(cgroup: &Path) -> io::Result<()> {
    File::options()
        .write(true)
        .open(cgroup.join("cgroup.procs"))?
        .write_all(b"0")
}

/// The id by which the kernel knows a cgroup. A cgroup made anew under the same name has another.
pub(super) fn id(cgroup: &Path) -> io::Result<u64> {
    Ok(fs::metadata(cgroup)?.ino())
}

/// `root` and every cgroup below it, parents first.
pub(super) fn subtree(root: &Path) -> Vec<PathBuf> {
    let mut found = vec![root.to_owned()];
    let mut next = 0;
    while next < found.len() {
        found.extend(children(&found[next]));
        next += 1;
    }
    found
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}

fn create(cgroup: &Path) -> io::Result<()> {
    match fs::create_dir(cgroup) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn remove_if_abandoned(base: &Path, lock: &File) {
    if lock.try_lock().is_ok() {
        for cgroup in subtree(base).iter().rev() {
            // The kernel refuses while a client lives there, and a later sweep tries again.
            let _ = fs::remove_dir(cgroup);
        }
    }
}
