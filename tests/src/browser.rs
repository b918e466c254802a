//! Headless Chromium, driven over WebDriver.

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{Api, Process, directory::Directory, eventually, free_address};

/// Dropping it ends the browser.
pub struct Browser {
    _driver: Process,
    _profile: Directory,
    http: reqwest::Client,
    session: String,
}

impl Browser {
    pub const ENTER: &str = "\u{e007}";
    pub const TAB: &str = "\u{e004}";

    pub async fn start() -> Self {
        let (address, profile) = (free_address(), Directory::create());
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={}", address.port()));
        driver.env("TMPDIR", profile.path("")).stdout(Stdio::null());
        let mut browser = Self {
            _driver: Process::spawn(&mut driver),
            _profile: profile,
            http: Api::new(address).http,
            session: format!("http://{address}/session"),
        };
        await_listening(address).await;

        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-component-update",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        flags.extend(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let wanted = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        let id = session.await["sessionId"].take();
        browser.session += &format!("/{}", id.as_str().expect("a session has an id"));
        browser
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await;
    }

    /// The value of a JavaScript expression.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.post("/execute/sync", script).await
    }

    /// Waits until an element that matches is visible and shows this text.
    pub async fn await_text(&self, selector: &str, text: &str) {
        let shown = format!(
            "[...document.querySelectorAll({selector:?})]
                .some(it => it.checkVisibility() && it.innerText.includes({text:?}))"
        );
        let what = format!("{selector} to show {text:?}");
        eventually(&what, async || self.evaluate(&shown).await == true).await;
    }

    /// Types into whatever has the focus.
    pub async fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }))
        });
        let keyboard = json!({ "type": "key", "id": "keys", "actions": Value::from_iter(strokes) });
        self.post("/actions", json!({ "actions": [keyboard] }))
            .await;
    }

    /// The errors in its console since the last call.
    pub async fn errors(&self) -> Vec<String> {
        let entries = self.post("/se/log", json!({ "type": "browser" })).await;
        let entries = entries.as_array().into_iter().flatten();
        entries.map(|entry| entry["message"].to_string()).collect()
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let request = self
            .http
            .post(format!("{}{path}", self.session))
            .json(&body);
        let response = request.timeout(4 * crate::PATIENCE).send().await;
        let response = response.expect("reach chromedriver");
        let status = response.status();
        let mut answer: Value = response.json().await.expect("WebDriver speaks JSON");
        assert!(status.is_success(), "{path}: {answer}");
        answer["value"].take()
    }
}

async fn await_listening(address: SocketAddr) {
    let connects = async || tokio::net::TcpStream::connect(address).await.is_ok();
    eventually("chromedriver to listen", connects).await;
}
