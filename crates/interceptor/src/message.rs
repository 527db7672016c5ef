//! Frames, the exchanges that they belong to, and the faults that are planned for those.
//!
//! These types refer to each other, since the plan to duplicate a message holds copies of the message's frames.

use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::protocol::RuleMatchFields;
use crate::rules::{MessageFaultAction, MessageFaultRule, PendingRuleHit};
use std::borrow::Cow;
use std::cell::{RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;

/// The state that a request and its reply share, including the faults that are planned for them.
#[derive(Default)]
pub struct RequestReplyExchange {
    pub match_fields: RuleMatchFields,
    /// Whether the request gets no reply.
    pub is_one_way: bool,
    /// Whether the proxy made the request up, in which case the client must not see the reply.
    pub is_synthetic: bool,
    /// Whether the request's result is part of a later reply and is identified only by its position there, as in a
    /// Redis transaction.
    pub is_batched: bool,
    /// A value whose meaning is private to the codec.
    pub codec_flags: u32,
    pub plans: ExchangeFaultPlans,
}

impl RequestReplyExchange {
    pub fn new(match_fields: RuleMatchFields, codec_flags: u32) -> Rc<Self> {
        Rc::new(Self { match_fields, codec_flags, ..Default::default() })
    }

    /// Creates the exchange for a duplicate of this request.
    pub fn synthetic_copy(&self) -> Rc<Self> {
        Rc::new(Self {
            is_synthetic: true,
            is_one_way: self.is_one_way,
            codec_flags: self.codec_flags,
            ..Default::default()
        })
    }

    /// Creates the exchange for a request that the proxy makes up.
    pub fn synthetic() -> Rc<Self> {
        Self::default().synthetic_copy()
    }
}

/// A run of bytes that a codec has parsed: a whole message, a part of one, or control traffic that no rule affects.
#[derive(Clone, Default)]
pub struct ProtocolFrame {
    pub length: usize,
    /// The exchange that the frame's message belongs to, or `None` for control traffic.
    pub exchange: Option<Rc<RequestReplyExchange>>,
    /// Whether the frame begins its message.
    pub is_first: bool,
    /// Whether the frame ends its message.
    pub is_last: bool,
    /// Whether the frame is control traffic that must not be taken for a command when it is written.
    pub is_opaque: bool,
    /// The frame's ordering domain: a delayed frame holds up only the later frames of its own lane. Protocols that pair
    /// replies with requests by order use lane 0 for everything.
    pub lane: u32,
    /// The bytes that can be corrupted without breaking the framing. The range may continue into the following frames.
    pub payload: Range<usize>,
    /// The number of bytes at the frame's end that a continuing payload skips.
    pub padding: usize,
    /// An encoding of the frame that does not depend on earlier frames, as an HPACK header block otherwise does.
    pub stateless_encoding: Option<Vec<u8>>,
}

impl ProtocolFrame {
    /// Creates a frame of control traffic, which belongs to no message.
    pub fn control(length: usize) -> Self {
        Self { length, ..Default::default() }
    }

    pub fn whole_message(length: usize, exchange: Rc<RequestReplyExchange>) -> Self {
        Self { length, exchange: Some(exchange), is_first: true, is_last: true, ..Default::default() }
    }

    pub fn is_synthetic(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.is_synthetic)
    }
}

/// A parsed frame together with its bytes, on its way through the interceptor.
pub struct InFlightFrame<'a> {
    pub frame: ProtocolFrame,
    pub bytes: Cow<'a, [u8]>,
    /// Whether the bytes could not be parsed, and so must bypass the codec.
    pub is_raw: bool,
}

impl InFlightFrame<'_> {
    pub fn into_owned(self) -> InFlightFrame<'static> {
        InFlightFrame { frame: self.frame, bytes: self.bytes.into_owned().into(), is_raw: self.is_raw }
    }

    /// Estimates the memory that buffering this frame takes.
    pub fn memory_size(&self) -> usize {
        const OVERHEAD: usize = 256;
        self.bytes.len() + self.frame.stateless_encoding.as_ref().map_or(0, Vec::len) + OVERHEAD
    }
}

