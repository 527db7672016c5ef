//! The behaviour of each type of toxic, as one stage of a connection's chain.

use super::chain::{ByteStreamEvent, StreamEventQueue};
use super::{ToxicConfig, ToxicKind};
use rng::SeededRng;
use std::time::{Duration, Instant};

/// How many bytes a latency toxic may hold, which limits its throughput to this much per delay.
const LATENCY_CAPACITY: usize = 8 << 20;
/// How many bytes any other toxic may hold before the proxy stops reading.
const CAPACITY: usize = 64 << 10;
/// The cap on a toxic's attributes, which keeps sums of times from overflowing. It is about 35 years in milliseconds.
const MAX_ATTRIBUTE_VALUE: i64 = 1 << 40;
const ALL_BYTES: usize = usize::MAX;

/// One toxic applied to one direction of one connection, with the bytes that are waiting to pass it.
pub struct ToxicChainStage {
    pub name: String,
    pub input: StreamEventQueue,
    kind: ToxicKind,
    attribute_values: [i64; 3],
    rng: SeededRng,
    /// When the stage last released something, or was created or changed.
    last_activity: Instant,
    /// When the first queued event is to be released, and how many of its bytes.
    next_release: Option<(Instant, usize)>,
    bytes_passed: i64,
    /// Whether the stage has closed the connection, after which it discards its input.
    has_closed: bool,
}

fn millis(count: i64) -> Duration {
    Duration::from_millis(count.clamp(0, MAX_ATTRIBUTE_VALUE) as u64)
}

impl ToxicChainStage {
    pub fn new(toxic: &ToxicConfig, rng: SeededRng, now: Instant) -> Self {
        let (name, kind, values, input) =
            (toxic.name.clone(), toxic.kind, toxic.attribute_values, StreamEventQueue::default());
        Self {
            name,
            input,
            kind,
            attribute_values: values,
            rng,
            last_activity: now,
            next_release: None,
            bytes_passed: 0,
            has_closed: false,
        }
    }

    /// Takes over changed attributes, and forgets the release that was scheduled with the old ones.
    pub fn update(&mut self, toxic: &ToxicConfig, now: Instant) {
        if self.attribute_values != toxic.attribute_values {
            (self.attribute_values, self.last_activity, self.next_release) = (toxic.attribute_values, now, None);
        }
    }

    /// Passes on what the stage holds, because its toxic has been removed.
    pub fn flush_on_removal(mut self, output: &mut StreamEventQueue, now: Instant) {
        match self.kind {
            // A timeout toxic has discarded bytes, so the stream cannot continue.
            ToxicKind::Timeout => output.push(ByteStreamEvent::Close, now),
            _ => output.append(&mut self.input),
        }
    }

    pub fn has_capacity(&self) -> bool {
        self.input.buffered_bytes() < if self.kind == ToxicKind::Latency { LATENCY_CAPACITY } else { CAPACITY }
    }

    /// Releases the events that are due into `output`, and returns when the stage next has work to do.
    pub fn advance(&mut self, now: Instant, may_split: bool, output: &mut StreamEventQueue) -> Option<Instant> {
        while self.input.front().is_some() && !self.has_closed {
            let (due, bytes) = self.next_release.or_else(|| self.schedule_release(may_split))?;
            if due > now {
                self.next_release = Some((due, bytes));
                return Some(due);
            }
            (self.next_release, self.last_activity) = (None, self.last_activity.max(due));
            let (item, _) = self.input.take(if may_split { bytes } else { ALL_BYTES })?;
            self.release(item, due, output);
        }
        while self.input.take(ALL_BYTES).is_some() {}
        let is_timing = self.kind == ToxicKind::Timeout && self.attribute_values[0] > 0 && !self.has_closed;
        let deadline = is_timing.then(|| self.last_activity + millis(self.attribute_values[0]))?;
        if deadline <= now {
            self.close_with(ByteStreamEvent::Close, deadline, output);
        }
        Some(deadline).filter(|_| !self.has_closed)
    }

    /// Draws a number uniformly from `mean - spread` up to, but not including, `mean + spread`.
    fn jittered(&mut self, mean: i64, spread: i64) -> i64 {
        let spread = spread.clamp(0, MAX_ATTRIBUTE_VALUE);
        mean.clamp(-MAX_ATTRIBUTE_VALUE, MAX_ATTRIBUTE_VALUE) - spread + self.rng.below(2 * spread as u64) as i64
    }

    /// Decides when the first queued event is to be released, and how many of its bytes. `None` means never.
    fn schedule_release(&mut self, may_split: bool) -> Option<(Instant, usize)> {
        let (size, arrived) = match self.input.front()? {
            (ByteStreamEvent::Data(bytes), arrived) => (Some(bytes.len()), *arrived),
            (_, arrived) => (None, *arrived),
        };
        let [first, second, third] = self.attribute_values;
        Some(match (self.kind, size) {
            (ToxicKind::Latency, Some(_)) => {
                (self.last_activity.max(arrived + millis(self.jittered(first, second))), ALL_BYTES)
            }
            (ToxicKind::Bandwidth, Some(_)) if first <= 0 => return None,
            (ToxicKind::Bandwidth, Some(size)) => {
                // A rate in KB a second is one in bytes a millisecond, and a piece takes 100 ms at most.
                let piece = if may_split { size.min(first.min(MAX_ATTRIBUTE_VALUE) as usize * 100) } else { size };
                (arrived.max(self.last_activity) + Duration::from_secs_f64(piece as f64 / first as f64 / 1e3), piece)
            }
            (ToxicKind::Slicer, Some(_)) => {
                let piece = if first > 0 { self.jittered(first, second).max(1) as usize } else { ALL_BYTES };
                (arrived.max(self.last_activity + millis(third) / 1000), piece)
            }
            (ToxicKind::SlowClose, None) | (ToxicKind::ResetPeer, _) => (arrived + millis(first), ALL_BYTES),
            (ToxicKind::LimitData, Some(_)) => (arrived, first.saturating_sub(self.bytes_passed).max(0) as usize),
            _ => (arrived.max(self.last_activity), ALL_BYTES),
        })
    }

    fn release(&mut self, item: ByteStreamEvent, time: Instant, output: &mut StreamEventQueue) {
        match (self.kind, &item) {
            (ToxicKind::ResetPeer, _) => self.close_with(ByteStreamEvent::Reset, time, output),
            (ToxicKind::Timeout, ByteStreamEvent::Data(_)) => {}
            (ToxicKind::LimitData, ByteStreamEvent::Data(bytes)) => {
                let is_within = self.bytes_passed < self.attribute_values[0];
                self.bytes_passed += bytes.len() as i64;
                if is_within {
                    output.push(item, time);
                }
                if self.bytes_passed >= self.attribute_values[0] {
                    self.close_with(ByteStreamEvent::Close, time, output);
                }
            }
            _ => output.push(item, time),
        }
    }

    fn close_with(&mut self, ending: ByteStreamEvent, time: Instant, output: &mut StreamEventQueue) {
        self.has_closed = true;
        output.push(ending, time);
    }
}
