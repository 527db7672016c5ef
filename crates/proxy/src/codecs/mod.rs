//! The protocol codecs. A codec parses the bytes of one connection into frames, and is later told to write each frame,
//! to discard it, or to replace it with an error.
//!
//! Frames may be delayed or reordered in between, so a codec learns which reply to expect when it *writes* a request,
//! not when it reads one.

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

/// The most bytes that are buffered for one frame, or for a message that is to be duplicated or reordered.
pub const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// The most requests on one connection that can await their replies. Beyond it, the connection is no longer parsed.
const MAX_PENDING_REQUESTS: usize = 1 << 18;
const DEFAULT_ERROR_TEXT: &str = "injected by faultload";

/// An application protocol that the proxy can parse into messages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    /// HTTP/1.1, or HTTP/2 including gRPC. The first bytes of each connection tell which.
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

    /// Returns the names of the request fields that a rule can match, in the order in which codecs supply their values.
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

    /// Checks that a rule's `code` is an error code of this protocol.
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

/// The values in a request that rules match against, such as an HTTP method and path.
pub type RuleMatchFields = [Bytes; 2];

fn new_match_fields(first: &[u8], second: &[u8]) -> RuleMatchFields {
    [first, second].map(Bytes::copy_from_slice)
}

/// The state that a request and its reply share, including the faults that are planned for them.
#[derive(Default)]
pub struct RequestReplyExchange {
    pub match_fields: RuleMatchFields,
    /// Whether the request gets no reply.
    pub is_one_way: bool,
    /// Whether the proxy made the request up, in which case the client must not see the reply.
    pub is_synthetic: bool,
    /// Whether the request's result is part of a later reply and is identified only by its position there, as in a
    /// Redis transaction.
    pub is_batched: bool,
    /// A value whose meaning is private to the codec.
    pub codec_flags: u32,
    pub plans: ExchangeFaultPlans,
}

impl RequestReplyExchange {
    fn new(match_fields: RuleMatchFields, codec_flags: u32) -> Rc<Self> {
        Rc::new(Self { match_fields, codec_flags, ..Default::default() })
    }

    /// Creates the exchange for a duplicate of this request.
    pub fn synthetic_copy(&self) -> Rc<Self> {
        Rc::new(Self {
            is_synthetic: true,
            is_one_way: self.is_one_way,
            codec_flags: self.codec_flags,
            ..Default::default()
        })
    }

    /// Creates the exchange for a request that the proxy makes up.
    fn synthetic() -> Rc<Self> {
        Self::default().synthetic_copy()
    }
}

/// A run of bytes that a codec has parsed: a whole message, a part of one, or control traffic that no rule affects.
#[derive(Clone, Default)]
pub struct ProtocolFrame {
    pub length: usize,
    /// The exchange that the frame's message belongs to, or `None` for control traffic.
    pub exchange: Option<Rc<RequestReplyExchange>>,
    /// Whether the frame begins its message.
    pub is_first: bool,
    /// Whether the frame ends its message.
    pub is_last: bool,
    /// The frame's ordering domain: a delayed frame holds up only the later frames of its own lane. Protocols that pair
    /// replies with requests by order use lane 0 for everything.
    pub lane: u32,
    /// The bytes that can be corrupted without breaking the framing. The range may continue into the following frames.
    pub payload: Range<usize>,
    /// An encoding of the frame that does not depend on earlier frames, as an HPACK header block otherwise does.
    pub stateless_encoding: Option<Vec<u8>>,
}

impl ProtocolFrame {
    /// Creates a frame of control traffic, which belongs to no message.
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

/// The reason why a codec could not parse a frame.
pub enum FrameParseError {
    /// More bytes are needed.
    Incomplete,
    /// The bytes do not follow the protocol. They and all later bytes in this direction are forwarded unparsed.
    Unparsable,
}

fn ensure_parsable(condition: bool) -> Result<(), FrameParseError> {
    if condition { Ok(()) } else { Err(FrameParseError::Unparsable) }
}

/// The bytes that a codec has written for each direction of its connection.
pub type CodecOutputBuffers = PerDirection<Vec<u8>>;

/// The code and text of an error reply to inject. Each protocol has defaults for both.
#[derive(Clone, Copy)]
pub struct InjectedErrorReply<'a> {
    pub code: Option<&'a str>,
    pub text: Option<&'a str>,
    /// Whether the server has executed the request, so that the error replaces a real reply.
    pub has_server_acted: bool,
}

impl InjectedErrorReply<'_> {
    fn text(&self) -> &str {
        self.text.unwrap_or(DEFAULT_ERROR_TEXT)
    }
}

/// A parser and writer for one protocol on one connection. It does no I/O.
pub trait ProtocolCodec {
    /// Parses the frame at the start of `input`, which is not empty.
    fn read(&mut self, direction: StreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError>;

    /// Forwards a frame. Until [`Self::enable_rewriting`] is called, this must write `bytes` unchanged.
    fn write(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    );

    /// Notes that a frame will not be forwarded.
    fn discard(&mut self, _: StreamDirection, _: &ProtocolFrame, _bytes: &[u8], _: &mut CodecOutputBuffers) {}

    /// Handles one frame of a message that is to be turned into an error. A request is either answered here, or
    /// replaced by a harmless placeholder whose reply is then passed here too.
    fn inject_error(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    );

    /// Writes a made-up message ahead of the message that `frame` begins.
    fn inject_bogus(
        &mut self,
        direction: StreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    );

    /// Tells the codec that from this point frames may be dropped, added or reordered.
    fn enable_rewriting(&mut self) {}

    /// Returns the largest size at which this exchange's message can be duplicated.
    fn max_duplicate_size(&self, _: &RequestReplyExchange) -> usize {
        MAX_BUFFERED_BYTES
    }

    /// Returns whether a server may close the connection after a reply, without reading a request that was pipelined
    /// behind it.
    fn may_leave_requests_unread(&self) -> bool {
        false
    }

    /// Returns whether an injected reply has told the client that the connection is closing.
    fn has_closed_connection(&self) -> bool {
        false
    }
}
