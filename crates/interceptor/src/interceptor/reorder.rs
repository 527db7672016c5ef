//! The reordering of messages: one message is held back until the next has overtaken it.

use super::injector::MessageFaultInjector;
use crate::codecs::MAX_BUFFERED_BYTES;
use crate::direction::ProxyStreamDirection;
use crate::message::{InFlightFrame, PlannedMessageFault, RequestReplyExchange};
use crate::rules::PendingRuleHit;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long a message waits to be overtaken, unless its rule gives a `delay`.
const DEFAULT_REORDER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the reply to an overtaking request waits for the reply to the request that it overtook.
const REPLY_REORDER_TIMEOUT: Duration = Duration::from_secs(30);

/// A message that is held back so that the next one can overtake it.
struct MessageHeldForReorder {
    exchange: Rc<RequestReplyExchange>,
    /// The rule's hit, or `None` for a reply that is held only to restore the order that the client expects.
    hit: Option<PendingRuleHit>,
    lane: u32,
    frames: Vec<InFlightFrame<'static>>,
    buffered_bytes: usize,
    deadline: Instant,
    /// The message that has begun to overtake this one.
    overtaker: Option<Rc<RequestReplyExchange>>,
}

impl MessageHeldForReorder {
    /// Returns whether releasing the message would put it in the middle of its overtaker, with which it shares lane 0.
    fn is_blocked(&self) -> bool {
        self.overtaker.is_some() && self.lane == 0
    }
}

/// A slot that holds at most one message while it waits to be overtaken.
#[derive(Default)]
pub struct MessageReorderSlot(Option<Box<MessageHeldForReorder>>);

impl MessageReorderSlot {
    /// Holds a frame back if its message is to be overtaken, and otherwise passes it to the injector. The held message
    /// is released after the last frame of its overtaker.
    pub fn push(&mut self, in_flight: InFlightFrame, now: Instant, injector: &mut MessageFaultInjector) {
        let frame = &in_flight.frame;
        let exchange = frame.exchange.clone();
        if exchange.as_ref().is_some_and(|exchange| exchange.is_batched)
            && injector.direction == ProxyStreamDirection::In
        {
            // If the held request were released later, it would become part of the batch.
            self.release(injector);
        }
        let is_same_exchange =
            |other: &Rc<RequestReplyExchange>| exchange.as_ref().is_some_and(|exchange| Rc::ptr_eq(exchange, other));
        let reorder = exchange
            .as_ref()
            .filter(|_| frame.is_first)
            .and_then(|exchange| exchange.plans.take_reorder(injector.direction));
        let (waiting, incoming_hit) = match (&mut self.0, reorder, &exchange) {
            (Some(waiting), reorder, _) => (waiting, reorder.flatten()),
            (empty, Some(hit), Some(exchange)) => {
                let timeout = hit
                    .as_ref()
                    .map_or(REPLY_REORDER_TIMEOUT, |hit| hit.rule.spec.delay.unwrap_or(DEFAULT_REORDER_TIMEOUT));
                let waiting = MessageHeldForReorder {
                    exchange: exchange.clone(),
                    hit,
                    lane: frame.lane,
                    frames: Vec::new(),
                    buffered_bytes: 0,
                    deadline: now + timeout,
                    overtaker: None,
                };
                (empty.insert(Box::new(waiting)), None)
            }
            _ => return injector.inject(in_flight),
        };
        if is_same_exchange(&waiting.exchange)
            || (exchange.is_none() && frame.lane == waiting.lane && !waiting.is_blocked())
        {
            waiting.buffered_bytes += in_flight.memory_size();
            waiting.frames.push(in_flight.into_owned());
            if waiting.buffered_bytes > MAX_BUFFERED_BYTES {
                self.release(injector);
            }
            return;
        }
        let can_overtake = |exchange: &Rc<RequestReplyExchange>| {
            !exchange.is_synthetic && (waiting.hit.is_none() || exchange.plans.will_be_delivered(injector.direction))
        };
        if frame.is_first && waiting.overtaker.is_none() {
            waiting.overtaker = exchange.clone().filter(can_overtake);
            if let Some(overtaker) = &waiting.overtaker {
                // Both messages have changed places, so both count as hits.
                if let Some(hit) = &mut waiting.hit {
                    hit.mark_applied();
                }
                if let Some(mut hit) = incoming_hit {
                    hit.mark_applied();
                }
                // Where replies are paired by order, the client must get them in the order of its own requests.
                if injector.direction == ProxyStreamDirection::In && waiting.lane == 0 && !waiting.exchange.is_one_way {
                    overtaker
                        .plans
                        .for_direction(ProxyStreamDirection::Out)
                        .get_or_insert(PlannedMessageFault::Reorder(None));
                }
            }
        }
        let has_passed = frame.is_last && waiting.overtaker.as_ref().is_some_and(is_same_exchange);
        injector.inject(in_flight);
        if has_passed {
            self.release(injector);
        }
    }

    /// Releases the held message if its time is up, its rule was removed, or the stream has ended (`is_over`).
    pub fn advance(&mut self, now: Instant, is_over: bool, injector: &mut MessageFaultInjector) {
        let Some(waiting) = &self.0 else { return };
        let is_removed = waiting.hit.as_ref().is_some_and(|hit| hit.rule.is_removed.get());
        if is_over || (!waiting.is_blocked() && (is_removed || waiting.deadline <= now)) {
            self.release(injector);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.as_ref().filter(|waiting| !waiting.is_blocked()).map(|waiting| waiting.deadline)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn release(&mut self, injector: &mut MessageFaultInjector) {
        if let Some(waiting) = self.0.take() {
            for in_flight in waiting.frames {
                injector.inject(in_flight);
            }
        }
    }
}
