//! The open streams of an HTTP/2 connection. A server requires rising stream IDs, so a delayed or made-up request gets
//! a new ID on the server's side.

use crate::codecs::grpc::FirstMessageLocator;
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
    pub first_reply_message: FirstMessageLocator,
    has_ended: PerDirection<bool>,
    /// The highest of the client's IDs that had been sent to the server before this stream.
    highest_earlier_lane: u32,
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
    /// The highest of the client's IDs that has been sent to the server.
    highest_lane: u32,
    /// Whether any stream has had different IDs on the two sides.
    pub is_renumbered: bool,
}

impl Http2StreamTable {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Opens a stream to the server. It keeps the client's ID if that is still higher than all before it.
    pub fn open(&mut self, lane: u32, exchange: Rc<RequestReplyExchange>) {
        self.latest_id = lane.max((self.latest_id + 1) | 1) & !UNKNOWN_TO_CLIENT;
        let lane = if exchange.is_synthetic { self.latest_id | UNKNOWN_TO_CLIENT } else { lane };
        let highest_earlier_lane = self.highest_lane;
        if !exchange.is_synthetic {
            self.highest_lane = self.highest_lane.max(lane);
        }
        self.is_renumbered |= lane != self.latest_id;
        self.server_ids.insert(lane, self.latest_id);
        self.open.insert(
            self.latest_id,
            Http2Stream {
                lane,
                exchange,
                has_reply_begun: false,
                first_reply_message: FirstMessageLocator::default(),
                has_ended: PerDirection::default(),
                highest_earlier_lane,
            },
        );
    }

    pub fn get(&mut self, number: u32) -> Option<&mut Http2Stream> {
        self.open.get_mut(&number)
    }

    pub fn server_id(&self, lane: u32) -> Option<u32> {
        self.server_ids.get(&lane).copied()
    }

    /// Closes the streams above `last_id`, which the server's `GOAWAY` says that it will not process. Returns the highest
    /// of the client's IDs that the server may have processed, and the lanes of the closed streams.
    pub fn close_above(&mut self, last_id: u32) -> (u32, Vec<u32>) {
        let mut unprocessed: Vec<_> = self.open.extract_if(|&number, _| number > last_id).collect();
        unprocessed.sort_by_key(|(number, _)| *number);
        let last_lane = unprocessed.first().map_or(self.highest_lane, |(_, stream)| stream.highest_earlier_lane);
        let lanes: Vec<_> = unprocessed.iter().map(|(_, stream)| stream.lane).collect();
        for lane in &lanes {
            self.server_ids.remove(lane);
        }
        (last_lane, lanes)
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
