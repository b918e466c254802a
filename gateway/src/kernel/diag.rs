//! Asks the kernel about the TCP sockets of this network namespace, through `sock_diag(7)`.

use std::{collections::BTreeSet, io, iter, os::fd::OwnedFd, time::Duration};

use bytes::BufMut;
use ebbgate_ebpf::{Endpoint, Tuple};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_REQ_BYTECODE: u16 = 1;
const INET_DIAG_INFO: u16 = 2;
const INET_DIAG_CGROUP_ID: u16 = 21;

const INET_DIAG_BC_JMP: u8 = 1;
const INET_DIAG_BC_S_EQ: u8 = 11;
const INET_DIAG_BC_D_EQ: u8 = 12;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const TIME_WAIT: u8 = 6;
const CLOSE: u8 = 7;
const LISTEN: u8 = 10;
const CLOSING: u8 = 11;

/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const REPLY: usize = 72;

/// The kernel puts no more than this in one datagram.
const DATAGRAM: usize = 32 * 1024;
/// The kernel tries a filter's ports one by one on each socket, so a longer filter saves nothing.
const FILTERED_PORTS: usize = 256;

pub(super) struct Diag {
    netlink: OwnedFd,
    buffer: Vec<u8>,
}

impl Diag {
    pub(super) fn open() -> io::Result<Self> {
        let netlink = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?;
        Ok(Self {
            netlink,
            buffer: vec![0; DATAGRAM],
        })
    }

