//! How a command finds the token of a gateway on this host.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{admin::Token, config::default_state_dir};

/// The state directory of the packaged service.
const SYSTEM_STATE: &str = "/var/lib/ebbgate";

/// Leaves a link to a gateway's token where this user's commands look, whatever its `state_dir`.
/// Without the link they only need `--token-file`, so a failure is not worth stopping for.
pub(super) fn advertise(admin: SocketAddr, state_dir: &Path) {
    let write_link = || -> Result<()> {
        let link = link(admin)?;
        fs::create_dir_all(link.with_file_name(""))?;
        _ = fs::remove_file(&link);
        Ok(symlink(
            std::path::absolute(Token::file_in(state_dir))?,
            link,
        )?)
    };
    if matches!(Token::from_environment(), Ok(None))
        && state_dir != Path::new(SYSTEM_STATE)
        && let Err(error) = write_link()
    {
        tracing::debug!(%error, "cannot leave a link to the token");
    }
}

/// The token that the user has named, if any.
pub(super) fn given(file: Option<&Path>) -> Result<Option<Token>> {
    file.map_or_else(Token::from_environment, |file| Token::read(file).map(Some))
}

/// The tokens that the gateway at `admin` may have, likeliest first.
/// They are this host's secrets, so no other host is offered them.
pub(super) fn search(admin: SocketAddr) -> Vec<Token> {
    if UdpSocket::bind((admin.ip(), 0)).is_err() {
        return Vec::new();
    }
    let bound = [
        admin.ip(),
        Ipv4Addr::UNSPECIFIED.into(),
        Ipv6Addr::UNSPECIFIED.into(),
    ];
    let links = bound.map(|ip| link((ip, admin.port()).into()));
    let directories = [default_state_dir(), Ok(SYSTEM_STATE.into())];
    let files = directories.map(|directory| Ok(Token::file_in(&directory?)));
    let paths = links.into_iter().chain(files).flatten();
    paths.filter_map(|path| Token::read(&path).ok()).collect()
}

fn link(admin: SocketAddr) -> Result<PathBuf> {
    Ok(default_state_dir()?.join("tokens").join(admin.to_string()))
}
