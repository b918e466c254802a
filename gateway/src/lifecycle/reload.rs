//! Applies a changed file, whole or not at all.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use sd_notify::NotifyState;
use tokio::{task::spawn_blocking, time::timeout};

use super::{gateway::Gateway, notify, setup, sockets::Sockets, state_dir::ensure_unmoved};
use crate::config::Config;

/// For files and name lookups. A stop waits its turn meanwhile.
const READING: Duration = Duration::from_secs(30);

impl Gateway {
    pub(super) async fn reload(&self) -> Result<()> {
        notify(&[NotifyState::Reloading, NotifyState::monotonic_usec_now()?]);
        let reloaded = self.apply_file().await;
        notify(&[NotifyState::Ready]);
        reloaded
    }

    async fn apply_file(&self) -> Result<()> {
        let Some(file) = self.file.clone() else {
            bail!(
                "this gateway was started without a file; join and remove backends through the API"
            );
        };
        let (running, state_dir) = (self.control.snapshot(), self.state_dir.path.clone());
        // Off this thread, since files and name lookups may be slow and verdicts must not wait.
        let prepare = move || {
            let config = Config::load(&file)?;
            if let Some(key) = fixed_change(&running.config, &config) {
                bail!("a reload cannot change {key}; run `ebbgate upgrade`, which loses no call");
            }
            ensure_unmoved(&state_dir, &config)?;
            Ok((
                setup::admin_tls(&config)?,
                setup::prepare(config, &running, &mut Sockets::of_listeners(&running))?,
            ))
        };
        let late = |_| anyhow!("a file or a name lookup has not answered in {READING:?}");
        let prepared = timeout(READING, spawn_blocking(prepare)).await;
        let (admin_tls, setup) = prepared.map_err(late)???;
        if let (Some(current), Some(new)) = (&self.admin_tls, admin_tls) {
            current.send_replace(new);
        }
        self.control.reload(setup).await?;
        // Every worker that answers has applied it.
        self.control.census().await?;
        tracing::info!("reloaded");
        Ok(())
    }
}

/// The first changed setting among those that are read only at the start.
fn fixed_change(old: &Config, new: &Config) -> Option<&'static str> {
    let changes = [
        ("workers", old.workers != new.workers),
        ("admin.listen", old.admin.listen != new.admin.listen),
        ("admin.probes", old.admin.probes != new.admin.probes),
        (
            "whether admin.tls is set",
            old.admin.tls.is_some() != new.admin.tls.is_some(),
        ),
        ("[kernel]", old.kernel != new.kernel),
        ("[fleet]", old.fleet != new.fleet),
        ("[qos]", old.qos != new.qos),
        ("log.format", old.log.format != new.log.format),
    ];
    changes
        .into_iter()
        .find(|(_, changed)| *changed)
        .map(|(key, _)| key)
}
