//! The operator's intent on disk: a holder that is clear once it is safely written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::spawn_blocking};

use super::{Reporter, Snapshot, membership::Amendments};
use crate::drain::{
    Blocker, Holder, Name, Reason, Reasons, Report, Round, Standing, Subject, Tally,
};

const VERSION: u32 = 1;

/// What must outlive the process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Intent {
    version: u32,
    pub(super) backends: BTreeMap<SocketAddr, Reasons>,
    pub(super) listeners: BTreeMap<Name, Reasons>,
    pub(super) members: Amendments,
}

impl Intent {
    /// The part of a snapshot's reasons that `keep` selects.
    pub(super) fn of(snapshot: &Snapshot, members: &Amendments, keep: fn(Reason) -> bool) -> Self {
        let kept = |reasons: &Reasons| Some(reasons.only(keep)).filter(|kept| !kept.is_empty());
        Self {
            version: VERSION,
            backends: snapshot
                .backends
                .iter()
                .filter_map(|(address, view)| Some((*address, kept(&view.reasons)?)))
                .collect(),
            listeners: snapshot
                .listeners
                .iter()
                .filter_map(|(name, entry)| Some((name.clone(), kept(&entry.view.reasons)?)))
                .collect(),
            members: members.clone(),
        }
    }
}

impl Default for Intent {
    fn default() -> Self {
        Self {
            version: VERSION,
            backends: BTreeMap::new(),
            listeners: BTreeMap::new(),
            members: Amendments::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct StateFile(PathBuf);

impl StateFile {
    pub fn inside(state_dir: &Path) -> Self {
        Self(state_dir.join("state.json"))
    }

    pub fn read(&self) -> anyhow::Result<Intent> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let path = self.0.display();
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Intent::default()),
            read => read.with_context(|| format!("cannot read the state file {path}"))?,
        };
        let damaged = || {
            format!(
                "the state file {path} is damaged; restore it, or delete it to forget every drain and join"
            )
        };
        let Versioned { version } = serde_json::from_slice(&bytes).with_context(damaged)?;
        if version != VERSION {
            bail!(
                "the state file {path} has format version {version}, and this ebbgate reads {VERSION}; run the newer release that wrote it"
            );
        }
        serde_json::from_slice(&bytes).with_context(damaged)
    }

    /// A crash leaves the old file or the new one, never a mixture.
    fn write(&self, intent: &Intent) -> io::Result<()> {
        let draft = self.0.with_extension("json.new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(intent)?)?;
        file.sync_all()?;
        fs::rename(&draft, &self.0)?;
        File::open(self.0.with_file_name("."))?.sync_all()
    }
}

/// What the disk is asked to record, and the rounds that wait for it.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub(super) intent: Arc<Intent>,
    pub(super) snapshot: Arc<Snapshot>,
}

/// How writing went, up to a snapshot.
#[derive(Clone, Debug, Default)]
pub(super) struct Receipt {
    pub(super) number: u64,
    pub(super) failure: Option<String>,
}

pub(super) async fn keep_recorded(
    file: StateFile,
    stored: Intent,
    mut drafts: watch::Receiver<Draft>,
    receipts: watch::Sender<Receipt>,
    reporter: Reporter,
) {
    let mut written = Some(Arc::new(stored));
    let mut reported = BTreeMap::<Subject, (Round, Standing)>::new();
    while drafts.changed().await.is_ok() {
        let Draft { intent, snapshot } = drafts.borrow_and_update().clone();
        let mut failure = None;
        if !snapshot.standby && written.as_ref() != Some(&intent) {
            let write = (file.clone(), intent.clone());
            let result = spawn_blocking(move || write.0.write(&write.1))
                .await
                .unwrap_or_else(|error| Err(error.into()));
            failure = result
                .err()
                .map(|error| format!("cannot write {}: {error}", file.0.display()));
            written = failure.is_none().then(|| intent.clone());
        }
        if let Some(failure) = failure
            .as_ref()
            .filter(|_| receipts.borrow().failure.is_none())
        {
            tracing::error!("{failure}");
        }
        let standings = snapshot.closures().map(|(subject, closure)| {
            let at_stake = match &subject {
                Subject::Backend(address) => intent.backends.contains_key(address),
                Subject::Listener(name) => intent.listeners.contains_key(name),
            };
            let held = failure
                .as_ref()
                .filter(|_| at_stake)
                .map(|failure| vec![Blocker::new(Holder::Disk, failure)]);
            (
                subject,
                (closure.round, held.map_or(Standing::Clear, Standing::Held)),
            )
        });
        let standings: BTreeMap<_, _> = standings.collect();
        for (subject, (round, standing)) in standings
            .iter()
            .filter(|(subject, now)| reported.get(subject) != Some(now))
        {
            reporter.report(Report {
                subject: subject.clone(),
                round: *round,
                standing: standing.clone(),
                tally: Tally::default(),
            });
        }
        reported = standings;
        receipts.send_replace(Receipt {
            number: snapshot.number,
            failure,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must go on reading this.
    const VERSION_1: &str = r#"{
        "version": 1,
        "backends": { "127.0.0.1:1": { "operator": { "until": "restart", "seen_down": true } },
                      "[::1]:2": { "fleet": { "until": "resume", "seen_down": false } } },
        "listeners": { "rpc": { "operator": { "until": "resume", "seen_down": false } } },
        "members": { "orders": { "127.0.0.1:3": { "joined": { "weight": 2 } }, "127.0.0.1:4": "left" } }
    }"#;

    fn read(text: &str) -> anyhow::Result<Intent> {
        let dir = tempfile::tempdir().unwrap();
        let file = StateFile::inside(dir.path());
        fs::write(&file.0, text).unwrap();
        file.read()
    }

    #[test]
    fn version_1_opens_whole() {
        let reread = serde_json::to_value(read(VERSION_1).unwrap()).unwrap();
        assert_eq!(
            reread,
            serde_json::from_str::<serde_json::Value>(VERSION_1).unwrap()
        );
    }

    #[test]
    fn every_truncation_is_reported_as_damage() {
        for length in 0..VERSION_1.len() {
            assert!(
                read(&VERSION_1[..length])
                    .unwrap_err()
                    .to_string()
                    .contains("is damaged")
            );
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        assert!(
            read(r#"{ "version": 2, "other": [] }"#)
                .unwrap_err()
                .to_string()
                .contains("format version 2")
        );
    }
}
