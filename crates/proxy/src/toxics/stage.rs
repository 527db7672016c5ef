//! One toxic at work on one direction of one connection.

use super::chain::{Item, Queue};
use super::{Kind, Toxic};
use dice::Dice;
use std::time::{Duration, Instant};

/// What latency can have in flight, and so its throughput over one delay.
const LATENCY_CAPACITY: usize = 8 << 20;
const CAPACITY: usize = 64 << 10;
/// About 30 years in milliseconds. Attributes are capped there, so that no sum of times overflows.
const MOST: i64 = 1 << 40;
const WHOLE: usize = usize::MAX;

pub struct Stage {
    pub name: String,
    pub input: Queue,
    kind: Kind,
    values: [i64; 3],
    dice: Dice,
    /// When it last let something go, or was made or changed.
    latest: Instant,
    /// When the first item leaves, and how many of its bytes.
    departure: Option<(Instant, usize)>,
    bytes_passed: i64,
    /// It has closed the connection.
    is_spent: bool,
}

fn millis(count: i64) -> Duration {
    Duration::from_millis(count.clamp(0, MOST) as u64)
}

impl Stage {
    pub fn new(toxic: &Toxic, dice: Dice, now: Instant) -> Self {
        let (name, kind, values, input) = (toxic.name.clone(), toxic.kind, toxic.values, Queue::default());
        Self { name, input, kind, values, dice, latest: now, departure: None, bytes_passed: 0, is_spent: false }
    }

    pub fn update(&mut self, toxic: &Toxic, now: Instant) {
        if self.values != toxic.values {
            (self.values, self.latest, self.departure) = (toxic.values, now, None);
        }
    }

    /// Its toxic has been removed.
    pub fn dissolve(mut self, output: &mut Queue, now: Instant) {
        match self.kind {
            // Bytes are missing from the stream.
            Kind::Timeout => output.push(Item::Close, now),
            _ => output.append(&mut self.input),
        }
    }

    pub fn has_room(&self) -> bool {
        self.input.weight() < if self.kind == Kind::Latency { LATENCY_CAPACITY } else { CAPACITY }
    }

    /// Gives the time at which it has more to do.
    pub fn advance(&mut self, now: Instant, may_cut: bool, output: &mut Queue) -> Option<Instant> {
        while self.input.front().is_some() && !self.is_spent {
            let (due, bytes) = self.departure.or_else(|| self.plan(may_cut))?;
            if due > now {
                self.departure = Some((due, bytes));
                return Some(due);
            }
            (self.departure, self.latest) = (None, self.latest.max(due));
            let (item, _) = self.input.take(if may_cut { bytes } else { WHOLE })?;
            self.let_go(item, due, output);
        }
        while self.input.take(WHOLE).is_some() {}
        let is_timing = self.kind == Kind::Timeout && self.values[0] > 0 && !self.is_spent;
        let deadline = is_timing.then(|| self.latest + millis(self.values[0]))?;
        if deadline <= now {
            self.finish(Item::Close, deadline, output);
        }
        Some(deadline).filter(|_| !self.is_spent)
    }

    /// Uniform, from `mean - spread` and below `mean + spread`.
    fn around(&mut self, mean: i64, spread: i64) -> i64 {
        let spread = spread.clamp(0, MOST);
        mean.clamp(-MOST, MOST) - spread + self.dice.below(2 * spread as u64) as i64
    }

    /// When the first item is to leave, and how many of its bytes. `None` if never.
    fn plan(&mut self, may_cut: bool) -> Option<(Instant, usize)> {
        let (size, came) = match self.input.front()? {
            (Item::Data(bytes), came) => (Some(bytes.len()), *came),
            (_, came) => (None, *came),
        };
        let [first, second, third] = self.values;
        Some(match (self.kind, size) {
            (Kind::Latency, Some(_)) => (self.latest.max(came + millis(self.around(first, second))), WHOLE),
            (Kind::Bandwidth, Some(_)) if first <= 0 => return None,
            (Kind::Bandwidth, Some(size)) => {
                // A rate in KB a second is one in bytes a millisecond, and a piece takes 100 ms at most.
                let piece = if may_cut { size.min(first.min(MOST) as usize * 100) } else { size };
                (came.max(self.latest) + Duration::from_secs_f64(piece as f64 / first as f64 / 1e3), piece)
            }
            (Kind::Slicer, Some(_)) => {
                let piece = if first > 0 { self.around(first, second).max(1) as usize } else { WHOLE };
                (came.max(self.latest + millis(third) / 1000), piece)
            }
            (Kind::SlowClose, None) | (Kind::ResetPeer, _) => (came + millis(first), WHOLE),
            (Kind::LimitData, Some(_)) => (came, first.saturating_sub(self.bytes_passed).max(0) as usize),
            _ => (came.max(self.latest), WHOLE),
        })
    }

    fn let_go(&mut self, item: Item, time: Instant, output: &mut Queue) {
        match (self.kind, &item) {
            (Kind::ResetPeer, _) => self.finish(Item::Reset, time, output),
            (Kind::Timeout, Item::Data(_)) => {}
            (Kind::LimitData, Item::Data(bytes)) => {
                let is_within = self.bytes_passed < self.values[0];
                self.bytes_passed += bytes.len() as i64;
                if is_within {
                    output.push(item, time);
                }
                if self.bytes_passed >= self.values[0] {
                    self.finish(Item::Close, time, output);
                }
            }
            _ => output.push(item, time),
        }
    }

    fn finish(&mut self, ending: Item, time: Instant, output: &mut Queue) {
        self.is_spent = true;
        output.push(ending, time);
    }
}
