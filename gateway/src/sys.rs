//! The system calls that no library wraps.
#![allow(unsafe_code)]

use std::{
    io, mem,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    time::Duration,
};

use tokio::io::{Interest, unix::AsyncFd};

/// The number by which the kernel knows this thread's network namespace.
pub(crate) fn network_namespace_cookie() -> io::Result<u64> {
    let socket = UnixDatagram::unbound()?;
    let mut cookie = 0_u64;
    let mut len = size_of_val(&cookie) as libc::socklen_t;
    // SAFETY: the descriptor is open, and `cookie` has the `len` bytes that the kernel may write.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut len,
        )
    };
    check(result).map(|()| cookie)
}

/// Makes this thread's turns on a core the shortest allowed. Its share stays the same, but when it
/// wakes it goes ahead of threads with longer turns, as those that it starts have.
/// Linux ignores this before 6.12.
pub(crate) fn take_short_turns() -> io::Result<()> {
    // SAFETY: it has only integers.
    let mut attributes: libc::sched_attr = unsafe { mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: `attributes` has the `size` bytes that the kernel may write.
    check(unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) })?;
    // The flag below would keep such a choice of the operator's from the workers.
    if attributes.sched_policy != libc::SCHED_OTHER.cast_unsigned() || attributes.sched_nice < 0 {
        return Ok(());
    }
    attributes.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
    attributes.sched_runtime = Duration::from_micros(100).as_nanos() as u64;
    // SAFETY: the kernel reads the size that it has just written there, which is at most `size`.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })
}

/// Registers a descriptor with the current runtime, which then says when it is readable.
pub(crate) fn watch_readable(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

fn check(result: impl Into<i64>) -> io::Result<()> {
    match result.into() {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use rustix::{
        process::{getpriority_process, nice},
        thread::gettid,
    };

    use super::*;

    #[test]
    fn short_turns_keep_an_operators_priority_for_every_thread() {
        let priority = || getpriority_process(Some(gettid())).unwrap();
        // Only root may go below zero.
        for change in [-3, 6] {
            _ = nice(change);
            let chosen = priority();
            take_short_turns().unwrap();
            assert_eq!(priority(), chosen);
            assert_eq!(thread::spawn(priority).join().unwrap(), chosen);
        }
    }
}
