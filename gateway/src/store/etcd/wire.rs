//! etcd's v3 messages, as its JSON gateway writes them: 64-bit numbers are strings, bytes are
//! base64, and a field at its default is left out.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Reply {
    pub(super) header: Header,
    pub(super) kvs: Vec<KeyValue>,
    pub(super) succeeded: bool,
    pub(super) token: String,
    #[serde(rename = "ID", deserialize_with = "number")]
    pub(super) lease: i64,
    #[serde(rename = "TTL", deserialize_with = "number")]
    pub(super) ttl: i64,
    pub(super) events: Vec<Event>,
    pub(super) canceled: bool,
    pub(super) cancel_reason: String,
    /// A stream wraps each of its messages in one of these two.
    pub(super) result: Option<Box<Reply>>,
    pub(super) error: Option<Value>,
    /// Why a call failed.
    pub(super) message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Header {
    #[serde(deserialize_with = "number")]
    pub(super) revision: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyValue {
    #[serde(deserialize_with = "bytes")]
    key: Vec<u8>,
    #[serde(deserialize_with = "bytes")]
    pub(super) value: Vec<u8>,
    #[serde(deserialize_with = "number")]
    pub(super) mod_revision: i64,
    #[serde(deserialize_with = "number")]
    pub(super) lease: i64,
}

impl KeyValue {
    pub(super) fn key(&self) -> String {
        String::from_utf8_lossy(&self.key).into_owned()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Event {
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) kv: KeyValue,
}

pub(super) fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// Everything under a root: `0` is the character after `/`.
pub(super) fn range_under(root: &str) -> Value {
    json!({ "key": encode(format!("{root}/")), "range_end": encode(format!("{root}0")) })
}

fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let text = String::deserialize(deserializer)?;
    text.parse().map_err(de::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    let text = String::deserialize(deserializer)?;
    BASE64_STANDARD.decode(text).map_err(de::Error::custom)
}
