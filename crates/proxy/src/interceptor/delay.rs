//! The queues that hold delayed frames, and the frames that have to wait behind them.

use super::InFlightFrame;
use crate::rules::MessageFaultRule;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

/// Until when, and for which rule.
type FrameDelay = Option<(Instant, Rc<MessageFaultRule>)>;

/// The delayed frames of one direction of a connection, in a queue for each lane so that each lane keeps its order.
#[derive(Default)]
pub struct FrameDelayQueues {
    queues: BTreeMap<u32, VecDeque<(InFlightFrame<'static>, FrameDelay)>>,
    buffered_bytes: usize,
}

impl FrameDelayQueues {
    /// Queues a frame that has a delay, or whose lane has frames waiting. Any other frame is returned, to be sent at
    /// once.
    pub fn enqueue_if_delayed<'a>(
        &mut self,
        in_flight: InFlightFrame<'a>,
        wait: FrameDelay,
    ) -> Option<InFlightFrame<'a>> {
        if wait.is_none() && !self.queues.contains_key(&in_flight.frame.lane) {
            return Some(in_flight);
        }
        self.buffered_bytes += in_flight.memory_size();
        self.queues.entry(in_flight.frame.lane).or_default().push_back((in_flight.into_owned(), wait));
        None
    }

    /// Removes and returns the frames that no longer have to wait.
    pub fn take_due(&mut self, now: Instant) -> Vec<InFlightFrame<'static>> {
        let is_due = |wait: &FrameDelay| wait.as_ref().is_none_or(|(due, rule)| *due <= now || rule.is_removed.get());
        let mut frames = Vec::new();
        self.queues.retain(|_, queue| {
            frames.extend(std::iter::from_fn(|| Some(queue.pop_front_if(|(_, wait)| is_due(wait))?.0)));
            !queue.is_empty()
        });
        self.buffered_bytes -= frames.iter().map(InFlightFrame::memory_size).sum::<usize>();
        frames
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queues.values().filter_map(|queue| Some(queue.front()?.1.as_ref()?.0)).min()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }
}