/// The fault that a rule has chosen for a message, kept until the message's frames are written.
pub enum PlannedMessageFault {
    Drop(PendingRuleHit),
    InjectError(PendingRuleHit),
    /// The message answers the placeholder that replaced a failed request, and must become the rule's error.
    ReplacePlaceholderReply(Rc<MessageFaultRule>),
    LoseReply(PendingRuleHit),
    InjectBogus(PendingRuleHit),
    /// One payload byte is corrupted. The number, once it is drawn, is how many payload bytes still precede that byte.
    Corrupt(PendingRuleHit, Option<usize>),
    Duplicate(PendingRuleHit, DuplicateMessageBuffer),
    /// The message waits for the next one to overtake it. There is no hit if it is a reply that only has to return to
    /// the order of the client's requests.
    Reorder(Option<PendingRuleHit>),
}

/// The frames of a message that is to be duplicated, collected until its last frame arrives.
#[derive(Default)]
pub struct DuplicateMessageBuffer {
    pub synthetic_exchange: Option<Rc<RequestReplyExchange>>,
    pub frames: Vec<InFlightFrame<'static>>,
    pub buffered_bytes: usize,
}

impl PlannedMessageFault {
    /// Plans the fault for a selected message. A plain delay needs no plan, and counts as applied at once.
    pub fn for_hit(mut hit: PendingRuleHit) -> Option<Self> {
        Some(match hit.rule.spec.action {
            MessageFaultAction::Drop => Self::Drop(hit),
            MessageFaultAction::Error => Self::InjectError(hit),
            MessageFaultAction::LoseReply => Self::LoseReply(hit),
            MessageFaultAction::Bogus => Self::InjectBogus(hit),
            MessageFaultAction::Corrupt => Self::Corrupt(hit, None),
            MessageFaultAction::Duplicate => Self::Duplicate(hit, DuplicateMessageBuffer::default()),
            MessageFaultAction::Reorder => Self::Reorder(Some(hit)),
            MessageFaultAction::Delay => {
                hit.mark_applied();
                return None;
            }
        })
    }

    pub fn is_for_placeholder(&self) -> bool {
        matches!(self, Self::ReplacePlaceholderReply(_))
    }
}

/// The faults that are planned for a request and for its reply.
#[derive(Default)]
pub struct ExchangeFaultPlans(PerDirection<RefCell<Option<PlannedMessageFault>>>);

impl ExchangeFaultPlans {
    pub fn for_direction(&self, direction: ProxyStreamDirection) -> RefMut<'_, Option<PlannedMessageFault>> {
        self.0[direction].borrow_mut()
    }

    /// Removes the plan for this direction if it is a reordering, and returns the hit that it held.
    pub fn take_reorder(&self, direction: ProxyStreamDirection) -> Option<Option<PendingRuleHit>> {
        match self.for_direction(direction).take_if(|plan| matches!(plan, PlannedMessageFault::Reorder(_))) {
            Some(PlannedMessageFault::Reorder(hit)) => Some(hit),
            _ => None,
        }
    }

    /// Counts a duplicated request as applied, once it is known that the server reads it. Call it on the duplicate's
    /// plans.
    pub fn confirm_duplicate(&self) {
        if let Some(PlannedMessageFault::Drop(mut hit)) = self.for_direction(ProxyStreamDirection::Out).take() {
            hit.mark_applied();
        }
    }

    /// Returns whether the message will reach its receiver despite the planned fault.
    pub fn will_be_delivered(&self, direction: ProxyStreamDirection) -> bool {
        !matches!(
            (direction, &*self.for_direction(direction)),
            (_, Some(PlannedMessageFault::Drop(_)))
                | (ProxyStreamDirection::In, Some(PlannedMessageFault::InjectError(_)))
        )
    }
}
