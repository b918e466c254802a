//! Keeps the programs attached to the watched cgroups, which come and go with their services.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use aya::programs::links::FdLink;

use super::{cgroup, programs::Programs};

pub(super) struct Watchlist {
    programs: Programs,
    watched: Vec<Watched>,
}

struct Watched {
    directory: PathBuf,
    /// The cgroup's id, and the links to it, while it exists.
    attached: Option<(u64, Vec<FdLink>)>,
}

impl Watchlist {
    pub(super) fn new(programs: Programs, mut directories: Vec<PathBuf>) -> Result<Self> {
        // Programs cover a cgroup's whole subtree, and must run only once for a socket.
        directories.sort();
        directories.dedup_by(|inner, outer| inner.starts_with(outer));
        let watched = directories.into_iter().map(|directory| Watched {
            directory,
            attached: None,
        });
        let mut list = Self {
            programs,
            watched: watched.collect(),
        };
        list.refresh()?;
        Ok(list)
    }

    /// Attaches to each cgroup that has appeared or been made anew, and says whether any has.
    pub(super) fn refresh(&mut self) -> Result<bool> {
        let mut changed = false;
        for Watched {
            directory,
            attached,
        } in &mut self.watched
        {
            let Ok(id) = cgroup::id(directory) else {
                *attached = None;
                continue;
            };
            if attached.as_ref().is_none_or(|(known, _)| *known != id) {
                ensure!(
                    // Every cgroup has this file but the host's root.
                    directory.join("cgroup.type").exists(),
                    "cannot watch {}: name a cgroup below the root, such as a slice",
                    directory.display()
                );
                *attached = Some((id, self.programs.attach(directory)?));
                changed = true;
            }
        }
        Ok(changed)
    }

    pub(super) fn directories(&self) -> Vec<PathBuf> {
        self.watched
            .iter()
            .map(|watched| watched.directory.clone())
            .collect()
    }
}
