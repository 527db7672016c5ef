//! The queues that hold delayed frames, and the frames that have to wait behind them.

use crate::message::InFlightFrame;
use crate::rules::MessageFaultRule;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

/// A delay that a rule has imposed on a frame. It ends early if the rule is removed.
pub struct FrameDelay {
    pub until: Instant,
    pub rule: Rc<MessageFaultRule>,
}

impl FrameDelay {
    fn is_over(&self, now: Instant) -> bool {
        self.until <= now || self.rule.is_removed.get()
    }
}

/// A frame in a delay queue. One without a delay of its own waits only for the frames ahead of it.
struct ProxyDelayQueueEntry {
    in_flight: InFlightFrame<'static>,
    delay: Option<FrameDelay>,
}

/// The delayed frames of one direction of a connection, in a queue for each lane so that each lane keeps its order.
#[derive(Default)]
pub struct ProxyFrameDelayQueues {
    queues: BTreeMap<u32, VecDeque<ProxyDelayQueueEntry>>,
    buffered_bytes: usize,
}

impl ProxyFrameDelayQueues {
    /// Queues a frame that has a delay, or whose lane has frames waiting. Any other frame is returned, to be sent at
    /// once.
    pub fn enqueue_if_delayed<'a>(
        &mut self,
        in_flight: InFlightFrame<'a>,
        delay: Option<FrameDelay>,
    ) -> Option<InFlightFrame<'a>> {
        if delay.is_none() && !self.queues.contains_key(&in_flight.frame.lane) {
            return Some(in_flight);
        }
        self.buffered_bytes += in_flight.memory_size();
        let queue = self.queues.entry(in_flight.frame.lane).or_default();
        queue.push_back(ProxyDelayQueueEntry { in_flight: in_flight.into_owned(), delay });
        None
    }

    /// Removes and returns the frames that no longer have to wait.
    pub fn take_due(&mut self, now: Instant) -> Vec<InFlightFrame<'static>> {
        let is_due = |queued: &mut ProxyDelayQueueEntry| queued.delay.as_ref().is_none_or(|delay| delay.is_over(now));
        let mut frames = Vec::new();
        self.queues.retain(|_, queue| {
            while let Some(queued) = queue.pop_front_if(is_due) {
                frames.push(queued.in_flight);
            }
            !queue.is_empty()
        });
        self.buffered_bytes -= frames.iter().map(InFlightFrame::memory_size).sum::<usize>();
        frames
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queues.values().filter_map(|queue| Some(queue.front()?.delay.as_ref()?.until)).min()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }
}
