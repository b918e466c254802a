//! Writes what the programs are to do with each address, changing only what has changed.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData};
use ebbgate_ebpf::{Chunk, ChunkKey, Counts, Endpoint, Gate, Route, SLOTS};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    ledger::{Ledger, Slot},
    plan::Plan,
    programs::Programs,
    steering::alias_table,
};
use crate::drain::Name;

pub(super) struct Routes {
    keys: HashMap<MapData, Endpoint, u32>,
    routes: Array<MapData, Route>,
    chunks: HashMap<MapData, ChunkKey, Chunk>,
    ledger: Arc<Ledger>,
    entries: FxHashMap<SocketAddr, Entry>,
    tables: FxHashMap<TableKey, Table>,
    /// The backend that each port's wildcard key stands for.
    wildcards: FxHashMap<u16, SocketAddr>,
    // Numbers are reused as late as possible, long after any program that read one has ended.
    free_slots: VecDeque<Slot>,
    free_tables: VecDeque<u16>,
}

struct Entry {
    slot: Slot,
    pool: Option<Name>,
    /// `None` until the kernel knows the address.
    written: Option<Route>,
}

/// An IPv4 socket cannot reach an IPv6 backend, so a pool has a table for each family dialled.
#[derive(Clone, PartialEq, Eq, Hash)]
struct TableKey {
    pool: Name,
    ipv4: bool,
}

struct Table {
    id: u16,
    weights: Vec<(Slot, f64)>,
    chunks: usize,
}

impl Routes {
    pub(super) fn new(programs: &mut Programs, ledger: Arc<Ledger>) -> Result<Self> {
        Ok(Self {
            keys: programs.take_map("ADDRESSES")?,
            routes: programs.take_map("ROUTES")?,
            chunks: programs.take_map("TABLES")?,
            ledger,
            entries: FxHashMap::default(),
            tables: FxHashMap::default(),
            wildcards: FxHashMap::default(),
            free_slots: (0..SLOTS as Slot).collect(),
            free_tables: (1..=u16::MAX).collect(),
        })
    }

    /// When this returns, any connect that passed a gate now shut is in its backend's count.
    /// After an error, the next call makes up what is missing.
    pub(super) fn apply(&mut self, plan: &Plan) -> Result<()> {
        let (mut opened, mut shut) = (Vec::new(), Vec::new());
        for (&address, (gate, pool)) in &plan.addresses {
            let Some(entry) = self.entry(address) else {
                continue;
            };
            if pool.is_some() && entry.pool != *pool {
                entry.pool.clone_from(pool);
            }
            if *gate != Gate::OPEN {
                let key = entry.pool.clone().map(|pool| TableKey {
                    pool,
                    ipv4: address.is_ipv4(),
                });
                shut.push((address, *gate, key));
            } else if entry.written.is_none_or(|route| route.gate != Gate::OPEN) {
                opened.push(address);
            }
        }

        // In this order a table never offers a backend whose gate is shut, so no pick is wasted.
        for address in opened {
            self.write_route(address, Gate::OPEN, 0)?;
        }
        let needed: FxHashSet<_> = shut.iter().filter_map(|(_, _, key)| key.clone()).collect();
        for key in &needed {
            self.write_table(key, plan)?;
        }
        for (address, gate, key) in shut {
            self.write_route(address, gate, key.map_or(0, |key| self.tables[&key].id))?;
        }
        fence(Ordering::SeqCst);

        self.forget(plan, &needed)
    }

    /// `None` for an address that the kernel does not know, because its table is full.
    pub(super) fn slot(&self, address: SocketAddr) -> Option<Slot> {
        self.entries.get(&address).map(|entry| entry.slot)
    }

    pub(super) fn address(&self, slot: u32) -> Result<SocketAddr> {
        Ok(self.routes.get(&slot, 0)?.endpoint.into())
    }

    pub(super) fn has_wildcard(&self, backend: SocketAddr) -> bool {
        self.wildcards.get(&backend.port()) == Some(&backend)
    }

