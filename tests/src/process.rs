//! Child processes that never outlive their test.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

use crate::eventually;

/// How long a dropped process has between TERM and KILL.
const GRACE: Duration = Duration::from_secs(3);
/// Leads the group. Its input closes when the test process ends, however that happens.
const KEEPER: &str = "trap '' TERM; read -r _; kill -CONT 0; kill -TERM 0; sleep 15; kill -KILL 0";

/// A child in a process group of its own. Dropping it ends the whole group: TERM, then KILL.
pub struct Process {
    pub child: Child,
    keeper: Child,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let keeper = Command::new("sh")
            .args(["-c", KEEPER])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("start sh");
        match command.process_group(keeper.id() as i32).spawn() {
            Ok(child) => Self { child, keeper },
            Err(error) => panic!("cannot start {:?}: {error}", command.get_program()),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.pid(), signal);
    }

    /// The living processes of its group: itself, and whatever it started.
    pub fn family(&self) -> Vec<u32> {
        let keeper = self.keeper.id() as i32;
        procfs::process::all_processes()
            .expect("list processes")
            .filter_map(|process| process.ok()?.stat().ok())
            .filter(|stat| stat.pgrp == keeper && stat.pid != keeper)
            // A leader is a zombie, but keeps the descriptors, until its last thread has ended.
            .filter(|stat| stat.state != 'Z' || stat.num_threads > 1)
            .map(|stat| stat.pid as u32)
            .collect()
    }

    /// Signals the whole family.
    pub fn signal_family(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.keeper), signal);
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("poll the child")
    }

    pub async fn wait(&mut self) -> ExitStatus {
        eventually("the process to exit", async || self.exit_status().is_some()).await;
        self.child.wait().expect("reap the child")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_family(Signal::CONT);
        self.signal_family(Signal::TERM);
        let deadline = Instant::now() + GRACE;
        while !self.family().is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.signal_family(Signal::KILL);
        let _ = self.child.wait();
        let _ = self.keeper.wait();
    }
}

/// Signals a process that this test started.
#[track_caller]
pub fn send_signal(pid: u32, signal: Signal) {
    let process = Pid::from_raw(pid as i32).expect("a pid is positive");
    kill_process(process, signal).expect("signal the process");
}
