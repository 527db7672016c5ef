//! The toxics of one direction of one connection, in a row.

use super::Toxic;
use super::stage::Stage;
use bytes::Bytes;
use dice::{Dice, seed_for};
use std::collections::VecDeque;
use std::time::Instant;

/// No more is read while this much waits to be written.
const CAPACITY: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Data(Bytes),
    /// The sender has finished, and may still listen.
    End,
    /// Both sides are to be closed.
    Close,
    Reset,
}

/// Items, each with the time at which it came.
#[derive(Default)]
pub struct Queue {
    items: VecDeque<(Item, Instant)>,
    weight: usize,
}

impl Item {
    fn weight(&self) -> usize {
        size_of::<(Self, Instant)>() + if let Self::Data(bytes) = self { bytes.len() } else { 0 }
    }
}

impl Queue {
    pub fn push(&mut self, item: Item, time: Instant) {
        self.weight += item.weight();
        self.items.push_back((item, time));
    }

    pub fn front(&self) -> Option<&(Item, Instant)> {
        self.items.front()
    }

    /// The first item, or if that has more bytes than these, its start.
    pub fn take(&mut self, most: usize) -> Option<(Item, Instant)> {
        if let (Item::Data(bytes), time) = self.items.front_mut()?
            && bytes.len() > most
        {
            self.weight -= most;
            return Some((Item::Data(bytes.split_to(most)), *time));
        }
        let first = self.items.pop_front().inspect(|(item, _)| self.weight -= item.weight());
        if self.items.is_empty() {
            self.items.shrink_to(4);
        }
        first
    }

    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn append(&mut self, other: &mut Self) {
        self.weight += std::mem::take(&mut other.weight);
        self.items.append(&mut other.items);
    }
}

#[derive(Default)]
pub struct Chain {
    stages: Vec<Stage>,
    pub output: Queue,
}

impl Chain {
    /// Makes the stages those of these toxics that afflict this connection, which is decided by the seed alone.
    pub fn set_toxics<'a>(&mut self, toxics: impl Iterator<Item = &'a Toxic>, seed: u64, number: u64, now: Instant) {
        let afflicting = |toxic: &'a Toxic| {
            let mut dice = Dice::new(seed_for(seed, &toxic.name), number);
            (dice.fraction() < toxic.toxicity).then_some((toxic, dice))
        };
        let wanted: Vec<_> = toxics.filter_map(afflicting).collect();
        // From the last, so that what each holds falls in behind what the next one held.
        for index in (0..self.stages.len()).rev() {
            if !wanted.iter().any(|(toxic, _)| toxic.name == self.stages[index].name) {
                let stage = self.stages.remove(index);
                stage.dissolve(self.input_of(index), now);
            }
        }
        for (index, (toxic, dice)) in wanted.into_iter().enumerate() {
            match self.stages.get_mut(index).filter(|stage| stage.name == toxic.name) {
                Some(stage) => stage.update(toxic, now),
                None => self.stages.insert(index, Stage::new(toxic, dice, now)),
            }
        }
    }

    fn input_of(&mut self, index: usize) -> &mut Queue {
        self.stages.get_mut(index).map_or(&mut self.output, |stage| &mut stage.input)
    }

    pub fn push(&mut self, item: Item, now: Instant) {
        self.input_of(0).push(item, now);
    }

    /// Moves on all that is due, and says when more will be. Datagrams are never cut.
    pub fn advance(&mut self, now: Instant, may_cut: bool) -> Option<Instant> {
        let (mut rest, mut soonest) = (&mut self.stages[..], None);
        while let Some((stage, later)) = rest.split_first_mut() {
            let output = later.first_mut().map_or(&mut self.output, |next| &mut next.input);
            soonest = soonest.into_iter().chain(stage.advance(now, may_cut, output)).min();
            rest = later;
        }
        soonest
    }

    /// Whether bytes can bypass it.
    pub fn is_clear(&self) -> bool {
        self.stages.is_empty() && self.output.weight() == 0
    }

    pub fn has_room(&self) -> bool {
        self.output.weight() < CAPACITY && self.stages.iter().all(Stage::has_room)
    }

    pub fn backlog(&self) -> usize {
        self.output.weight() + self.stages.iter().map(|stage| stage.input.weight()).sum::<usize>()
    }
}
