//! etcd 3.4 or later, through the JSON gateway on its client port. A session is a lease.

mod wire;

use std::time::Duration;

use async_trait::async_trait;
use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use reqwest::{Certificate, Client, Identity, Response, StatusCode};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use self::wire::{Event, Reply, encode, range_under};
use super::{
    Error, PATIENCE, Scope,
    pem::Pem,
    session::{Changes, Driver, Entries, Entry, Life, within},
};
use crate::{
    cause::explain,
    config::registry::{self, Login},
};

/// The longest message that is read.
const LONGEST: usize = 64 << 20;

pub(super) fn client(config: &registry::Store, pem: Pem) -> anyhow::Result<Client> {
    let mut builder = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none());
    if let Some(ca) = pem.ca {
        let authorities = Certificate::from_pem_bundle(ca.as_bytes())?;
        anyhow::ensure!(!authorities.is_empty(), "tls.ca holds no PEM certificate");
        builder = builder.tls_certs_only(authorities);
    } else if config.servers.iter().all(|url| url.starts_with("http:")) {
        // The system's authorities are slow to load, and a container may have none.
        builder = builder.tls_certs_only([]);
    }
    if let Some((certificate, key)) = pem.identity {
        builder = builder.identity(Identity::from_pem(
            format!("{certificate}\n{key}").as_bytes(),
        )?);
    }
    Ok(builder.build()?)
}

pub(super) struct Etcd {
    client: Client,
    server: String,
    login: Option<Login>,
    token: watch::Sender<String>,
    lease: i64,
    /// The time between renewals, and the longest that one may take.
    beat: Duration,
}