    /// At least every connection, open or opening, that has one of `ports` at either end.
    ///
    /// The kernel walks its whole table, which is quick. Describing a socket is not: it takes the
    /// socket's lock, and so waits for any process that lost its CPU while holding that.
    pub(super) fn connections(&mut self, ports: &BTreeSet<u16>) -> io::Result<Vec<Socket>> {
        let filter = &port_filter(ports);
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            sockets.extend(self.ask(Query::All { family, filter })?);
        }
        Ok(sockets)
    }

    pub(super) fn connection(&mut self, tuple: Tuple) -> io::Result<Option<Socket>> {
        let found = self
            .ask(Query::One {
                tuple,
                interface: 0,
            })?
            .pop();
        Ok(found.filter(|socket| socket.state != LISTEN))
    }

    /// The socket as it is now, unless it has closed.
    pub(super) fn refresh(&mut self, socket: &Socket) -> io::Result<Option<Socket>> {
        let found = self.ask(Query::One {
            tuple: socket.tuple,
            interface: socket.interface,
        })?;
        Ok(found
            .into_iter()
            .find(|found| found.cookie == socket.cookie))
    }

    /// The socket that would accept a connection to `local`.
    pub(super) fn listener(&mut self, local: Endpoint) -> io::Result<Option<Socket>> {
        // No connection comes from port 0, so the kernel's search ends at the listener.
        let tuple = Tuple {
            local,
            remote: Endpoint { port: 0, ..local },
        };
        Ok(self
            .ask(Query::One {
                tuple,
                interface: 0,
            })?
            .pop())
    }

    fn ask(&mut self, query: Query) -> io::Result<Vec<Socket>> {
        rustix::net::send(&self.netlink, &query.encode(), SendFlags::empty())?;
        let mut sockets = Vec::new();
        loop {
            let (len, _) = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&self.netlink, &mut self.buffer[..], RecvFlags::empty())
            })?;
            for (kind, body) in messages(&self.buffer[..len]) {
                if kind == SOCK_DIAG_BY_FAMILY {
                    sockets.extend(Socket::decode(body));
                    continue;
                }
                // An error, or the end of a dump: both carry a negated error number.
                return match bytes_at(body, 0).map_or(0, |code| -i32::from_ne_bytes(code)) {
                    0 | libc::ENOENT => Ok(sockets),
                    code => Err(io::Error::from_raw_os_error(code)),
                };
            }
            if matches!(query, Query::One { .. }) {
                return Ok(sockets);
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Socket {
    pub(super) tuple: Tuple,
    /// Unique until the next boot.
    pub(super) cookie: u64,
    /// The id of the cgroup that it was made in.
    pub(super) cgroup: u64,
    /// 0 while no process has it: before `accept`, and after `close`.
    pub(super) inode: u32,
    /// The time since it carried data either way.
    pub(super) idle: Duration,
    /// The kernel keeps no date of birth, but the socket is at least this old.
    pub(super) least_age: Duration,
    interface: u32,
    state: u8,
}

impl Socket {
    /// `None` for the remains of a socket in TIME_WAIT and for a handshake's placeholder, which
    /// have no cgroup.
    fn decode(message: &[u8]) -> Option<Self> {
        let word = |at| bytes_at(message, at).map(u32::from_ne_bytes);
        let [family, state] = bytes_at(message, 0)?;
        let endpoint = |port_at, ip_at: usize| {
            let port = u16::from_be_bytes(bytes_at(message, port_at)?).into();
            let ip = [
                word(ip_at)?,
                word(ip_at + 4)?,
                word(ip_at + 8)?,
                word(ip_at + 12)?,
            ];
            Some(match family.into() {
                libc::AF_INET => Endpoint::v4(ip[0], port),
                _ => Endpoint { ip, port },
            })
        };
        let attribute = |wanted| {
            let found = attributes(message.get(REPLY..)?).find(|&(kind, _)| kind == wanted);
            found.map(|(_, value)| value)
        };
        // `tcpi_last_data_sent` and `tcpi_last_data_recv`, which mean nothing during a handshake.
        let [sent, received] = [44, 52].map(|at| {
            let info = attribute(INET_DIAG_INFO).filter(|_| !matches!(state, SYN_SENT | SYN_RECV));
            let millis = info
                .and_then(|info| bytes_at(info, at))
                .map_or(0, u32::from_ne_bytes);
            Duration::from_millis(millis.into())
        });
        Some(Self {
            tuple: Tuple {
                local: endpoint(4, 8)?,
                remote: endpoint(6, 24)?,
            },
            interface: word(40)?,
            cookie: u64::from_ne_bytes(bytes_at(message, 44)?),
            inode: word(68)?,
            cgroup: u64::from_ne_bytes(bytes_at(attribute(INET_DIAG_CGROUP_ID)?, 0)?),
            idle: sent.min(received),
            least_age: sent.max(received),
            state,
        })
    }
}

#[derive(Clone, Copy)]
enum Query<'a> {
    All {
        family: libc::c_int,
        filter: &'a [u8],
    },
    One {
        tuple: Tuple,
        interface: u32,
    },
}

impl Query<'_> {
    fn encode(self) -> Vec<u8> {
        let (flags, family, tuple, interface, filter) = match self {
            Self::All { family, filter } => (libc::NLM_F_DUMP, family, Tuple::default(), 0, filter),
            Self::One { tuple, interface } => {
                let family = if tuple.local.is_v4() {
                    libc::AF_INET
                } else {
                    libc::AF_INET6
                };
                (0, family, tuple, interface, &[][..])
            }
        };
        let states =
            (ESTABLISHED..=CLOSING).filter(|state| ![TIME_WAIT, CLOSE, LISTEN].contains(state));

        let len = HEADER + REQUEST + filter.len();
        let mut request = Vec::with_capacity(len);
        request.put_u32_ne(len as u32);
        request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
        request.put_u16_ne((libc::NLM_F_REQUEST | flags) as u16);
        request.put_bytes(0, 8);

        request.put_slice(&[
            family as u8,
            libc::IPPROTO_TCP as u8,
            1 << (INET_DIAG_INFO - 1),
            0,
        ]);
        request.put_u32_ne(states.map(|state| 1 << state).sum());
        request.put_u16(tuple.local.port as u16);
        request.put_u16(tuple.remote.port as u16);
        for Endpoint { ip, .. } in [tuple.local, tuple.remote] {
            let words = if family == libc::AF_INET {
                [ip[3], 0, 0, 0]
            } else {
                ip
            };
            request.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        }
        request.put_u32_ne(interface);
        // Any cookie.
        request.put_bytes(0xff, 8);
        request.put_slice(filter);
        request
    }
}

