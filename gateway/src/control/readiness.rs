//! Waiting for a backend to return.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Control, Error};
use crate::drain::{BackendView, Reason, State};

impl Control {
    /// Waits for a resumed or joined backend, which need not be listed yet.
    pub async fn await_ready(
        &self,
        address: SocketAddr,
        readiness: Readiness,
        limit: Duration,
    ) -> Result<(), Error> {
        let reached = self.until(|snapshot| {
            snapshot.standby || readiness.is_reached(snapshot.backends.get(&address))
        });
        match timeout(limit, reached).await {
            Ok(Ok(snapshot)) if !snapshot.standby => Ok(()),
            Ok(_) => Err(Error::Gone),
            Err(_) => {
                let snapshot = self.snapshot();
                let backend = snapshot.backends.get(&address);
                let cause = match backend.filter(|it| !it.reasons.contains(Reason::Unlisted)) {
                    None => "no pool lists it".to_owned(),
                    Some(BackendView {
                        check_error: Some(cause),
                        ..
                    }) => format!("its check fails: {cause}"),
                    Some(backend) => format!("it is {}", backend.state),
                };
                Err(Error::NotReady {
                    address,
                    awaited: readiness.as_str(),
                    waited: limit,
                    cause,
                })
            }
        }
    }
}

/// How far a returning backend must have come.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    /// Its first check since the request has ended, or nothing checks it.
    #[serde(skip)]
    #[value(skip)]
    Checked,
    /// That check, or a later one, has passed, and it is taking work.
    Healthy,
    /// Its warm-up is over, too.
    Active,
}

impl Readiness {
    fn is_reached(self, backend: Option<&BackendView>) -> bool {
        match self {
            Self::Checked => backend.is_none_or(|backend| {
                backend.checked || backend.reasons.contains(Reason::Unlisted)
            }),
            Self::Healthy => backend.is_some_and(|backend| {
                backend.checked && matches!(backend.state, State::Warming | State::Active)
            }),
            Self::Active => {
                backend.is_some_and(|backend| backend.checked && backend.state == State::Active)
            }
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Checked => "checked",
            Self::Healthy => "healthy",
            Self::Active => "active",
        }
    }
}
