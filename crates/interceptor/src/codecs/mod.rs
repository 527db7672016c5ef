//! The protocol codecs. A codec parses the bytes of one connection into frames, and is later told to write each frame,
//! to discard it, or to replace it with an error.
//!
//! Frames may be delayed or reordered in between, so a codec learns which reply to expect when it *writes* a request,
//! not when it reads one.

mod codec;
mod datagram;
mod giop;
mod grpc;
mod http1;
mod http2;
mod mysql;
mod postgres;
mod redis;
mod sql;
mod tls_start;

pub use codec::{CodecOutputBuffers, FrameParseError, InjectedErrorReply, MAX_BUFFERED_BYTES, ProtocolCodec};
pub use datagram::{split_datagrams, wrap_datagram};
pub use tls_start::TlsStart;

use crate::direction::ProxyStreamDirection;
use crate::protocol::ProxyProtocol;

/// Creates the codec for a new connection. Returns `None` until the connection's first bytes are enough to choose one.
pub fn detect_codec(
    protocol: ProxyProtocol,
    direction: ProxyStreamDirection,
    first: &[u8],
) -> Option<Box<dyn ProtocolCodec>> {
    Some(match protocol {
        ProxyProtocol::Http if http2::detect(direction, first)? => Box::<http2::Http2Codec>::default(),
        ProxyProtocol::Http => Box::<http1::Http1Codec>::default(),
        ProxyProtocol::Redis => Box::<redis::RedisCodec>::default(),
        ProxyProtocol::Postgres => Box::<postgres::PostgresCodec>::default(),
        ProxyProtocol::Mysql => Box::<mysql::MysqlCodec>::default(),
        ProxyProtocol::Giop => Box::<giop::GiopCodec>::default(),
        ProxyProtocol::Datagram => Box::<datagram::DatagramCodec>::default(),
    })
}
