//! Skipping a test whose needs this machine cannot meet.

use std::io::Write;

/// Says that the calling test is skipped, and why. The test then returns. In CI nothing may be
/// skipped, so there it panics.
#[track_caller]
pub fn skip(why: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "{test} cannot run, and CI skips nothing: {why}");
    // `eprintln!` would be captured, and shown only for a test that fails.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// `if skip_unless_root() { return; }`
#[must_use]
#[track_caller]
pub fn skip_unless_root() -> bool {
    let skipped = !rustix::process::geteuid().is_root();
    if skipped {
        skip("it needs root");
    }
    skipped
}
