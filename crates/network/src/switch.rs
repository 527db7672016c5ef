//! The logic of the emulated switch. It does no I/O: it is given frames and the time, and returns frames when they are
//! due.

use crate::link::{EmulatedLinkDirection, LinkConditions};
use linux::packets::VNET_HEADER_LEN;
use rng::SeededRng;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use spec::layout;
use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::time::Duration;

/// The most memory that delayed frames may take. Beyond that, frames are dropped and counted as overflow.
const MAX_BYTES_IN_FLIGHT: usize = 512 << 20;
/// The size of the Ethernet and IPv4 headers, which corruption leaves alone.
const HEADER_BYTES: usize = 34;
/// The first of the links' streams of random numbers, which keeps them apart from the streams of faults.
const RNG_STREAM_BASE: u64 = 1 << 62;

/// The conditions that a network fault adds to some links.
#[derive(Clone, Serialize, Deserialize)]
pub struct LinkFaultRule {
    /// The links that the fault hits, each as the index of the sending host and that of the receiving host.
    pub paths: FxHashSet<(usize, usize)>,
    pub conditions: LinkConditions,
}

/// A frame that is on its way through the switch. Frames are ordered by when they are due.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuedSwitchFrame {
    due: Duration,
    /// A counter that keeps frames with the same due time in the order in which they were sent.
    sequence_number: u64,
    receiver: usize,
    bytes: Vec<u8>,
}

/// A link that has been given at least one frame.
struct SwitchLinkWithFrameCount {
    link: EmulatedLinkDirection,
    frames: u64,
}

/// An Ethernet switch in software that delays, drops, duplicates, reorders and corrupts the frames between hosts.
#[derive(Default)]
pub struct EmulatedSwitch {
    /// The conditions when no fault is active, by sender and then by receiver.
    base: Vec<Vec<LinkConditions>>,
    seed: u64,
    /// The rules of the active faults, by the id that [`Self::set_rule`] was given.
    rules: FxHashMap<(u64, usize), LinkFaultRule>,
    /// The links in use, by sender and receiver.
    links: FxHashMap<(usize, usize), SwitchLinkWithFrameCount>,
    in_flight: BinaryHeap<Reverse<QueuedSwitchFrame>>,
    bytes_in_flight: usize,
    last_sequence_number: u64,
    spare_buffers: Vec<Vec<u8>>,
    /// The number of frames that were dropped because the emulator itself had no room for them.
    pub overflow: u64,
    /// How often the emulator has found that the switch had been given every frame that the hosts had sent.
    pub(crate) times_caught_up: u64,
}

/// Flips the bit of a frame's IP payload that `random` picks.
fn corrupt(frame: &mut [u8], random: u64) {
    let Some(payload_length @ 1..) = frame.len().checked_sub(VNET_HEADER_LEN + HEADER_BYTES) else { return };
    // Clearing the flags of the virtio header makes the receiver verify the checksum.
    frame[0] = 0;
    frame[VNET_HEADER_LEN + HEADER_BYTES + (random / 8) as usize % payload_length] ^= 1 << (random % 8);
}

impl EmulatedSwitch {
    /// Makes a switch whose links have the `base` conditions, by sender and then by receiver.
    pub fn new(base: Vec<Vec<LinkConditions>>, seed: u64) -> Self {
        Self { base, seed, ..Self::default() }
    }

    /// Returns the present conditions from one host to another, with those of all active faults.
    pub fn conditions(&self, (from, to): (usize, usize)) -> LinkConditions {
        let rules = self.rules.values().filter(|rule| rule.paths.contains(&(from, to)));
        rules.fold(self.base[from][to], |all, rule| all.combine(rule.conditions))
    }

    /// Imposes a rule under an id of the caller's choice, or lifts that id's rule if `rule` is `None`. Returns how many
    /// frames have been sent on the rule's links since the switch started.
    pub fn set_rule(&mut self, id: (u64, usize), rule: Option<LinkFaultRule>) -> u64 {
        let previous = self.rules.remove(&id);
        let changed = rule.clone().or(previous).map(|rule| rule.paths).unwrap_or_default();
        self.rules.extend(rule.map(|rule| (id, rule)));
        let mut frames = 0;
        for ends in changed {
            let conditions = self.conditions(ends);
            if let Some(used) = self.links.get_mut(&ends) {
                used.link.conditions = conditions;
                frames += used.frames;
            }
        }
        frames
    }

    /// Takes a frame that a host has sent. A frame that is addressed to no single host goes to all the others.
    pub fn receive(&mut self, now: Duration, from: usize, frame: &[u8]) {
        match frame.get(VNET_HEADER_LEN..VNET_HEADER_LEN + 6).and_then(layout::host_for_mac) {
            Some(to) if to < self.base.len() => self.forward(now, from, to, frame),
            _ => {
                for to in (0..self.base.len()).filter(|&to| to != from) {
                    self.forward(now, from, to, frame);
                }
            }
        }
    }

    fn forward(&mut self, now: Duration, from: usize, to: usize, frame: &[u8]) {
        let ends = (from, to);
        if !self.links.contains_key(&ends) {
            let rng = SeededRng::new(self.seed, RNG_STREAM_BASE + (from * self.base.len() + to) as u64);
            self.links.insert(
                ends,
                SwitchLinkWithFrameCount { link: EmulatedLinkDirection::new(self.conditions(ends), rng), frames: 0 },
            );
        }
        let Some(used) = self.links.get_mut(&ends) else { return };
        used.frames += 1;
        for arrival in used.link.transmit(now, frame.len().saturating_sub(VNET_HEADER_LEN)) {
            if self.bytes_in_flight > MAX_BYTES_IN_FLIGHT {
                self.overflow += 1;
                return;
            }
            let mut bytes = self.spare_buffers.pop().unwrap_or_default();
            bytes.extend_from_slice(frame);
            if let Some(random) = arrival.corrupt {
                corrupt(&mut bytes, random);
            }
            self.bytes_in_flight += bytes.capacity();
            self.last_sequence_number += 1;
            let sequence_number = self.last_sequence_number;
            self.in_flight.push(Reverse(QueuedSwitchFrame { due: arrival.due, sequence_number, receiver: to, bytes }));
        }
    }

    /// Returns when the next frame is due, if any is on its way.
    pub fn next_due(&self) -> Option<Duration> {
        self.in_flight.peek().map(|Reverse(frame)| frame.due)
    }

    /// Returns when the last of the frames that are on their way is due, if there is any.
    pub fn last_due(&self) -> Option<Duration> {
        self.in_flight.iter().map(|Reverse(frame)| frame.due).max()
    }

    /// Passes the next frame and its receiver to `deliver`, if one is due. Returns whether one was.
    pub fn deliver(&mut self, now: Duration, deliver: impl FnOnce(usize, &[u8])) -> bool {
        const MAX_SPARE_BUFFERS: usize = 256;
        let Some(next) = self.in_flight.peek_mut().filter(|next| next.0.due <= now) else { return false };
        let Reverse(QueuedSwitchFrame { receiver, mut bytes, .. }) = PeekMut::pop(next);
        deliver(receiver, &bytes);
        self.bytes_in_flight -= bytes.capacity();
        if self.spare_buffers.len() < MAX_SPARE_BUFFERS {
            bytes.clear();
            self.spare_buffers.push(bytes);
        }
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
