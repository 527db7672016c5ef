//! The open streams of an HTTP/2 connection. A server requires rising stream IDs, so a delayed or made-up request gets
//! a new ID on the server's side.

use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::RequestReplyExchange;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The bit that marks the lane of a stream which the client does not know. The other bits are the server's ID for the
/// stream.
pub const UNKNOWN_TO_CLIENT: u32 = 1 << 31;

/// One open HTTP/2 stream, which carries a request and its reply.
pub struct Http2Stream {
    /// The stream's ID on the client's side, which is also its lane.
    pub lane: u32,
    pub exchange: Rc<RequestReplyExchange>,
    pub has_reply_begun: bool,
    has_ended: PerDirection<bool>,
}

/// The open HTTP/2 streams, with the mapping between the client's and the server's stream IDs.
#[derive(Default)]
pub struct Http2StreamTable {
    /// The open streams, by the server's stream ID.
    open: FxHashMap<u32, Http2Stream>,
    /// The server's stream ID for each lane.
    server_ids: FxHashMap<u32, u32>,
    /// The server's ID for the newest stream.
    pub latest_id: u32,
}

impl Http2StreamTable {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Opens a stream to the server. It keeps the client's ID if that is still higher than all before it.
    pub fn open(&mut self, lane: u32, exchange: Rc<RequestReplyExchange>) {
        self.latest_id = lane.max((self.latest_id + 1) | 1) & !UNKNOWN_TO_CLIENT;
        let lane = if exchange.is_synthetic { self.latest_id | UNKNOWN_TO_CLIENT } else { lane };
        self.server_ids.insert(lane, self.latest_id);
        self.open.insert(
            self.latest_id,
            Http2Stream { lane, exchange, has_reply_begun: false, has_ended: PerDirection::default() },
        );
    }

    pub fn get(&mut self, number: u32) -> Option<&mut Http2Stream> {
        self.open.get_mut(&number)
    }

    pub fn server_id(&self, lane: u32) -> Option<u32> {
        self.server_ids.get(&lane).copied()
    }

    /// Records that one direction of a stream has ended, and closes the stream if both have.
    pub fn half_close(&mut self, number: u32, direction: ProxyStreamDirection) {
        if let Some(stream) = self.get(number) {
            stream.has_ended[direction] = true;
            if stream.has_ended[direction.opposite()] {
                self.close(number);
            }
        }
    }

    pub fn close(&mut self, number: u32) {
        if let Some(stream) = self.open.remove(&number) {
            self.server_ids.remove(&stream.lane);
        }
    }
}
