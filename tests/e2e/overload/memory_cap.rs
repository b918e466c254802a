//! Default limits under a real memory cap. Each flood would take more than the cap if the gateway
//! kept it all.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ebbgate::demo::{Call, Client, Protocol};
use ebbgate::proxy::dubbo::codec::{HEADER_LEN, Header, MAX_PAYLOAD, status};
use ebbgate_tests::dubbo::{Link, call_header};
use ebbgate_tests::{Gateway, config, eventually, free_address, provider, skip_unless_root};
use futures_util::future::join_all;
use procfs::process::Process;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const CAP: u64 = 256 << 20;
/// A peer that has moved nothing for this long is taken to be held up.
const STALL: Duration = Duration::from_millis(300);
const H2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[tokio::test]
async fn dubbo_frames_of_the_largest_size_that_never_end() {
    let frame = [&call_header(1, MAX_PAYLOAD)[..], &vec![0; MAX_PAYLOAD - 1]].concat();
    survives(Protocol::Dubbo, Backend::Swallows, 48, &frame).await;
}

#[tokio::test]
async fn dubbo_frames_that_never_end_on_many_links() {
    let frame = [&call_header(1, 60_000)[..], &[0; 59_999]].concat();
    survives(Protocol::Dubbo, Backend::Swallows, 5000, &frame).await;
}

#[tokio::test]
async fn dubbo_calls_that_are_never_answered() {
    let call = [&call_header(1, 2000)[..], &[0; 2000]].concat();
    survives(Protocol::Dubbo, Backend::Swallows, 16, &call.repeat(10_000)).await;
}

#[tokio::test]
async fn dubbo_replies_that_are_never_read() {
    survives(
        Protocol::Dubbo,
        Backend::AnswersDubbo,
        48,
        &call_header(1, 0),
    )
    .await;
}

#[tokio::test]
async fn tcp_downloads_that_are_never_read() {
    survives(Protocol::Tcp, Backend::Spews, 300, b"go").await;
}

#[tokio::test]
async fn http1_heads_that_never_end() {
    let head = [
        &b"GET / HTTP/1.1\r\nHost: localhost\r\nX: "[..],
        &[b'x'; 60_000],
    ]
    .concat();
    survives(Protocol::Http1, Backend::Swallows, 5000, &head).await;
}

#[tokio::test]
async fn http1_downloads_that_are_never_read() {
    let request = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    survives(Protocol::Http1, Backend::Spews, 300, request).await;
}

#[tokio::test]
async fn http2_links_that_stay_idle() {
    survives(Protocol::Http1, Backend::Swallows, 9000, H2_PREFACE).await;
}

#[tokio::test]
async fn http2_streams_that_are_never_answered() {
    // GET http://a/ with a header of 16,000 bytes, each a frame that ends its stream.
    let block = [
        &b"\x82\x86\x84\x01\x01a\0\x01x\x7f\x81\x7c"[..],
        &[b'x'; 16_000],
    ]
    .concat();
    let length = (block.len() as u32).to_be_bytes();
    let frame = |stream: u32| {
        [
            &length[1..],
            b"\x01\x05",
            &(2 * stream + 1).to_be_bytes(),
            &block,
        ]
        .concat()
    };
    let streams: Vec<_> = (0..2000).map(frame).collect();
    let bytes = [H2_PREFACE, &streams.concat()].concat();
    survives(Protocol::Http1, Backend::Swallows, 10, &bytes).await;
}

/// Sends `bytes` on each of `links` links, and reads nothing.
async fn survives(protocol: Protocol, backend: Backend, links: usize, bytes: &[u8]) {
    // Two floods at once would pass this process's limit on descriptors.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    if skip_unless_root() {
        return;
    }
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).unwrap();

    let (front, back, side, bystander) = (
        free_address(),
        free_address(),
        free_address(),
        provider(protocol).await,
    );
    let settings = format!(
        "pool.back.checks = [{{ kind = 'tcp' }}]
         listener.side = {{ listen = '{side}', protocol = '{}', pool = 'side' }}
         pool.side.backends = ['{}']",
        protocol.listener(),
        bystander.address()
    );
    let cap = Cap::new(front.port());
    let backend = backend.start(back);
    let mut gateway = Gateway::prepare(&config(protocol, front, &[back], &settings));
    gateway.wrapper = cap.wrapper();
    gateway.launch().await;
    let process = Process::new(gateway.pid().await as i32).unwrap();

    let mut flood = Vec::new();
    for batch in vec![front; links].chunks(100) {
        flood.extend(join_all(batch.iter().map(|front| send(*front, bytes))).await);
    }
    let ticks = || process.stat().ok().map(|stat| stat.utime + stat.stime);
    eventually("the gateway to take all that it will", async || {
        let before = ticks();
        sleep(STALL / 2).await;
        ticks() == before
    })
    .await;
    assert_eq!(gateway.process().exit_status(), None, "it was killed");
    println!(
        "peak: {} MiB resident",
        process.status().unwrap().vmhwm.unwrap() >> 10
    );
    assert!(gateway.is_ready().await);

    drop((flood, backend));
    eventually("calls to be served again", async || {
        let Ok(mut client) = Client::connect(protocol, side).await else {
            return false;
        };
        client.call(Call::quick()).await.is_ok()
    })
    .await;
}

