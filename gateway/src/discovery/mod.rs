//! Finds backends in registries and in DNS, and publishes the gateway in their place.

mod dns;
mod dubbo;
mod etcd;
mod publish;
mod registrar;
mod vigil;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

pub use self::registrar::{EtcdOptions, Registrar};
use self::vigil::Vigil;
use crate::{
    config::{
        Address, Config, PoolProtocol,
        registry::{Discovery, Publish},
    },
    control::Control,
    drain::{Holder, Name},
    pool::Member,
    store::{Listing, Store, Stores},
};

/// How long a registered host name may take to resolve.
const RESOLVING: Duration = Duration::from_secs(2);

/// Follows every `discovery` and `publish` in the configuration, across reloads.
#[derive(Clone)]
pub struct Registries {
    stance: watch::Sender<Stance>,
    publishers: TaskTracker,
    handed_over: CancellationToken,
}

impl Registries {
    pub fn start(control: &Control) -> Self {
        let registries = Self {
            stance: watch::Sender::new(Stance::Online),
            publishers: TaskTracker::new(),
            handed_over: CancellationToken::new(),
        };
        registries.publishers.close();
        let context = Context {
            control: control.clone(),
            stores: Arc::default(),
            findings: watch::Sender::default(),
            stance: registries.stance.subscribe(),
        };
        let vigil = Vigil::new(control.attach(Holder::Registry), &context);
        let supervisor = Supervisor {
            context,
            tracker: registries.publishers.clone(),
            sources: BTreeMap::new(),
            publishers: BTreeMap::new(),
        };
        let work = async { tokio::join!(supervisor.run(), vigil.run()) };
        let until = registries.handed_over.clone();
        tokio::spawn(until.run_until_cancelled_owned(work));
        registries
    }

    /// Takes the gateway out of its registries for good. Discovery goes on.
    pub async fn withdraw(&self) {
        self.stance.send_replace(Stance::Withdrawn);
        self.publishers.wait().await;
    }

    pub fn set_online(&self, online: bool) {
        self.stance.send_modify(|stance| {
            *stance = match (*stance, online) {
                (Stance::Withdrawn, _) => Stance::Withdrawn,
                (_, true) => Stance::Online,
                (_, false) => Stance::Offline,
            }
        });
    }

