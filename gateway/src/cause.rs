//! Words for a failure that a library names only by a code.

use std::fmt::Display;

/// The error's text, with the cure if it is a known trap.
pub(crate) fn explain(error: impl Display) -> String {
    // rustls has no case for it, and prints the verifier's own.
    error.to_string().replace(
        "Other(OtherError(CaUsedAsEndEntity))",
        "it is marked as an authority, as `openssl req -x509` does by default; make it with \
         `-addext basicConstraints=CA:FALSE`",
    )
}
