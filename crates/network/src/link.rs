//! The model of one direction of the link between two hosts: its queue, its delay and its random errors.

use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A link's queue holds as much as the link can send in this time, but at least [`QUEUE_BYTES`].
const QUEUE_TIME: Duration = Duration::from_millis(100);
const QUEUE_BYTES: usize = 16 << 10;
const CROSS_PACKET_BYTES: usize = 1500;
/// How far back cross traffic is simulated. Anything older has left no trace in the queue.
const CROSS_TRAFFIC_HORIZON: Duration = Duration::from_secs(1);
/// The least time by which a reordered frame is held back. It is otherwise held for the link's delay once more.
const MIN_REORDER_DELAY: Duration = Duration::from_millis(5);

/// The delay, bandwidth and error rates of a link in one direction. Each rate is a probability for each frame.
#[derive(Clone, Copy, Default, PartialEq, Debug, Serialize, Deserialize)]
pub struct LinkConditions {
    pub delay: Duration,
    pub jitter: Duration,
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub corruption: f64,
    /// The bandwidth in bits a second, or `None` for no limit.
    pub bandwidth: Option<f64>,
    /// The share of the bandwidth that simulated background traffic takes.
    pub cross_traffic: f64,
}

impl LinkConditions {
    /// Returns the conditions of a path that goes through both links, one after the other.
    pub fn combine(self, other: Self) -> Self {
        let either = |one: f64, other: f64| 1.0 - (1.0 - one) * (1.0 - other);
        Self {
            delay: self.delay + other.delay,
            jitter: self.jitter + other.jitter,
            loss: either(self.loss, other.loss),
            duplication: either(self.duplication, other.duplication),
            reordering: either(self.reordering, other.reordering),
            corruption: either(self.corruption, other.corruption),
            bandwidth: self.bandwidth.into_iter().chain(other.bandwidth).reduce(f64::min),
            cross_traffic: self.cross_traffic + other.cross_traffic,
        }
    }

    /// Whether the conditions depend on the size or number of packets, so that hosts must not send oversized frames.
    pub fn is_per_packet(self) -> bool {
        self.loss + self.duplication + self.reordering + self.corruption > 0.0 || self.bandwidth.is_some()
    }
}

/// When and in what state one copy of a frame reaches the other end of a link.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct LinkFrameArrival {
    pub due: Duration,
    /// If the frame is corrupted, a random number that picks the bit to flip.
    pub corrupt: Option<u64>,
}

/// The state of one direction of an emulated link. Its times count from any fixed moment.
pub struct EmulatedLinkDirection {
    pub conditions: LinkConditions,
    rng: SeededRng,
    /// When the queue will be empty.
    busy_until: Duration,
    next_cross_packet: Duration,
    /// When the latest frame arrives. Jitter lets no later frame arrive before it.
    last_due: Duration,
}

impl EmulatedLinkDirection {
    pub fn new(conditions: LinkConditions, rng: SeededRng) -> Self {
        Self {
            conditions,
            rng,
            busy_until: Duration::ZERO,
            next_cross_packet: Duration::ZERO,
            last_due: Duration::ZERO,
        }
    }

    /// Queues `bytes` at the time `now`, and returns when they will have been sent. Returns `None` if the queue is
    /// full.
    fn enqueue(&mut self, now: Duration, bytes: usize, bandwidth: f64) -> Option<Duration> {
        let time_for = |bytes: usize| Duration::from_secs_f64(8.0 * bytes as f64 / bandwidth);
        if self.busy_until.saturating_sub(now) > QUEUE_TIME.max(time_for(QUEUE_BYTES)) {
            return None;
        }
        self.busy_until = self.busy_until.max(now) + time_for(bytes);
        Some(self.busy_until)
    }

    /// Queues the cross traffic up to `now`. It is a Poisson stream, which is simulated only when a real frame arrives.
    fn enqueue_cross_traffic(&mut self, now: Duration, bandwidth: f64) {
        if self.conditions.cross_traffic == 0.0 {
            self.next_cross_packet = now;
            return;
        }
        let mean_gap = 8.0 * CROSS_PACKET_BYTES as f64 / (bandwidth * self.conditions.cross_traffic);
        self.next_cross_packet = self.next_cross_packet.max(now.saturating_sub(CROSS_TRAFFIC_HORIZON));
        while self.next_cross_packet < now {
            self.enqueue(self.next_cross_packet, CROSS_PACKET_BYTES, bandwidth);
            self.next_cross_packet += Duration::from_secs_f64((mean_gap * self.rng.exponential()).clamp(1e-9, 1e3));
        }
    }

