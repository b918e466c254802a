//! What the demo does, and what it prints. Every figure is one that it observed.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use console::style;
use serde_json::json;
use tokio::time::sleep;

use super::stage::{Desk, Service, Stage};
use crate::admin::{BackendStatus, ListenerStatus};
use crate::cli::client::Call;
use crate::cli::print::{self, Table};
use crate::control::KernelStatus;
use crate::demo::{Audit, Load, Protocol, Report, RunningLoad, millis, percentile};
use crate::drain::{Outcome, Verdict};

const CLIENTS: usize = 8;
const CALL: Duration = Duration::from_millis(20);
/// Between steps, so that the load is seen to flow again and a person can follow.
const BEAT: Duration = Duration::from_millis(250);

/// Returns whether every call was answered, once.
pub(super) async fn play(stage: &mut Stage) -> Result<bool> {
    let kernel = stage.ready().await?.kernel;
    let kernel_is_on = matches!(kernel, KernelStatus::On { .. });
    print::line(format_args!(
        "{}\n\n\
         A real gateway carries steady load from clients that never retry. Each provider\n\
         is drained, killed with kill -9 the moment its verdict arrives, and restarted.",
        style("ebbgate demo").bold()
    ));
    let loads: Vec<_> = stage.services.iter().map(|it| load(it, CALL)).collect();
    let mut acts = Vec::new();
    for (service, load) in stage.services.iter_mut().zip(&loads) {
        let mut act = Act::announce(service, kernel_is_on);
        for provider in 0..service.providers.len() {
            sleep(BEAT).await;
            act.replace_provider(&stage.desk, service, provider).await?;
        }
        drain_listener(&stage.desk, service, load).await?;
        acts.push(act);
    }

    let mut results = Vec::new();
    for (service, load) in stage.services.iter_mut().zip(loads) {
        let report = load.stop().await;
        // A provider's record is complete only once its process has ended.
        for provider in &mut service.providers {
            provider.kill().await;
        }
        results.push((report.audit(&service.providers), report));
    }
    let steered = stage.desk.api().status().await?.steered;
    let passed = sum_up(&acts, &results);
    match kernel {
        KernelStatus::On { .. } => print::line(format_args!(
            "The kernel programs steered {} away from drained providers.",
            print::count(steered, "direct connect")
        )),
        KernelStatus::Off { reason } => explain_kernel_off(&stage.desk, &reason),
    }
    Ok(passed)
}

/// Keeps a load running for ever, with some slow calls so that a drain has something to wait for.
pub(super) async fn hold(stage: &mut Stage) -> Result<()> {
    let mut loads = Vec::new();
    for service in &mut stage.services {
        for provider in &mut service.providers {
            provider.restart().await?;
            resume(&stage.desk, provider.address()).await?;
        }
        loads.push((&*service, Duration::from_millis(100)));
        loads.push((&*service, Duration::from_secs(3)));
    }
    let (admin, token) = (stage.desk.api().address, stage.desk.token.reveal());
    let _running: Vec<_> = loads.iter().map(|(it, call)| load(it, *call)).collect();
    print::line(format_args!(
        "\nThe gateway and its load are still running. Ctrl-C stops them.\n\n\
         Status page:\n\n  {}\n\n\
         Or, in another terminal:\n\n  \
         export EBBGATE_ADMIN={admin} EBBGATE_TOKEN={token}\n  \
         {} drain {}",
        style(format!("http://{admin}/#token={token}")).cyan(),
        stage.desk.binary.display(),
        loads[0].0.providers[0].address()
    ));
    std::future::pending().await
}

/// The drains of one protocol's providers.
struct Act {
    protocol: Protocol,
    kernel_is_on: bool,
    latencies: Vec<f64>,
    idle_closed: u64,
}

impl Act {
    fn announce(service: &Service, kernel_is_on: bool) -> Self {
        print::line(format_args!(
            "\n{}  {CLIENTS} clients making {CALL:?} calls to {}",
            style(service.protocol).bold().cyan(),
            service.listeners[0]
        ));
        let kernel = if kernel_is_on {
            ["KERNEL SAW", "DIRECT CALL"]
        } else {
            [""; 2]
        };
        let heading = row(
            &"PROVIDER",
            &"VERDICT",
            [&"AFTER", &"FINISHED", &"IDLE CLOSED"],
            kernel,
        );
        print::line(style(heading).dim());
        Self {
            protocol: service.protocol,
            kernel_is_on,
            latencies: Vec::new(),
            idle_closed: 0,
        }
    }

