//! The interceptor, which splits one connection's bytes into messages and injects the rules' faults into them.
//!
//! Each frame is parsed and matched against the rules here. It may then wait in the [`delay`] queues, or be overtaken
//! in the [`reorder`] buffer. Finally the [`injector`] applies its fault and writes it.

mod delay;
mod injector;
mod reorder;
#[cfg(test)]
mod tests;

use crate::codecs::{self, CodecOutputBuffers, FrameParseError, MAX_BUFFERED_BYTES, ProtocolCodec};
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{InFlightFrame, PlannedMessageFault, ProtocolFrame};
use crate::protocol::ProxyProtocol;
use crate::rules::{MessageFaultAction, MessageFaultRule};
use crate::stats::ProxyTrafficStats;
use delay::{FrameDelay, ProxyFrameDelayQueues};
use injector::MessageFaultInjector;
use reorder::MessageReorderSlot;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// If a connection's first bytes stay an incomplete message for this long, they are taken for another protocol and
/// forwarded unparsed.
const PROTOCOL_DETECTION_TIMEOUT: Duration = Duration::from_secs(1);
/// How long an error waits for the end of the reply that it replaces. A reply that takes longer may be endless, and
/// would hold up every later one.
const REPLACED_REPLY_TIMEOUT: Duration = Duration::from_millis(200);
/// The most bytes that are buffered for an incomplete frame: the largest frame, with room for its header.
const MAX_PARTIAL_FRAME_BYTES: usize = MAX_BUFFERED_BYTES + 64;

/// What an interceptor needs from its proxy during one call: the time, the rules, the counters and the output buffers.
pub struct InterceptorContext<'a> {
    pub now: Instant,
    pub rules: &'a [Rc<MessageFaultRule>],
    pub traffic: &'a mut ProxyTrafficStats,
    pub output: &'a mut CodecOutputBuffers,
}

/// The interceptor's parsing state and held frames for one direction of a connection.
#[derive(Default)]
struct InterceptorDirectionState {
    /// The bytes of a frame that has not arrived in full.
    partial_frame: Vec<u8>,
    /// Whether at least one frame has been parsed.
    has_parsed: bool,
    /// Whether parsing has failed, after which all bytes are forwarded as they are.
    is_unparsed: bool,
    detection_deadline: Option<Instant>,
    has_ended: bool,
    delay_queues: ProxyFrameDelayQueues,
    reorder_buffer: MessageReorderSlot,
}

/// Parses one connection's traffic into messages, and injects the faults of the rules that select them.
pub struct MessageInterceptor {
    protocol: ProxyProtocol,
    peer: IpAddr,
    codec: Option<Box<dyn ProtocolCodec>>,
    directions: PerDirection<InterceptorDirectionState>,
    /// When to stop waiting for the end of a reply that an error replaces.
    replaced_reply_deadline: Option<Instant>,
    /// Whether a rule or an injected reply requires the connection to be closed.
    pub must_close: bool,
}

impl MessageInterceptor {
    pub fn new(protocol: ProxyProtocol, peer: IpAddr) -> Self {
        Self {
            protocol,
            peer: peer.to_canonical(),
            codec: None,
            directions: PerDirection::default(),
            replaced_reply_deadline: None,
            must_close: false,
        }
    }

    /// Processes bytes that were read in this direction. An incomplete frame is kept for the next call.
    pub fn feed(&mut self, direction: ProxyStreamDirection, bytes: &[u8], context: &mut InterceptorContext) {
        let mut unread = std::mem::take(&mut self.directions[direction].partial_frame);
        if unread.is_empty() {
            unread = bytes[self.read_frames(direction, bytes, context)..].into();
        } else {
            unread.extend(bytes);
            let used = self.read_frames(direction, &unread, context);
            unread = if used == 0 { unread } else { unread[used..].into() };
        }
        let side = &mut self.directions[direction];
        side.detection_deadline =
            (!side.has_parsed && !unread.is_empty()).then(|| context.now + PROTOCOL_DETECTION_TIMEOUT);
        side.partial_frame = unread;
    }

    /// Records that the sender has finished, and forwards any incomplete frame as it is.
    pub fn end(&mut self, direction: ProxyStreamDirection, context: &mut InterceptorContext) {
        self.directions[direction].has_ended = true;
        self.flush_partial_frame(direction, context);
        self.advance(context);
    }

    /// Forwards the frames whose wait is over.
    pub fn advance(&mut self, context: &mut InterceptorContext) {
        for direction in ProxyStreamDirection::BOTH {
            if self.directions[direction].detection_deadline.take_if(|time| *time <= context.now).is_some() {
                self.flush_partial_frame(direction, context);
            }
            for in_flight in self.directions[direction].delay_queues.take_due(context.now) {
                self.deliver(direction, in_flight, context);
            }
            let side = &mut self.directions[direction];
            let is_over = side.has_ended && side.delay_queues.buffered_bytes() == 0;
            let mut injector =
                MessageFaultInjector::new(direction, &mut self.codec, context.output, &mut self.must_close);
            side.reorder_buffer.advance(context.now, is_over, &mut injector);
        }
        self.limit_replaced_reply(context);
    }

    /// Gives up on a reply that an error replaces, once it has taken too long or the server has closed its connection.
    fn limit_replaced_reply(&mut self, context: &mut InterceptorContext) {
        let direction = ProxyStreamDirection::Out;
        let is_holding = !self.must_close && self.codec.as_ref().is_some_and(|codec| codec.is_holding_error());
        let deadline = self.replaced_reply_deadline.take().unwrap_or(context.now + REPLACED_REPLY_TIMEOUT);
        if is_holding && (deadline <= context.now || self.directions[direction].has_ended) {
            MessageFaultInjector::new(direction, &mut self.codec, context.output, &mut self.must_close)
                .abandon_replaced_reply();
        } else if is_holding {
            self.replaced_reply_deadline = Some(deadline);
        }
    }

