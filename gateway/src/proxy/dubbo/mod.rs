//! The Dubbo proxy.

pub mod codec;
use super::{client::Client, pool::Pool, stream::Stream};
use crate::{
    config::{ProviderQos, Route},
    control::ProbeTarget,
};
use std::{io, rc::Rc};
pub(super) struct Routes;
impl Routes {
    pub(super) fn new(_routes: &[(&Route, Rc<Pool>)]) -> Self {
        Self
    }
}
#[derive(Default)]
pub(super) struct Links {}
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Moved {}
pub(super) fn serve(_client: Client, _stream: Stream, _unread: bytes::Bytes) {}
pub(super) fn adopt(
    _client: Client,
    _stream: Stream,
    _tails: impl Iterator<Item = Stream>,
    _moved: Moved,
) {
}
pub(super) async fn check_heartbeat(_target: &ProbeTarget) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
pub(super) async fn check_ready(_: std::net::SocketAddr, _: ProviderQos) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
