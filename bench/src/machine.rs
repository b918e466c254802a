//! The cores that the benchmark divides up, and the kernel's accounts of a process.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail};
use procfs::process::Process;
use procfs::{CpuInfo, Current};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) struct Machine {
    /// The proxy under test has this core to itself.
    pub(crate) proxy_core: usize,
    /// Clients, backends and the operator share this one.
    pub(crate) load_core: usize,
}

impl Machine {
    /// Moves this process to the load's core, and lets it and its children open many sockets.
    pub(crate) fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|core| allowed.is_set(*core))
            .collect();
        let [proxy_core, .., load_core] = cores[..] else {
            bail!("the benchmark needs two cores");
        };
        let mut own = CpuSet::new();
        own.set(load_core);
        sched_setaffinity(None, &own)?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = maximum;
        setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
        Ok(Self {
            proxy_core,
            load_core,
        })
    }

    /// The command prefix that confines a proxy: to its own core, or to both if it has two workers.
    pub(crate) fn pin(&self, workers: usize) -> Vec<String> {
        let cores = match workers {
            1 => self.proxy_core.to_string(),
            _ => format!("{},{}", self.proxy_core, self.load_core),
        };
        vec!["taskset".into(), "-c".into(), cores]
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus = CpuInfo::current().ok();
        let model = cpus.as_ref().and_then(|cpus| cpus.model_name(0));
        let system = rustix::system::uname();
        let (model, release) = (model.unwrap_or("unknown CPU"), system.release());
        write!(f, "{model}, Linux {}", release.to_string_lossy())
    }
}

/// The time that these processes' threads have spent on a core, in user space and in the kernel.
pub(crate) fn cpu_time(pids: &[u32]) -> Duration {
    let tasks = processes(pids).filter_map(|process| process.tasks().ok());
    let stats = tasks
        .flatten()
        .filter_map(|task| task.ok()?.schedstat().ok());
    Duration::from_nanos(stats.map(|stat| stat.sum_exec_runtime).sum())
}

/// The bytes that these processes have resident, files and socket buffers aside.
pub(crate) fn private_memory(pids: &[u32]) -> u64 {
    let kibibytes = processes(pids).filter_map(|process| process.status().ok()?.rssanon);
    kibibytes.sum::<u64>() * 1024
}

fn processes(pids: &[u32]) -> impl Iterator<Item = Process> {
    pids.iter().filter_map(|pid| Process::new(*pid as i32).ok())
}
