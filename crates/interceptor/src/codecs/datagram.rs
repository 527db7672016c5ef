//! The codec for UDP, where each datagram is one message. Inside the proxy each datagram has a length prefix, so that
//! datagrams can be handled as a byte stream.

use super::codec::{CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, ProtocolCodec};
use crate::direction::ProxyStreamDirection;
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::new_match_fields;

const LENGTH_PREFIX_LEN: usize = 2;

/// The codec that treats each UDP datagram as one message.
#[derive(Default)]
pub struct DatagramCodec {
    /// The number of the latest datagram. Each datagram gets its own lane, so that delaying one does not delay the
    /// others.
    count: u32,
}

/// Returns the datagram with its length prefix in front.
pub fn wrap_datagram(datagram: &[u8]) -> Vec<u8> {
    [&(datagram.len() as u16).to_be_bytes(), datagram].concat()
}

/// Splits a stream of length-prefixed datagrams, and yields them without their prefixes.
pub fn split_datagrams(mut stream: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = stream.split_first_chunk::<LENGTH_PREFIX_LEN>()?;
        let datagram;
        (datagram, stream) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        Some(datagram)
    })
}

impl ProtocolCodec for DatagramCodec {
    fn read(&mut self, _: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let datagram = split_datagrams(input).next().ok_or(FrameParseError::Incomplete)?;
        let length = LENGTH_PREFIX_LEN + datagram.len();
        self.count = self.count.checked_add(1).unwrap_or(1);
        let frame = ProtocolFrame::whole_message(length, RequestReplyExchange::new(new_match_fields(datagram, b""), 0));
        Ok(ProtocolFrame { lane: self.count, payload: LENGTH_PREFIX_LEN..length, ..frame })
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        output[direction].extend(bytes);
    }

    /// Does nothing, since validation refuses `error` rules for UDP.
    fn inject_error(
        &mut self,
        _: ProxyStreamDirection,
        _: &ProtocolFrame,
        _: &[u8],
        _: InjectedErrorReply,
        _: &mut CodecOutputBuffers,
    ) {
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        _: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        output[direction].extend(wrap_datagram(text.unwrap_or(DEFAULT_ERROR_TEXT).as_bytes()));
    }
}
