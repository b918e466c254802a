//! The time that start-up, a reload and each call of the admin API take.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use ebbgate::demo::{Protocol, millis};
use ebbgate_tests::provider;
use http::Method;

use crate::bench::Bench;
use crate::operator::Admin;
use crate::proxy::{Peer, Site};

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    for backends in [3, 1000] {
        let name = format!("control/{backends}-backends");
        if !bench.wants(&name) {
            continue;
        }
        let (site, _providers) = Site::start(Protocol::Http1, backends).await;
        for _ in 0..bench.options.rounds {
            for peer in Peer::ALL {
                if let Some(proxy) = bench.proxy(peer, &site).await? {
                    let row = bench.row(&format!("{name}/start-up"), "ms");
                    row.add(peer, [millis(proxy.startup)]);
                }
            }
        }
        api_calls(bench, &name, &site).await?;
    }
    Ok(())
}

async fn api_calls(bench: &mut Bench, name: &str, site: &Site<'_>) -> Result<()> {
    let Some(proxy) = bench.proxy(Peer::Ebbgate, site).await? else {
        return Ok(());
    };
    let newcomer = provider(site.protocol).await;
    let backend = format!("/v1/backends/{}", site.backends[0]);
    let member = format!("/v1/pools/back/backends/{}", newcomer.address());
    let calls = [
        ("status", Method::GET, "/v1/status"),
        ("backends", Method::GET, "/v1/backends"),
        ("backend", Method::GET, &backend),
        ("metrics", Method::GET, "/metrics"),
        ("idle-drain", Method::POST, &format!("{backend}/drain")),
        (
            "resume",
            Method::POST,
            &format!("{backend}/resume?wait=healthy"),
        ),
        ("join", Method::PUT, &member),
        ("leave", Method::DELETE, &member),
        ("reload", Method::POST, "/v1/reload"),
    ];
    let mut admin = Admin::connect(proxy.admin).await?;
    for _ in 0..bench.options.drains {
        for (call, method, path) in &calls {
            let began = Instant::now();
            admin.send(method.clone(), path).await?;
            let row = bench.row(&format!("{name}/{call}"), "ms");
            row.add(Peer::Ebbgate, [millis(began.elapsed())]);
        }
        let began = Instant::now();
        replace_durably(&proxy.path("flushed"))?;
        let row = bench.row("control/disk-flush", "ms");
        row.add(Peer::Ebbgate, [millis(began.elapsed())]);
    }
    Ok(())
}

/// What the disk alone takes to record a drain. A busy backend's drain hides it; an idle one's
/// cannot.
fn replace_durably(path: &Path) -> Result<()> {
    let next = path.with_extension("next");
    let mut file = File::create(&next)?;
    file.write_all(&[b'.'; 256])?;
    file.sync_all()?;
    fs::rename(next, path)?;
    Ok(File::open(path.with_file_name(""))?.sync_all()?)
}
