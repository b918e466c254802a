//! A member's dealings with the store: it registers, reads the orders and posts its verdicts.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{
    orders::Serial,
    seat::{Folder, Seat, parse},
};
use crate::store::{Error, Session};

pub(super) async fn attend(seat: &Seat) {
    let mut logged = None;
    loop {
        let session = seat.store.session().await;
        if let Err(error) = attend_on(seat, &session).await {
            let work = "take part in the fleet";
            seat.store.back_off(work, &error, &mut logged).await;
        }
    }
}

/// Returns `Ok` when the registration has to be made afresh.
async fn attend_on(seat: &Seat, session: &Session) -> Result<(), Error> {
    let name = take_name(seat, session).await?;
    let key = seat.key(Folder::Members, &name);
    let mut answers = seat.answers.subscribe();
    let mut spent = seat.spent.subscribe();
    let mut posted = serde_json::json!(*answers.borrow_and_update()).to_string();
    session.put(&key, posted.as_bytes()).await?;
    // Only now, so that no verdict finds it under neither name. An earlier process may have left
    // the alias, too.
    if name == seat.given_name {
        seat.remove(session, &seat.alias()).await?;
    }
    let (_, mut orders) = session.watch(&seat.scope(Folder::Orders)).await?;
    seat.admitted.send_replace(Some(tidy(seat).await?));

    let period = (seat.store.config().session / 3).min(Duration::from_secs(5));
    let mut audits = interval_at(Instant::now() + period, period);
    audits.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            changes = orders.next() => {
                let changes = changes?;
                match changes.iter().rfind(|(key, _)| *key == seat.orders_key()) {
                    Some((_, Some(value))) => seat.adopt(parse(value)?),
                    Some((_, None)) => tidy(seat).await.map(drop)?,
                    None => {}
                }
            }
            Ok(()) = answers.changed() => {
                posted = serde_json::json!(*answers.borrow_and_update()).to_string();
                session.put(&key, posted.as_bytes()).await?;
            }
            Ok(()) = spent.changed() => tidy(seat).await.map(drop)?,
            _ = audits.tick() => {
                let stored = session.get(&key).await?;
                let is_intact = stored.is_some_and(|stored| stored.value == posted.as_bytes());
                if !is_intact || take_name(seat, session).await? != name {
                    return Ok(());
                }
            }
        }
    }
}

/// Reads the orders, and writes them back if any are spent or the store has lost them.
async fn tidy(seat: &Seat) -> Result<Serial, Error> {
    let amended = seat.amend(|_, _| Ok(())).await;
    amended.map_err(|error| Error::Refused(error.to_string()))
}

/// Two gateways under one name would hide each other's verdicts, so the second takes an alias
/// for as long as the first is present.
async fn take_name(seat: &Seat, session: &Session) -> Result<String, Error> {
    let claim = async |name: &str| {
        let key = seat.key(Folder::Present, name);
        session.claim(&key, seat.identity.as_bytes()).await
    };
    let (name, alias) = (&seat.given_name, seat.alias());
    if claim(name).await? {
        seat.name.send_replace(name.clone());
        return Ok(name.clone());
    }
    claim(&alias).await?;
    if seat.name.send_replace(alias.clone()) != alias {
        tracing::warn!(name, alias, "another gateway has this name; set fleet.name");
    }
    Ok(alias)
}
