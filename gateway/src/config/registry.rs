//! Where backends are discovered, where the gateway is published, and the fleet's store.

use serde::Deserialize;

/// `[pool.NAME.discovery]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Discovery {}

/// `[listener.NAME.publish]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Publish {}

/// `[fleet]`
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fleet {}
