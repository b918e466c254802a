//! Every parser written here, as a fuzz target.

use crate::{discovery, lifecycle, proxy};

pub struct Target {
    pub name: &'static str,
    /// Panics on a finding.
    pub run: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    proxy::dubbo::fuzz::FRAMES,
    proxy::dubbo::fuzz::BODIES,
    proxy::fuzz_tcp::WEBSOCKET,
    proxy::fuzz_http::RESPONSES,
    lifecycle::fuzz::MESSAGES,
    Target {
        name: "registry-urls",
        run: discovery::fuzz,
        seeds: || {
            let url = "dubbo://127.0.0.1:20880/demo.Orders?group=blue&interface=demo.Orders&methods=a,b&timestamp=1&token=x&version=1.0.0&warmup=1000&weight=7";
            vec![
                url.into(),
                url::form_urlencoded::byte_serialize(url.as_bytes())
                    .collect::<String>()
                    .into(),
            ]
        },
    },
];

/// An input whose first byte says how it is split into reads.
pub(crate) fn split(input: &[u8]) -> (usize, &[u8]) {
    input
        .split_first()
        .map_or((1, &[]), |(step, rest)| (usize::from(*step) + 1, rest))
}
