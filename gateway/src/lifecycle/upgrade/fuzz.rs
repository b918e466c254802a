//! The fuzz target for the handover's messages.

use std::time::Instant;

use serde_json::json;

use super::{
    channel::{decode, encode},
    message::{Downward, Identity, Upward},
};
use crate::{drain::Closure, fuzz::Target};

/// Whatever can be read can be passed on to the next process.
pub(crate) const MESSAGES: Target = Target {
    name: "handover",
    run: |bytes| {
        if let Ok(message) = decode::<Upward>(bytes) {
            decode::<Upward>(&encode(&message).expect("encode")).expect("read it again");
        }
        if let Ok(Downward::Closures(closures)) = decode(bytes) {
            assert!(
                closures
                    .into_iter()
                    .all(|(_, closed)| Closure::from(closed).since <= Instant::now())
            );
        }
    },
    seeds: || {
        let second = json!({ "secs": 1, "nanos": 0 });
        let (backend, tally) = (
            json!({ "backend": "127.0.0.1:1" }),
            json!({ "finished": 1, "idle_closed": 0, "cut": 0 }),
        );
        let origin = json!({ "peer": "[::1]:2", "local": "127.0.0.1:3", "secure": false });
        let inbox = json!({ "partial": [218], "skipping": 0 });
        let moved = json!({ "inbox": inbox, "unwritten": [1], "serialization": 2, "told": false, "tails": [{ "inbox": inbox, "unwritten": [], "due": {} }] });
        let intent = Upward::Intent {
            memory: Box::default(),
            offline: false,
            sender: Identity { pid: 1, workers: 2 },
        };
        let messages = [
            json!({ "Offer": { "version": 1, "state_dir": "/state", "listeners": ["rpc"], "sockets": 2 } }),
            json!({ "Report": { "worker": 0, "report": { "subject": backend, "round": 1, "standing": { "Held": [{ "holder": "a", "what": "b" }] }, "tally": tally } } }),
            json!({ "Parcel": { "listener": "rpc", "origin": origin, "cargo": { "Dubbo": moved } } }),
            json!({ "Closures": [[backend, { "round": 1, "age": second, "timeout": second, "cut": false }]] }),
        ];
        messages
            .iter()
            .map(encode)
            .chain([encode(&intent)])
            .map(|seed| seed.expect("encode"))
            .collect()
    },
};
