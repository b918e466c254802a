//! HAProxy: no log, shared upstream links, and splicing for bulk.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;

use super::Site;

/// Writes its files, and returns its arguments.
pub(super) fn prepare(
    site: &Site<'_>,
    listen: SocketAddr,
    directory: &Path,
) -> Result<Vec<String>> {
    let when = |condition: bool, text: &'static str| if condition { text } else { "" };
    let h2 = when(site.is_http2(), "proto h2");
    let bind = match site.tls {
        Some(tls) => {
            let pem = [fs::read(tls.cert_path())?, fs::read(tls.key_path())?].concat();
            fs::write(directory.join("site.pem"), pem)?;
            "ssl crt site.pem alpn h2,http/1.1"
        }
        None => h2,
    };
    let routes: String = site.prefixes().map(|it| it + " back\n").collect();
    fs::write(directory.join("routes.map"), routes)?;
    let servers: String = (site.backends.iter().enumerate())
        .map(|(index, address)| format!("server s{index} {address} check inter 1s {h2}\n"))
        .collect();
    let config = format!(
        "global
           nbthread {workers}
           maxconn 5000
           stats socket unix@admin.sock level admin
           stats timeout 1h
           {buffers}
         defaults
           mode {mode}
           timeout connect 3s
           timeout client 1h
           timeout server 1h
           {splice}
         frontend front
           bind {listen} {bind}
           {routing}
           default_backend back
         backend back
           balance {balance}
           {http}
           {servers}",
        workers = site.workers,
        buffers = when(site.bulk, "tune.bufsize 65536\ntune.pipesize 1048576"),
        mode = if site.is_http() { "http" } else { "tcp" },
        splice = when(site.bulk, "option splice-request\noption splice-response"),
        routing = when(site.routes > 0, "use_backend %[path,map_beg(routes.map)]"),
        // A Dubbo link lasts, so only counting links spreads them evenly.
        balance = if site.is_http() {
            "roundrobin"
        } else {
            "leastconn"
        },
        http = when(site.is_http(), "http-reuse always\noption forwardfor"),
    );
    fs::write(directory.join("haproxy.cfg"), config)?;
    Ok(["-db", "-f", "haproxy.cfg"].map(String::from).into())
}
