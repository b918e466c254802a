//! One worker: it obeys snapshots, and reports what it holds.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::{
    Consignment, Workers, accept::Door, client, listener::Listener, pool::Pool, workers::Letter,
};
use crate::{
    config::Config,
    control::{Attachment, Census, Cue, Reporter, Snapshot, Usage},
    drain::{Gate, Name, Subject},
};

/// What everything on one worker's thread shares.
pub(super) struct Worker {
    pub(super) index: usize,
    pub(super) workers: Workers,
    pub(super) reporter: Reporter,
    pub(super) courier: mpsc::UnboundedSender<Consignment>,
    config: RefCell<Arc<Config>>,
    superseded: Cell<bool>,
    descriptor_ceiling: u64,
}

impl Worker {
    pub(super) async fn run(
        index: usize,
        workers: Workers,
        courier: mpsc::UnboundedSender<Consignment>,
        mut attachment: Attachment,
        mut letters: mpsc::UnboundedReceiver<Letter>,
    ) {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .unwrap_or(u64::MAX);
        let worker = Rc::new(Self {
            index,
            workers,
            reporter: attachment.reporter.clone(),
            courier,
            config: RefCell::default(),
            superseded: Cell::new(false),
            descriptor_ceiling: descriptors - (descriptors / 4).min(128),
        });
        let mut tables = Tables::default();
        loop {
            tokio::select! {
                biased;
                cue = attachment.next() => match cue {
                    Cue::Snapshot(snapshot) => tables.apply(&worker, &snapshot),
                    Cue::Census(reply) => _ = reply.send(tables.census()),
                },
                Some(letter) = letters.recv() => tables.open(letter),
            }
        }
    }

    pub(super) fn config(&self) -> std::cell::Ref<'_, Config> {
        std::cell::Ref::map(self.config.borrow(), |config| &**config)
    }

    /// Whether a newer process has taken over. Every gate is woken when that happens.
    pub(super) fn is_superseded(&self) -> bool {
        self.superseded.get()
    }

    /// Refuses a new descriptor that eats into those kept for the admin API and the state file.
    /// The kernel hands out the lowest free number, so the number tells how many are left.
    pub(super) fn afford(&self, descriptor: &impl std::os::fd::AsRawFd) -> io::Result<()> {
        let spare = u64::try_from(descriptor.as_raw_fd())
            .is_ok_and(|number| number < self.descriptor_ceiling);
        if spare {
            Ok(())
        } else {
            Err(rustix::io::Errno::MFILE.into())
        }
    }

    fn gate(&self, subject: Subject) -> Rc<Gate> {
        let reporter = self.reporter.clone();
        Gate::new(subject, move |report| reporter.report(report))
    }
}

/// The worker's own copy of what the snapshots describe.
#[derive(Default)]
pub(super) struct Tables {
    pub(super) backends: FxHashMap<SocketAddr, Rc<Gate>>,
    pub(super) pools: BTreeMap<Name, Rc<Pool>>,
    listeners: BTreeMap<Name, Rc<Listener>>,
    /// The first worker accepts for all.
    doors: BTreeMap<Name, Door>,
}

impl Tables {
    fn apply(&mut self, worker: &Rc<Worker>, snapshot: &Snapshot) {
        worker.config.replace(snapshot.config.clone());
        let newly_superseded = snapshot.standby && !worker.superseded.replace(snapshot.standby);
        worker.superseded.set(snapshot.standby);

        self.backends
            .retain(|address, _| snapshot.backends.contains_key(address));
        for (address, view) in &snapshot.backends {
            let gate = self
                .backends
                .entry(*address)
                .or_insert_with(|| worker.gate(Subject::Backend(*address)));
            gate.handle_closure(view.closure);
        }

        self.pools
            .extract_if(.., |name, _| !snapshot.pools.contains_key(name))
            .for_each(|(_, pool)| pool.dissolve());
        for (name, view) in &snapshot.pools {
            let pool = self
                .pools
                .entry(name.clone())
                .or_insert_with(|| Pool::new(worker, view));
            pool.update(view, snapshot, &self.backends);
        }

        self.listeners
            .retain(|name, _| snapshot.listeners.contains_key(name));
        self.doors
            .retain(|name, _| snapshot.listeners.contains_key(name));
        for (name, entry) in &snapshot.listeners {
            let new = || {
                Listener::new(
                    worker,
                    worker.gate(Subject::Listener(name.clone())),
                    &entry.setup,
                    &self.pools,
                )
            };
            let listener = self.listeners.entry(name.clone()).or_insert_with(new);
            listener.update(&entry.setup, &self.pools);
            // The door goes first, so that what it lets in is counted before the gate can report.
            if worker.index == 0 {
                self.doors
                    .entry(name.clone())
                    .or_default()
                    .update(listener, entry, snapshot);
            }
            listener.gate.handle_closure(entry.view.closure);
        }

        if newly_superseded {
            self.backends
                .values()
                .chain(self.listeners.values().map(|listener| &listener.gate))
                .for_each(|gate| gate.wake());
        }
    }

    fn open(&self, letter: Letter) {
        match letter {
            Letter::Accepted {
                listener,
                socket,
                peer,
                seat,
            } => {
                if let Some(listener) = self.listeners.get(&listener) {
                    client::welcome(listener, socket, peer, seat);
                }
            }
            Letter::Moved {
                parcel,
                seat,
                reply,
            } => {
                let listener = self
                    .listeners
                    .get(&parcel.listener)
                    .ok_or_else(|| io::Error::other("its listener is gone"));
                _ = reply.send(
                    listener.and_then(|listener| client::adopt(listener, *parcel, seat, self)),
                );
            }
            Letter::Marker(marker) => drop(marker),
        }
    }

    fn census(&self) -> Census {
        let now = Instant::now();
        let mut census = Census::default();
        for (address, gate) in self
            .backends
            .iter()
            .filter(|(_, gate)| gate.leases() + gate.links() > 0)
        {
            let usage = Usage {
                in_flight: gate.leases() as u64,
                connections: gate.links() as u64,
                blockers: gate.blockers(now),
                ..Usage::default()
            };
            census.backends.insert(*address, usage);
        }
        for (name, listener) in &self.listeners {
            census.listeners.insert(
                name.clone(),
                Usage {
                    connections: listener.gate.links() as u64,
                    ..Usage::default()
                },
            );
            census
                .traffic
                .insert(name.clone(), listener.traffic.borrow().clone());
        }
        census
    }
}