    /// Stops, and leaves the registrations standing for a successor to claim.
    pub fn hand_over(&self) {
        self.handed_over.cancel();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stance {
    Online,
    Offline,
    Withdrawn,
}

/// Somewhere that lists a pool's backends.
#[async_trait]
trait Source: Send {
    /// Waits for news. An outage is news, but leaves the members as they were.
    async fn next(&mut self) -> News;
}

#[derive(Default)]
struct News {
    /// `None` if they have not changed, or have never been read.
    members: Option<Vec<Member>>,
    finding: Finding,
}

/// What a source knows besides its members.
#[derive(Clone, Default, PartialEq)]
struct Finding {
    outage: Option<String>,
    /// Set for Dubbo's registry.
    dubbo: Option<dubbo::Finding>,
}

type Findings = BTreeMap<Name, Finding>;

#[derive(Clone)]
struct Context {
    control: Control,
    stores: Arc<Stores>,
    findings: watch::Sender<Findings>,
    stance: watch::Receiver<Stance>,
}

impl Context {
    async fn feed(self, pool: Name, discovery: Discovery, protocol: PoolProtocol) {
        let mut source: Box<dyn Source> = match discovery {
            Discovery::Dubbo(config) => {
                let store = self.stores.open(&config.store);
                Box::new(dubbo::Registry::new(&store, config, protocol))
            }
            Discovery::Etcd(config) => {
                Box::new(etcd::Prefix::new(&self.stores.open(&config.store), config))
            }
            Discovery::Dns(config) => Box::new(dns::Records::new(config)),
        };
        loop {
            let News { members, finding } = source.next().await;
            self.findings.send_if_modified(|findings| {
                findings.insert(pool.clone(), finding.clone()) != Some(finding)
            });
            if let Some(mut members) = members {
                let config = self.control.snapshot().config.clone();
                members.retain(|member| !is_own(&config, &pool, member.address));
                _ = self.control.discovered(pool.clone(), members).await;
            }
        }
    }
}

/// Whether a call sent there would come back to the same pool.
fn is_own(config: &Config, pool: &Name, address: SocketAddr) -> bool {
    config.looping_listener(pool, address).is_some()
        || config.listeners.values().any(|listener| {
            let published = listener.publish.as_ref().map(|it| it.address(listener));
            published == Some(address) && listener.pools().any(|name| name == pool)
        })
}

fn outage<T>(store: &Store, listing: &Listing<T>) -> Option<String> {
    let error = listing.outage.as_ref()?;
    Some(format!("{}: {error}", store.config()))
}

/// Reads a registered `host:port`. Only a host name takes the slow way.
async fn resolve(text: &str) -> Result<Member, String> {
    let address = match text.parse::<SocketAddr>() {
        Ok(socket) => Address::from(socket),
        Err(_) => {
            let owned = text.to_owned();
            match timeout(RESOLVING, spawn_blocking(move || owned.parse())).await {
                Ok(Ok(address)) => address?,
                _ => return Err(format!("{text:?} took too long to resolve")),
            }
        }
    };
    if address.socket.port() == 0 || address.socket.ip().is_unspecified() {
        return Err(format!("{address} cannot be dialled"));
    }
    Ok(Member {
        host: address.host.map(Arc::from),
        ..Member::new(address.socket, 1)
    })
}

/// Runs the parsers of what a registry holds.
#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(bytes: &[u8]) {
    _ = serde_json::from_slice::<etcd::Record>(bytes);
    dubbo::fuzz(&String::from_utf8_lossy(bytes));
}

/// Starts and stops tasks as the configuration changes.
struct Supervisor {
    context: Context,
    tracker: TaskTracker,
    sources: BTreeMap<Name, ((Discovery, PoolProtocol), AbortOnDropHandle<()>)>,
    /// What each listener's publisher was started for. It ends itself when that changes.
    publishers: BTreeMap<Name, (Publish, SocketAddr)>,
}

impl Supervisor {
    async fn run(mut self) {
        let mut snapshots = self.context.control.snapshots();
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            self.follow_pools(&snapshot.config);
            self.follow_listeners(&snapshot.config);
            let reloaded = snapshots.wait_for(|next| !Arc::ptr_eq(&next.config, &snapshot.config));
            if reloaded.await.is_err() {
                return;
            }
        }
    }

    fn follow_pools(&mut self, config: &Config) {
        let wanted = |name: &Name| {
            let discovery = config.pools.get(name)?.discovery.clone()?;
            Some((discovery, config.protocol_of(name)))
        };
        self.sources
            .retain(|name, (running, _)| wanted(name).as_ref() == Some(running));
        self.context
            .findings
            .send_modify(|findings| findings.retain(|name, _| wanted(name).is_some()));
        for name in config.pools.keys() {
            if let Some((discovery, protocol)) = wanted(name)
                && !self.sources.contains_key(name)
            {
                let context = self.context.clone();
                let feed = tokio::spawn(context.feed(name.clone(), discovery.clone(), protocol));
                let source = ((discovery, protocol), AbortOnDropHandle::new(feed));
                self.sources.insert(name.clone(), source);
            }
        }
    }

    fn follow_listeners(&mut self, config: &Config) {
        self.publishers
            .retain(|name, running| publish::target(config, name).as_ref() == Some(running));
        for name in config.listeners.keys() {
            if let Some(target) = publish::target(config, name)
                && !self.publishers.contains_key(name)
            {
                let publisher = publish::run(self.context.clone(), name.clone(), target.clone());
                self.tracker.spawn(publisher);
                self.publishers.insert(name.clone(), target);
            }
        }
    }
}