/// Writes until done, held up or turned away.
async fn send(address: SocketAddr, mut bytes: &[u8]) -> Option<TcpStream> {
    let mut link = small_socket().connect(address).await.ok()?;
    // Leaves no port in TIME_WAIT.
    link.set_zero_linger().ok()?;
    while !bytes.is_empty()
        && let Ok(written) = timeout(STALL, link.write(bytes)).await
    {
        bytes = &bytes[written.ok()?..];
    }
    Some(link)
}

/// Keeps the flood out of the machine's own socket memory.
fn small_socket() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    socket.set_send_buffer_size(64 << 10).unwrap();
    socket
}

#[derive(Clone, Copy)]
enum Backend {
    /// Reads everything and says nothing.
    Swallows,
    /// Answers the first bytes with an HTTP response that has no end.
    Spews,
    /// Answers every call with the largest reply.
    AnswersDubbo,
}

impl Backend {
    fn start(self, address: SocketAddr) -> JoinSet<()> {
        let socket = small_socket();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        let listener = socket.listen(4096).unwrap();
        let mut acceptor = JoinSet::new();
        acceptor.spawn(async move {
            let mut links = JoinSet::new();
            // Leaves descriptors for other tests; the rest wait in the accept queue.
            while links.len() < 2000
                && let Ok((link, _)) = listener.accept().await
            {
                links.spawn(self.serve(link));
            }
            links.join_all().await;
        });
        acceptor
    }

    async fn serve(self, mut link: TcpStream) -> Option<()> {
        static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
        link.set_zero_linger().ok()?;
        match self {
            Self::Swallows => {
                let mut buffer = vec![0; 32 << 10];
                while link.read(&mut buffer).await.ok()? > 0 {}
                None
            }
            Self::Spews => {
                link.read_u8().await.ok()?;
                link.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
                loop {
                    link.write_all(&ZEROS).await.ok()?;
                }
            }
            Self::AnswersDubbo => {
                let (mut link, mut reply) = (Link::new(link), vec![0; HEADER_LEN + MAX_PAYLOAD]);
                loop {
                    let call = link.read_past_heartbeats().await?.header;
                    let header = Header {
                        flags: 2,
                        status: status::OK,
                        len: MAX_PAYLOAD as u32,
                        ..call
                    };
                    reply[..HEADER_LEN].copy_from_slice(&header.to_bytes());
                    link.socket.write_all(&reply).await.ok()?;
                }
            }
        }
    }
}

/// A memory cgroup of the test's own, as near below its present one as the controller reaches.
struct Cap(PathBuf);

impl Cap {
    fn new(id: u16) -> Self {
        let own = Process::myself().unwrap().cgroups().unwrap().0;
        let v1 = own
            .iter()
            .find(|it| it.controllers.contains(&"memory".into()));
        let (parent, limit) = match v1 {
            Some(own) => (
                format!("/sys/fs/cgroup/memory{}", own.pathname).into(),
                "memory.limit_in_bytes",
            ),
            None => {
                let own = PathBuf::from(format!("/sys/fs/cgroup{}", own[0].pathname));
                let has_memory = |it: &&Path| {
                    fs::read_to_string(it.join("cgroup.subtree_control"))
                        .is_ok_and(|it| it.contains("memory"))
                };
                let parent = own
                    .ancestors()
                    .find(has_memory)
                    .expect("a memory controller");
                (parent.to_owned(), "memory.max")
            }
        };
        let cap = Self(parent.join(format!("ebbgate-test-{id}")));
        fs::create_dir_all(&cap.0).unwrap();
        fs::write(cap.0.join(limit), CAP.to_string()).unwrap();
        cap
    }

    fn wrapper(&self) -> Vec<String> {
        let enter = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
        ["sh", "-c", enter, self.0.to_str().unwrap()]
            .map(String::from)
            .into()
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
