//! The toxics of one direction of one connection, in a row.

use super::ToxicConfig;
use super::stage::ToxicChainStage;
use bytes::Bytes;
use rng::{SeededRng, derive_seed};
use std::collections::VecDeque;
use std::time::Instant;

/// No more is read while this much waits to be written.
const CAPACITY: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum ByteStreamEvent {
    Data(Bytes),
    /// The sender has finished, and may still listen.
    Eof,
    /// Both sides are to be closed.
    Close,
    Reset,
}

/// Items, each with the time at which it came.
#[derive(Default)]
pub struct StreamEventQueue {
    items: VecDeque<(ByteStreamEvent, Instant)>,
    buffered_bytes: usize,
}

impl ByteStreamEvent {
    fn memory_size(&self) -> usize {
        size_of::<(Self, Instant)>() + if let Self::Data(bytes) = self { bytes.len() } else { 0 }
    }
}

impl StreamEventQueue {
    pub fn push(&mut self, item: ByteStreamEvent, time: Instant) {
        self.buffered_bytes += item.memory_size();
        self.items.push_back((item, time));
    }

    pub fn front(&self) -> Option<&(ByteStreamEvent, Instant)> {
        self.items.front()
    }

    /// The first item, or if that has more bytes than these, its start.
    pub fn take(&mut self, max: usize) -> Option<(ByteStreamEvent, Instant)> {
        if let (ByteStreamEvent::Data(bytes), time) = self.items.front_mut()?
            && bytes.len() > max
        {
            self.buffered_bytes -= max;
            return Some((ByteStreamEvent::Data(bytes.split_to(max)), *time));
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

#[derive(Default)]
pub struct ToxicChain {
    stages: Vec<ToxicChainStage>,
    pub output: StreamEventQueue,
}

impl ToxicChain {
    /// Makes the stages those of these toxics that afflict this connection, which is decided by the seed alone.
    pub fn set_toxics<'a>(
        &mut self,
        toxics: impl Iterator<Item = &'a ToxicConfig>,
        seed: u64,
        connection_number: u64,
        now: Instant,
    ) {
        let select_toxic = |toxic: &'a ToxicConfig| {
            let mut rng = SeededRng::new(derive_seed(seed, &toxic.name), connection_number);
            (rng.next_f64() < toxic.toxicity).then_some((toxic, rng))
        };
        let wanted: Vec<_> = toxics.filter_map(select_toxic).collect();
        // From the last, so that what each holds falls in behind what the next one held.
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

    fn stage_input(&mut self, index: usize) -> &mut StreamEventQueue {
        self.stages.get_mut(index).map_or(&mut self.output, |stage| &mut stage.input)
    }

    pub fn push(&mut self, item: ByteStreamEvent, now: Instant) {
        self.stage_input(0).push(item, now);
    }

    /// Moves on all that is due, and says when more will be. Datagrams are never cut.
    pub fn advance(&mut self, now: Instant, may_split: bool) -> Option<Instant> {
        let (mut rest, mut soonest) = (&mut self.stages[..], None);
        while let Some((stage, later)) = rest.split_first_mut() {
            let output = later.first_mut().map_or(&mut self.output, |next| &mut next.input);
            soonest = soonest.into_iter().chain(stage.advance(now, may_split, output)).min();
            rest = later;
        }
        soonest
    }

    /// Whether bytes can bypass it.
    pub fn is_passthrough(&self) -> bool {
        self.stages.is_empty() && self.output.buffered_bytes() == 0
    }

    pub fn has_capacity(&self) -> bool {
        self.output.buffered_bytes() < CAPACITY && self.stages.iter().all(ToxicChainStage::has_capacity)
    }

    pub fn backlog(&self) -> usize {
        self.output.buffered_bytes() + self.stages.iter().map(|stage| stage.input.buffered_bytes()).sum::<usize>()
    }
}
