//! The emulator's logic: it is handed frames and the time, and hands back frames when they are due.

use super::path::{Conditions, Path};
use crate::layout;
use dice::Dice;
use linux::packets::PREFIX;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// The most bytes that can be under way.
const CAPACITY: usize = 512 << 20;
/// Ethernet's and IPv4's.
const HEADERS: usize = 34;
/// Keeps the streams of random numbers apart from those of faults.
const STREAMS: u64 = 1 << 62;

/// Conditions that a fault adds to some paths, each from one host to another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rule {
    pub paths: FxHashSet<(usize, usize)>,
    pub conditions: Conditions,
}

/// The time, a number that keeps equal times in order, the host and the frame.
type Delivery = (Duration, u64, usize, Vec<u8>);

pub struct Switch {
    /// By the host that sends, then by the one that receives.
    base: Vec<Vec<Conditions>>,
    seed: u64,
    /// By the name that their owner gave them.
    rules: FxHashMap<(u64, usize), Rule>,
    /// Those that have been used, each with how many frames it was given.
    paths: FxHashMap<(usize, usize), (Path, u64)>,
    under_way: BinaryHeap<Reverse<Delivery>>,
    bytes_under_way: usize,
    frames: u64,
    spare_buffers: Vec<Vec<u8>>,
    /// How many frames there was no room for.
    pub overflow: u64,
}

impl Switch {
    pub fn new(base: Vec<Vec<Conditions>>, seed: u64) -> Self {
        let (rules, paths, under_way, bytes_under_way, frames, spare_buffers, overflow) = Default::default();
        Self { base, seed, rules, paths, under_way, bytes_under_way, frames, spare_buffers, overflow }
    }

    pub fn conditions(&self, (from, to): (usize, usize)) -> Conditions {
        let rules = self.rules.values().filter(|rule| rule.paths.contains(&(from, to)));
        rules.fold(self.base[from][to], |all, rule| all.and(rule.conditions))
    }

    /// Imposes a rule or, with `None`, lifts it. Returns how many frames its paths have been given so far.
    pub fn set_rule(&mut self, name: (u64, usize), rule: Option<Rule>) -> u64 {
        let changed = rule.clone().or(self.rules.remove(&name)).map(|rule| rule.paths).unwrap_or_default();
        self.rules.extend(rule.map(|rule| (name, rule)));
        let update = |ends| {
            let conditions = self.conditions(ends);
            let (path, frames) = self.paths.get_mut(&ends)?;
            path.conditions = conditions;
            Some(*frames)
        };
        changed.into_iter().filter_map(update).sum()
    }

    pub fn accept(&mut self, now: Duration, from: usize, frame: &[u8]) {
        match frame.get(PREFIX..PREFIX + 6).and_then(layout::host_with) {
            Some(to) if to < self.base.len() => self.forward(now, (from, to), frame),
            _ => (0..self.base.len()).filter(|&to| to != from).for_each(|to| self.forward(now, (from, to), frame)),
        }
    }

    fn forward(&mut self, now: Duration, ends: (usize, usize), frame: &[u8]) {
        if !self.paths.contains_key(&ends) {
            let dice = Dice::new(self.seed, STREAMS + (ends.0 * self.base.len() + ends.1) as u64);
            self.paths.insert(ends, (Path::new(self.conditions(ends), dice), 0));
        }
        let Some((path, frames)) = self.paths.get_mut(&ends) else { return };
        *frames += 1;
        for arrival in path.carry(now, frame.len().saturating_sub(PREFIX)) {
            if self.bytes_under_way > CAPACITY {
                self.overflow += 1;
                return;
            }
            let mut copy = self.spare_buffers.pop().unwrap_or_default();
            copy.extend_from_slice(frame);
            if let (Some(number), Some(payload @ 1..)) = (arrival.corrupt, frame.len().checked_sub(PREFIX + HEADERS)) {
                // Without its flags the frame no longer vouches for its checksum, so the receiver looks at that.
                copy[0] = 0;
                copy[PREFIX + HEADERS + (number / 8) as usize % payload] ^= 1 << (number % 8);
            }
            (self.frames, self.bytes_under_way) = (self.frames + 1, self.bytes_under_way + copy.capacity());
            self.under_way.push(Reverse((arrival.due, self.frames, ends.1, copy)));
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.under_way.peek().map(|Reverse((due, ..))| *due)
    }

    /// Gives `deliver` the next frame and its host, if one is due.
    pub fn deliver(&mut self, now: Duration, deliver: impl FnOnce(usize, &[u8])) -> bool {
        const MOST_SPARE: usize = 256;
        let Some(Reverse((_, _, to, mut frame))) =
            self.next_due().filter(|&due| due <= now).and_then(|_| self.under_way.pop())
        else {
            return false;
        };
        deliver(to, &frame);
        self.bytes_under_way -= frame.capacity();
        frame.clear();
        self.spare_buffers.extend((self.spare_buffers.len() < MOST_SPARE).then_some(frame));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn send(switch: &mut Switch, from: usize, to: [u8; 6]) {
        switch.accept(Duration::ZERO, from, &[&[0; PREFIX][..], &to, &[0; 60]].concat());
    }

    fn delivered(switch: &mut Switch, now: Duration) -> Vec<usize> {
        let mut hosts = Vec::new();
        while switch.deliver(now, |to, _| hosts.push(to)) {}
        hosts
    }

    #[test]
    fn rules_add_up_hit_only_their_own_paths_and_count_their_frames() {
        let mut switch = Switch::new(vec![vec![Conditions { delay: MS, ..Default::default() }; 3]; 3], 1);
        let slow =
            Rule { paths: [(0, 1)].into_iter().collect(), conditions: Conditions { delay: MS, ..Default::default() } };
        assert_eq!([(1, 0), (2, 0)].map(|name| switch.set_rule(name, Some(slow.clone()))), [0, 0]);
        send(&mut switch, 0, [0xff; 6]);
        send(&mut switch, 1, layout::hardware_address(0));
        assert_eq!([0, 1, 2, 3].map(|time| delivered(&mut switch, time * MS)), [vec![], vec![2, 0], vec![], vec![1]]);
        assert_eq!(switch.set_rule((1, 0), None), 1);
        assert_eq!(switch.conditions((0, 1)).delay, 2 * MS);
    }
}