/// The attribute that limits a dump to `ports`, or nothing if they are too many.
///
/// It is a program. Each step says how many bytes to skip if it holds, and if not; a jump never
/// holds. A socket passes if the program ends exactly at its end.
fn port_filter(ports: &BTreeSet<u16>) -> Vec<u8> {
    if ports.len() > FILTERED_PORTS {
        return Vec::new();
    }
    let step = |code, yes, no: u16| [[code, yes], no.to_ne_bytes()];
    // It is written from its end, where a socket that no test has passed overshoots.
    let mut steps = vec![step(INET_DIAG_BC_JMP, 4, 8)];
    let len = |steps: &[_]| size_of_val(steps) as u16;
    for &port in ports {
        for test in [INET_DIAG_BC_S_EQ, INET_DIAG_BC_D_EQ] {
            let pass = step(INET_DIAG_BC_JMP, 4, len(&steps) + 4);
            steps.extend([pass, step(0, 0, port), step(test, 8, 12)]);
        }
    }
    let header = [len(&steps) + 4, INET_DIAG_REQ_BYTECODE].map(u16::to_ne_bytes);
    steps.push(header);
    steps.into_iter().rev().flatten().flatten().collect()
}

fn messages(datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(datagram, HEADER, |header| {
        Some((
            u32::from_ne_bytes(bytes_at(header, 0)?) as usize,
            bytes_at(header, 4)?,
        ))
    })
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, 4, |header| {
        Some((
            u16::from_ne_bytes(bytes_at(header, 0)?).into(),
            bytes_at(header, 2)?,
        ))
    })
}

/// Splits netlink's records, each a header that gives its length and kind, then a padded body.
fn records(
    mut rest: &[u8],
    header: usize,
    length_and_kind: impl Fn(&[u8]) -> Option<(usize, [u8; 2])>,
) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let (len, kind) = length_and_kind(rest)?;
        let body = rest.get(header..len)?;
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes(kind), body))
    })
}

fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_found_until_it_closes_whatever_its_family() {
        for (listen, dial) in [
            ("127.0.0.1", "127.0.0.1"),
            ("127.0.0.1", "::ffff:127.0.0.1"),
            ("::1", "::1"),
        ] {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let address = listener.local_addr().unwrap();
            let client = TcpStream::connect((dial, address.port())).unwrap();
            let tuple = Tuple {
                local: client.local_addr().unwrap().into(),
                remote: address.into(),
            };
            let mut diag = Diag::open().unwrap();

            let found = diag.connection(tuple).unwrap().unwrap();
            let mut is_listed = |ports: &[u16]| {
                let listed = diag.connections(&ports.iter().copied().collect()).unwrap();
                listed.iter().any(|socket| socket.cookie == found.cookie)
            };
            let low_ports = |count| Vec::from_iter(1..=count as u16);
            for port in [address.port(), client.local_addr().unwrap().port()] {
                assert!(is_listed(&[port]));
                assert!(is_listed(
                    &[low_ports(FILTERED_PORTS - 1), vec![port]].concat()
                ));
                assert!(is_listed(&[low_ports(FILTERED_PORTS), vec![port]].concat()));
            }
            assert!(!is_listed(&low_ports(FILTERED_PORTS)));
            assert_eq!(
                diag.listener(address.into()).unwrap().unwrap().tuple.local,
                address.into()
            );

            socket2::SockRef::from(&client)
                .set_linger(Some(Duration::ZERO))
                .unwrap();
            drop(client);
            assert!(diag.refresh(&found).unwrap().is_none());
            assert!(diag.connection(tuple).unwrap().is_none());
        }
    }
}
