//! `ebbgate doctor`

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use console::style;
use procfs::KernelVersion;
use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    thread::{CapabilitySet, capabilities},
};
use serde::Serialize;

use super::print;
use crate::{
    config::{self, Config, KernelMode},
    kernel::{Hierarchy, Kernel, check_capabilities},
};

/// Explain what this host allows the kernel programs, and how to fix what it does not
///
/// Run it as the gateway's user. It exits 1 if the programs cannot run.
#[derive(clap::Args)]
pub(super) struct Doctor {
    /// Also check the cgroups that this file watches
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    ok: bool,
    /// Without it the programs cannot run.
    required: bool,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<&'static str>,
}

impl Doctor {
    pub(super) fn run(self) -> Result<ExitCode> {
        let config = self.config.map(|file| Config::load(&file)).transpose()?;
        let findings = examine(config.map(|config| config.kernel).unwrap_or_default());
        let ok = findings.iter().all(Finding::is_tolerable);
        if self.json {
            print::json(&serde_json::json!({ "ok": ok, "findings": findings }));
        } else {
            findings.iter().for_each(Finding::print);
            print::line(match ok {
                true => "\nThe kernel programs can run here.",
                false => {
                    "\nThe kernel programs cannot run here. The proxy drains correctly without \
                     them, but cannot see or steer clients that bypass it."
                }
            });
        }
        Ok(ExitCode::from(u8::from(!ok)))
    }
}

impl Finding {
    fn new(check: &'static str, result: Result<String>, fix: &'static str) -> Self {
        Self {
            check,
            ok: result.is_ok(),
            required: true,
            fix: result.is_err().then_some(fix),
            detail: result.unwrap_or_else(|error| format!("{error:#}")),
        }
    }

    fn optional(self) -> Self {
        Self {
            required: false,
            ..self
        }
    }

    fn is_tolerable(&self) -> bool {
        self.ok || !self.required
    }

    fn print(&self) {
        let mark = match (self.ok, self.required) {
            (true, _) => style("ok  ").green(),
            (false, true) => style("FAIL").red().bold(),
            (false, false) => style("note").yellow(),
        };
        print::line(format_args!("{mark}  {:<14}{}", self.check, self.detail));
        if let Some(fix) = self.fix {
            print::line(format_args!("{:20}fix: {fix}", ""));
        }
    }
}

fn examine(settings: config::Kernel) -> Vec<Finding> {
    let mut findings = vec![
        // Distributions backport, so only the trial decides.
        Finding::new("Linux", version(), "upgrade the kernel").optional(),
        Finding::new(
            "capabilities",
            check_capabilities().map(|()| "CAP_BPF and CAP_NET_ADMIN".into()),
            "use sudo; under systemd, AmbientCapabilities=CAP_BPF CAP_NET_ADMIN; in a container, \
             --cap-add BPF --cap-add NET_ADMIN",
        ),
    ];
    let hierarchy = Hierarchy::find();
    let delegation = hierarchy.as_ref().ok().map(delegation);
    findings.push(Finding::new(
        "cgroup v2",
        hierarchy.map(|hierarchy| format!("mounted at {}", hierarchy.mount.display())),
        "mount it, or boot with systemd.unified_cgroup_hierarchy=1",
    ));
    findings.extend(delegation.map(|result| {
        let fix =
            "use sudo; under systemd, Delegate=yes; in a container, mount /sys/fs/cgroup writable";
        Finding::new("own cgroup", result, fix)
    }));
    if findings.iter().all(Finding::is_tolerable) {
        findings.push(Finding::new(
            "programs",
            trial(settings),
            "check that each watched cgroup exists, that loopback is up, that no seccomp profile \
             blocks bpf(2), and that this is not a user namespace",
        ));
    }
    let fix = "add CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
    findings.push(Finding::new("process names", naming(), fix).optional());
    findings
}

fn version() -> Result<String> {
    let version = KernelVersion::current()?;
    let text = format!("{}.{}", version.major, version.minor);
    ensure!(
        version >= KernelVersion::new(5, 15, 0),
        "{text} is older than 5.15"
    );
    Ok(text)
}

fn delegation(Hierarchy { current, .. }: &Hierarchy) -> Result<String> {
    for path in [current.clone(), current.join("cgroup.procs")] {
        accessat(CWD, &path, Access::WRITE_OK, AtFlags::EACCESS)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(format!("can be made in {}", current.display()))
}

/// Starts a kernel plane of its own. It knows no backend, so it steers nobody.
fn trial(settings: config::Kernel) -> Result<String> {
    let state_dir = tempfile::tempdir()?;
    let settings = config::Kernel {
        mode: KernelMode::Require,
        ..settings
    };
    Kernel::start(&settings, state_dir.path())?;
    Ok("loaded and attached, and each hook was proved".into())
}

fn naming() -> Result<String> {
    let held = capabilities(None)?.effective;
    let may_read = held.intersects(CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE);
    ensure!(
        may_read && held.contains(CapabilitySet::SYS_PTRACE),
        "a blocker in another user's process is listed without its name"
    );
    Ok("a blocker's process can be named, whoever runs it".into())
}
