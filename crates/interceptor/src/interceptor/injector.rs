//! The last stage of the interceptor, which applies to each frame the fault that was planned for its message.

use crate::codecs::{CodecOutputBuffers, InjectedErrorReply, ProtocolCodec};
use crate::direction::ProxyStreamDirection;
use crate::message::{InFlightFrame, PlannedMessageFault, ProtocolFrame};
use crate::rules::{MessageFaultAction, MessageFaultRule};

/// The writer that passes one direction's frames to the codec, and applies each message's planned fault on the way.
pub struct MessageFaultInjector<'a> {
    pub direction: ProxyStreamDirection,
    codec: &'a mut Option<Box<dyn ProtocolCodec>>,
    output: &'a mut CodecOutputBuffers,
    must_close: &'a mut bool,
}

fn error_reply_for(rule: &MessageFaultRule) -> InjectedErrorReply<'_> {
    let spec = &rule.spec;
    InjectedErrorReply {
        code: spec.code.as_deref(),
        text: spec.text.as_deref(),
        has_server_acted: spec.direction == ProxyStreamDirection::Out,
    }
}

impl<'a> MessageFaultInjector<'a> {
    pub fn new(
        direction: ProxyStreamDirection,
        codec: &'a mut Option<Box<dyn ProtocolCodec>>,
        output: &'a mut CodecOutputBuffers,
        must_close: &'a mut bool,
    ) -> Self {
        Self { direction, codec, output, must_close }
    }

    /// Writes a frame with its planned fault, unless a rule has already closed the connection.
    pub(super) fn inject(&mut self, in_flight: InFlightFrame) {
        if in_flight.is_raw && self.direction == ProxyStreamDirection::Out {
            self.abandon_replaced_reply();
        }
        if !*self.must_close {
            self.apply_plan(in_flight);
            *self.must_close |= self.codec.as_ref().is_some_and(|codec| codec.has_closed_connection());
        }
    }

    /// Sends an error that waits for the end of the reply that it replaces, if there is one, and closes the connection.
    pub(super) fn abandon_replaced_reply(&mut self) {
        if let Some(codec) = self.codec.as_mut().filter(|codec| !*self.must_close && codec.is_holding_error()) {
            codec.abandon_replaced_reply(self.output);
            *self.must_close = true;
        }
    }

    fn apply_plan(&mut self, InFlightFrame { frame, mut bytes, is_raw }: InFlightFrame) {
        let direction = self.direction;
        let output = &mut *self.output;
        let Some(codec) = self.codec.as_mut().filter(|_| !is_raw) else { return output[direction].extend(&*bytes) };
        let Some(exchange) = &frame.exchange else { return codec.write(direction, &frame, &bytes, output) };
        if exchange.is_synthetic {
            return codec.discard(direction, &frame, &bytes, output);
        }
        let mut plan = exchange.plans.for_direction(direction);
        match &mut *plan {
            Some(PlannedMessageFault::Drop(hit)) => {
                hit.mark_applied();
                // `drop` closes at once, since a stream may have no last frame. `lose-reply` waits for the last frame,
                // so that the server has acted.
                let spec = &hit.rule.spec;
                *self.must_close = spec.close && (frame.is_last || spec.action == MessageFaultAction::Drop);
                return codec.discard(direction, &frame, &bytes, output);
            }
            Some(PlannedMessageFault::InjectError(hit)) => {
                hit.mark_applied();
                if direction == ProxyStreamDirection::In {
                    *exchange.plans.for_direction(ProxyStreamDirection::Out) =
                        Some(PlannedMessageFault::ReplacePlaceholderReply(hit.rule.clone()));
                }
                return codec.inject_error(direction, &frame, &bytes, error_reply_for(&hit.rule), output);
            }
            Some(PlannedMessageFault::ReplacePlaceholderReply(rule)) => {
                return codec.inject_error(direction, &frame, &bytes, error_reply_for(rule), output);
            }
            Some(PlannedMessageFault::Corrupt(hit, before)) if !hit.is_applied() && !frame.payload.is_empty() => {
                let before = before.get_or_insert_with(|| hit.rule.random_offset(frame.payload.len()));
                // Flipping the lowest bit keeps text as text and digits as digits.
                let in_frame = frame.payload.start..frame.length - frame.padding;
                match bytes.to_mut()[in_frame.clone()].get_mut(*before) {
                    Some(byte) => {
                        *byte ^= 1;
                        hit.mark_applied();
                    }
                    None => *before -= in_frame.len(),
                }
            }
            _ => {}
        }
        match plan.take() {
            Some(PlannedMessageFault::LoseReply(hit)) => {
                *exchange.plans.for_direction(ProxyStreamDirection::Out) = Some(PlannedMessageFault::Drop(hit))
            }
            Some(PlannedMessageFault::InjectBogus(mut hit)) => {
                codec.inject_bogus(direction, &frame, &bytes, hit.rule.spec.text.as_deref(), output);
                hit.mark_applied();
            }
            other => *plan = other,
        }
        codec.write(direction, &frame, &bytes, output);
        if let Some(PlannedMessageFault::Duplicate(hit, recording)) = &mut *plan {
            let synthetic = recording.synthetic_exchange.get_or_insert_with(|| exchange.synthetic_copy()).clone();
            recording.buffered_bytes += bytes.len() + size_of::<InFlightFrame>();
            recording.frames.push(
                InFlightFrame {
                    frame: ProtocolFrame { exchange: Some(synthetic.clone()), ..frame.clone() },
                    bytes,
                    is_raw,
                }
                .into_owned(),
            );
            if recording.buffered_bytes > codec.max_duplicate_size(direction, exchange) {
                *plan = None;
            } else if frame.is_last {
                for copy in recording.frames.drain(..) {
                    codec.write(direction, &copy.frame, &copy.bytes, output);
                }
                if direction == ProxyStreamDirection::Out || !codec.may_leave_requests_unread() {
                    hit.mark_applied();
                } else if let Some(PlannedMessageFault::Duplicate(hit, _)) = plan.take() {
                    // The codec confirms the hit when it knows that the server reads the duplicate. Otherwise it counts
                    // as a miss.
                    *synthetic.plans.for_direction(ProxyStreamDirection::Out) = Some(PlannedMessageFault::Drop(hit));
                }
            }
        }
        // The opposite direction may keep the exchange alive for long, so the plan is dropped here to count a miss
        // promptly.
        if frame.is_last {
            *plan = None;
        }
    }
}
