//! The URLs under which the gateway stands in for its providers.
//!
//! A consumer takes its defaults from the URL, so the gateway's must say what the providers' say.
//! It must also stay the same while they come and go.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Catalog, providers_under,
    url::{MARKER, Url},
};
use crate::{
    config::{Listener, Protocol, Route},
    drain::Name,
    pool::Service,
    store::{Mirror, Store},
};

/// Parameters that describe one provider's process rather than its service.
const PRIVATE: &[&str] = &[
    "anyhost",
    "bind.ip",
    "bind.port",
    "disabled",
    "dynamic",
    "enabled",
    "ipv6",
    "pid",
    "register-mode",
    "revision",
    "ssl-enabled",
    "timestamp",
    "warmup",
    "weight",
];
/// A list from which the consumer picks, so that every provider must support all of it.
const SERIALIZATIONS: &str = "prefer.serialization";

/// A URL without all that is particular to its provider.
pub(super) fn terms(mut url: Url) -> String {
    url.authority = "any:0".to_owned();
    url.parameters.retain(|key, _| !PRIVATE.contains(&&**key));
    url.to_string()
}

/// Whether providers differ in their tokens, or are about to: `token=true` makes up a UUID.
pub(super) fn has_own_tokens(terms: &BTreeSet<Arc<str>>) -> bool {
    let urls = terms.iter().filter_map(|terms| Url::parse(terms));
    let tokens: BTreeSet<_> = urls.map(|mut url| url.parameters.remove("token")).collect();
    let is_uuid = |token: &String| token.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    tokens.len() > 1 || tokens.iter().flatten().any(is_uuid)
}

pub(in crate::discovery) struct Offers {
    root: String,
    address: SocketAddr,
    keep: Duration,
    offers: BTreeMap<Service, Offer>,
}

struct Offer {
    url: Url,
    /// Set while no provider exports the service.
    ends: Option<Instant>,
}

impl Offers {
    /// Starts from what an earlier process published for this address, so that consumers see no
    /// change even if there is no provider just now. Also returns those keys.
    pub(in crate::discovery) async fn inherit(
        store: &Store,
        root: &str,
        address: SocketAddr,
        keep: Duration,
    ) -> (Self, BTreeSet<String>) {
        let (authority, host) = (address.to_string(), host_name());
        let own = move |key: String, _| {
            let is_own = |url: &Url| url.authority == authority && url.get(MARKER) == Some(&host);
            std::future::ready(Url::from_key(&key).filter(is_own))
        };
        let mut mirror = Mirror::start(store, providers_under(root), Duration::ZERO, own);
        mirror.answered().await;
        let found = &mirror.listing.borrow().entries;
        let offer = |url: &Url| {
            let (url, ends) = (url.clone(), None);
            (url.service(), Offer { url, ends })
        };
        let offers = Self {
            root: root.to_owned(),
            address,
            keep,
            offers: found.values().map(offer).collect(),
        };
        (offers, found.keys().cloned().collect())
    }

    pub(in crate::discovery) fn update<'a>(
        &mut self,
        listener: &Listener,
        catalogs: impl Iterator<Item = (&'a Name, &'a Catalog)>,
        now: Instant,
    ) {
        let mut exported = BTreeMap::<&Service, Vec<Url>>::new();
        for (pool, catalog) in catalogs {
            for (service, terms) in catalog.iter().filter(|(it, _)| reaches(listener, pool, it)) {
                let urls = terms.iter().filter_map(|terms| Url::parse(terms));
                exported.entry(service).or_default().extend(urls);
            }
        }
        self.offers.retain(|service, offer| {
            exported.contains_key(service) || *offer.ends.get_or_insert(now + self.keep) > now
        });
        for (service, urls) in exported {
            let published = self.offers.get(service).map(|offer| &offer.url);
            let Some(mut url) = agree(&urls, published) else {
                continue;
            };
            url.authority = self.address.to_string();
            url.parameters.insert(MARKER.to_owned(), host_name());
            if listener.tls.is_some() {
                url.parameters.insert("ssl-enabled".into(), "true".into());
            }
            let offer = Offer { url, ends: None };
            self.offers.insert(service.clone(), offer);
        }
    }

    /// When [`Self::update`] is due even if nothing changes.
    pub(in crate::discovery) fn next_expiry(&self) -> Option<Instant> {
        self.offers.values().filter_map(|offer| offer.ends).min()
    }

    pub(in crate::discovery) fn keys(&self) -> BTreeMap<String, Vec<u8>> {
        let keys = self.offers.values().map(|offer| offer.url.key(&self.root));
        keys.map(|key| (key, Vec::new())).collect()
    }
}