    /// Sends a frame of `bytes` bytes, and returns its arrivals: none if it is lost, and two if it is duplicated.
    pub fn transmit(&mut self, now: Duration, bytes: usize) -> impl Iterator<Item = LinkFrameArrival> + use<> {
        let LinkConditions { delay, jitter, loss, duplication, reordering, corruption, bandwidth, .. } =
            self.conditions;
        let sent = bandwidth.map_or(Some(now), |bandwidth| {
            self.enqueue_cross_traffic(now, bandwidth);
            self.enqueue(now, bytes, bandwidth)
        });
        let arrival = sent.filter(|_| !self.rng.chance(loss)).map(|sent| {
            let jitter_offset =
                if jitter.is_zero() { Duration::ZERO } else { jitter.mul_f64(2.0 * self.rng.next_f64()) };
            self.last_due = self.last_due.max(sent + (delay + jitter_offset).saturating_sub(jitter));
            let hold = if self.rng.chance(reordering) { delay.max(MIN_REORDER_DELAY) } else { Duration::ZERO };
            LinkFrameArrival {
                due: self.last_due + hold,
                corrupt: self.rng.chance(corruption).then(|| self.rng.below(u64::MAX)),
            }
        });
        arrival.into_iter().chain(arrival.filter(|_| self.rng.chance(duplication)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const MS: Duration = Duration::from_millis(1);

    /// Sends 10,000 frames of 1,000 bytes, `gap` apart, and returns each arrival with the time that its frame was sent.
    fn stream(conditions: LinkConditions, gap: Duration) -> Vec<(Duration, LinkFrameArrival)> {
        let mut path = EmulatedLinkDirection::new(conditions, SeededRng::new(1, 1));
        (0..10_000)
            .flat_map(|index| path.transmit(gap * index, 1000).map(move |arrival| (gap * index, arrival)))
            .collect()
    }

    #[test]
    fn each_share_is_met() {
        let none = LinkConditions::default();
        let is_near = |count: usize, wanted: usize| count.abs_diff(wanted) < 120;
        assert!(is_near(stream(LinkConditions { loss: 0.1, ..none }, MS).len(), 9000));
        assert!(is_near(stream(LinkConditions { duplication: 0.1, ..none }, MS).len(), 11_000));
        assert!(is_near(
            stream(LinkConditions { corruption: 0.1, ..none }, MS)
                .iter()
                .filter(|(_, arrival)| arrival.corrupt.is_some())
                .count(),
            1000
        ));
        let reordered = stream(LinkConditions { reordering: 0.1, ..none }, MS);
        assert!(is_near(reordered.windows(2).filter(|pair| pair[0].1.due > pair[1].1.due).count(), 900));
    }

    #[test]
    fn a_full_link_sends_at_its_bandwidth_and_drops_the_rest() {
        let arrivals = stream(LinkConditions { bandwidth: Some(4e6), ..LinkConditions::default() }, MS);
        assert!((5000..5100).contains(&arrivals.len()), "{}", arrivals.len());
        assert!(arrivals.iter().all(|(sent, arrival)| arrival.due - *sent <= QUEUE_TIME + 2 * MS));
    }

    /// The mean wait in a queue with random arrivals of one size is known: ρ / 2(1 − ρ) times a packet's own time.
    #[test]
    fn cross_traffic_makes_frames_wait_as_queueing_theory_says() {
        let arrivals =
            stream(LinkConditions { bandwidth: Some(12e6), cross_traffic: 0.8, ..LinkConditions::default() }, 100 * MS);
        let waits = arrivals.iter().map(|(sent, arrival)| (arrival.due - *sent).as_secs_f64() * 1e3 - 8.0 / 12.0);
        let mean = waits.sum::<f64>() / arrivals.len() as f64;
        assert!((1.85..2.25).contains(&mean), "{mean}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn jitter_keeps_frames_in_order_and_within_its_bounds(delay in 0u32..50, jitter in 0u32..50, gap in 0u32..5) {
            let (delay, jitter) = (MS * delay, MS * jitter);
            let arrivals = stream(LinkConditions { delay, jitter, ..LinkConditions::default() }, MS * gap);
            prop_assert!(arrivals.len() == 10_000 && arrivals.is_sorted_by_key(|(_, arrival)| arrival.due));
            let bounds = delay.saturating_sub(jitter)..=delay + jitter;
            prop_assert!(arrivals.iter().all(|(sent, arrival)| bounds.contains(&(arrival.due - *sent))));
        }
    }
}
