//! The kernel plane: it counts every watched connection to each backend, steers connects away
//! from closed ones, and so makes a verdict true for clients that bypass the proxy.
//!
//! The programs take a connect made on this process's main thread for a health probe, which is
//! neither counted nor fenced.

mod cgroup;
mod diag;
mod holder;
mod ledger;
mod plan;
mod programs;
mod proof;
mod routes;
mod scan;
mod steering;
mod survey;
mod task;
mod watch;

use std::{panic::resume_unwind, path::Path, sync::Arc, thread};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, MapData, RingBuf};
use ebbgate_ebpf::Identity;
use tokio::task::AbortHandle;

use self::{
    cgroup::Home,
    diag::Diag,
    holder::KernelHolder,
    ledger::Ledger,
    programs::Programs,
    proof::Proof,
    routes::Routes,
    task::{Shared, Task},
    watch::Watchlist,
};
pub use self::{
    cgroup::{Hierarchy, join},
    programs::check_capabilities,
};
use crate::{
    config::{self, KernelMode},
    control::{Control, KernelStatus, Reporter},
    drain::Holder,
    sys,
};

/// The programs, attached and proved. Dropping it detaches them and leaves the gateway's cgroup.
pub struct Kernel {
    plane: Plane,
    ring: RingBuf<MapData>,
}

struct Plane {
    /// First, so that the programs are detached before their cgroups are removed.
    watchlist: Watchlist,
    routes: Routes,
    ledger: Arc<Ledger>,
    diag: Diag,
    gateway_cgroup: u64,
    home: Home,
}

impl Kernel {
    /// Call it on the main thread, before the gateway opens a connection: a socket stays in the
    /// cgroup that it was made in. A failure leaves nothing behind.
    pub fn start(config: &config::Kernel, state_dir: &Path) -> Result<Self> {
        check_capabilities()?;
        let hierarchy = Hierarchy::find()?;
        let mut watched: Vec<_> = config
            .cgroups
            .iter()
            .map(|path| hierarchy.resolve(path))
            .collect();
        for missing in watched.iter().filter(|directory| !directory.is_dir()) {
            if config.mode == KernelMode::Require {
                bail!("the watched cgroup {} does not exist", missing.display());
            }
            tracing::warn!(
                "the cgroup {} does not exist; it will be watched once it does",
                missing.display()
            );
        }

        // Moving to a cgroup mostly waits in the kernel, so the programs are loaded meanwhile.
        let (mut programs, home) = thread::scope(|scope| {
            let enter = || Home::enter(&hierarchy, state_dir);
            let entering = thread::Builder::new().spawn_scoped(scope, enter)?;
            let programs = Programs::load(config.table_size);
            let home = entering.join().unwrap_or_else(|panic| resume_unwind(panic));
            anyhow::Ok((programs?, home?))
        })?;
        let ledger = Arc::new(Ledger::new(&mut programs)?);
        let mut routes = Routes::new(&mut programs, ledger.clone())?;
        let ring = programs.take_map("CHANGES")?;
        let mut identity: Array<_, Identity> = programs.take_map("IDENTITY")?;
        let netns =
            sys::network_namespace_cookie().context("cannot identify the network namespace")?;
        identity.set(0, Identity { netns, cgroup: 0 }, 0)?;

        let gateway_cgroup = cgroup::id(&home.gateway())?;
        watched.push(home.base().to_owned());
        let watchlist = Watchlist::new(programs, watched)?;

        // Until the programs know the gateway's cgroup, they take this process for a client.
        let failed = "the kernel programs failed their proof";
        let proof = Proof::new(&mut routes, &ledger).context(failed)?;
        proof.steering(gateway_cgroup).context(failed)?;
        identity.set(
            0,
            Identity {
                netns,
                cgroup: gateway_cgroup,
            },
            0,
        )?;
        proof.fence().context(failed)?;

        let plane = Plane {
            watchlist,
            routes,
            ledger,
            diag: Diag::open()?,
            gateway_cgroup,
            home,
        };
        Ok(Self { plane, ring })
    }

    pub fn status(&self) -> KernelStatus {
        KernelStatus::On {
            exec_cgroup: self.plane.home.exec(),
            cgroups: self.plane.watchlist.directories(),
        }
    }

    /// Makes the kernel a holder in every verdict. Call it within the control task's runtime.
    pub fn attach(self, control: &Control) -> KernelHandle {
        let attachment = control.attach(Holder::Kernel);
        let reporter = attachment.reporter.clone();
        let ledger = self.plane.ledger.clone();
        let holder = Shared::new(KernelHolder::new(self.plane, reporter.clone()));

        // Ahead of the workers, so that a resumed backend's fence is down before they connect.
        let observer = holder.clone();
        control.before_publish(move |snapshot| {
            _ = observer.with(|holder| holder.handle_snapshot(snapshot))
        });

        let task = Task::new(holder.clone(), ledger).run(attachment, self.ring);
        let task = tokio::spawn(async {
            if let Err(error) = task.await {
                tracing::error!("the kernel's events are no longer read: {error:#}");
            }
        });
        KernelHandle {
            holder,
            reporter,
            task: task.abort_handle(),
        }
    }
}

/// The kernel plane at work. Dropping it detaches the programs and leaves the gateway's cgroups.
/// The last process out removes them.
#[must_use]
pub struct KernelHandle {
    holder: Shared,
    reporter: Reporter,
    task: AbortHandle,
}

impl KernelHandle {
    /// Ends it and takes it out of all verdicts, for when a successor's programs have taken over.
    pub fn retire(self) {
        self.reporter.detach();
    }
}

impl Drop for KernelHandle {
    fn drop(&mut self) {
        self.task.abort();
        self.holder.end();
    }
}
