//! One gateway's place in a fleet: what its tasks share, and its keys in the store.

use std::{collections::BTreeMap, net::SocketAddr, os::unix::fs::MetadataExt, sync::Arc};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use utoipa::ToSchema;

use super::orders::{Orders, Serial, Spent};
use crate::{
    config::registry::Fleet,
    control::{Control, Error},
    drain::Verdict,
    store::{self, Scope, Session, Store, name_in},
};

/// Well within what ZooKeeper (1 MiB) and etcd (1.5 MiB) take.
pub(super) const LARGEST_RECORD: usize = 512 << 10;
/// How often a change is tried against other members' changes.
const ATTEMPTS: usize = 100;

/// A member's latest verdict on each backend, and the order that it answers.
pub(super) type Answers = BTreeMap<SocketAddr, (Serial, Verdict)>;

pub(super) struct Seat {
    pub(super) control: Control,
    pub(super) store: Store,
    prefix: String,
    /// The name in the configuration.
    pub(super) given_name: String,
    /// The name in the store, which differs while another gateway holds the given one.
    pub(super) name: watch::Sender<String>,
    /// The same across restarts and upgrades, and different for any two running gateways.
    pub(super) identity: String,
    /// The newest orders seen. `None` until the store has been read.
    pub(super) orders: watch::Sender<Option<Arc<Orders>>>,
    /// The newest orders that are in force here.
    pub(super) obeyed: watch::Sender<Option<Serial>>,
    /// The orders that were read after registering.
    pub(super) admitted: watch::Sender<Option<Serial>>,
    pub(super) answers: watch::Sender<Answers>,
    pub(super) spent: watch::Sender<Spent>,
    /// Keeps this gateway's own changes from colliding in the store.
    amending: Mutex<()>,
}

impl Seat {
    pub(super) fn new(control: &Control, config: &Fleet) -> anyhow::Result<Self> {
        let system = rustix::system::uname();
        let host = || system.nodename().to_string_lossy().into_owned();
        let name = config.name.clone().unwrap_or_else(host);
        ensure!(
            Fleet::is_name(&name),
            "the host name {name:?} cannot name a fleet member; set fleet.name"
        );
        store::check_one(&config.store)?;
        let directory = control.snapshot().config.state_dir()?;
        let state = directory.metadata();
        let state = state.with_context(|| format!("cannot read {}", directory.display()))?;
        let boot = procfs::sys::kernel::random::boot_id()?;
        let boot = boot.trim().get(..8).unwrap_or_default();
        Ok(Self {
            control: control.clone(),
            store: Store::open(&config.store),
            prefix: config.prefix.clone(),
            name: watch::Sender::new(name.clone()),
            given_name: name,
            identity: format!("{boot}-{:x}-{:x}", state.dev(), state.ino()),
            orders: watch::Sender::default(),
            obeyed: watch::Sender::default(),
            admitted: watch::Sender::default(),
            answers: watch::Sender::default(),
            spent: watch::Sender::default(),
            amending: Mutex::default(),
        })
    }

    /// Its name while another gateway holds the given one.
    pub(super) fn alias(&self) -> String {
        format!("{}~{}", self.given_name, self.identity)
    }

    pub(super) fn scope(&self, folder: Folder) -> Scope {
        let folder = match folder {
            Folder::Orders => "orders",
            Folder::Members => "members",
            Folder::Present => "present",
        };
        Scope::children(format!("{}/{folder}", self.prefix))
    }

    pub(super) fn key(&self, folder: Folder, name: &str) -> String {
        format!("{}/{name}", self.scope(folder).root)
    }

    pub(super) fn orders_key(&self) -> String {
        self.key(Folder::Orders, "all")
    }

    pub(super) async fn session(&self) -> Result<Session, Error> {
        let session = self.store.session_now().await;
        session.map_err(|error| self.failure(error))
    }

    pub(super) fn failure(&self, cause: impl ToString) -> Error {
        let (store, cause) = (self.store.config(), cause.to_string());
        Error::Store(format!("the fleet's store, {store}, failed: {cause}"))
    }

