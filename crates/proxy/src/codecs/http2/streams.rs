//! The open streams. A server must see their numbers rise, so a request that is late or made up gets a new one.

use crate::codecs::RequestReplyExchange;
use crate::direction::{PerDirection, StreamDirection};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Marks the lane of a stream that the client does not know. The other bits are the server's number for it.
pub const UNKNOWN_TO_CLIENT: u32 = 1 << 31;

pub struct Http2Stream {
    /// The client's number for it.
    pub lane: u32,
    pub exchange: Rc<RequestReplyExchange>,
    pub has_reply_begun: bool,
    has_ended: PerDirection<bool>,
}

#[derive(Default)]
pub struct Http2StreamTable {
    /// By the server's number.
    open: FxHashMap<u32, Http2Stream>,
    server_ids: FxHashMap<u32, u32>,
    /// The server's number for the newest.
    pub latest_id: u32,
}

impl Http2StreamTable {
    pub fn count(&self) -> usize {
        self.open.len()
    }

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

    pub fn half_close(&mut self, number: u32, direction: StreamDirection) {
        if let Some(stream) = self.get(number) {
            stream.has_ended[direction] = true;
            if stream.has_ended[direction.opposite()] {
                self.close(number);
            }
        }
    }

    pub fn close(&mut self, number: u32) {
        self.open.remove(&number).map(|stream| self.server_ids.remove(&stream.lane));
    }
}
