//! Query parameters. The CLI derives its flags from the same types, so the two cannot drift.

use std::{fmt, str::FromStr, time::Duration};

use axum::extract::{self, FromRequestParts};
use http::request::Parts;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use utoipa::IntoParams;

use super::error::Error;
use crate::{
    config::{self, Config},
    control::Readiness,
    drain::{Order, Reason, Until},
};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DrainParams {
    /// When to end the work that is left, such as 30s. The default is the gateway's drain.timeout
    #[arg(long, short, value_name = "DURATION")]
    #[param(value_type = Option<String>)]
    pub timeout: Option<Period>,
    /// Drain even if that takes a pool below its min_active
    #[arg(long, short)]
    #[param(required = false)]
    pub force: bool,
    /// Whether to wait for the verdict. The default is true
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub wait: Option<bool>,
    /// What ends the drain, besides a resume
    #[arg(long, value_name = "EVENT")]
    #[param(inline)]
    pub until: Option<Until>,
}

impl DrainParams {
    pub(super) fn order(self, config: &Config) -> Order {
        Order {
            reason: Reason::Operator,
            until: self.until.unwrap_or_default(),
            timeout: self.timeout.map_or(config.drain.timeout, |period| period.0),
            force: self.force,
        }
    }
}

/// Declares the parameters of a request that puts a backend in service, and may wait for it.
/// `flatten` would lose the errors for unknown ones.
macro_rules! params_with_wait {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams, clap::Args)]
        #[serde(default, deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        pub struct $name {
            $($own)*
            /// Wait until the backend has come this far
            #[arg(long, short, value_name = "STATE")]
            #[param(inline)]
            pub wait: Option<Readiness>,
            /// How long to wait. The default is 60s
            #[arg(long, short, value_name = "DURATION")]
            #[param(value_type = Option<String>)]
            pub timeout: Option<Period>,
        }
    };
}

params_with_wait!(ResumeParams {});

impl ResumeParams {
    pub(super) fn limit(self) -> Duration {
        self.timeout.map_or(Duration::from_secs(60), |it| it.0)
    }
}

params_with_wait!(JoinParams {
    /// Its share of the pool's work. The default is the one it has there, or else 1
    #[arg(long)]
    pub weight: Option<u32>,
});

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct EventParams {
    /// Also send the whole status this often, as `status` events. The least is 50ms
    #[param(value_type = Option<String>)]
    pub(super) sample: Option<Period>,
}

/// For a command that takes none, and so must not ignore one such as `dry_run`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NoParams {}

/// A duration, written as in the configuration file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        config::parse_duration(text).map(Self)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        config::duration(deserializer).map(Self)
    }
}

/// Declares one of axum's extractors anew, with our kind of refusal.
macro_rules! extractor {
    ($name:ident) => {
        pub(super) struct $name<T>(pub(super) T);

        impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for $name<T> {
            type Rejection = Error;

            async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Error> {
                let extracted = extract::$name::from_request_parts(parts, state).await?;
                Ok(Self(extracted.0))
            }
        }
    };
}

extractor!(Path);
extractor!(Query);
