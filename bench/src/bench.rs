//! One run of the benchmark: what was asked for, and what has been measured.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ebbgate::config::parse_duration;

use crate::machine::Machine;
use crate::proxy::{Peer, Proxy, Site};
use crate::report::{Report, Row};

/// Measures ebbgate beside HAProxy, nginx and Envoy
#[derive(clap::Parser)]
pub(crate) struct Options {
    /// Run only the cases whose names contain one of these, such as `drain` or `cost/dubbo`
    filters: Vec<String>,
    /// List the cases instead of running them
    #[arg(long)]
    list: bool,
    /// The proxies to measure
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "ebbgate,haproxy,nginx,envoy"
    )]
    pub(crate) peers: Vec<Peer>,
    /// How many times each proxy takes its turn in each case
    #[arg(long, default_value_t = 3)]
    pub(crate) rounds: usize,
    /// The length of one turn under load
    #[arg(long, default_value = "700ms", value_parser = parse_duration)]
    pub(crate) duration: Duration,
    /// Drains in one turn
    #[arg(long, default_value_t = 34)]
    pub(crate) drains: usize,
    /// Where the table, the JSON and the plots go
    #[arg(long, default_value = "target/bench")]
    pub(crate) out: PathBuf,
}

pub(crate) struct Bench {
    pub(crate) options: Options,
    pub(crate) machine: Machine,
    report: Report,
}

impl Bench {
    pub(crate) fn new(options: Options) -> Result<Self> {
        let machine = Machine::claim()?;
        let mut report = Report::default();
        report.describe("machine", &machine);
        for peer in &options.peers {
            report.describe(peer, peer.version().unwrap_or("missing".into()));
        }
        if cfg!(debug_assertions) {
            report.describe("build", "debug: ebbgate's figures mean nothing");
        }
        fs::create_dir_all(&options.out).context("cannot create the output directory")?;
        Ok(Self {
            options,
            machine,
            report,
        })
    }

    /// Whether to run this case now. Ask once for each case, before setting it up.
    pub(crate) fn wants(&self, case: &str) -> bool {
        let Options { filters, list, .. } = &self.options;
        let wanted = filters.is_empty() || filters.iter().any(|filter| case.contains(filter));
        match (wanted, list) {
            (true, true) => println!("{case}"),
            (true, false) => eprintln!("measuring {case}"),
            (false, _) => {}
        }
        wanted && !list
    }

    /// The row of this name, which is added if it is new.
    pub(crate) fn row(&mut self, name: &str, unit: &'static str) -> &mut Row {
        self.report.row(name, unit)
    }

    /// Starts each chosen proxy in front of `site`. One that is not installed is left out, and
    /// the report says that it is missing.
    pub(crate) async fn proxies(&mut self, site: &Site<'_>) -> Result<Vec<Proxy>> {
        let mut proxies = Vec::new();
        for peer in self.options.peers.clone() {
            proxies.extend(self.proxy(peer, site).await?);
        }
        Ok(proxies)
    }

    /// Starts one proxy, if it was chosen and is installed.
    pub(crate) async fn proxy(&mut self, peer: Peer, site: &Site<'_>) -> Result<Option<Proxy>> {
        if !self.options.peers.contains(&peer) || peer.program().is_none() {
            return Ok(None);
        }
        let proxy = Proxy::start(peer, site, &self.machine).await?;
        if let Some(gateway) = proxy.gateway() {
            let kernel = &gateway.status().await["kernel"]["mode"];
            self.report
                .describe("kernel programs", kernel.as_str().unwrap_or_default());
        }
        Ok(Some(proxy))
    }

    pub(crate) fn finish(self) -> Result<()> {
        if self.options.list {
            return Ok(());
        }
        let (out, table) = (&self.options.out, self.report.table());
        fs::write(out.join("results.md"), &table)?;
        fs::write(out.join("results.json"), self.report.json().to_string())?;
        println!("\n{table}\nWritten to {}", out.display());
        Ok(())
    }
}
