//! The kernel programs. They count each backend's connections, and steer connects away from the
//! closed ones.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(
    internal_features,
    reason = "the BPF target has no other atomic addition"
)]
#![allow(unsafe_code)]

mod ledger;
mod maps;
mod steer;
mod track;

/// What a cgroup program returns to let the operation go on.
const PROCEED: i32 = 1;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Reads a field with exactly one load of its own width, as the verifier demands of a context.
macro_rules! load {
    ($($field:tt)+) => {
        // SAFETY: the kernel keeps a context, and what it points to, alive while a program runs.
        unsafe { (&raw const $($field)+).read_volatile() }
    };
}
use load;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
