//! Proves each hook with loopback connections.
//!
//! Attaching can succeed while nothing is intercepted, and a verdict must not rest on that.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use ebbgate_ebpf::{Gate, Tuple};
use socket2::{Domain, SockRef, Socket, Type};

use super::{
    diag::Diag,
    ledger::{Ledger, Slot},
    plan::Plan,
    routes::Routes,
};
use crate::drain::Name;

/// An unusual one, where no stray client of a port's earlier owner will arrive.
const LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 235, 187, 1);
const PATIENCE: Duration = Duration::from_secs(2);

/// A pool of two addresses: one is fenced, and the other listens.
pub(super) struct Proof<'a> {
    routes: &'a mut Routes,
    ledger: &'a Ledger,
    fenced: SocketAddr,
    open: SocketAddr,
    slot: Slot,
    listener: Socket,
    /// Were the fenced address not listening, a refusal would prove nothing.
    _decoy: Socket,
}

impl<'a> Proof<'a> {
    pub(super) fn new(routes: &'a mut Routes, ledger: &'a Ledger) -> Result<Self> {
        let (decoy, fenced) = listen()?;
        let (listener, open) = listen()?;
        let pool = Name::from("proof");
        let mut plan = Plan::default();
        plan.addresses.insert(open, (Gate::OPEN, None));
        plan.addresses
            .insert(fenced, (Gate::FENCED, Some(pool.clone())));
        plan.pools.insert(pool, vec![(open, 1.0)]);
        routes.apply(&plan)?;
        let slot = routes.slot(open).context("the kernel's table is full")?;
        Ok(Self {
            routes,
            ledger,
            fenced,
            open,
            slot,
            listener,
            _decoy: decoy,
        })
    }

    /// For while the programs take this process for a watched client.
    pub(super) fn steering(&self, cgroup: u64) -> Result<()> {
        self.steer(self.fenced, cgroup)?;
        // Java dials IPv4 from IPv6 sockets. A kernel without IPv6 has no such hooks to prove.
        if Socket::new(Domain::IPV6, Type::STREAM, None).is_ok() {
            let mapped = IpAddr::V6(LOOPBACK.to_ipv6_mapped());
            self.steer(SocketAddr::new(mapped, self.fenced.port()), cgroup)?;
        }

        // This connect fails before it has a SYN, because its four addresses are taken.
        let (first, second) = (reusable()?, reusable()?);
        first.bind(&SocketAddr::from((LOOPBACK, 0)).into())?;
        second.bind(&first.local_addr()?)?;
        first.connect_timeout(&self.open.into(), PATIENCE)?;
        ensure!(
            second.connect(&self.open.into()).is_err(),
            "a duplicate connection was allowed"
        );
        drop((first, second));
        self.expect(0, "the socket release hook does not run")
    }

    /// For when the programs know this process as the gateway.
    pub(super) fn fence(self) -> Result<()> {
        let connect = || TcpStream::connect_timeout(&self.fenced, PATIENCE);
        let link = thread::scope(|scope| scope.spawn(connect).join());
        ensure!(
            link.map_err(|_| anyhow!("the fence's proof panicked"))?
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused),
            "the fence does not stop the gateway's connects"
        );
        connect().context("the fence stops health probes")?;
        self.routes.apply(&Plan::default())
    }

    fn steer(&self, dialled: SocketAddr, cgroup: u64) -> Result<()> {
        let family = if dialled.is_ipv4() { 4 } else { 6 };
        let client = TcpStream::connect_timeout(&dialled, PATIENCE)?;
        let tuple = Tuple {
            local: client.local_addr()?.into(),
            remote: self.open.into(),
        };
        ensure!(
            self.ledger.counts(self.slot)?.connections == 1,
            "the connect{family} hook does not run"
        );
        let _accepted = self
            .listener
            .accept()
            .context("a steered connect did not arrive")?;
        ensure!(
            client.peer_addr()? == dialled,
            "the getpeername{family} hook does not run"
        );
        self.expect(2, "the sock_ops hook does not see connections open")?;
        ensure!(
            Diag::open()?
                .connection(tuple)?
                .is_some_and(|socket| socket.cgroup == cgroup),
            "sock_diag does not find TCP sockets: the kernel needs its tcp_diag module"
        );
        // A reset closes the accepted end while its descriptor is still open.
        SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
        drop(client);
        self.expect(0, "the sock_ops hook does not see connections close")
    }

    fn expect(&self, sockets: u32, or_else: &'static str) -> Result<()> {
        let began = Instant::now();
        while self.ledger.counts(self.slot)?.outside != sockets {
            ensure!(began.elapsed() < PATIENCE, or_else);
            // Loopback packets are nearly always delivered within the call that sends them.
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

fn listen() -> Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket
        .bind(&SocketAddr::from((LOOPBACK, 0)).into())
        .context("cannot listen on loopback")?;
    socket.listen(8)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let address = socket
        .local_addr()?
        .as_socket()
        .context("not an IP socket")?;
    Ok((socket, address))
}

fn reusable() -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_linger(Some(Duration::ZERO))?;
    Ok(socket)
}