/// Each parameter keeps its published value for as long as any provider still has that value.
fn agree(urls: &[Url], published: Option<&Url>) -> Option<Url> {
    let mut agreed = urls.first()?.clone();
    if let Some(published) = published {
        let keys = agreed.parameters.keys().chain(published.parameters.keys());
        let is_held = |key: &&String| urls.iter().any(|url| url.get(key) == published.get(key));
        for key in Vec::from_iter(keys.filter(is_held).cloned()) {
            match published.get(&key) {
                Some(value) => agreed.parameters.insert(key, value.to_owned()),
                None => agreed.parameters.remove(&key),
            };
        }
    }
    if let Some(list) = agreed.parameters.remove(SERIALIZATIONS) {
        let supports = |url: &Url, name: &str| {
            let listed = url.get(SERIALIZATIONS).unwrap_or_default().split(',');
            let fallback = url.get("serialization").unwrap_or("hessian2");
            listed.chain([fallback]).any(|known| known == name)
        };
        let is_common = |name: &&str| urls.iter().all(|url| supports(url, name));
        let common = Vec::from_iter(list.split(',').filter(is_common)).join(",");
        if !common.is_empty() {
            agreed.parameters.insert(SERIALIZATIONS.to_owned(), common);
        }
    }
    Some(agreed)
}

/// Whether the listener may send any call of the service to the pool.
fn reaches(listener: &Listener, pool: &Name, service: &Service) -> bool {
    let allows =
        |wanted: &Option<String>, actual: &str| wanted.as_ref().is_none_or(|it| it == actual);
    let takes = |route: &Route| match listener.protocol {
        Protocol::Http => route.path.as_deref().is_none_or(|prefix| {
            let path = format!("/{}/", service.name);
            path.starts_with(prefix) || prefix.starts_with(&path)
        }),
        _ => {
            allows(&route.service, &service.name)
                && allows(&route.version, &service.version)
                && allows(&route.group, &service.group)
        }
    };
    let mut routes = listener.routes.iter().filter(|route| route.pool == *pool);
    listener.pool.as_ref() == Some(pool) || routes.any(takes)
}

/// Tells apart the gateways behind one virtual address.
fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreed(queries: &[&str], published: Option<&str>) -> String {
        let url = |query: &str| Url::parse(&format!("dubbo://h:1/s?{query}")).unwrap();
        let urls: Vec<_> = queries.iter().copied().map(url).collect();
        let agreed = agree(&urls, published.map(url).as_ref()).unwrap();
        agreed.to_string().replace("dubbo://h:1/s?", "")
    }

    #[test]
    fn the_url_changes_only_once_every_provider_has() {
        let (old, new) = ("a=1&timeout=3000", "b=2&timeout=5000");
        assert_eq!(agreed(&[old], None), old);
        assert_eq!(agreed(&[new, old], Some(old)), old);
        assert_eq!(agreed(&[new], Some(old)), new);
    }

    #[test]
    fn only_serializations_that_all_support_are_offered() {
        let both = "prefer.serialization=fastjson2,hessian2";
        let narrowed = agreed(&[both, "release=2.7"], Some(both));
        assert_eq!(narrowed, "prefer.serialization=hessian2");
    }

    #[test]
    fn a_fixed_token_is_no_obstacle() {
        let own = |tokens: &[&str]| {
            let terms = tokens.iter().map(|it| format!("dubbo://h:1/s?token={it}"));
            has_own_tokens(&terms.map(Arc::from).collect())
        };
        assert!(!own(&["fixed"]));
        assert!(own(&["one", "other"]));
        assert!(own(&["0b9f6a52-7c1d-4e0a-9d55-3f2a8c41be07"]));
    }
}
