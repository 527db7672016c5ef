//! Rules, which select the messages that get a fault and count the results.

mod spec;
mod validation;

pub use spec::{MessageFaultAction, MessageMatchPatterns, MessageRuleSpec};

use crate::direction::ProxyStreamDirection;
use crate::peers::PeerFilter;
use crate::protocol::{ProxyProtocol, RuleMatchFields};
use anyhow::Result;
use regex::bytes::Regex;
use rng::{SeededRng, derive_seed};
use serde::Serialize;
use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;

/// How many messages a rule has matched, and how often its action was or was not applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ProxyRuleHitCounts {
    /// The number of messages that matched the rule, before `nth`, `first` and `share` select among them.
    pub matched: u64,
    /// The number of messages to which the action was applied.
    pub hits: u64,
    /// The number of selected messages to which the action could not be applied.
    pub missed: u64,
}

/// An active rule that injects a fault into matching messages, with its compiled patterns and its counters.
pub struct MessageFaultRule {
    pub spec: MessageRuleSpec,
    pub counts: Cell<ProxyRuleHitCounts>,
    /// Whether the rule has been removed, in which case the messages that it holds back must be released.
    pub is_removed: Cell<bool>,
    /// The compiled patterns, each with the indices of the fields of which it has to match one.
    patterns: Vec<(Range<usize>, Regex)>,
    peers: PeerFilter,
    /// The source of the draws for `share`.
    selection_rng: RefCell<SeededRng>,
    /// The source of the draws that pick the byte to corrupt.
    offset_rng: RefCell<SeededRng>,
}

impl MessageFaultRule {
    pub fn new(mut spec: MessageRuleSpec, protocol: ProxyProtocol, seed: u64) -> Result<Rc<Self>> {
        spec.validate(protocol)?;
        let fails_reply = spec.action == MessageFaultAction::Error && spec.direction == ProxyStreamDirection::Out;
        if let Some(code) = protocol.unknown_outcome_code().filter(|_| fails_reply) {
            spec.code.get_or_insert_with(|| code.into());
        }
        let [selection_rng, offset_rng] =
            [0, 1].map(|stream| SeededRng::new(derive_seed(seed, &spec.name), stream).into());
        Ok(Rc::new(Self {
            patterns: spec.compile_patterns(protocol)?,
            peers: PeerFilter::parse(&spec.peers)?,
            spec,
            counts: Cell::default(),
            is_removed: Cell::new(false),
            selection_rng,
            offset_rng,
        }))
    }

    /// Counts a message if it matches the rule, and returns a pending hit if `nth`, `first` and `share` also select it.
    pub fn try_select(
        self: &Rc<Self>,
        direction: ProxyStreamDirection,
        peer: IpAddr,
        match_fields: &RuleMatchFields,
    ) -> Option<PendingRuleHit> {
        let is_match = direction == self.spec.direction
            && self.peers.includes(peer)
            && self
                .patterns
                .iter()
                .all(|(fields, pattern)| match_fields[fields.clone()].iter().any(|field| pattern.is_match(field)));
        if !is_match {
            return None;
        }
        let number = self.update_counts(|counts| counts.matched += 1).matched;
        let is_chosen = self.spec.share.is_none_or(|share| self.selection_rng.borrow_mut().next_f64() < share)
            && self.spec.nth.is_none_or(|nth| number == nth)
            && self.spec.first.is_none_or(|first| number <= first);
        is_chosen.then(|| PendingRuleHit { rule: self.clone(), is_applied: false })
    }

    /// Draws the offset of the byte to corrupt in a payload of `bound` bytes.
    pub fn random_offset(&self, bound: usize) -> usize {
        self.offset_rng.borrow_mut().below(bound as u64) as usize
    }

    fn update_counts(&self, change: impl FnOnce(&mut ProxyRuleHitCounts)) -> ProxyRuleHitCounts {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
        counts
    }
}

/// A rule's selection of one message, whose fault has yet to be applied. If it is dropped without
/// [`Self::mark_applied`], the rule counts a miss, so no code path can lose a fault silently.
pub struct PendingRuleHit {
    pub rule: Rc<MessageFaultRule>,
    is_applied: bool,
}

impl PendingRuleHit {
    /// Counts the fault as applied. Further calls do nothing.
    pub fn mark_applied(&mut self) {
        if !std::mem::replace(&mut self.is_applied, true) {
            self.rule.update_counts(|counts| counts.hits += 1);
        }
    }

    pub fn is_applied(&self) -> bool {
        self.is_applied
    }
}

impl Drop for PendingRuleHit {
    fn drop(&mut self) {
        if !self.is_applied {
            self.rule.update_counts(|counts| counts.missed += 1);
        }
    }
}
