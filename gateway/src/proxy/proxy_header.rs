//! The PROXY protocol, versions 1 and 2.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
};

use ppp::{v1, v2};
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::config::ProxyVersion;

/// A connection's source and destination.
type Ends = (SocketAddr, SocketAddr);

const V1_SHORTEST: usize = 15;
const V1_LONGEST: usize = 107;
const V2_FIXED: usize = 16;
const V2_LONGEST: usize = 4096;

/// `ppp` has a type for each family, with the same fields.
macro_rules! ends_of {
    ($it:ident) => {
        (
            ($it.source_address, $it.source_port).into(),
            ($it.destination_address, $it.destination_port).into(),
        )
    };
}

/// Reads a header and not one byte more. `None` is a header that names no client, as in a check.
pub(super) async fn read(socket: &mut TcpStream) -> io::Result<Option<Ends>> {
    let invalid = |cause: &dyn ToString| {
        io::Error::new(
            ErrorKind::InvalidData,
            format!("bad PROXY header: {}", cause.to_string()),
        )
    };
    let mut header = vec![0; V1_SHORTEST];
    socket.read_exact(&mut header).await?;
    if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(socket.read_u8().await?);
        let length = V2_FIXED + usize::from(u16::from_be_bytes([header[14], header[15]]));
        if length > V2_LONGEST {
            return Err(invalid(&"too long"));
        }
        header.resize(length, 0);
        socket.read_exact(&mut header[V2_FIXED..]).await?;
        let header = v2::Header::try_from(&header[..]).map_err(|error| invalid(&error))?;
        return Ok(match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => Some(ends_of!(ends)),
            (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => Some(ends_of!(ends)),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < V1_LONGEST {
        let mut ahead = [0; V1_LONGEST];
        let seen = socket.peek(&mut ahead[header.len()..]).await?;
        let (start, line) = (header.len(), &ahead[header.len()..][..seen]);
        header.resize(
            start + memchr::memchr(b'\n', line).map_or(seen.max(1), |end| end + 1),
            0,
        );
        socket.read_exact(&mut header[start..]).await?;
    }
    Ok(
        match v1::Header::try_from(&header[..])
            .map_err(|error| invalid(&error))?
            .addresses
        {
            v1::Addresses::Tcp4(ends) => Some(ends_of!(ends)),
            v1::Addresses::Tcp6(ends) => Some(ends_of!(ends)),
            v1::Addresses::Unknown => None,
        },
    )
}

pub(super) fn encode(version: ProxyVersion, ends: Option<Ends>) -> io::Result<Vec<u8>> {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), address.port()).into(),
        IpAddr::V6(_) => address,
    };
    let ends = ends.map(|(from, to)| {
        if from.is_ipv4() == to.is_ipv4() {
            (from, to)
        } else {
            (widen(from), widen(to))
        }
    });
    match (version, ends) {
        (ProxyVersion::V1, ends) => Ok(ends
            .map_or(v1::Addresses::Unknown, Into::into)
            .to_string()
            .into_bytes()),
        (ProxyVersion::V2, Some(ends)) => v2::Builder::with_addresses(
            v2::Version::Two | v2::Command::Proxy,
            v2::Protocol::Stream,
            ends,
        )
        .build(),
        (ProxyVersion::V2, None) => v2::Builder::new(
            v2::Version::Two | v2::Command::Local,
            v2::AddressFamily::Unspecified | v2::Protocol::Unspecified,
        )
        .build(),
    }
}