    /// Changes the orders by compare-and-swap, and returns their serial.
    pub(super) async fn amend(
        &self,
        change: impl Fn(&mut Orders, Serial) -> Result<(), Error>,
    ) -> Result<Serial, Error> {
        let session = self.session().await?;
        let _turn = self.amending.lock().await;
        let key = self.orders_key();
        for _ in 0..ATTEMPTS {
            let entry = session.get(&key).await.map_err(|it| self.failure(it))?;
            let stored = entry.as_ref().map(|entry| parse(&entry.value));
            let stored = stored.transpose().map_err(|it| self.failure(it))?;
            let mut orders = self.newest(stored.as_ref());
            let serial = orders.next_serial();
            orders.discard(&self.spent.borrow());
            change(&mut orders, serial)?;
            if orders != stored.unwrap_or_default() {
                orders.serial = serial;
                let value = serde_json::to_vec(&orders).map_err(|it| self.failure(it))?;
                if value.len() > LARGEST_RECORD {
                    let advice = "the fleet's drains and joins would pass 512 KiB; resume some";
                    return Err(Error::Invalid(advice.to_owned()));
                }
                let swapped = session.swap(&key, entry.map(|it| it.version), &value).await;
                if !swapped.map_err(|it| self.failure(it))? {
                    continue;
                }
            }
            let serial = orders.serial;
            self.adopt(orders);
            return Ok(serial);
        }
        Err(self.failure("other members keep changing the orders"))
    }

    /// As [`Self::amend`], and waits until this gateway has obeyed.
    pub(super) async fn command(
        &self,
        change: impl Fn(&mut Orders, Serial) -> Result<(), Error>,
    ) -> Result<Serial, Error> {
        let serial = self.amend(change).await?;
        let mut obeyed = self.obeyed.subscribe();
        tokio::select! {
            _ = obeyed.wait_for(|obeyed| *obeyed >= Some(serial)) => Ok(serial),
            _ = self.control.until(|snapshot| snapshot.standby) => Err(Error::Gone),
        }
    }

    pub(super) fn adopt(&self, orders: Orders) {
        self.orders.send_if_modified(|known| {
            let is_newer = known.as_ref().is_none_or(|it| it.serial < orders.serial);
            if is_newer {
                *known = Some(Arc::new(orders));
            }
            is_newer
        });
    }

    /// Losing the store's data must not resume anything, so members put back what they know.
    fn newest(&self, stored: Option<&Orders>) -> Orders {
        match (stored, self.orders.borrow().as_deref()) {
            (Some(stored), Some(known)) if stored.serial < known.serial => known.clone(),
            (Some(orders), _) | (None, Some(orders)) => orders.clone(),
            (None, None) => Orders::remembered(&self.control.snapshot()),
        }
    }

    pub(super) async fn roll(&self) -> Result<Roll, Error> {
        let session = self.session().await?;
        let names = async |folder| {
            let (entries, _) = session.watch(&self.scope(folder)).await?;
            Ok(Vec::from_iter(
                entries.keys().map(|key| name_in(key).to_owned()),
            ))
        };
        let listed = tokio::try_join!(names(Folder::Members), names(Folder::Present));
        let (members, present) = listed.map_err(|error: store::Error| self.failure(error))?;
        let entry = |name| RollEntry {
            present: present.contains(&name),
            name,
        };
        let orders = self.orders.borrow();
        Ok(Roll {
            name: self.name.borrow().clone(),
            members: members.into_iter().map(entry).collect(),
            drains: orders
                .iter()
                .flat_map(|it| it.drains.keys().copied())
                .collect(),
        })
    }

    /// Takes another member out of every later verdict, once it is not present. A member is present
    /// before it registers, so one that returns either holds this up or registers afresh.
    pub(super) async fn remove_once_absent(&self, name: &str) -> Result<(), Error> {
        let session = self.session().await?;
        let [member, presence] = [Folder::Members, Folder::Present].map(|it| self.key(it, name));
        let remove = async {
            let (_, mut changes) = session.watch(&self.scope(Folder::Present)).await?;
            while !session.delete_unless(&member, &presence).await? {
                changes.next().await?;
            }
            Ok(())
        };
        remove
            .await
            .map_err(|error: store::Error| self.failure(error))
    }

    /// Takes a name of this gateway's own out of every later verdict.
    pub(super) async fn remove(&self, session: &Session, name: &str) -> Result<(), store::Error> {
        session.delete(&self.key(Folder::Members, name)).await?;
        session.delete(&self.key(Folder::Present, name)).await
    }
}

#[derive(Clone, Copy)]
pub(super) enum Folder {
    Orders,
    Members,
    Present,
}

/// A fleet, as one member sees it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Roll {
    /// This gateway's name.
    pub name: String,
    pub members: Vec<RollEntry>,
    /// The backends that are drained across the fleet.
    #[schema(value_type = Vec<String>)]
    pub drains: Vec<SocketAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RollEntry {
    pub name: String,
    /// False if it vanished without leaving, which makes every verdict `unconfirmed`.
    pub present: bool,
}

pub(super) fn parse(value: &[u8]) -> Result<Orders, store::Error> {
    serde_json::from_slice(value)
        .map_err(|error| store::Error::Refused(format!("the orders are not readable: {error}")))
}
