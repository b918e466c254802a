//! Durations, addresses and paths, as people write them.

use std::{
    cell::RefCell,
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    ops::Deref,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Deserializer, de};

use crate::drain::canonical;

/// Keeps every deadline far from overflowing the clock.
const LONGEST: Duration = Duration::from_hours(24 * 365);

/// Reads `10s`, `1m30s` or `500 ms`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!("the duration {text:?} is longer than a year")),
        Err(_) if text.parse::<f64>().is_ok() => Err(format!(
            "the duration {text} has no unit; write \"{text}s\" or \"{text}ms\""
        )),
        Err(error) => Err(format!(
            "{text:?} is not a duration ({error}); write one like \"10s\", \"1m30s\" or \"500ms\""
        )),
    }
}

/// For `deserialize_with`, on a `Duration` or an `Option` of one.
pub fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(
    deserializer: D,
) -> Result<T, D::Error> {
    parse_duration(&scalar(deserializer)?)
        .map(T::from)
        .map_err(de::Error::custom)
}

/// A value's text, quoted or not, so that a bare number gets our advice rather than a type error.
pub(super) fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A `host:port`, resolved when it is read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub socket: SocketAddr,
    /// The host name, in lower case, if it was written as one.
    pub host: Option<String>,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(socket) = text.parse::<SocketAddr>() {
            return Ok(socket.into());
        }
        let is_name = |host: &str| !host.is_empty() && !host.contains([':', '/', '[', ' ']);
        let parts = text.rsplit_once(':').filter(|(host, _)| is_name(host));
        let Some((host, Ok(port))) =
            parts.map(|(host, port)| (host.to_ascii_lowercase(), port.parse::<u16>()))
        else {
            return Err(format!(
                "{text:?} is not a host and port; write one like \"127.0.0.1:8080\", \"[::1]:8080\" or \"localhost:8080\""
            ));
        };
        let found = (&*host, port)
            .to_socket_addrs()
            .map_err(|error| format!("cannot resolve {host}: {error}"))?;
        // One name is one backend, and the same one whatever order the records come in.
        let socket = found
            .map(canonical)
            .min()
            .ok_or_else(|| format!("{host} has no address"))?;
        Ok(Self {
            socket,
            host: Some(host),
        })
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self {
            socket: canonical(socket),
            host: None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// A path, which the file may give relative to its own directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File(pub PathBuf);

impl Deref for File {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let path = PathBuf::deserialize(deserializer)?;
        Ok(Self(
            DIRECTORY.with_borrow(|directory| directory.join(path)),
        ))
    }
}

thread_local! {
    /// Derived deserializers take no context, so the file's directory is passed here.
    static DIRECTORY: RefCell<PathBuf> = RefCell::default();
}

pub(super) fn relative_to<T>(directory: PathBuf, parse: impl FnOnce() -> T) -> T {
    DIRECTORY.set(directory);
    let parsed = parse();
    DIRECTORY.take();
    parsed
}
