//! The trait that every codec implements, and the limits that they share.

use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};

/// The most bytes that are buffered for one frame, or for a message that is to be duplicated or reordered.
pub const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// The most requests on one connection that can await their replies. Beyond it, the connection is no longer parsed.
pub const MAX_PENDING_REQUESTS: usize = 1 << 18;
pub const DEFAULT_ERROR_TEXT: &str = "injected by faultload";

/// The reason why a codec could not parse a frame.
pub enum FrameParseError {
    /// More bytes are needed.
    Incomplete,
    /// The bytes do not follow the protocol. They and all later bytes in this direction are forwarded unparsed.
    Unparsable,
}

pub fn ensure_parsable(condition: bool) -> Result<(), FrameParseError> {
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
    pub fn text(&self) -> &str {
        self.text.unwrap_or(DEFAULT_ERROR_TEXT)
    }
}

/// A parser and writer for one protocol on one connection. It does no I/O.
pub trait ProtocolCodec {
    /// Parses the frame at the start of `input`, which is not empty.
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError>;

    /// Forwards a frame. Until [`Self::enable_rewriting`] is called, this must write `bytes` unchanged.
    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    );

    /// Notes that a frame will not be forwarded.
    fn discard(&mut self, _: ProxyStreamDirection, _: &ProtocolFrame, _bytes: &[u8], _: &mut CodecOutputBuffers) {}

    /// Handles one frame of a message that is to be turned into an error. A request is either answered here, or
    /// replaced by a harmless placeholder whose reply is then passed here too.
    fn inject_error(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    );

    /// Writes a made-up message ahead of the message that `frame` begins.
    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    );

    /// Tells the codec that from this point frames may be dropped, added or reordered.
    fn enable_rewriting(&mut self) {}

    /// Returns the largest size at which this exchange's message can be duplicated.
    fn max_duplicate_size(&self, _: ProxyStreamDirection, _: &RequestReplyExchange) -> usize {
        MAX_BUFFERED_BYTES
    }

    /// Returns whether a server may close the connection after a reply, without reading a request that was pipelined
    /// behind it.
    fn may_leave_requests_unread(&self) -> bool {
        false
    }

    /// Returns whether an injected error is held back until the reply that it replaces has ended.
    fn is_holding_error(&self) -> bool {
        false
    }

    /// Stops waiting for the end of a replaced reply. It sends the held error, and closes the connection.
    fn abandon_replaced_reply(&mut self, _: &mut CodecOutputBuffers) {}

    /// Returns whether an injected reply has told the client that the connection is closing.
    fn has_closed_connection(&self) -> bool {
        false
    }
}
