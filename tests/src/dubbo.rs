//! Dubbo peers that a test drives frame by frame, to do what the sample peers never would.

use std::net::SocketAddr;

use bytes::BytesMut;
use ebbgate::demo::{Call, Protocol, Reply, split_frame};
use ebbgate::proxy::dubbo::codec::{self, Event, HEADER_LEN, Header, Invocation, Serialization};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::{Rig, free_address, soon};

#[derive(Debug)]
pub struct Frame {
    pub header: Header,
    pub body: BytesMut,
}

impl Frame {
    pub fn event(&self) -> Option<Event> {
        let Self { header, body } = self;
        header.is_event().then(|| Event::parse(header, body))
    }

    /// The sample call in a request.
    pub fn call(&self) -> Call {
        let invocation = Invocation::parse(self.header.serialization(), &self.body);
        let argument = invocation.and_then(|invocation| invocation.string_argument());
        Call::parse(argument.expect("a request").as_bytes()).expect("a sample call")
    }

    /// The sample reply in a response that must have succeeded.
    #[track_caller]
    pub fn reply(&self) -> Reply {
        let Some(message) = codec::reply_string(&self.header, &self.body) else {
            let error = codec::error_message(&self.header, &self.body);
            panic!("not a reply: {:?} {error:?}", self.header);
        };
        Reply::parse(message.as_bytes()).expect("a whole sample reply")
    }

    /// The text of a response that must have failed.
    #[track_caller]
    pub fn error(&self) -> String {
        codec::error_message(&self.header, &self.body).expect("a readable error")
    }
}

/// Encodes a sample call.
pub fn request(id: u64, serialization: Serialization, call: Call, two_way: bool) -> Vec<u8> {
    let call = codec::Call {
        service: "demo.Sample",
        version: "0.0.0",
        group: None,
        method: "call",
        argument: &call.message(),
        two_way,
    };
    codec::request_frame(id, serialization, &call)
}

/// The header of a two-way hessian2 call that declares a body of `length` bytes.
pub fn call_header(id: u64, length: usize) -> [u8; HEADER_LEN] {
    let header = Header {
        flags: 0xc2,
        status: 0,
        id,
        len: length as u32,
    };
    header.to_bytes()
}

/// Either end of a Dubbo connection.
pub struct Link {
    pub socket: TcpStream,
    input: BytesMut,
}

impl Link {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.expect("connect"))
    }

    pub fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).expect("set TCP_NODELAY");
        let input = BytesMut::new();
        Self { socket, input }
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        let written = soon("a write", self.socket.write_all(bytes)).await;
        written.expect("write to the link");
    }

    /// Sends a two-way hessian2 call.
    pub async fn send(&mut self, id: u64, call: Call) {
        self.write(&request(id, Serialization::HESSIAN2, call, true))
            .await;
    }

    /// Answers a request as a sample provider would.
    pub async fn answer(&mut self, request: &Frame) {
        let port = self.socket.local_addr().expect("an address").port();
        let reply = request.call().reply(port).message();
        let Header { id, .. } = request.header;
        self.write(&codec::string_reply(
            id,
            request.header.serialization(),
            &reply,
        ))
        .await;
    }

    /// The next frame, or `None` once the link has closed or been reset. It waits without bound.
    pub async fn read(&mut self) -> Option<Frame> {
        loop {
            if let Some((header, body)) = split_frame(&mut self.input).expect("a Dubbo frame") {
                return Some(Frame { header, body });
            }
            self.input.reserve(4096);
            if self.socket.read_buf(&mut self.input).await.ok()? == 0 {
                return None;
            }
        }
    }

    /// As [`Self::read`], but answers heartbeats instead of returning them.
    pub async fn read_past_heartbeats(&mut self) -> Option<Frame> {
        loop {
            let frame = self.read().await?;
            if frame.event() != Some(Event::Heartbeat) || !frame.header.is_request() {
                return Some(frame);
            }
            let reply = codec::heartbeat_reply(&frame.header, &frame.body);
            self.socket.write_all(&reply).await.ok()?;
        }
    }

    /// The next frame that is not a heartbeat request, which must come.
    pub async fn expect(&mut self) -> Frame {
        let frame = soon("a frame", self.read_past_heartbeats()).await;
        frame.expect("the link stays open")
    }

    /// Waits for the link to close, and returns what came first.
    pub async fn until_closed(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        while let Some(frame) = soon("the link to close", self.read_past_heartbeats()).await {
            frames.push(frame);
        }
        frames
    }
}

/// A provider that passes health checks by itself, and hands the test each link that brings a call.
pub struct Puppet {
    pub address: SocketAddr,
    calls: mpsc::UnboundedReceiver<(Link, Frame)>,
    _acceptor: JoinSet<()>,
}

impl Puppet {
    pub async fn start() -> Self {
        let address = free_address();
        let listener = TcpListener::bind(address).await.expect("listen");
        let (sender, calls) = mpsc::unbounded_channel();
        let mut acceptor = JoinSet::new();
        acceptor.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (mut link, sender) = (Link::new(socket), sender.clone());
                links.spawn(async move {
                    if let Some(frame) = link.read_past_heartbeats().await {
                        let _ = sender.send((link, frame));
                    }
                });
            }
        });
        Self {
            address,
            calls,
            _acceptor: acceptor,
        }
    }

    /// A puppet that is the only backend of a gateway with one worker, and so of one shared link.
    pub async fn behind_gateway(settings: &str) -> (Rig, Self) {
        let puppet = Self::start().await;
        let settings = format!("workers = 1\n{settings}");
        let rig = Rig::around(Protocol::Dubbo, Vec::new(), &[puppet.address], &settings).await;
        (rig, puppet)
    }

    /// The next link to bring a call, and that call.
    pub async fn called(&mut self) -> (Link, Frame) {
        let next = soon("a call to the puppet", self.calls.recv()).await;
        next.expect("the puppet accepts")
    }
}
