//! Dubbo's QoS commands, by telnet and HTTP, so that a provider's deploy scripts work on the gateway.

use std::{io, time::Duration};

use http::StatusCode;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::readiness::Readiness;
use crate::discovery::Registries;

const MOST_SESSIONS: usize = 32;
const LONGEST_SESSION: Duration = Duration::from_secs(300);
const MOST_BYTES: u64 = 64 << 10;
/// A client that stays silent this long is a person at a terminal.
const BANNER_AFTER: Duration = Duration::from_millis(500);
const PROMPT: &str = "dubbo>";
/// A page can keep a browser from sending the others, but not the last.
const BROWSER_HEADERS: [&str; 4] = [
    "origin:",
    "referer:",
    "sec-fetch-site:",
    "user-agent: mozilla/",
];

pub(super) async fn serve(listener: TcpListener, readiness: Readiness, registries: Registries) {
    let mut sessions = JoinSet::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while sessions.try_join_next().is_some() {}
        if sessions.len() < MOST_SESSIONS {
            let session = Session {
                readiness: readiness.clone(),
                registries: registries.clone(),
                trusted: peer.ip().to_canonical().is_loopback(),
            };
            sessions.spawn(timeout(LONGEST_SESSION, session.run(stream)));
        }
    }
}

struct Session {
    readiness: Readiness,
    registries: Registries,
    /// As in Dubbo, anyone else may only ask.
    trusted: bool,
}

impl Session {
    async fn run(mut self, mut stream: TcpStream) -> io::Result<()> {
        if timeout(BANNER_AFTER, stream.peek(&mut [0])).await.is_err() {
            stream.write_all(PROMPT.as_bytes()).await?;
        }
        let (reader, mut writer) = stream.split();
        let mut lines = BufReader::new(reader.take(MOST_BYTES)).lines();
        while let Some(line) = lines.next_line().await? {
            let answer = match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["GET" | "POST", target, version] if version.starts_with("HTTP/") => {
                    self.trusted &= is_from_a_script(&mut lines).await?;
                    let mut words = target
                        .split(['/', '?', '='])
                        .filter(|word| !word.is_empty());
                    let (status, body) =
                        self.execute(words.next().unwrap_or_default(), words.next_back());
                    let head = format!(
                        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close",
                        body.len()
                    );
                    return writer
                        .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
                        .await;
                }
                ["quit"] => return writer.write_all(b"BYE!\n").await,
                [] => PROMPT.to_owned(),
                [command, ref arguments @ ..] => format!(
                    "{}\r\n{PROMPT}",
                    self.execute(command, arguments.first().copied()).1
                ),
            };
            writer.write_all(answer.as_bytes()).await?;
        }
        Ok(())
    }

    fn execute(&self, command: &str, services: Option<&str>) -> (StatusCode, &'static str) {
        let flags = self.readiness.flags();
        let probe = |passes| {
            if passes {
                (StatusCode::OK, "true")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "false")
            }
        };
        match command {
            "live" => probe(true),
            "startup" => probe(flags.started),
            "ready" => probe(flags.is_ready()),
            "online" | "offline" if !self.trusted => (StatusCode::FORBIDDEN, "Permission denied"),
            "online" | "offline" if services.is_some_and(|pattern| pattern != ".*") => (
                StatusCode::BAD_REQUEST,
                "ebbgate takes all its services together; give no pattern, or drain a listener",
            ),
            "online" | "offline" => {
                let offline = command == "offline";
                tracing::info!("QoS {command}");
                self.readiness.update(|flags| flags.offline = offline);
                self.registries.set_online(!offline);
                (StatusCode::OK, "OK")
            }
            _ => (StatusCode::NOT_FOUND, "no such command"),
        }
    }
}

/// Reads a request's headers. A web page must not take the gateway offline, and it could push a
/// browser's headers past [`MOST_BYTES`], so a head that does not end proves nothing.
async fn is_from_a_script(lines: &mut Lines<impl AsyncBufRead + Unpin>) -> io::Result<bool> {
    let mut is_browser = false;
    while let Some(header) = lines.next_line().await? {
        if header.is_empty() {
            return Ok(!is_browser);
        }
        let header = header.to_ascii_lowercase();
        is_browser |= BROWSER_HEADERS.iter().any(|it| header.starts_with(it));
    }
    Ok(false)
}