impl Etcd {
    pub(super) async fn connect(client: Client, config: &registry::Store) -> Result<Self, Error> {
        let mut servers = config.servers.clone();
        fastrand::shuffle(&mut servers);
        let mut failure = Error::Unreachable("no server is listed".to_owned());
        for server in servers {
            let mut etcd = Self {
                client: client.clone(),
                server: server.trim_end_matches('/').to_owned(),
                login: config.login.clone(),
                token: watch::Sender::default(),
                lease: 0,
                beat: config.session / 4,
            };
            match within(PATIENCE, etcd.begin(config.session)).await {
                Ok(()) => return Ok(etcd),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn begin(&mut self, session: Duration) -> Result<(), Error> {
        self.log_in().await?;
        let ttl = json!({ "TTL": session.as_secs() });
        self.lease = self.call("lease/grant", ttl).await?.lease;
        Ok(())
    }

    async fn log_in(&self) -> Result<(), Error> {
        if let Some(Login { username, password }) = &self.login {
            let login = json!({ "name": username, "password": password });
            let response = self.post("auth/authenticate", &login, "").await?;
            let reply = Replies::from(response).next().await?;
            self.token.send_replace(reply.token);
        }
        Ok(())
    }

    async fn call(&self, method: &str, request: Value) -> Result<Reply, Error> {
        self.open(method, &request).await?.next().await
    }

    /// Logs in again if the token has expired.
    async fn open(&self, method: &str, request: &Value) -> Result<Replies, Error> {
        let token = || self.token.borrow().clone();
        let mut response = self.post(method, request, &token()).await?;
        if response.status() == StatusCode::UNAUTHORIZED && self.login.is_some() {
            self.log_in().await?;
            response = self.post(method, request, &token()).await?;
        }
        Ok(response.into())
    }

    async fn post(&self, method: &str, request: &Value, token: &str) -> Result<Response, Error> {
        let mut post = self.client.post(format!("{}/v3/{method}", self.server));
        if !token.is_empty() {
            post = post.header("authorization", token);
        }
        // A server that is cut off from its cluster must fail a watch, not fall silent.
        let post = post.header("grpc-metadata-hasleader", "true");
        Ok(post.json(request).send().await?)
    }

    /// Takes a step if the key still has the version `seen`, or is still missing.
    async fn if_unchanged(&self, key: &str, seen: Option<i64>, step: Value) -> Result<bool, Error> {
        let revision = seen.unwrap_or(0).to_string();
        let request = json!({
            "compare": [{ "key": encode(key), "target": "MOD", "mod_revision": revision }],
            "success": [step],
        });
        Ok(self.call("kv/txn", request).await?.succeeded)
    }

    fn put_request(&self, key: &str, value: &[u8], life: Life) -> Value {
        let lease = if life == Life::Session { self.lease } else { 0 };
        json!({ "key": encode(key), "value": encode(value), "lease": lease.to_string() })
    }
}

#[async_trait]
impl Driver for Etcd {
    fn id(&self) -> i64 {
        self.lease
    }

    async fn keep_alive(&self) -> Error {
        loop {
            sleep(self.beat).await;
            let renewal = self.call("lease/keepalive", json!({ "ID": self.lease.to_string() }));
            match within(self.beat, renewal).await {
                Ok(reply) if reply.ttl > 0 => {}
                Ok(_) => return Error::Unreachable("the lease has expired".to_owned()),
                Err(error) => return error,
            }
        }
    }

    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        let mut reply = self.call("kv/range", json!({ "key": encode(key) })).await?;
        Ok(reply.kvs.pop().map(|found| Entry {
            value: found.value,
            version: found.mod_revision,
            owner: found.lease,
        }))
    }

    async fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        let request = self.put_request(key, value, Life::Durable);
        self.call("kv/put", request).await.map(drop)
    }

    async fn delete(&self, key: &str) -> Result<(), Error> {
        let request = json!({ "key": encode(key) });
        self.call("kv/deleterange", request).await.map(drop)
    }

    async fn delete_unless(&self, key: &str, guard: &str) -> Result<bool, Error> {
        let delete = json!({ "request_delete_range": { "key": encode(key) } });
        self.if_unchanged(guard, None, delete).await
    }

    async fn swap(
        &self,
        key: &str,
        seen: Option<i64>,
        value: &[u8],
        life: Life,
    ) -> Result<bool, Error> {
        let put = json!({ "request_put": self.put_request(key, value, life) });
        self.if_unchanged(key, seen, put).await
    }

    /// Watches first and lists second: a watch that starts in the past is served 100 ms late.
    async fn watch(&self, scope: &Scope) -> Result<(Entries, Changes), Error> {
        let range = range_under(&scope.root);
        let request = json!({ "create_request": range });
        let mut replies = self.open("watch", &request).await?;
        replies.next().await?;
        let listing = self.call("kv/range", range).await?;
        let listed_at = listing.header.revision;
        let changes = stream::try_unfold(replies, move |mut replies| async move {
            let events = replies.next().await?.events.into_iter();
            let news = events.filter(|event| event.kv.mod_revision > listed_at);
            let change = |Event { kind, kv }| (kv.key(), (kind != "DELETE").then_some(kv.value));
            Ok(Some((news.map(change).collect(), replies)))
        });
        let entries = listing.kvs.into_iter().map(|kv| (kv.key(), kv.value));
        Ok((entries.collect(), changes.boxed()))
    }
}

/// The messages of one response, a line each.
struct Replies {
    response: Response,
    unread: BytesMut,
}

impl Replies {
    async fn next(&mut self) -> Result<Reply, Error> {
        let status = self.response.status();
        let line = self.line().await?;
        let reply = match serde_json::from_slice::<Reply>(&line) {
            Ok(reply) => reply,
            Err(_) if status.is_success() => return Err(broken("the response was cut short")),
            Err(_) => {
                return Err(broken(format!(
                    "it answered {status}; is it etcd 3.4 or later, with enable-grpc-gateway on?"
                )));
            }
        };
        match (reply.result, reply.error) {
            // A new session gets a new token, which may be all that was wrong.
            (Some(result), _) if result.canceled && result.cancel_reason.contains("token") => {
                Err(broken(result.cancel_reason))
            }
            (Some(result), _) if result.canceled => Err(Error::Refused(result.cancel_reason)),
            (Some(result), _) => Ok(*result),
            (None, Some(Value::Object(error))) => {
                let message = error.get("message").and_then(Value::as_str);
                Err(broken(message.unwrap_or("it ended the stream")))
            }
            (None, _) if status.is_success() => Ok(Reply {
                result: None,
                error: None,
                ..reply
            }),
            // Not found is said only of the lease.
            (None, _) if status.is_server_error() || status == StatusCode::NOT_FOUND => {
                Err(broken(reply.message))
            }
            (None, _) => Err(Error::Refused(reply.message)),
        }
    }

    async fn line(&mut self) -> Result<BytesMut, Error> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                return Ok(self.unread.split_to(searched + end + 1));
            }
            searched = self.unread.len();
            if searched > LONGEST {
                return Err(Error::Refused("its answer is over 64 MiB".to_owned()));
            }
            match self.response.chunk().await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None => return Ok(self.unread.split()),
            }
        }
    }
}

impl From<Response> for Replies {
    fn from(response: Response) -> Self {
        Self {
            response,
            unread: BytesMut::new(),
        }
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        broken(explain(anyhow::Error::from(error).root_cause()))
    }
}

fn broken(cause: impl ToString) -> Error {
    Error::Unreachable(cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stream_that_breaks_gives_its_message_alone() {
        let line = r#"{"error":{"grpc_code":14,"http_code":503,"message":"transport is closing"}}"#;
        let mut replies = Replies::from(Response::from(http::Response::new(line)));
        let error = replies.next().await.err();
        assert_eq!(error, Some(broken("transport is closing")));
    }
}
