//! Everything that an `http` listener carries, and TLS on every protocol.

mod clients;
mod drain;
mod grpc;
mod http1;
mod http2;
mod limits;
mod peers;
mod tls;
mod upgrade;
mod websocket;
