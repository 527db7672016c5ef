//! Protocols. A codec reads the bytes of one connection as frames, and is later told to write, discard or fail each.
//!
//! Frames may be held back or overtaken in between, so a codec learns what the server will answer when it *writes* a
//! request, not when it reads one.

mod datagram;
mod giop;
mod grpc;
mod http1;
mod http2;
mod postgres;
mod redis;

pub use datagram::{split_datagrams, wrap_datagram};

use crate::direction::{PerDirection, StreamDirection};
use crate::interceptor::ExchangeFaultPlans;
use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::rc::Rc;

/// The most that is kept of one frame, or of a message that is to be repeated or overtaken.
pub const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// So many requests of one connection can await their replies.
const MAX_PENDING_REQUESTS: usize = 1 << 18;
const DEFAULT_ERROR_TEXT: &str = "injected by faultload";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    /// HTTP/1.1, or HTTP/2 with gRPC: the first bytes tell.
    #[serde(alias = "http2", alias = "grpc")]
    Http,
    Redis,
    #[serde(alias = "postgresql")]
    Postgres,
    Giop,
    #[serde(rename = "udp")]
    Datagram,
}

impl ProxyProtocol {
    pub fn name(self) -> &'static str {
        ["http", "redis", "postgres", "giop", "udp"][self as usize]
    }

    /// The names of the parts of a [`Subject`].
    pub fn match_field_names(self) -> &'static [&'static str] {
        match self {
            Self::Http => &["method", "path"],
            Self::Redis => &["command", "key"],
            Self::Postgres => &["statement"],
            Self::Giop => &["operation"],
            Self::Datagram => &["payload"],
        }
    }

    /// `None` until the connection's first bytes suffice to choose.
    pub(crate) fn detect_codec(self, direction: StreamDirection, first: &[u8]) -> Option<Box<dyn ProtocolCodec>> {
        Some(match self {
            Self::Http if http2::detect(direction, first)? => Box::<http2::Http2Codec>::default(),
            Self::Http => Box::<http1::Http1Codec>::default(),
            Self::Redis => Box::<redis::RedisCodec>::default(),
            Self::Postgres => Box::<postgres::PostgresCodec>::default(),
            Self::Giop => Box::<giop::GiopCodec>::default(),
            Self::Datagram => Box::<datagram::DatagramCodec>::default(),
        })
    }

    pub(crate) fn validate_error_code(self, code: &str) -> Result<()> {
        let is_word = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (is_right, wanted) = match self {
            Self::Http => (
                http1::parse_status(code).or(grpc::parse_status(code)).is_some(),
                "an HTTP status from 200 to 599, or a gRPC one such as UNAVAILABLE",
            ),
            Self::Postgres => (is_word && code.len() == 5, "an SQLSTATE of five characters, such as 40001"),
            Self::Giop => {
                (giop::is_system_exception(code), "a CORBA system exception, such as TRANSIENT or COMM_FAILURE")
            }
            Self::Redis | Self::Datagram => (is_word, "one word, such as LOADING"),
        };
        ensure!(is_right, "the code {code} is not {wanted}");
        Ok(())
    }
}

/// What rules match: the values of the protocol's fields in a request.
pub type RuleMatchFields = [Bytes; 2];

fn new_match_fields(first: &[u8], second: &[u8]) -> RuleMatchFields {
    [first, second].map(Bytes::copy_from_slice)
}

/// A request and its reply.
#[derive(Default)]
pub struct RequestReplyExchange {
    pub match_fields: RuleMatchFields,
    pub is_one_way: bool,
    /// The proxy made it up, so the client must not see its reply.
    pub is_synthetic: bool,
    /// Its result is a part of a later reply, and known only by its place there.
    pub is_batched: bool,
    /// The codec's own.
    pub codec_flags: u32,
    pub plans: ExchangeFaultPlans,
}

impl RequestReplyExchange {
    fn new(match_fields: RuleMatchFields, codec_flags: u32) -> Rc<Self> {
        Rc::new(Self { match_fields, codec_flags, ..Default::default() })
    }

    pub fn synthetic_copy(&self) -> Rc<Self> {
        Rc::new(Self {
            is_synthetic: true,
            is_one_way: self.is_one_way,
            codec_flags: self.codec_flags,
            ..Default::default()
        })
    }

    fn synthetic() -> Rc<Self> {
        Self::default().synthetic_copy()
    }
}

/// A stretch of bytes that is a message, a part of one, or housekeeping that no rule touches.
#[derive(Clone, Default)]
pub struct ProtocolFrame {
    pub length: usize,
    /// `None` for housekeeping.
    pub exchange: Option<Rc<RequestReplyExchange>>,
    pub is_first: bool,
    pub is_last: bool,
    /// Frames of one lane keep their order. Where replies are known only by their order, all are in lane 0.
    pub lane: u32,
    /// Bytes that can change without harm to the framing. The range may run on into the next frames.
    pub payload: Range<usize>,
    /// The same frame in a form that does not depend on those before it.
    pub stateless_encoding: Option<Vec<u8>>,
}

impl ProtocolFrame {
    pub fn control(length: usize) -> Self {
        Self { length, ..Default::default() }
    }

    fn whole_message(length: usize, exchange: Rc<RequestReplyExchange>) -> Self {
        Self { length, exchange: Some(exchange), is_first: true, is_last: true, ..Default::default() }
    }

    fn is_synthetic(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.is_synthetic)
    }
}

pub enum FrameParseError {
    /// More bytes are needed.
    Incomplete,
    /// These bytes and all later ones are not understood.
    Unparsable,
}

fn ensure_parsable(condition: bool) -> Result<(), FrameParseError> {
    if condition { Ok(()) } else { Err(FrameParseError::Unparsable) }
}

/// What is to be sent each way.
pub type CodecOutputBuffers = PerDirection<Vec<u8>>;

/// The words of an error. Each protocol has defaults.
#[derive(Clone, Copy)]
pub struct InjectedErrorReply<'a> {
    pub code: Option<&'a str>,
    pub text: Option<&'a str>,
    pub has_server_acted: bool,
}

impl InjectedErrorReply<'_> {
    fn text(&self) -> &str {
        self.text.unwrap_or(DEFAULT_ERROR_TEXT)
    }
}

pub trait ProtocolCodec {
    /// The frame at the start of `input`, which is not empty.
    fn read(&mut self, direction: StreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError>;

    /// Until the codec is disturbed, this must put out `bytes` as they are.
    fn write(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    );

    fn discard(&mut self, _: StreamDirection, _: &ProtocolFrame, _bytes: &[u8], _: &mut CodecOutputBuffers) {}

    /// Called for each frame of a message that is to become an error. A request is answered here, or else replaced by
    /// a harmless stand-in, whose reply then comes here too.
    fn inject_error(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    );

    /// Writes a message that nobody asked for, ahead of the one that `frame` begins.
    fn inject_bogus(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    );

    /// From now on, frames may be left out or written in another order.
    fn enable_rewriting(&mut self) {}

    /// Up to what size this message can be written a second time.
    fn max_duplicate_size(&self, _: &RequestReplyExchange) -> usize {
        MAX_BUFFERED_BYTES
    }

    /// Whether a server may hang up after a reply, and never read the request that it has been sent behind it.
    fn may_leave_requests_unread(&self) -> bool {
        false
    }

    /// Whether it has told the client, in the server's name, that the connection ends.
    fn has_closed_connection(&self) -> bool {
        false
    }
}
