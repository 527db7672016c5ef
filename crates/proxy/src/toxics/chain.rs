//! The chain of toxics that one direction of one connection passes through.

use super::config::{ToxicConfig, ToxicSelectionKey};
use super::queue::{StreamEventQueue, ToxicStreamEvent};
use super::stage::ToxicChainStage;
use std::time::Instant;

/// The proxy stops reading from the sender while this many bytes wait to be written.
const CAPACITY: usize = 64 << 10;

/// The toxics that apply to one direction of one connection, in order, and the queue of what has passed them all.
#[derive(Default)]
pub struct ToxicChain {
    stages: Vec<ToxicChainStage>,
    pub output: StreamEventQueue,
}

impl ToxicChain {
    /// Updates the stages to match those of `toxics` that apply to the connection with this key.
    pub fn set_toxics<'a>(
        &mut self,
        toxics: impl Iterator<Item = &'a ToxicConfig>,
        key: ToxicSelectionKey,
        now: Instant,
    ) {
        let on_bytes = toxics.filter(|toxic| toxic.kind.acts_on_bytes());
        let wanted: Vec<_> = on_bytes.filter_map(|toxic| Some((toxic, toxic.select(key)?))).collect();
        // Stages are removed from the last to the first, so that the bytes they hold stay in order.
        for index in (0..self.stages.len()).rev() {
            if !wanted.iter().any(|(toxic, _)| toxic.name == self.stages[index].name) {
                let stage = self.stages.remove(index);
                stage.flush_on_removal(self.stage_input(index), now);
            }
        }
        for (index, (toxic, rng)) in wanted.into_iter().enumerate() {
            match self.stages.get_mut(index).filter(|stage| stage.name == toxic.name) {
                Some(stage) => stage.update(toxic, now),
                None => self.stages.insert(index, ToxicChainStage::new(toxic, rng, now)),
            }
        }
    }

    /// Returns the input queue of a stage, or the chain's output if `index` is past the last stage.
    fn stage_input(&mut self, index: usize) -> &mut StreamEventQueue {
        self.stages.get_mut(index).map_or(&mut self.output, |stage| &mut stage.input)
    }

    pub fn push(&mut self, item: ToxicStreamEvent, now: Instant) {
        self.stage_input(0).push(item, now);
    }

    /// Moves every event that is due along the chain, and returns when the next one will be. `may_split` is false for
    /// datagrams, which must stay whole.
    pub fn advance(&mut self, now: Instant, may_split: bool) -> Option<Instant> {
        let mut rest = &mut self.stages[..];
        let mut soonest = None;
        while let Some((stage, later)) = rest.split_first_mut() {
            let output = later.first_mut().map_or(&mut self.output, |next| &mut next.input);
            soonest = soonest.into_iter().chain(stage.advance(now, may_split, output)).min();
            rest = later;
        }
        soonest
    }

    /// Returns whether bytes can bypass the chain, because it has no stages and holds nothing.
    pub fn is_passthrough(&self) -> bool {
        self.stages.is_empty() && self.output.buffered_bytes() == 0
    }

    pub fn has_capacity(&self) -> bool {
        self.output.buffered_bytes() < CAPACITY && self.stages.iter().all(ToxicChainStage::has_capacity)
    }

    /// Returns the number of bytes that the chain holds.
    pub fn backlog(&self) -> usize {
        self.output.buffered_bytes() + self.stages.iter().map(|stage| stage.input.buffered_bytes()).sum::<usize>()
    }
}
