//! Loads the embedded programs, and attaches them to a cgroup.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapError},
    programs::{CgroupAttachMode, Program, ProgramError, links::FdLink},
};
use rustix::thread::CapabilitySet;

/// In the order of attachment: what ends a count comes before what begins one.
const PROGRAMS: [&str; 6] = [
    "sock_release",
    "track",
    "getpeername4",
    "getpeername6",
    "connect4",
    "connect6",
];

/// The programs, loaded into the kernel.
pub(super) struct Programs(Ebpf);

impl Programs {
    /// `table_size` is how many connections the kernel can name.
    pub(super) fn load(table_size: u32) -> Result<Self> {
        let mut object = EbpfLoader::new()
            // The programs read no kernel structure, so nothing is relocated. `new` has parsed the
            // kernel's types all the same: aya offers no loader without them.
            .btf(None)
            .map_max_entries("OWN", table_size)
            .map_max_entries("OUTSIDERS", table_size)
            .load(ebbgate_ebpf::OBJECT)
            .context("cannot create the kernel's tables")?;
        for (name, program) in object.programs_mut() {
            match program {
                Program::CgroupSock(program) => program.load(),
                Program::CgroupSockAddr(program) => program.load(),
                Program::SockOps(program) => program.load(),
                _ => Err(ProgramError::UnexpectedProgramType),
            }
            .map_err(without_verifier_log)
            .with_context(|| format!("the kernel refused the program {name}"))?;
        }
        Ok(Self(object))
    }

    pub(super) fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        let map = self
            .0
            .take_map(name)
            .with_context(|| format!("no map is named {name}"))?;
        Ok(M::try_from(map)?)
    }

    /// Attaches every program to `cgroup`, until the links are dropped.
    pub(super) fn attach(&mut self, cgroup: &Path) -> Result<Vec<FdLink>> {
        let failed = || format!("cannot attach to the cgroup {}", cgroup.display());
        let directory = File::open(cgroup).with_context(failed)?;
        PROGRAMS
            .iter()
            .map(|name| self.link(name, &directory).with_context(failed))
            .collect()
    }

    fn link(&mut self, name: &str, cgroup: &File) -> Result<FdLink> {
        macro_rules! link {
            ($program:ident) => {{
                // A link shares its cgroup with other programs all the same, and the kernel
                // rejects the flag that asks for that.
                let id = $program.attach(cgroup, CgroupAttachMode::Single)?;
                Ok($program.take_link(id)?.try_into()?)
            }};
        }
        match self.0.program_mut(name) {
            Some(Program::CgroupSock(program)) => link!(program),
            Some(Program::CgroupSockAddr(program)) => link!(program),
            Some(Program::SockOps(program)) => link!(program),
            _ => bail!("no program is named {name}"),
        }
    }
}

/// Fails, naming what is missing, unless this process may load the programs.
pub fn check_capabilities() -> Result<()> {
    let held = rustix::thread::capabilities(None)?.effective;
    let missing: Vec<_> = [
        (CapabilitySet::BPF, "CAP_BPF"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
    ]
    .into_iter()
    .filter(|&(needed, _)| !held.intersects(needed | CapabilitySet::SYS_ADMIN))
    .map(|(_, name)| name)
    .collect();
    if !missing.is_empty() {
        bail!("this process lacks {}", missing.join(" and "));
    }
    Ok(())
}

/// The verifier's log runs to pages, and the error must fit one line.
fn without_verifier_log(error: ProgramError) -> anyhow::Error {
    match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            tracing::debug!(%verifier_log, "the verifier refused a program");
            let log = verifier_log.to_string();
            // Its reason comes last, but for the statistics.
            let reason = log.lines().rev().find(|line| {
                !["processed ", "verification time", "stack depth"]
                    .iter()
                    .any(|start| line.starts_with(start))
            });
            anyhow!("{io_error} {}", reason.unwrap_or_default())
        }
        other => other.into(),
    }
}
