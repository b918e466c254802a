//! Dubbo's layout in ZooKeeper: `ROOT/INTERFACE/providers/URL`.

mod offer;
mod url;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use rustc_hash::FxHashSet;
use serde::Deserialize;

pub(super) use self::offer::Offers;
use self::url::{MARKER, Url};
use super::{News, Source, outage, resolve};
use crate::{
    config::{PoolProtocol, registry::DubboDiscovery},
    pool::{Member, Service},
    store::{Listing, Mirror, Scope, Store, name_in},
};

/// Where applications register their instances, which consumers prefer to any URL.
const INSTANCES: &str = "/services";
const DEFAULT_WEIGHT: u32 = 100;

/// For each service, the different terms on which its providers offer it.
pub(super) type Catalog = BTreeMap<Service, BTreeSet<Arc<str>>>;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Finding {
    pub(super) catalog: Option<Arc<Catalog>>,
    /// The addresses that consumers can find without the gateway, each with where and the cure.
    /// `None` until that is known.
    pub(super) exposed: Option<Arc<BTreeMap<SocketAddr, Arc<str>>>>,
}

impl Finding {
    /// The services whose providers do not accept each other's calls.
    pub(super) fn with_own_tokens(&self) -> BTreeSet<&Service> {
        let services = self.catalog.iter().flat_map(|catalog| catalog.iter());
        let afflicted = services.filter(|(_, terms)| offer::has_own_tokens(terms));
        afflicted.map(|(service, _)| service).collect()
    }
}

/// One provider of one service.
struct Export {
    member: Member,
    offering: Arc<Offering>,
}

/// A service, and the terms on which it is provided.
#[derive(PartialEq, Eq, Hash)]
struct Offering {
    /// In the form of [`Member::exports`].
    service: Arc<[Service; 1]>,
    terms: Arc<str>,
}

/// Gives providers with equal offerings one copy. Each change in a registry goes through all its
/// providers, which then read the same few cache lines instead of thousands of strings.
#[derive(Default)]
struct Offerings(Mutex<HashSet<Arc<Offering>>>);

impl Offerings {
    fn of(&self, url: &Url) -> Arc<Offering> {
        let offering = Arc::new(Offering {
            service: Arc::new([url.service()]),
            terms: offer::terms(url.clone()).into(),
        });
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(equal) = known.get(&offering) {
            return equal.clone();
        }
        // Before it grows, it forgets what no provider offers any more.
        if known.len() == known.capacity() {
            known.retain(|known| Arc::strong_count(known) > 1);
        }
        known.insert(offering.clone());
        offering
    }
}

pub(super) struct Registry {
    store: Store,
    public_root: String,
    exports: Mirror<Export>,
    public: Mirror<SocketAddr>,
    instances: Mirror<Vec<SocketAddr>>,
    finding: Finding,
}

impl Registry {
    pub(super) fn new(store: &Store, config: DubboDiscovery, protocol: PoolProtocol) -> Self {
        let scheme = match protocol {
            PoolProtocol::Dubbo | PoolProtocol::Tcp => "dubbo",
            PoolProtocol::Http | PoolProtocol::Http2 => "tri",
        };
        let services = config.services;
        let is_wanted = move |url: &Url| {
            url.scheme == scheme
                && url.is_enabled()
                && (services.is_empty() || services.iter().any(|name| name == url.interface()))
        };
        let offerings = Offerings::default();
        let parse = move |key: String, _| {
            let url = provider_url(&key).filter(&is_wanted);
            let found = url.map(|url| export(offerings.of(&url), url));
            async move { found?.await }
        };
        let instances = Scope {
            shape: &["*", "*"],
            ..Scope::children(INSTANCES)
        };
        let linger = config.linger;
        Self {
            store: store.clone(),
            exports: Mirror::start(store, providers_under(&config.root), linger, parse),
            public: Mirror::start(store, providers_under(&config.public_root), linger, located),
            instances: Mirror::start(store, instances, linger, endpoints),
            public_root: config.public_root,
            finding: Finding::default(),
        }
    }

    fn exposed(&mut self) -> Option<BTreeMap<SocketAddr, Arc<str>>> {
        let public = self.public.listing.borrow_and_update();
        let instances = self.instances.listing.borrow_and_update();
        let by_url: Arc<str> = Arc::from(format!(
            "consumers can find it under {}, without the gateway; register it only in a private \
             group (dubbo.registry.group)",
            self.public_root
        ));
        let by_instance: Arc<str> = Arc::from(format!(
            "consumers can find it under {INSTANCES}, without the gateway; set \
             dubbo.application.register-mode=interface"
        ));
        let urls = public.entries.values().map(|at| (*at, by_url.clone()));
        let apps = instances.entries.values().flatten();
        let all = apps.map(|at| (*at, by_instance.clone())).chain(urls);
        (public.answered && instances.answered).then(|| all.collect())
    }
}

