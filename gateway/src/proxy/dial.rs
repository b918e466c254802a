//! Opens a link to a backend, for work or for a check.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::Arc,
};

use rustix::io::Errno;
use rustls::pki_types::ServerName;
use socket2::{Domain, Socket, Type};
use tokio::{io::AsyncWriteExt, net::TcpSocket, time::timeout};
use tokio_rustls::TlsConnector;

use super::{
    client::Origin,
    proxy_header,
    stream::{self, Stream},
};
use crate::{control::PoolSetup, pool::Member};

/// What a new link says about itself.
#[derive(Clone, Copy, Default)]
pub(super) struct Greeting {
    /// The client that the link is for, if it is for one alone. It goes in the PROXY header.
    pub(super) origin: Option<Origin>,
    pub(super) alpn: Option<&'static [u8]>,
}

pub(super) fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    stream::tune(&socket)?;
    Ok(socket)
}

pub(super) async fn dial(
    socket: Socket,
    pool: &PoolSetup,
    member: &Member,
    greeting: Greeting,
) -> io::Result<Stream> {
    let open = async {
        let mut socket = TcpSocket::from_std_stream(socket.into())
            .connect(member.address)
            .await?;
        if let Some(version) = pool.config.proxy_protocol {
            let ends = greeting.origin.map(|origin| (origin.peer, origin.local));
            socket
                .write_all(&proxy_header::encode(version, ends)?)
                .await?;
        }
        let Some(tls) = &pool.tls else {
            return Ok(Stream::Plain(socket));
        };
        let configured = pool
            .config
            .tls
            .as_ref()
            .and_then(|tls| tls.server_name.as_deref());
        let name = match configured.or(member.host.as_deref()) {
            Some(name) => ServerName::try_from(name.to_owned()).map_err(io::Error::other)?,
            None => member.address.ip().into(),
        };
        let mut tls = tls.clone();
        if let Some(protocol) = greeting.alpn {
            Arc::make_mut(&mut tls).alpn_protocols = vec![protocol.to_vec()];
        }
        // Boxed, since a TLS session is many times the size of the rest of this future.
        let session = Box::pin(TlsConnector::from(tls).connect(name, socket)).await?;
        Ok(Stream::Tls(Box::new(session.into())))
    };
    let late = |_| io::Error::new(ErrorKind::TimedOut, "the connect timed out");
    timeout(pool.config.connect_timeout, open)
        .await
        .map_err(late)?
}

/// Whether a connect failed for want of something on this host, and so says nothing of the backend.
pub(super) fn is_our_fault(error: &io::Error) -> bool {
    let ours = [
        Errno::MFILE,
        Errno::NFILE,
        Errno::NOBUFS,
        Errno::NOMEM,
        Errno::ADDRNOTAVAIL,
    ];
    Errno::from_io_error(error).is_some_and(|errno| ours.contains(&errno))
}