    /// Returns when [`Self::advance`] next has work to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.directions
            .0
            .iter()
            .flat_map(|side| [side.detection_deadline, side.delay_queues.next_due(), side.reorder_buffer.next_due()])
            .chain([self.replaced_reply_deadline])
            .flatten()
            .min()
    }

    /// Returns the number of bytes that are being delayed in this direction.
    pub fn backlog(&self, direction: ProxyStreamDirection) -> usize {
        self.directions[direction].delay_queues.buffered_bytes()
    }

    /// Returns whether no frames are delayed or held for reordering in this direction.
    pub fn is_drained(&self, direction: ProxyStreamDirection) -> bool {
        self.backlog(direction) == 0 && self.directions[direction].reorder_buffer.is_empty()
    }

    fn flush_partial_frame(&mut self, direction: ProxyStreamDirection, context: &mut InterceptorContext) {
        let unread = std::mem::take(&mut self.directions[direction].partial_frame);
        if !unread.is_empty() {
            self.forward_unparsed(direction, &unread, context);
        }
    }

    /// Processes the complete frames at the start of `input`, and returns the number of bytes consumed.
    fn read_frames(
        &mut self,
        direction: ProxyStreamDirection,
        input: &[u8],
        context: &mut InterceptorContext,
    ) -> usize {
        let mut rest = input;
        while !rest.is_empty() {
            match self.read_frame(direction, rest) {
                Ok(frame) => {
                    let bytes;
                    (bytes, rest) = rest.split_at(frame.length);
                    self.directions[direction].has_parsed = true;
                    self.process_frame(direction, InFlightFrame { frame, bytes: bytes.into(), is_raw: false }, context);
                }
                Err(FrameParseError::Incomplete) if rest.len() <= MAX_PARTIAL_FRAME_BYTES => break,
                Err(_) => self.forward_unparsed(direction, std::mem::take(&mut rest), context),
            }
        }
        input.len() - rest.len()
    }

    fn read_frame(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        if self.directions[direction].is_unparsed {
            return Err(FrameParseError::Unparsable);
        } else if self.codec.is_none() {
            self.codec = codecs::detect_codec(self.protocol, direction, input);
        }
        self.codec.as_mut().ok_or(FrameParseError::Incomplete)?.read(direction, input)
    }

    fn forward_unparsed(&mut self, direction: ProxyStreamDirection, bytes: &[u8], context: &mut InterceptorContext) {
        context.traffic.unparsed_connections += u64::from(self.directions.0.iter().all(|side| !side.is_unparsed));
        context.traffic.unparsed_bytes += bytes.len() as u64;
        self.directions[direction].is_unparsed = true;
        self.process_frame(
            direction,
            InFlightFrame { frame: ProtocolFrame::control(bytes.len()), bytes: bytes.into(), is_raw: true },
            context,
        );
    }

    fn process_frame(
        &mut self,
        direction: ProxyStreamDirection,
        in_flight: InFlightFrame,
        context: &mut InterceptorContext,
    ) {
        let delay = self.match_rules(direction, &in_flight.frame, context);
        if let Some(in_flight) = self.directions[direction].delay_queues.enqueue_if_delayed(in_flight, delay) {
            self.deliver(direction, in_flight, context);
        }
    }

    /// Matches a message against the rules at its first frame, and plans the fault of the first rule that selects it.
    /// Returns the delay that this rule imposes, if any.
    fn match_rules(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        context: &mut InterceptorContext,
    ) -> Option<FrameDelay> {
        let exchange = frame.exchange.as_ref().filter(|exchange| frame.is_first && !exchange.is_synthetic)?;
        let mut plan = exchange.plans.for_direction(direction);
        // The reply to a placeholder answers nothing that the client sent, so rules do not see it.
        if plan.as_ref().is_some_and(PlannedMessageFault::is_for_placeholder) {
            return None;
        }
        context.traffic.messages += 1;
        // Every rule sees every message, so that one rule's `nth` does not depend on the others. The hits of all but
        // the first are dropped, and count as misses.
        let hits =
            context.rules.iter().filter_map(|rule| rule.try_select(direction, self.peer, &exchange.match_fields));
        let hit = hits.reduce(|first, _| first).filter(|_| plan.is_none())?;
        let rule = hit.rule.clone();
        let is_impossible = match rule.spec.action {
            MessageFaultAction::Error | MessageFaultAction::LoseReply => exchange.is_one_way,
            MessageFaultAction::Duplicate | MessageFaultAction::Bogus | MessageFaultAction::Reorder => {
                exchange.is_batched && direction == ProxyStreamDirection::In
            }
            _ => false,
        };
        if is_impossible {
            return None;
        }
        self.codec.as_mut()?.enable_rewriting();
        *plan = PlannedMessageFault::for_hit(hit);
        let delay = rule.spec.delay.filter(|_| rule.spec.action != MessageFaultAction::Reorder)?;
        Some(FrameDelay { until: context.now + delay, rule })
    }

    fn deliver(&mut self, direction: ProxyStreamDirection, in_flight: InFlightFrame, context: &mut InterceptorContext) {
        let mut injector = MessageFaultInjector::new(direction, &mut self.codec, context.output, &mut self.must_close);
        self.directions[direction].reorder_buffer.push(in_flight, context.now, &mut injector);
    }
}
