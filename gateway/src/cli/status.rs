//! `ebbgate status`

use std::{fmt::Display, process::ExitCode, time::Duration};

use anyhow::Result;
use console::{Term, style, truncate_str};
use tokio::time::sleep;

use super::{
    client::Call,
    output::Output,
    print::{self, Table, inert},
};
use crate::{
    admin::{BackendStatus, ListenerStatus, Status},
    control::KernelStatus,
    drain::{Reason, State},
};

const REFRESH: Duration = Duration::from_millis(500);

/// Show the listeners and backends, and what each drain is waiting for
#[derive(clap::Args)]
pub(super) struct Show {
    /// Keep showing it until interrupted; with --json, one line each time
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

impl Show {
    pub(super) async fn run(self) -> Result<ExitCode> {
        let call = Call::get(["status"]);
        if !self.watch {
            return self.output.run(call, describe).await;
        }
        let gateways = self.output.target.gateways().await?;
        let terminal = Term::buffered_stdout();
        let redraws = terminal.is_term() && !self.output.json;
        loop {
            let answers = gateways.each::<Status>(&call).await.into_iter();
            let texts = answers.map(|(gateway, answer)| match (answer, self.output.json) {
                (Ok(status), true) => serde_json::json!(status).to_string(),
                (Err(it), true) => serde_json::json!({"error": format!("{it:#}")}).to_string(),
                (Ok(status), false) => format!("{}: {}\n", gateway.address, describe(&status)),
                (Err(error), false) => format!("{error:#}\n"),
            });
            let text = texts.collect::<Vec<_>>().join("\n");
            let written = match redraws {
                true => redraw(&terminal, &text),
                false => terminal.write_line(&text),
            };
            if written.and_then(|()| terminal.flush()).is_err() {
                return Ok(ExitCode::SUCCESS);
            }
            sleep(REFRESH).await;
        }
    }
}

fn redraw(terminal: &Term, text: &str) -> std::io::Result<()> {
    let (rows, columns) = terminal.size();
    terminal.clear_screen()?;
    let mut lines = text.lines().take(usize::from(rows).saturating_sub(1));
    lines.try_for_each(|line| terminal.write_line(&truncate_str(line, columns.into(), "…")))
}

fn describe(status: &Status) -> String {
    let kernel = match &status.kernel {
        KernelStatus::On { .. } => format!("on, {} steered", status.steered),
        KernelStatus::Off { reason } => format!("off ({reason})"),
    };
    let mut text = format!(
        "ebbgate {}, pid {}, {}; kernel programs {kernel}\n\n{}\n{}",
        status.version,
        status.pid,
        if status.ready { "ready" } else { "not ready" },
        listeners(&status.listeners),
        backends(status),
    );
    let of_listeners = (status.listeners.iter())
        .map(|it| (format!("listener {}", it.name), &it.blockers, &it.warnings));
    let of_backends =
        (status.backends.iter()).map(|it| (it.address.to_string(), &it.blockers, &it.warnings));
    for (name, blockers, warnings) in of_listeners.chain(of_backends) {
        if !blockers.is_empty() {
            text += &format!("\n{name} is waiting for\n");
            text.extend(print::blockers(blockers).map(|line| line + "\n"));
        }
        for warning in warnings {
            let label = style("warning:").yellow();
            text += &format!("\n{label} {name}: {}\n", inert(warning));
        }
    }
    text.trim_end().to_owned()
}

fn listeners(listeners: &[ListenerStatus]) -> Table {
    let mut table = Table::new(&[
        "LISTENER", "ADDRESS", "PROTOCOL", "STATE", ">CONNS", ">CALLS", ">ERRORS", "",
    ]);
    for it in listeners {
        let tls = if it.tls { "+tls" } else { "" };
        table.row(&[
            &it.name,
            &it.address,
            &format!("{}{tls}", it.protocol.as_str()),
            &print::state(it.state),
            &it.connections,
            &it.calls,
            &it.errors,
            &closure(&it.reasons, it.deadline_ms).join(", "),
        ]);
    }
    table
}

fn backends(status: &Status) -> Table {
    let mut table = Table::new(&[
        "POOL",
        "BACKEND",
        "STATE",
        "HEALTHY",
        ">WEIGHT",
        ">IN FLIGHT",
        ">CONNS",
        ">KERNEL",
        "",
    ]);
    let mut add = |pool: &str, weight: &dyn Display, it: &BackendStatus| {
        table.row(&[
            &pool,
            &it.address,
            &print::state(it.state),
            &if it.healthy { "yes" } else { "no" },
            weight,
            &it.in_flight,
            &it.connections,
            &(it.kernel_connections).map_or("-".to_owned(), |count| count.to_string()),
            &remark(it),
        ]);
    };
    for pool in &status.pools {
        for member in &pool.backends {
            add(&pool.name, &member.weight, &member.backend);
        }
    }
    for backend in status.backends.iter().filter(|it| it.pools.is_empty()) {
        add("-", &"-", backend);
    }
    for pool in status.pools.iter().filter(|it| it.backends.is_empty()) {
        table.row(&[&pool.name, &"(none)"]);
    }
    table
}

/// Why a backend takes no work, if it takes none.
pub(super) fn remark(backend: &BackendStatus) -> String {
    let mut remarks = closure(&backend.reasons, backend.deadline_ms);
    if backend.state == State::Starting {
        remarks.extend(backend.check_error.as_deref().map(inert));
    }
    remarks.join(", ")
}

fn closure(reasons: &[Reason], deadline_ms: Option<u64>) -> Vec<String> {
    let reasons = reasons.iter().map(|reason| match reason {
        Reason::Operator => "by an operator",
        Reason::Fleet => "across the fleet",
        Reason::Unlisted => "no longer listed",
        Reason::ReadOnly => "it sent READONLY",
        Reason::Emptied => "it has no backend",
        Reason::Stopping => "the gateway is stopping",
    });
    let deadline = deadline_ms.map(|left| format!("{} to the deadline", print::millis(left)));
    reasons.map(str::to_owned).chain(deadline).collect()
}
