//! Runs one health check.

use std::io::{self, ErrorKind};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    dial::{self, Greeting},
    dubbo, http,
    stream::Stream,
};
use crate::{
    cause::explain,
    config::{self, ProviderQos},
    control::ProbeTarget,
    drain::Check,
    pool::Member,
};

pub fn probe(target: ProbeTarget, check: config::Check) -> BoxFuture<'static, Option<Check>> {
    async move {
        let result = match &check {
            config::Check::Tcp { port } => target.connect(*port, None).await.map(drop),
            config::Check::Http { path, host, port } => {
                http::check_path(&target, *port, host.as_deref(), path).await
            }
            config::Check::Grpc { service, port } => {
                http::check_grpc(&target, *port, service).await
            }
            config::Check::Dubbo {} => dubbo::check_heartbeat(&target).await,
            &config::Check::Qos { port, port_offset } => {
                dubbo::check_ready(target.member.address, ProviderQos { port, port_offset }).await
            }
        };
        match result {
            Ok(()) => Some(Check::Passed),
            Err(error) if dial::is_our_fault(&error) => None,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                Some(Check::Down(error.to_string().into()))
            }
            Err(error) => Some(Check::Failed(explain(error).into())),
        }
    }
    .boxed()
}

impl ProbeTarget {
    /// Connects as the pool's work would, to the backend's own port unless another is given.
    pub(super) async fn connect(
        &self,
        port: Option<u16>,
        alpn: Option<&'static [u8]>,
    ) -> io::Result<Stream> {
        let mut address = self.member.address;
        address.set_port(port.unwrap_or(address.port()));
        let member = Member {
            address,
            ..self.member.clone()
        };
        dial::dial(
            dial::socket_for(address)?,
            &self.pool,
            &member,
            Greeting { origin: None, alpn },
        )
        .await
    }
}