    async fn replace_provider(
        &mut self,
        desk: &Desk,
        service: &mut Service,
        index: usize,
    ) -> Result<()> {
        let provider = &mut service.providers[index];
        let (address, api) = (provider.address(), desk.api());
        let name = address.to_string();
        let before: BackendStatus = api.send(&Call::get(["backends", &name])).await?;

        let asked = Instant::now();
        let verdict: Verdict = api.send(&Call::post(["backends", &name, "drain"])).await?;
        let latency = millis(asked.elapsed());
        provider.kill().await;
        ensure_clean(&name, &verdict)?;

        let mut kernel = [String::new(), String::new()];
        if self.kernel_is_on {
            let answerer = desk.call_directly(self.protocol, address).await?;
            let after: BackendStatus = api.send(&Call::get(["backends", &name])).await?;
            let [before, after] = [before, after].map(|it| it.kernel_connections.unwrap_or(0));
            let links = print::count(before, "link");
            kernel = [
                format!("{links} → {after}"),
                format!("steered to :{answerer}"),
            ];
        }
        provider.restart().await?;
        resume(desk, address).await?;

        let tally = verdict.tally;
        let figures: [&dyn Display; 3] = [
            &format!("{latency:.1} ms"),
            &tally.finished,
            &tally.idle_closed,
        ];
        let kernel = kernel.each_ref().map(String::as_str);
        print::line(row(
            &name,
            &print::outcome(verdict.outcome),
            figures,
            kernel,
        ));
        self.latencies.push(latency);
        self.idle_closed += tally.idle_closed;
        Ok(())
    }
}

/// Takes the gateway's own address out, which is when clients get a read-only notice.
async fn drain_listener(desk: &Desk, service: &Service, load: &RunningLoad) -> Result<()> {
    let notice = match service.protocol {
        Protocol::Dubbo => "READONLY",
        Protocol::Http1 => "Connection: close",
        _ => return Ok(()),
    };
    let (api, name) = (desk.api(), service.name);
    let verdict: Verdict = api.send(&Call::post(["listeners", name, "drain"])).await?;
    ensure_clean(name, &verdict)?;
    sleep(BEAT).await;
    print::line(format_args!(
        "  Listener drained: {}. {} got \"{notice}\" and moved to :{}.",
        print::outcome(verdict.outcome),
        print::count(load.peek(|report| report.notices) as u64, "client"),
        service.listeners[1].port()
    ));
    api.send::<ListenerStatus>(&Call::post(["listeners", name, "resume"]))
        .await?;
    Ok(())
}

fn sum_up(acts: &[Act], results: &[(Audit, Report)]) -> bool {
    let mut table = Table::new(&[
        "",
        ">CALLS",
        ">FAILED",
        ">RUN TWICE",
        ">DRAINS",
        ">MEDIAN DRAIN",
        ">IDLE CLOSED",
        ">NOTICES",
    ]);
    for (act, (audit, report)) in acts.iter().zip(results) {
        let median = percentile(&act.latencies, 50.0).unwrap_or_default();
        table.row(&[
            &style(act.protocol).bold().cyan(),
            &(audit.answered + audit.failed.len()),
            &(audit.failed.len() + audit.lost.len()),
            &audit.repeated.len(),
            &act.latencies.len(),
            &format!("{median:.1} ms"),
            &act.idle_closed,
            &report.notices,
        ]);
    }
    print::line(format_args!("\n{table}"));

    let audits = || results.iter().map(|(audit, _)| audit);
    for (act, audit) in acts.iter().zip(audits()).filter(|(_, it)| !it.is_clean()) {
        print::line(style(format!("{}: {audit}", act.protocol)).red());
    }
    let passed = audits().all(Audit::is_clean);
    if passed {
        let calls: usize = audits().map(|audit| audit.answered).sum();
        let kills: usize = acts.iter().map(|act| act.latencies.len()).sum();
        let result = format!("{kills} providers killed under load: 0 failed calls of {calls}.");
        print::line(style(result).green().bold());
    }
    passed
}

fn explain_kernel_off(desk: &Desk, reason: &str) {
    let binary = desk.binary.display();
    print::line(format_args!(
        "\nThe kernel programs were not loaded: {reason}"
    ));
    print::line(match rustix::process::geteuid().is_root() {
        true => format!("To learn what this host lacks:\n\n  {binary} doctor"),
        false => {
            format!("To see connections tracked and connects steered too:\n\n  sudo {binary} demo")
        }
    });
}

fn load(service: &Service, call: Duration) -> RunningLoad {
    let [first, second] = service.listeners;
    let load = Load {
        alternatives: vec![second],
        links: CLIENTS,
        interval: call,
        delay: call,
        calls_per_link: (service.protocol == Protocol::Tcp).then_some(1),
        ..Load::new(service.protocol, first)
    };
    load.start()
}

async fn resume(desk: &Desk, backend: SocketAddr) -> Result<BackendStatus> {
    let call = Call::post(["backends", &backend.to_string(), "resume"]);
    desk.api()
        .send(&call.with(json!({ "wait": "healthy" })))
        .await
}

fn ensure_clean(subject: &str, verdict: &Verdict) -> Result<()> {
    let tally = print::tally(verdict);
    ensure!(
        verdict.outcome == Outcome::Clean,
        "the drain of {subject} was {tally}"
    );
    Ok(())
}

/// Rows are printed as they happen, so their columns are fixed.
fn row(
    provider: &dyn Display,
    verdict: &dyn Display,
    figures: [&dyn Display; 3],
    kernel: [&str; 2],
) -> String {
    let ([after, finished, idle], [tracked, steered]) = (figures, kernel);
    let row = format!(
        "  {provider:<19}  {verdict:<7} {after:>8}  {finished:>8}  {idle:>11}  {tracked:<11}  {steered}"
    );
    row.trim_end().into()
}
