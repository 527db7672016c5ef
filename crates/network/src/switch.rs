//! The emulator's logic: it is handed frames and the time, and hands back frames when they are due.

use super::link::{EmulatedLink, LinkConditions};
use linux::packets::VNET_HEADER_LEN;
use rng::SeededRng;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use spec::layout;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

/// The most bytes that can be under way.
const MAX_BYTES_IN_FLIGHT: usize = 512 << 20;
/// Ethernet's and IPv4's.
const HEADER_BYTES: usize = 34;
/// Keeps the streams of random numbers apart from those of faults.
const RNG_STREAM_BASE: u64 = 1 << 62;

/// Conditions that a fault adds to some paths, each from one host to another.
#[derive(Clone, Serialize, Deserialize)]
pub struct LinkFaultRule {
    pub paths: FxHashSet<(usize, usize)>,
    pub conditions: LinkConditions,
}

/// The time, a number that keeps equal times in order, the host and the frame.
type QueuedFrame = (Duration, u64, usize, Vec<u8>);

pub struct EmulatedSwitch {
    /// By the host that sends, then by the one that receives.
    base: Vec<Vec<LinkConditions>>,
    seed: u64,
    /// By the name that their owner gave them.
    rules: FxHashMap<(u64, usize), LinkFaultRule>,
    /// Those that have been used, each with how many frames it was given.
    paths: FxHashMap<(usize, usize), (EmulatedLink, u64)>,
    in_flight: BinaryHeap<Reverse<QueuedFrame>>,
    bytes_in_flight: usize,
    frames: u64,
    spare_buffers: Vec<Vec<u8>>,
    /// How many frames there was no room for.
    pub overflow: u64,
}

impl EmulatedSwitch {
    pub fn new(base: Vec<Vec<LinkConditions>>, seed: u64) -> Self {
        let (rules, paths, in_flight, bytes_in_flight, frames, spare_buffers, overflow) = Default::default();
        Self { base, seed, rules, paths, in_flight, bytes_in_flight, frames, spare_buffers, overflow }
    }

    pub fn conditions(&self, (from, to): (usize, usize)) -> LinkConditions {
        let rules = self.rules.values().filter(|rule| rule.paths.contains(&(from, to)));
        rules.fold(self.base[from][to], |all, rule| all.combine(rule.conditions))
    }

    /// Imposes a rule or, with `None`, lifts it. Returns how many frames its paths have been given so far.
    pub fn set_rule(&mut self, name: (u64, usize), rule: Option<LinkFaultRule>) -> u64 {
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

    pub fn receive(&mut self, now: Duration, from: usize, frame: &[u8]) {
        match frame.get(VNET_HEADER_LEN..VNET_HEADER_LEN + 6).and_then(layout::host_for_mac) {
            Some(to) if to < self.base.len() => self.forward(now, (from, to), frame),
            _ => (0..self.base.len()).filter(|&to| to != from).for_each(|to| self.forward(now, (from, to), frame)),
        }
    }

    fn forward(&mut self, now: Duration, ends: (usize, usize), frame: &[u8]) {
        if !self.paths.contains_key(&ends) {
            let rng = SeededRng::new(self.seed, RNG_STREAM_BASE + (ends.0 * self.base.len() + ends.1) as u64);
            self.paths.insert(ends, (EmulatedLink::new(self.conditions(ends), rng), 0));
        }
        let Some((path, frames)) = self.paths.get_mut(&ends) else { return };
        *frames += 1;
        for arrival in path.transmit(now, frame.len().saturating_sub(VNET_HEADER_LEN)) {
            if self.bytes_in_flight > MAX_BYTES_IN_FLIGHT {
                self.overflow += 1;
                return;
            }
            let mut copy = self.spare_buffers.pop().unwrap_or_default();
            copy.extend_from_slice(frame);
            if let (Some(number), Some(payload @ 1..)) =
                (arrival.corrupt, frame.len().checked_sub(VNET_HEADER_LEN + HEADER_BYTES))
            {
                // Without its flags the frame no longer vouches for its checksum, so the receiver looks at that.
                copy[0] = 0;
                copy[VNET_HEADER_LEN + HEADER_BYTES + (number / 8) as usize % payload] ^= 1 << (number % 8);
            }
            (self.frames, self.bytes_in_flight) = (self.frames + 1, self.bytes_in_flight + copy.capacity());
            self.in_flight.push(Reverse((arrival.due, self.frames, ends.1, copy)));
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.in_flight.peek().map(|Reverse((due, ..))| *due)
    }

    /// Gives `deliver` the next frame and its host, if one is due.
    pub fn deliver(&mut self, now: Duration, deliver: impl FnOnce(usize, &[u8])) -> bool {
        const MAX_SPARE_BUFFERS: usize = 256;
        let Some(Reverse((_, _, to, mut frame))) =
            self.next_due().filter(|&due| due <= now).and_then(|_| self.in_flight.pop())
        else {
            return false;
        };
        deliver(to, &frame);
        self.bytes_in_flight -= frame.capacity();
        frame.clear();
        self.spare_buffers.extend((self.spare_buffers.len() < MAX_SPARE_BUFFERS).then_some(frame));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn send(switch: &mut EmulatedSwitch, from: usize, to: [u8; 6]) {
        switch.receive(Duration::ZERO, from, &[&[0; VNET_HEADER_LEN][..], &to, &[0; 60]].concat());
    }

    fn delivered(switch: &mut EmulatedSwitch, now: Duration) -> Vec<usize> {
        let mut hosts = Vec::new();
        while switch.deliver(now, |to, _| hosts.push(to)) {}
        hosts
    }

    #[test]
    fn rules_add_up_hit_only_their_own_paths_and_count_their_frames() {
        let mut switch = EmulatedSwitch::new(vec![vec![LinkConditions { delay: MS, ..Default::default() }; 3]; 3], 1);
        let slow = LinkFaultRule {
            paths: [(0, 1)].into_iter().collect(),
            conditions: LinkConditions { delay: MS, ..Default::default() },
        };
        assert_eq!([(1, 0), (2, 0)].map(|name| switch.set_rule(name, Some(slow.clone()))), [0, 0]);
        send(&mut switch, 0, [0xff; 6]);
        send(&mut switch, 1, layout::mac_address(0));
        assert_eq!([0, 1, 2, 3].map(|time| delivered(&mut switch, time * MS)), [vec![], vec![2, 0], vec![], vec![1]]);
        assert_eq!(switch.set_rule((1, 0), None), 1);
        assert_eq!(switch.conditions((0, 1)).delay, 2 * MS);
    }
}
