//! The HTTP proxy.

use std::{io, rc::Rc};

use bytes::Bytes;

use super::{client::Client, pool::Pool, stream::Stream};
use crate::{config::Route, control::ProbeTarget};

pub(super) struct Routes;

impl Routes {
    pub(super) fn new(_routes: &[(&Route, Rc<Pool>)]) -> Self {
        Self
    }
}

#[derive(Default)]
pub(super) struct Links {}

pub(super) async fn serve(_client: Client, stream: Stream, _unread: Bytes) {
    stream.reset();
}

pub(super) async fn check_path(
    _target: &ProbeTarget,
    _port: Option<u16>,
    _host: Option<&str>,
    _path: &str,
) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) async fn check_grpc(
    _target: &ProbeTarget,
    _port: Option<u16>,
    _service: &str,
) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
