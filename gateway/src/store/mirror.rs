//! A local copy of part of a store, which outlasts its outages.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    pin::pin,
    time::Duration,
};

use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Change, Error, Scope, Session, Store};

pub struct Listing<T> {
    pub entries: BTreeMap<String, T>,
    /// Until the store has answered once, being empty means nothing.
    pub answered: bool,
    /// Set while the entries may be out of date.
    pub outage: Option<Error>,
}

pub struct Mirror<T> {
    pub listing: watch::Receiver<Listing<T>>,
    _follower: AbortOnDropHandle<()>,
}

impl<T: Send + Sync + 'static> Mirror<T> {
    /// Keeps the entries that `parse` accepts.
    ///
    /// After an outage, entries that have gone are kept for `linger` more: their owners were cut
    /// off too, and may not have registered again yet.
    pub fn start<F: Future<Output = Option<T>> + Send + 'static>(
        store: &Store,
        scope: Scope,
        linger: Duration,
        parse: impl Fn(String, Vec<u8>) -> F + Send + Sync + 'static,
    ) -> Self {
        let (publish, listing) = watch::channel(Listing {
            entries: BTreeMap::new(),
            answered: false,
            outage: None,
        });
        let follower = Follower {
            scope,
            linger,
            parse,
            publish,
        };
        Self {
            listing,
            _follower: AbortOnDropHandle::new(tokio::spawn(follower.run(store.clone()))),
        }
    }

    /// Cancel safe.
    pub async fn changed(&mut self) {
        // The sender lives as long as `self`.
        _ = self.listing.changed().await;
    }

    pub async fn answered(&mut self) {
        _ = self.listing.wait_for(|listing| listing.answered).await;
    }
}

struct Follower<T, P> {
    scope: Scope,
    linger: Duration,
    parse: P,
    publish: watch::Sender<Listing<T>>,
}

impl<T, F: Future<Output = Option<T>>, P: Fn(String, Vec<u8>) -> F> Follower<T, P> {
    async fn run(self, store: Store) {
        let work = format!("watch {}", self.scope.root);
        let mut logged = None;
        loop {
            let Err(error) = self.follow(&store.session().await).await;
            self.publish
                .send_modify(|listing| listing.outage = Some(error.clone()));
            store.back_off(&work, &error, &mut logged).await;
        }
    }

    async fn follow(&self, session: &Session) -> Result<Infallible, Error> {
        let (entries, mut watch) = session.watch(&self.scope).await?;
        let mut missing: BTreeSet<_> = self.publish.borrow().entries.keys().cloned().collect();
        missing.retain(|key| !entries.contains_key(key));
        let entries = entries.into_iter().map(|(key, value)| (key, Some(value)));
        let mut changes: Vec<Change> = entries.collect();
        let mut lingering = pin!(sleep(self.linger));
        loop {
            self.apply(changes).await;
            changes = tokio::select! {
                changes = watch.next() => changes?,
                () = &mut lingering, if !missing.is_empty() => {
                    missing.iter().map(|key| (key.clone(), None)).collect()
                }
            };
            changes.iter().for_each(|(key, _)| _ = missing.remove(key));
        }
    }

    async fn apply(&self, changes: Vec<Change>) {
        let mut parsed = Vec::with_capacity(changes.len());
        for (key, value) in changes {
            let entry = match value {
                Some(value) => (self.parse)(key.clone(), value).await,
                None => None,
            };
            parsed.push((key, entry));
        }
        self.publish.send_modify(|listing| {
            (listing.answered, listing.outage) = (true, None);
            for (key, entry) in parsed {
                match entry {
                    Some(entry) => listing.entries.insert(key, entry),
                    None => listing.entries.remove(&key),
                };
            }
        });
    }
}
