//! The events that make up a byte stream, and the queue in which they wait.

use bytes::Bytes;
use std::collections::VecDeque;
use std::time::Instant;

/// One item of a byte stream as it passes through the toxics: a piece of data, or the way the stream ends.
#[derive(Clone, Debug, PartialEq)]
pub enum ToxicStreamEvent {
    Data(Bytes),
    /// The sender has shut down its side, and may still be reading.
    Eof,
    /// Both sockets must be closed gracefully.
    Close,
    /// Both sockets must be closed with a TCP reset.
    Reset,
}

/// A queue of stream events, each with its time of arrival, that tracks how much memory it holds.
#[derive(Default)]
pub struct StreamEventQueue {
    items: VecDeque<(ToxicStreamEvent, Instant)>,
    buffered_bytes: usize,
}

impl ToxicStreamEvent {
    fn memory_size(&self) -> usize {
        size_of::<(Self, Instant)>() + if let Self::Data(bytes) = self { bytes.len() } else { 0 }
    }
}

impl StreamEventQueue {
    pub fn push(&mut self, item: ToxicStreamEvent, time: Instant) {
        self.buffered_bytes += item.memory_size();
        self.items.push_back((item, time));
    }

    pub fn front(&self) -> Option<&(ToxicStreamEvent, Instant)> {
        self.items.front()
    }

    /// Removes the first event. If that is more than `max` bytes of data, only the first `max` are removed.
    pub fn take(&mut self, max: usize) -> Option<(ToxicStreamEvent, Instant)> {
        if let (ToxicStreamEvent::Data(bytes), time) = self.items.front_mut()?
            && bytes.len() > max
        {
            self.buffered_bytes -= max;
            return Some((ToxicStreamEvent::Data(bytes.split_to(max)), *time));
        }
        let first = self.items.pop_front().inspect(|(item, _)| self.buffered_bytes -= item.memory_size());
        if self.items.is_empty() {
            self.items.shrink_to(4);
        }
        first
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn append(&mut self, other: &mut Self) {
        self.buffered_bytes += std::mem::take(&mut other.buffered_bytes);
        self.items.append(&mut other.items);
    }
}
