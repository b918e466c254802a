//! nginx: no log, no buffering to disk, and links that are kept for any number of calls.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use ebbgate::demo::Protocol;

use super::{Peer, Site};

pub(crate) const CONFIG: &str = "nginx.conf";

/// Writes its files, and returns its arguments.
pub(super) fn prepare(
    site: &Site<'_>,
    listen: SocketAddr,
    directory: &Path,
) -> Result<Vec<String>> {
    let servers = site.backends.iter();
    let servers: String = servers.map(|it| format!("server {it};\n")).collect();
    let listen = match site.tls {
        Some(tls) => format!(
            "listen {listen} ssl backlog=4096; ssl_certificate {:?}; ssl_certificate_key {:?};",
            tls.cert_path(),
            tls.key_path()
        ),
        None => format!("listen {listen} backlog=4096;"),
    };
    let module = Peer::Nginx.program().unwrap_or_default();
    let module = module.with_file_name("../lib/nginx/modules/ngx_stream_module.so");
    let config = format!(
        "{load}
         daemon off;
         user nobody nogroup;
         worker_processes {workers};
         pid nginx.pid;
         events {{ worker_connections 16000; }}
         {body}",
        load = if module.exists() {
            format!("load_module {module:?};")
        } else {
            String::new()
        },
        workers = site.workers,
        body = match site.is_http() {
            true => http(site, &listen, &servers),
            false => stream(site, &listen, &servers),
        }
    );
    fs::write(directory.join(CONFIG), config)?;
    let prefix = directory.display().to_string();
    Ok(["-p", &prefix, "-c", CONFIG, "-e", "stderr"]
        .map(String::from)
        .into())
}

fn stream(site: &Site<'_>, listen: &str, servers: &str) -> String {
    let buffer = if site.bulk { "256k" } else { "16k" };
    format!(
        "stream {{
           upstream back {{ least_conn; {servers} }}
           server {{ {listen} proxy_pass back; proxy_buffer_size {buffer}; }}
         }}"
    )
}

fn http(site: &Site<'_>, listen: &str, servers: &str) -> String {
    // `grpc_pass` is nginx's established way to a backend that speaks HTTP/2, gRPC or not.
    let pass = match site.protocol {
        Protocol::Http1 => "proxy_pass http://back;",
        _ => "grpc_pass grpc://back;",
    };
    let prefixes = site.prefixes().chain(["/".into()]);
    let locations: String = prefixes
        .map(|it| format!("location {it} {{ {pass} }}\n"))
        .collect();
    let temporary = ["client_body", "proxy", "fastcgi", "scgi", "uwsgi"];
    let temporary = temporary
        .map(|name| format!("{name}_temp_path {name};"))
        .concat();
    format!(
        "http {{
           access_log off;
           {temporary}
           keepalive_requests 1000000000;
           keepalive_min_timeout 500ms;
           proxy_http_version 1.1;
           proxy_set_header Connection '';
           proxy_set_header X-Forwarded-For $remote_addr;
           proxy_max_temp_file_size 0;
           {buffers}
           upstream back {{ {servers} keepalive 2048; keepalive_requests 1000000000; }}
           server {{ {listen} {h2} {locations} }}
         }}",
        buffers = if site.bulk {
            "proxy_buffers 8 64k;"
        } else {
            ""
        },
        h2 = if site.is_http2() { "http2 on;" } else { "" },
    )
}
