//! Envoy, as its benchmarking advice says: no circuit breakers, request ids or dynamic statistics.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use ebbgate::demo::Protocol;
use serde_json::{Value, json};

use super::Site;

pub(crate) const ENDPOINTS: &str = "endpoints.json";
/// Room for the largest Dubbo frame, which the default of 1 MiB stalls.
const BUFFER: u32 = 16 << 20;
const UNLIMITED: u32 = 1_000_000_000;

/// Writes its files, and returns its arguments.
pub(super) fn prepare(
    site: &Site<'_>,
    listen: SocketAddr,
    admin: SocketAddr,
    directory: &Path,
) -> Result<Vec<String>> {
    let endpoints = directory.join(ENDPOINTS);
    write_endpoints(&endpoints, &site.backends, None)?;
    let mut chain = json!({ "filters": [filter(site)] });
    if let Some(tls) = site.tls {
        chain["transport_socket"] = json!({ "name": "tls", "typed_config": {
            "@type": extension("transport_sockets.tls.v3.DownstreamTlsContext"),
            "common_tls_context": {
                "alpn_protocols": ["h2", "http/1.1"],
                "tls_certificates": [{
                    "certificate_chain": { "filename": tls.cert_path() },
                    "private_key": { "filename": tls.key_path() },
                }],
            },
        }});
    }
    let config = json!({
        "node": { "id": "bench", "cluster": "bench" },
        "admin": { "address": socket(admin) },
        "static_resources": {
            "listeners": [{
                "address": socket(listen),
                "filter_chains": [chain],
                "per_connection_buffer_limit_bytes": BUFFER,
            }],
            "clusters": [cluster(site, &endpoints)],
        },
    });
    fs::write(directory.join("envoy.json"), config.to_string())?;
    let args = format!(
        "-c envoy.json -l error --disable-hot-restart --concurrency {}",
        site.workers
    );
    Ok(args.split(' ').map(String::from).collect())
}

/// Replaces the endpoint list, which Envoy applies on the rename.
pub(crate) fn write_endpoints(
    path: &Path,
    backends: &[SocketAddr],
    draining: Option<SocketAddr>,
) -> Result<()> {
    let endpoints = backends.iter().map(|backend| {
        let health = if draining == Some(*backend) {
            "DRAINING"
        } else {
            "HEALTHY"
        };
        json!({ "endpoint": { "address": socket(*backend) }, "health_status": health })
    });
    let assignment = json!({ "resources": [{
        "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
        "cluster_name": "back",
        "endpoints": [{ "lb_endpoints": endpoints.collect::<Value>() }],
    }]});
    let next = path.with_extension("next");
    fs::write(&next, assignment.to_string())?;
    Ok(fs::rename(next, path)?)
}

fn cluster(site: &Site<'_>, endpoints: &Path) -> Value {
    let mut cluster = json!({
        "name": "back",
        "per_connection_buffer_limit_bytes": BUFFER,
        "type": "EDS",
        "eds_cluster_config": { "eds_config": { "path_config_source": { "path": endpoints } } },
        // Otherwise a change of health may wait up to a second to be applied.
        "common_lb_config": { "update_merge_window": "0s" },
        "health_checks": [{
            "tcp_health_check": {},
            "interval": "1s",
            "timeout": "2s",
            "healthy_threshold": 1,
            "unhealthy_threshold": 3,
        }],
        "circuit_breakers": { "thresholds": [{
            "max_connections": UNLIMITED,
            "max_pending_requests": UNLIMITED,
            "max_requests": UNLIMITED,
        }]},
    });
    if site.is_http2() {
        cluster["typed_extension_protocol_options"] = json!({
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
                "@type": extension("upstreams.http.v3.HttpProtocolOptions"),
                "explicit_http_config": { "http2_protocol_options": {} },
            },
        });
    }
    cluster
}

fn filter(site: &Site<'_>) -> Value {
    let route = json!({ "cluster": "back" });
    let mut config = match site.protocol {
        Protocol::Tcp => json!({
            "@type": extension("filters.network.tcp_proxy.v3.TcpProxy"),
            "cluster": "back",
        }),
        Protocol::Dubbo => json!({
            "@type": extension("filters.network.dubbo_proxy.v3.DubboProxy"),
            "multiple_route_config": { "route_config": [{
                "interface": "*",
                "routes": [{ "match": { "method": { "name": { "exact": "call" } } }, "route": route }],
            }]},
        }),
        Protocol::Http1 | Protocol::Http2 | Protocol::Grpc => {
            let prefixes = site.prefixes().chain(["/".into()]);
            let routes = prefixes.map(|it| json!({ "match": { "prefix": it }, "route": route }));
            json!({
                "@type": extension("filters.network.http_connection_manager.v3.HttpConnectionManager"),
                "generate_request_id": false,
                "use_remote_address": true,
                "route_config": { "virtual_hosts": [{
                    "name": "all",
                    "domains": ["*"],
                    "routes": routes.collect::<Value>(),
                }]},
                "http_filters": [{ "name": "router", "typed_config": {
                    "@type": extension("filters.http.router.v3.Router"),
                    "dynamic_stats": false,
                    "suppress_envoy_headers": true,
                }}],
            })
        }
    };
    config["stat_prefix"] = "front".into();
    json!({ "name": "front", "typed_config": config })
}

fn socket(address: SocketAddr) -> Value {
    json!({ "socket_address": { "address": address.ip(), "port_value": address.port() } })
}

fn extension(name: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{name}")
}
