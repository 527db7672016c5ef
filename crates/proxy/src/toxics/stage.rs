//! The behaviour of each type of toxic, as one stage of a connection's chain.

use super::config::{ToxicConfig, ToxicKind};
use super::queue::{StreamEventQueue, ToxicStreamEvent};
use rng::SeededRng;
use std::time::{Duration, Instant};

/// How many bytes a latency toxic may hold, which limits its throughput to this much per delay.
const LATENCY_CAPACITY: usize = 8 << 20;
/// How many bytes any other toxic may hold before the proxy stops reading.
const CAPACITY: usize = 64 << 10;
/// The cap on a toxic's attributes, which keeps sums of times from overflowing. It is about 35 years in milliseconds.
const MAX_ATTRIBUTE_VALUE: i64 = 1 << 40;
/// The most bytes that a `packet_loss` toxic drops at once, which is the size of Toxiproxy's reads.
const MAX_LOST_BYTES: usize = 32 << 10;
const ALL_BYTES: usize = usize::MAX;

/// One toxic applied to one direction of one connection, with the bytes that are waiting to pass it.
pub struct ToxicChainStage {
    pub name: String,
    pub input: StreamEventQueue,
    kind: ToxicKind,
    attribute_values: [i64; 3],
    probabilities: [f64; 2],
    rng: SeededRng,
    /// When the stage last released something, or was created or changed.
    last_activity: Instant,
    /// When the first queued event is to be released, and how many of its bytes.
    next_release: Option<(Instant, usize)>,
    bytes_passed: i64,
    /// Whether a `packet_loss` toxic has dropped the latest piece of data.
    has_just_dropped: bool,
    /// Whether the stage has closed the connection, after which it discards its input.
    has_closed: bool,
}

/// Converts an attribute to a time.
pub fn millis(count: i64) -> Duration {
    Duration::from_millis(count.clamp(0, MAX_ATTRIBUTE_VALUE) as u64)
}

impl ToxicChainStage {
    pub fn new(toxic: &ToxicConfig, rng: SeededRng, now: Instant) -> Self {
        Self {
            name: toxic.name.clone(),
            input: StreamEventQueue::default(),
            kind: toxic.kind,
            attribute_values: toxic.attribute_values,
            probabilities: toxic.probabilities,
            rng,
            last_activity: now,
            next_release: None,
            bytes_passed: 0,
            has_just_dropped: false,
            has_closed: false,
        }
    }

    /// Takes over changed attributes, and forgets the release that was scheduled with the old ones.
    pub fn update(&mut self, toxic: &ToxicConfig, now: Instant) {
        self.probabilities = toxic.probabilities;
        if self.attribute_values != toxic.attribute_values {
            self.attribute_values = toxic.attribute_values;
            self.last_activity = now;
            self.next_release = None;
        }
    }

    /// Passes on what the stage holds, because its toxic has been removed.
    pub fn flush_on_removal(mut self, output: &mut StreamEventQueue, now: Instant) {
        match self.kind {
            // A timeout toxic has discarded bytes, so the stream cannot continue.
            ToxicKind::Timeout => output.push(ToxicStreamEvent::Close, now),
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
            self.next_release = None;
            self.last_activity = self.last_activity.max(due);
            let (item, _) = self.input.take(if may_split { bytes } else { ALL_BYTES })?;
            self.release(item, due, output);
        }
        while self.input.take(ALL_BYTES).is_some() {}
        let [timeout, ..] = self.attribute_values;
        if self.kind != ToxicKind::Timeout || timeout <= 0 || self.has_closed {
            return None;
        }
        let deadline = self.last_activity + millis(timeout);
        if deadline > now {
            return Some(deadline);
        }
        self.close_with(ToxicStreamEvent::Close, deadline, output);
        None
    }

    /// Draws a number uniformly from `mean - spread` up to, but not including, `mean + spread`.
    fn jittered(&mut self, mean: i64, spread: i64) -> i64 {
        let spread = spread.clamp(0, MAX_ATTRIBUTE_VALUE);
        mean.clamp(-MAX_ATTRIBUTE_VALUE, MAX_ATTRIBUTE_VALUE) - spread + self.rng.below(2 * spread as u64) as i64
    }

    /// Decides when the first queued event is to be released, and how many of its bytes. `None` means never.
    fn schedule_release(&mut self, may_split: bool) -> Option<(Instant, usize)> {
        let (size, arrived) = match self.input.front()? {
            (ToxicStreamEvent::Data(bytes), arrived) => (Some(bytes.len()), *arrived),
            (_, arrived) => (None, *arrived),
        };
        Some(match (self.kind, size, self.attribute_values) {
            (ToxicKind::Latency, Some(_), [latency, jitter, _]) => {
                (self.last_activity.max(arrived + millis(self.jittered(latency, jitter))), ALL_BYTES)
            }
            (ToxicKind::Bandwidth, Some(_), [rate, ..]) if rate <= 0 => return None,
            (ToxicKind::Bandwidth, Some(size), [rate, ..]) => {
                // A rate in KB per second is also bytes per millisecond. One piece takes at most 100 ms.
                let piece = if may_split { size.min(rate.min(MAX_ATTRIBUTE_VALUE) as usize * 100) } else { size };
                (arrived.max(self.last_activity) + Duration::from_secs_f64(piece as f64 / rate as f64 / 1e3), piece)
            }
            (ToxicKind::Slicer, Some(_), [average, variation, delay_micros]) => {
                let piece = if average > 0 { self.jittered(average, variation).max(1) as usize } else { ALL_BYTES };
                (arrived.max(self.last_activity + millis(delay_micros) / 1000), piece)
            }
            (ToxicKind::SlowClose, None, [delay, ..]) | (ToxicKind::ResetPeer, _, [delay, ..]) => {
                (arrived + millis(delay), ALL_BYTES)
            }
            (ToxicKind::LimitData, Some(_), [limit, ..]) => {
                (arrived, limit.saturating_sub(self.bytes_passed).max(0) as usize)
            }
            (ToxicKind::PacketLoss, ..) => (arrived, MAX_LOST_BYTES),
            _ => (arrived.max(self.last_activity), ALL_BYTES),
        })
    }

    fn release(&mut self, item: ToxicStreamEvent, time: Instant, output: &mut StreamEventQueue) {
        match (self.kind, &item) {
            (ToxicKind::ResetPeer, _) => self.close_with(ToxicStreamEvent::Reset, time, output),
            (ToxicKind::Timeout, ToxicStreamEvent::Data(_)) => {}
            (ToxicKind::PacketLoss, ToxicStreamEvent::Data(_)) => {
                let [loss_rate, correlation] = self.probabilities.map(|probability| probability.clamp(0.0, 1.0));
                self.has_just_dropped =
                    self.rng.chance(loss_rate + if self.has_just_dropped { correlation } else { 0.0 });
                if !self.has_just_dropped {
                    output.push(item, time);
                }
            }
            (ToxicKind::LimitData, ToxicStreamEvent::Data(bytes)) => {
                let [limit, ..] = self.attribute_values;
                let is_within = self.bytes_passed < limit;
                self.bytes_passed += bytes.len() as i64;
                if is_within {
                    output.push(item, time);
                }
                if self.bytes_passed >= limit {
                    self.close_with(ToxicStreamEvent::Close, time, output);
                }
            }
            _ => output.push(item, time),
        }
    }

    fn close_with(&mut self, ending: ToxicStreamEvent, time: Instant, output: &mut StreamEventQueue) {
        self.has_closed = true;
        output.push(ending, time);
    }
}
