//! Registrations that are kept up through outages, expiries and deletions.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use futures_util::future::try_join_all;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Error, Session, Store};

/// How long a withdrawal waits for the store.
const WITHDRAWING: Duration = Duration::from_secs(2);

type Wanted = BTreeMap<String, Vec<u8>>;

/// Dropping it deletes nothing: the keys expire, unless a successor claims them first.
pub struct Claims {
    wanted: watch::Sender<Wanted>,
    held: watch::Receiver<BTreeSet<String>>,
    _keeper: AbortOnDropHandle<()>,
}

impl Claims {
    /// `inherited` are keys that an earlier process left, which go unless they are wanted.
    pub fn start(store: &Store, wanted: Wanted, inherited: BTreeSet<String>) -> Self {
        let wanted = watch::Sender::new(wanted);
        let (publish, held) = watch::channel(inherited);
        let keeper = Keeper {
            store: store.clone(),
            wanted: wanted.subscribe(),
            held: publish,
        };
        Self {
            wanted,
            held,
            _keeper: AbortOnDropHandle::new(tokio::spawn(keeper.run())),
        }
    }

    /// New keys are claimed before old ones are deleted.
    pub fn set(&self, keys: Wanted) {
        self.wanted.send_if_modified(|wanted| {
            let modified = *wanted != keys;
            *wanted = keys;
            modified
        });
    }

    pub async fn withdraw(mut self) {
        self.set(Wanted::new());
        let gone = self.held.wait_for(BTreeSet::is_empty);
        if timeout(WITHDRAWING, gone).await.is_err() {
            tracing::warn!("cannot withdraw from the registry; the registration will expire");
        }
    }
}

struct Keeper {
    store: Store,
    wanted: watch::Receiver<Wanted>,
    /// Every key that may be in the store.
    held: watch::Sender<BTreeSet<String>>,
}

impl Keeper {
    async fn run(mut self) {
        let mut logged = None;
        loop {
            let session = self.store.session().await;
            let Err(error) = self.keep(&session).await;
            self.store.back_off("register", &error, &mut logged).await;
        }
    }

    async fn keep(&mut self, session: &Session) -> Result<Infallible, Error> {
        loop {
            let wanted = self.wanted.borrow_and_update().clone();
            self.held
                .send_modify(|held| held.extend(wanted.keys().cloned()));
            let claims = wanted.iter().map(|(key, value)| session.claim(key, value));
            try_join_all(claims).await?;
            let mut unwanted = self.held.borrow().clone();
            unwanted.retain(|key| !wanted.contains_key(key));
            try_join_all(unwanted.iter().map(|key| session.delete(key))).await?;
            self.held.send_replace(wanted.into_keys().collect());
            tokio::select! {
                Ok(()) = self.wanted.changed() => {}
                error = session.lost() => return Err(error),
                () = sleep(self.store.config().session / 3) => {}
            }
        }
    }
}
