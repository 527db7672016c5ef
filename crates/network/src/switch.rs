//! The logic of the emulated switch. It does no I/O: it is given frames and the time, and returns frames when they are
//! due.

use crate::link::{EmulatedLinkDirection, LinkConditions, LinkFrameArrival};
use crate::packet::{IpFrame, PacketFilter};
use linux::packets::VNET_HEADER_LEN;
use rng::{SeededRng, derive_seed};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use spec::layout;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::time::Duration;

/// The most memory that delayed frames may take. Beyond that, frames are dropped and counted as overflow.
const MAX_BYTES_IN_FLIGHT: usize = 512 << 20;
/// The size of the Ethernet and IPv4 headers, which corruption leaves alone.
const HEADER_BYTES: usize = 34;
/// The first of the links' streams of random numbers, which keeps them apart from the streams of faults.
const RNG_STREAM_BASE: u64 = 1 << 62;

/// The conditions that a network fault adds to some links.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkFaultRule {
    /// The links that the fault hits, each as the index of the sending host and that of the receiving host.
    pub paths: FxHashSet<(usize, usize)>,
    pub conditions: LinkConditions,
    pub filter: PacketFilter,
    /// Whether the selected packets are refused, so that their senders learn at once that they are lost.
    pub rejects: bool,
}

/// A rule that looks into each packet. Those that it selects pass a link of the rule's own after the usual one, so that
/// its queue and its jitter hold up no other traffic.
struct SelectiveLinkRule {
    rule: LinkFaultRule,
    links: FxHashMap<(usize, usize), EmulatedLinkDirection>,
    /// The number of frames that the rule has selected.
    frames: u64,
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
    /// The active rules that look into packets. They are ordered, so that a seed always gives the same draws.
    selective_rules: BTreeMap<(u64, usize), SelectiveLinkRule>,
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

    /// Returns the present conditions from one host to another, with those of the active faults on all its traffic.
    pub fn conditions(&self, (from, to): (usize, usize)) -> LinkConditions {
        let rules = self.rules.values().filter(|rule| rule.paths.contains(&(from, to)));
        rules.fold(self.base[from][to], |all, rule| all.combine(rule.conditions))
    }

    /// Imposes a rule under an id of the caller's choice, or lifts that id's rule if `rule` is `None`. Returns how many
    /// frames have been sent on the rule's links since the switch started, or how many a rule with a filter has selected.
    pub fn set_rule(&mut self, id: (u64, usize), mut rule: Option<LinkFaultRule>) -> u64 {
        if let Some(previous) = self.selective_rules.remove(&id) {
            return previous.frames;
        } else if let Some(rule) = rule.take_if(|rule| rule.rejects || !rule.filter.selects_all()) {
            self.selective_rules.insert(id, SelectiveLinkRule { rule, links: FxHashMap::default(), frames: 0 });
            return 0;
        }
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
        let size = frame.len().saturating_sub(VNET_HEADER_LEN);
        let arrivals = used.link.transmit(now, size);
        if self.selective_rules.is_empty() {
            return arrivals.for_each(|arrival| self.enqueue(to, frame, arrival));
        }
        let (mut arrivals, bandwidth) = (Vec::from_iter(arrivals), used.link.conditions.bandwidth);
        let packet = IpFrame::parse(frame);
        let mut is_refused = false;
        for (id, SelectiveLinkRule { rule, links, frames }) in &mut self.selective_rules {
            if !rule.paths.contains(&ends) || !rule.filter.selects(packet.as_ref()) {
                continue;
            }
            *frames += 1;
            is_refused |= rule.rejects;
            let link = links.entry(ends).or_insert_with(|| {
                let rng = SeededRng::new(derive_seed(self.seed, &format!("{id:?} {ends:?}")), RNG_STREAM_BASE);
                // Cross traffic needs a bandwidth to fill.
                let bandwidth = rule.conditions.bandwidth.or(bandwidth.filter(|_| rule.conditions.cross_traffic > 0.0));
                EmulatedLinkDirection::new(LinkConditions { bandwidth, ..rule.conditions }, rng)
            });
            let pass = |first: LinkFrameArrival| {
                link.transmit(first.due, size)
                    .map(move |second| LinkFrameArrival { corrupt: first.corrupt.or(second.corrupt), ..second })
            };
            arrivals = arrivals.into_iter().flat_map(pass).collect();
        }
        if !is_refused {
            arrivals.into_iter().for_each(|arrival| self.enqueue(to, frame, arrival));
        } else if let Some(refusal) = packet.and_then(|packet| packet.refusal()) {
            self.enqueue(from, &refusal, LinkFrameArrival { due: now, corrupt: None });
        }
    }

    fn enqueue(&mut self, receiver: usize, frame: &[u8], arrival: LinkFrameArrival) {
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
        self.in_flight.push(Reverse(QueuedSwitchFrame { due: arrival.due, sequence_number, receiver, bytes }));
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
            ..Default::default()
        };
        assert_eq!([(1, 0), (2, 0)].map(|name| switch.set_rule(name, Some(slow.clone()))), [0, 0]);
        send(&mut switch, 0, [0xff; 6]);
        send(&mut switch, 1, layout::mac_address(0));
        assert_eq!([0, 1, 2, 3].map(|time| delivered(&mut switch, time * MS)), [vec![], vec![2, 0], vec![], vec![1]]);
        assert_eq!(switch.set_rule((1, 0), None), 1);
        assert_eq!(switch.conditions((0, 1)).delay, 2 * MS);
    }

    #[test]
    fn a_delay_on_one_port_holds_up_no_other() {
        let mut switch = EmulatedSwitch::new(vec![vec![LinkConditions::default(); 2]; 2], 1);
        let rule = LinkFaultRule {
            paths: [(0, 1)].into_iter().collect(),
            conditions: LinkConditions { delay: MS, ..Default::default() },
            filter: PacketFilter { protocol: None, ports: vec![53..=53] },
            rejects: false,
        };
        switch.set_rule((1, 0), Some(rule));
        for port in [53, 54, 54] {
            let mut frame = vec![0; VNET_HEADER_LEN];
            let builder = etherparse::PacketBuilder::ethernet2(layout::mac_address(0), layout::mac_address(1));
            builder.ipv4([1; 4], [2; 4], 9).udp(7, port).write(&mut frame, &[]).unwrap();
            switch.receive(Duration::ZERO, 0, &frame);
        }
        assert_eq!([0, 1].map(|time| delivered(&mut switch, time * MS).len()), [2, 1]);
        assert_eq!(switch.set_rule((1, 0), None), 1);
    }
}
