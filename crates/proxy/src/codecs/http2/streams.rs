//! The open streams. A server must see their numbers rise, so a request that is late or made up gets a new one.

use crate::codecs::Exchange;
use crate::way::{Way, Ways};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Marks the lane of a stream that the client does not know. The other bits are the server's number for it.
pub const UNKNOWN: u32 = 1 << 31;

pub struct Stream {
    /// The client's number for it.
    pub lane: u32,
    pub exchange: Rc<Exchange>,
    pub has_reply_begun: bool,
    has_ended: Ways<bool>,
}

#[derive(Default)]
pub struct Streams {
    /// By the server's number.
    open: FxHashMap<u32, Stream>,
    numbers: FxHashMap<u32, u32>,
    /// The server's number for the newest.
    pub latest: u32,
}

impl Streams {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn open(&mut self, lane: u32, exchange: Rc<Exchange>) {
        self.latest = lane.max((self.latest + 1) | 1) & !UNKNOWN;
        let lane = if exchange.is_ghost { self.latest | UNKNOWN } else { lane };
        self.numbers.insert(lane, self.latest);
        self.open.insert(self.latest, Stream { lane, exchange, has_reply_begun: false, has_ended: Ways::default() });
    }

    pub fn get(&mut self, number: u32) -> Option<&mut Stream> {
        self.open.get_mut(&number)
    }

    pub fn number_of(&self, lane: u32) -> Option<u32> {
        self.numbers.get(&lane).copied()
    }

    pub fn end(&mut self, number: u32, way: Way) {
        if let Some(stream) = self.get(number) {
            stream.has_ended[way] = true;
            if stream.has_ended[way.back()] {
                self.close(number);
            }
        }
    }

    pub fn close(&mut self, number: u32) {
        self.open.remove(&number).map(|stream| self.numbers.remove(&stream.lane));
    }
}
