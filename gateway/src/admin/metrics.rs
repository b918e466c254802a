//! The Prometheus exposition.
//!
//! Rare events go through the `metrics` recorder. What workers count on the hot path is theirs
//! alone, and is written out from a census at each scrape, so a backend that leaves takes its
//! series with it. Every label is an address or a name from the configuration, never client input.

use std::{
    fmt::{Display, Write},
    sync::OnceLock,
    time::Duration,
};

use metrics::{counter, describe_counter, describe_histogram, histogram};
use metrics_exporter_prometheus::{
    PrometheusBuilder, PrometheusHandle,
    formatting::{write_help_line, write_type_line},
};

use super::{BackendStatus, Host, ListenerStatus, PoolStatus, status::Survey};
use crate::{
    control::{KernelStatus, LATENCY_BOUNDS, Traffic},
    drain::{Outcome, State},
};

/// In seconds.
const DRAIN_BOUNDS: [f64; 13] = [
    0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
];

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

/// Installs the recorder. Whatever was counted before is lost.
pub fn install_metrics() {
    RECORDER.get_or_init(|| {
        PrometheusBuilder::new()
            .set_buckets(&DRAIN_BOUNDS)
            .and_then(PrometheusBuilder::install_recorder)
            .expect("there are buckets, and no other recorder")
    });
    describe_counter!("ebbgate_drains_total", "Requested drains that have ended.");
    describe_histogram!(
        "ebbgate_drain_duration_seconds",
        "Time from a drain's request to its verdict."
    );
    describe_counter!(
        "ebbgate_steered_connects_total",
        "Connects that the kernel sent to another address than the one dialled."
    );
    // A series that appears with its first event hides that event from `increase`.
    counter!("ebbgate_steered_connects_total").increment(0);
    for outcome in Outcome::ALL {
        counter!("ebbgate_drains_total", "verdict" => outcome.as_str()).increment(0);
        _ = histogram!("ebbgate_drain_duration_seconds", "verdict" => outcome.as_str());
    }
}

/// Folds samples into their buckets, which otherwise only a scrape would do.
pub(super) async fn keep_compact() {
    while let Some(recorder) = RECORDER.get() {
        tokio::time::sleep(Duration::from_secs(60)).await;
        recorder.run_upkeep();
    }
}

pub(super) fn render(host: &Host, survey: &Survey<'_>) -> String {
    let recorded = RECORDER.get().map(PrometheusHandle::render);
    let mut page = Exposition(recorded.unwrap_or_default());
    page.process(host);
    page.listeners(survey);
    page.traffic(survey);
    page.pools(&survey.pools());
    page.backends(&survey.backends());
    page.0
}

/// A metric's name, its help, and how to read it.
type Figure<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

struct Exposition(String);

impl Exposition {
    fn process(&mut self, host: &Host) {
        let version = concat!("version=\"", env!("CARGO_PKG_VERSION"), "\"");
        self.declare("build_info", "gauge", "Always 1.");
        self.sample("build_info", version, 1);
        let figures: [Figure<Host>; 2] = [
            ("ready", "Whether /ready answers 200.", |host| {
                Some(host.is_ready().into())
            }),
            (
                "kernel_enabled",
                "Whether the kernel programs are loaded.",
                |host| Some(matches!(host.kernel, KernelStatus::On { .. }).into()),
            ),
        ];
        self.figures(&figures, &[(String::new(), host)]);
    }

    fn listeners(&mut self, survey: &Survey<'_>) {
        let listeners = survey.listeners();
        let rows = labelled("listener", listeners.iter().map(|it| (&it.name, it)));
        self.states("listener_state", &rows, |it| it.state);
        let connections: Figure<ListenerStatus> =
            ("listener_connections", "Open client connections.", |it| {
                Some(it.connections)
            });
        self.figures(&[connections], &rows);
    }