    /// Says whether connections accepted on `backend`'s port at any other address are its own.
    /// Returns whether that is news.
    pub(super) fn set_wildcard(&mut self, backend: SocketAddr, wanted: bool) -> Result<bool> {
        let key = Endpoint::wildcard(backend.port().into());
        match (self.wildcards.get(&backend.port()), self.slot(backend)) {
            (None, Some(slot)) if wanted => {
                self.keys.insert(key, u32::from(slot), 0)?;
                self.wildcards.insert(backend.port(), backend);
            }
            (Some(holder), _) if *holder == backend && !wanted => {
                self.keys.remove(&key)?;
                self.wildcards.remove(&backend.port());
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn entry(&mut self, address: SocketAddr) -> Option<&mut Entry> {
        if !self.entries.contains_key(&address) {
            // Sockets that outlive their backend still count in its slot.
            let is_empty = |counts: Counts| counts.connections == 0 && counts.outside == 0;
            let is_free = |slot: &Slot| self.ledger.counts(*slot).is_ok_and(is_empty);
            let slot = self
                .free_slots
                .remove(self.free_slots.iter().position(is_free)?)?;
            self.entries.insert(
                address,
                Entry {
                    slot,
                    pool: None,
                    written: None,
                },
            );
        }
        self.entries.get_mut(&address)
    }

    fn write_route(&mut self, address: SocketAddr, gate: Gate, table: u16) -> Result<()> {
        let route = Route {
            endpoint: address.into(),
            gate,
            table,
        };
        if let Some(entry) = self.entries.get_mut(&address)
            && entry.written != Some(route)
        {
            self.routes.set(entry.slot.into(), route, 0)?;
            if entry.written.is_none() {
                self.keys.insert(route.endpoint, u32::from(entry.slot), 0)?;
            }
            entry.written = Some(route);
        }
        Ok(())
    }

    fn write_table(&mut self, key: &TableKey, plan: &Plan) -> Result<()> {
        let members = plan.pools.get(&key.pool).map_or(&[][..], Vec::as_slice);
        // An IPv6 socket can make do with IPv4 backends, at their mapped addresses.
        let ipv4 = key.ipv4 || members.iter().all(|(address, _)| address.is_ipv4());
        let weights: Vec<_> = members
            .iter()
            .filter(|(address, _)| address.is_ipv4() == ipv4)
            .filter_map(|&(address, weight)| Some((self.slot(address)?, weight)))
            .collect();

        let mut table = match self.tables.remove(key) {
            Some(table) => table,
            None => {
                let id = self
                    .free_tables
                    .pop_front()
                    .context("too many steering tables")?;
                Table {
                    id,
                    weights: Vec::new(),
                    chunks: 0,
                }
            }
        };
        let result = self.fill(&mut table, weights);
        self.tables.insert(key.clone(), table);
        result
    }

    fn fill(&mut self, table: &mut Table, weights: Vec<(Slot, f64)>) -> Result<()> {
        if table.weights == weights {
            return Ok(());
        }
        let chunks = alias_table(table.id, &weights);
        let key = |index: usize| ChunkKey {
            table: table.id,
            index: index as u16,
        };
        // The programs take the table's length from the first chunk, so it goes last.
        for (index, chunk) in chunks.iter().enumerate().rev() {
            self.chunks.insert(key(index), chunk, 0)?;
        }
        while table.chunks > chunks.len() {
            self.chunks.remove(&key(table.chunks - 1))?;
            table.chunks -= 1;
        }
        (table.chunks, table.weights) = (chunks.len(), weights);
        Ok(())
    }

    fn forget(&mut self, plan: &Plan, needed: &FxHashSet<TableKey>) -> Result<()> {
        let gone = self
            .entries
            .keys()
            .filter(|address| !plan.addresses.contains_key(address));
        for address in gone.copied().collect::<Vec<_>>() {
            self.set_wildcard(address, false)?;
            if let Some(entry) = self.entries.remove(&address) {
                self.free_slots.push_back(entry.slot);
                self.keys.remove(&address.into())?;
            }
        }
        let unused: Vec<_> = self
            .tables
            .extract_if(|key, _| !needed.contains(key))
            .collect();
        for (_, mut table) in unused {
            self.fill(&mut table, Vec::new())?;
            self.free_tables.push_back(table.id);
        }
        Ok(())
    }
}