#[async_trait]
impl Source for Registry {
    async fn next(&mut self) -> News {
        let exports_changed = tokio::select! {
            () = self.exports.changed() => true,
            () = self.public.changed() => false,
            () = self.instances.changed() => false,
        };
        if !exports_changed {
            self.finding.exposed = self.exposed().map(Arc::new);
        }
        let listing = self.exports.listing.borrow();
        let members = (exports_changed && listing.answered).then(|| {
            self.finding.catalog = Some(Arc::new(catalog(&listing)));
            members(&listing)
        });
        let finding = super::Finding {
            outage: outage(&self.store, &listing),
            dubbo: Some(self.finding.clone()),
        };
        News { members, finding }
    }
}

fn providers_under(root: &str) -> Scope {
    Scope {
        root: root.to_owned(),
        shape: &["*", "providers", "*"],
        values: false,
    }
}

/// The URL in a key, unless it is a gateway's.
fn provider_url(key: &str) -> Option<Url> {
    Url::from_key(key).filter(|url| url.get(MARKER).is_none())
}

async fn export(offering: Arc<Offering>, url: Url) -> Option<Export> {
    let [service] = &*offering.service;
    let member = resolve(&url.authority).await;
    let member = member
        .inspect_err(|error| tracing::warn!(service = service.name, error, "ignoring a provider"))
        .ok()?;
    let number = |name| url.get(name)?.parse::<i32>().ok();
    let at_least_zero = |name| number(name).map(|number| number.max(0).unsigned_abs());
    Some(Export {
        member: Member {
            weight: at_least_zero("weight").unwrap_or(DEFAULT_WEIGHT),
            warmup: at_least_zero("warmup").map(|millis| Duration::from_millis(millis.into())),
            exports: Some(offering.service.clone()),
            ..member
        },
        offering,
    })
}

/// One member for each address, with its least weight and its longest warm-up.
fn members(listing: &Listing<Export>) -> Vec<Member> {
    let mut exports = Vec::from_iter(listing.entries.values());
    exports.sort_by_key(|export| export.member.address);
    let merge = |exports: &[&Export]| {
        // No chunk is empty.
        let mut member = exports[0].member.clone();
        for other in &exports[1..] {
            member.weight = member.weight.min(other.member.weight);
            member.warmup = member.warmup.max(other.member.warmup);
        }
        if exports.len() > 1 {
            let services = exports.iter().flat_map(|export| &*export.offering.service);
            member.exports = Some(BTreeSet::from_iter(services).into_iter().cloned().collect());
        }
        member
    };
    let addresses = exports.chunk_by(|a, b| a.member.address == b.member.address);
    addresses.map(merge).collect()
}

fn catalog(listing: &Listing<Export>) -> Catalog {
    let mut seen = FxHashSet::default();
    let offerings = listing.entries.values().map(|export| &export.offering);
    let mut catalog = Catalog::new();
    for offering in offerings.filter(|offering| seen.insert(Arc::as_ptr(offering))) {
        let [service] = &*offering.service;
        let terms = catalog.entry(service.clone()).or_default();
        terms.insert(offering.terms.clone());
    }
    catalog
}

async fn located(key: String, _: Vec<u8>) -> Option<SocketAddr> {
    let url = provider_url(&key).filter(Url::is_enabled)?;
    Some(resolve(&url.authority).await.ok()?.address)
}

/// An instance is named for one of its ports, and lists the others as JSON within its JSON.
async fn endpoints(key: String, value: Vec<u8>) -> Option<Vec<SocketAddr>> {
    #[derive(Deserialize)]
    struct Endpoint {
        port: u16,
    }

    let named = resolve(name_in(&key)).await.ok()?.address;
    let instance: serde_json::Value = serde_json::from_slice(&value).unwrap_or_default();
    let listed = instance["payload"]["metadata"]["dubbo.endpoints"].as_str();
    let listed = listed.and_then(|json| serde_json::from_str::<Vec<Endpoint>>(json).ok());
    let others = listed.into_iter().flatten();
    let others = others.map(|endpoint| SocketAddr::new(named.ip(), endpoint.port));
    Some(others.chain([named]).collect())
}

#[cfg(feature = "fuzz")]
pub(super) fn fuzz(text: &str) {
    for url in [Url::from_key(text), Url::parse(text)]
        .into_iter()
        .flatten()
    {
        _ = (url.service(), url.is_enabled(), url.key("/dubbo"));
        offer::has_own_tokens(&[offer::terms(url).into()].into());
    }
}