    fn traffic(&mut self, survey: &Survey<'_>) {
        let none = Traffic::default();
        let of = |name| (name, survey.census.traffic.get(name).unwrap_or(&none));
        let rows = labelled("listener", survey.snapshot.listeners.keys().map(of));
        let figures: [Figure<Traffic>; 6] = [
            ("calls_total", "Calls that have ended.", |it| {
                Some(it.calls())
            }),
            (
                "call_errors_total",
                "Calls that the gateway itself failed.",
                |it| Some(it.errors),
            ),
            (
                "resends_total",
                "Calls sent to another backend because the first did not run them.",
                |it| Some(it.resends),
            ),
            (
                "notices_total",
                "Read-only notices sent to clients.",
                |it| Some(it.notices),
            ),
            (
                "connections_accepted_total",
                "Client connections accepted.",
                |it| Some(it.accepted),
            ),
            (
                "connections_rejected_total",
                "Client connections turned away at a limit, or that failed their handshake.",
                |it| Some(it.rejected),
            ),
        ];
        self.figures(&figures, &rows);

        let help = "Time from a call's arrival to its answer.";
        self.declare("call_duration_seconds", "histogram", help);
        for (labels, traffic) in &rows {
            let bounds = LATENCY_BOUNDS.iter().map(|it| it.as_secs_f64().to_string());
            let mut calls = 0;
            for (bound, count) in bounds.chain(["+Inf".into()]).zip(traffic.latency) {
                calls += count;
                let labels = format!("{labels},le=\"{bound}\"");
                self.sample("call_duration_seconds_bucket", &labels, calls);
            }
            let sum = traffic.latency_sum.as_secs_f64();
            self.sample("call_duration_seconds_sum", labels, sum);
            self.sample("call_duration_seconds_count", labels, calls);
        }
    }

    fn pools(&mut self, pools: &[PoolStatus]) {
        let figures: [Figure<PoolStatus>; 3] = [
            ("pool_backends", "Backends that the pool lists.", |it| {
                Some(it.backends.len() as u64)
            }),
            (
                "pool_available_backends",
                "Backends that are healthy and open.",
                |it| Some(it.available as u64),
            ),
            ("pool_min_active", "The pool's min_active.", |it| {
                Some(it.min_active as u64)
            }),
        ];
        let rows = labelled("pool", pools.iter().map(|it| (&it.name, it)));
        self.figures(&figures, &rows);
    }

    fn backends(&mut self, backends: &[BackendStatus]) {
        let rows = labelled("backend", backends.iter().map(|it| (it.address, it)));
        self.states("backend_state", &rows, |it| it.state);
        let figures: [Figure<BackendStatus>; 4] = [
            ("backend_healthy", "Whether its checks pass.", |it| {
                Some(it.healthy.into())
            }),
            (
                "backend_in_flight",
                "Calls, requests, streams and TCP links that it is serving.",
                |it| Some(it.in_flight),
            ),
            (
                "backend_connections",
                "The proxy's open connections to it.",
                |it| Some(it.connections),
            ),
            (
                "backend_kernel_connections",
                "Connections to it that the kernel tracks.",
                |it| it.kernel_connections,
            ),
        ];
        self.figures(&figures, &rows);
    }

    fn figures<T>(&mut self, figures: &[Figure<T>], rows: &[(String, &T)]) {
        for (name, help, read) in figures {
            let is_counter = name.ends_with("_total");
            self.declare(name, if is_counter { "counter" } else { "gauge" }, help);
            for (labels, row) in rows {
                if let Some(value) = read(row) {
                    self.sample(name, labels, value);
                }
            }
        }
    }

    fn states<T>(&mut self, name: &str, rows: &[(String, &T)], read: fn(&T) -> State) {
        self.declare(
            name,
            "gauge",
            "1 for its current state, and 0 for the rest.",
        );
        for (labels, row) in rows {
            for state in State::ALL {
                let labels = format!("{labels},state=\"{state}\"");
                self.sample(name, &labels, u8::from(read(row) == state));
            }
        }
    }

    fn declare(&mut self, name: &str, kind: &str, help: &str) {
        let name = format!("ebbgate_{name}");
        write_help_line(&mut self.0, &name, None, None, help);
        write_type_line(&mut self.0, &name, None, None, kind);
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        _ = match labels {
            "" => writeln!(self.0, "ebbgate_{name} {value}"),
            _ => writeln!(self.0, "ebbgate_{name}{{{labels}}} {value}"),
        };
    }
}

/// Neither an address nor a configured name holds a character that needs escaping.
fn labelled<T>(key: &str, rows: impl Iterator<Item = (impl Display, T)>) -> Vec<(String, T)> {
    rows.map(|(value, row)| (format!("{key}=\"{value}\""), row))
        .collect()
}
