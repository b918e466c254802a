//! Routing by host and path, with a few hash lookups however many routes there are.

use std::{borrow::Cow, rc::Rc};

use rustc_hash::FxHashMap;

use crate::{config::Route, proxy::pool::Pool};

/// The most specific host wins, and then the longest path.
pub(in crate::proxy) struct Routes<T = Rc<Pool>> {
    /// `a.example` for a name, `.example` for `*.example`, and the empty string for any host.
    /// The keys are `Rc`s since glibc is slow to compare an empty `Box`, which points nowhere.
    hosts: FxHashMap<Rc<[u8]>, Paths<T>>,
    longest: usize,
}

struct Paths<T> {
    /// Without a final slash.
    prefixes: FxHashMap<Rc<str>, T>,
    longest: usize,
}

impl<T: Clone> Routes<T> {
    pub(in crate::proxy) fn new(routes: &[(&Route, T)]) -> Self {
        let mut hosts = FxHashMap::<Rc<[u8]>, _>::default();
        for (route, target) in routes {
            let host = route
                .host
                .as_deref()
                .unwrap_or_default()
                .trim_start_matches('*');
            let prefix = route
                .path
                .as_deref()
                .unwrap_or_default()
                .trim_end_matches('/');
            let paths = hosts
                .entry(bare(host.as_bytes()).into())
                .or_insert_with(|| Paths {
                    prefixes: FxHashMap::default(),
                    longest: 0,
                });
            paths.longest = paths.longest.max(prefix.len());
            paths
                .prefixes
                .entry(prefix.into())
                .or_insert_with(|| target.clone());
        }
        let longest = hosts.keys().map(|host| host.len()).max().unwrap_or(0);
        Self { hosts, longest }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    pub(super) fn find(&self, authority: &[u8], path: &str) -> Option<&T> {
        let host = bare(authority);
        let domains = memchr::memchr_iter(b'.', &host).chain([host.len()]);
        let names = [0].into_iter().chain(domains).map(|start| &host[start..]);
        names
            .filter(|name| name.len() <= self.longest)
            .find_map(|name| self.hosts.get(name)?.find(path))
    }
}

impl<T> Paths<T> {
    /// A prefix ends where a segment does: `/api` matches `/api/users`, but not `/apiary`.
    fn find(&self, path: &str) -> Option<&T> {
        let start = &path.as_bytes()[..path.len().min(self.longest + 1)];
        let ends = [path.len()]
            .into_iter()
            .chain(memchr::memrchr_iter(b'/', start));
        ends.filter(|end| *end <= self.longest)
            .find_map(|end| self.prefixes.get(&path[..end]))
    }
}

/// A host in lower case, without its port or a final dot.
fn bare(authority: &[u8]) -> Cow<'_, [u8]> {
    let colon = memchr::memrchr(b':', authority).filter(|_| !authority.ends_with(b"]"));
    let host = &authority[..colon.unwrap_or(authority.len())];
    let host = host.strip_suffix(b".").unwrap_or(host);
    if host.iter().any(u8::is_ascii_uppercase) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_host_wins_and_then_the_longest_path() {
        let route = |host: &str, path: &str| Route {
            host: (!host.is_empty()).then(|| host.into()),
            path: (!path.is_empty()).then(|| path.into()),
            ..Route::default()
        };
        let listed = [
            route("", "/api"),
            route("", "/api/v2/"),
            route("*.example", ""),
            route("*.eu.example", "/"),
            route("Shop.example", "/cart"),
            route("[::1]", ""),
        ];
        let routes = Routes::new(&listed.iter().zip(0..).collect::<Vec<_>>());
        for (host, path, expected) in [
            ("other", "/api", Some(0)),
            ("other", "/api/v21", Some(0)),
            ("other", "/api/v2", Some(1)),
            ("", "/api/v2/é/x", Some(1)),
            ("other", "/apiary", None),
            ("example", "/", None),
            ("a.b.example:80", "/api", Some(2)),
            ("a.eu.example", "/", Some(3)),
            ("SHOP.example.:443", "/cart/1", Some(4)),
            ("shop.example", "/", Some(2)),
            ("[::1]:80", "/", Some(5)),
        ] {
            assert_eq!(
                routes.find(host.as_bytes(), path).copied(),
                expected,
                "{host}{path}"
            );
        }
    }
}
