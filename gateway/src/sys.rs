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

/// Asks that this thread's turns on a core last only `slice`. Its share stays the same, but when it
/// wakes it goes ahead of threads with longer turns. Linux ignores this before 6.12.
pub(crate) fn take_short_turns(slice: Duration) -> io::Result<()> {
    // SAFETY: it has only integers.
    let mut attributes: libc::sched_attr = unsafe { mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: `attributes` has the `size` bytes that the kernel may write.
    check(unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) })?;
    // Any other policy is an operator's choice.
    if attributes.sched_policy != libc::SCHED_OTHER.cast_unsigned() {
        return Ok(());
    }
    attributes.sched_runtime = slice.as_nanos() as u64;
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
    use rustix::{
        process::{getpriority_process, nice},
        thread::gettid,
    };

    use super::*;

    #[test]
    fn short_turns_keep_the_priority_that_an_operator_chose() {
        let chosen = nice(3).unwrap();
        take_short_turns(Duration::from_micros(100)).unwrap();
        assert_eq!(getpriority_process(Some(gettid())), Ok(chosen));
    }
}
