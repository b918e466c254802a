//! A member's dealings with the store: it registers, reads the orders and posts its verdicts.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::{
    orders::Serial,
    seat::{Answers, Folder, LARGEST_RECORD, Seat, parse},
};
use crate::{
    drain::Blocker,
    store::{Error, Session},
};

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
    let mut posted = encode(&answers.borrow_and_update());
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
                posted = encode(&answers.borrow_and_update());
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

/// Verdicts that would be too large for the store go without their blockers.
fn encode(answers: &Answers) -> String {
    let whole = serde_json::json!(answers).to_string();
    if whole.len() <= LARGEST_RECORD {
        return whole;
    }
    let mut brief = answers.clone();
    for (_, verdict) in brief.values_mut().filter(|(_, it)| !it.blockers.is_empty()) {
        verdict.blockers = vec![Blocker::new("status", "lists the blockers")];
    }
    serde_json::json!(brief).to_string()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::{Outcome, Verdict};

    #[test]
    fn many_held_drains_still_fit_the_store() {
        let verdict = Verdict {
            outcome: Outcome::Unconfirmed,
            blockers: vec![Blocker::new("kernel", "a connection that bypasses the gateway"); 20],
            ..Verdict::default()
        };
        let answer = |port| {
            (
                ([127, 0, 0, 1], port).into(),
                (Serial::default(), verdict.clone()),
            )
        };
        let posted = encode(&(1..=1000).map(answer).collect());
        assert!(posted.len() <= LARGEST_RECORD);
        let heard: Answers = serde_json::from_str(&posted).unwrap();
        let outcomes = Vec::from_iter(heard.values().map(|(_, verdict)| verdict.outcome));
        assert_eq!(outcomes, [Outcome::Unconfirmed; 1000]);
    }
}
