//! The loop that starts operations when they are due, and sheds load when the generator itself cannot keep up.

use super::exchange::WorkloadOperation;
use super::operation::{self, DueOperation};
use super::overload::{GeneratorOverloadDetector, LoadGeneratorSample};
use super::pacer::{HighResolutionTimer, RatePacer};
use super::state::LoadGenerator;
use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{OVERLAPPING_BURST, WorkloadProtocolDriver};
use anyhow::Result;
use results::service::{OperationAction, ServiceEventRecord};
use std::rc::Rc;
use std::time::Duration;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep};

/// The most bursts of operations that are started before the loop lets answers be read.
const MAX_BURSTS_PER_ITERATION: usize = 64;
/// The loop reads the current rate, and passes records to the recorder, at least this often.
const TICK: Duration = Duration::from_millis(10);
/// An operation that starts later than this after it was due has been held up by the generator.
const LATE_THRESHOLD_SECONDS: f64 = 0.02;
/// The loop yields for a shorter wait than this, because setting a timer would take longer.
const MIN_SLEEP_SECONDS: f64 = 20e-6;

/// The state of the loop that starts a workload's operations. Times are in seconds from `origin`.
struct OpenLoopSender<D: WorkloadProtocolDriver> {
    generator: Rc<LoadGenerator<D>>,
    origin: Instant,
    duration: f64,
    /// How many operations are due at the same moment. The pacer counts such bursts.
    burst_size: u64,
    pacer: RatePacer,
    overload: GeneratorOverloadDetector,
    /// The index, in the list of targets, of the node that gets the next operation.
    next_target: usize,
    sent: u64,
    /// How many of the sent operations the generator held up.
    late: u64,
    /// How many operations were skipped because the generator was behind.
    unsent: u64,
}

/// Sends operations for `duration` from `origin`, waits for the last to end, and records whether the rate was kept.
pub async fn run<D: WorkloadProtocolDriver>(
    generator: Rc<LoadGenerator<D>>,
    origin: Instant,
    duration: Duration,
) -> Result<()> {
    let context = &generator.context;
    let default_burst = if context.mix.needs_overlap() { OVERLAPPING_BURST } else { generator.driver.burst_size() };
    let burst_size = context.keys.burst.unwrap_or(default_burst).into();
    let mut open_loop = OpenLoopSender {
        origin,
        duration: duration.as_secs_f64(),
        burst_size,
        pacer: RatePacer::new(generator.context.rate() / burst_size as f64),
        overload: GeneratorOverloadDetector::default(),
        next_target: 0,
        sent: 0,
        late: 0,
        unsent: 0,
        generator,
    };
    open_loop.send_all().await?;
    while open_loop.generator.in_flight.get() > 0 {
        sleep(TICK).await;
    }
    open_loop.flush_records();
    open_loop.record_pace();
    Ok(())
}

impl<D: WorkloadProtocolDriver> OpenLoopSender<D> {
    fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    async fn send_all(&mut self) -> Result<()> {
        let mut timer = HighResolutionTimer::new()?;
        let mut last_flush = self.origin;
        let mut has_slept = true;
        while self.now() < self.duration || self.pacer.is_due_before(self.duration) {
            let now = self.now();
            self.pacer.set_rate(now, self.generator.context.rate() / self.burst_size as f64);
            self.shed_load(now, has_slept);
            for _ in 0..MAX_BURSTS_PER_ITERATION {
                let Some(due) = self.pacer.take_before(now.min(self.duration)) else { break };
                for _ in 0..self.burst_size {
                    self.start_operation(due, now);
                }
            }
            if last_flush.elapsed() >= TICK {
                self.flush_records();
                last_flush = Instant::now();
            }
            let wait = (self.pacer.next_due() - self.now()).min(TICK.as_secs_f64());
            has_slept = wait >= MIN_SLEEP_SECONDS;
            if has_slept { timer.sleep(Duration::from_secs_f64(wait)).await? } else { yield_now().await }
        }
        Ok(())
    }

    /// Skips the operations that would time out through the generator's own delay, which is not the service's fault.
    fn shed_load(&mut self, now: f64, has_slept: bool) {
        let timeout = self.generator.timeout.as_secs_f64();
        self.skip_before(now - timeout / 2.0);
        let backlog = self.generator.backlog.get();
        let sample =
            LoadGeneratorSample { time: now, sent: self.sent, responses: self.generator.responses.get(), backlog };
        if let Some(sent_while_overloaded) = self.overload.update(sample, has_slept) {
            // New operations would also wait behind the backlog that the generator has caused.
            let backlog_wait = backlog as f64 / self.generator.context.rate();
            if backlog_wait > LATE_THRESHOLD_SECONDS {
                self.late += sent_while_overloaded;
            }
            self.skip_before(now + backlog_wait - timeout / 4.0);
        }
    }

    fn skip_before(&mut self, time: f64) {
        self.unsent += self.burst_size * self.pacer.skip_before(time.min(self.duration));
    }

    fn start_operation(&mut self, due: f64, now: f64) {
        let operation = DueOperation { start_s: due, operation: self.next_operation(due), node: self.next_node() };
        self.sent += 1;
        if now - due > LATE_THRESHOLD_SECONDS {
            self.late += 1;
        }
        self.generator.in_flight.update(|count| count + 1);
        let (generator, origin) = (self.generator.clone(), self.origin);
        spawn_local(async move { operation::perform(&generator, origin, operation).await });
    }

    fn next_operation(&self, due: f64) -> WorkloadOperation {
        let LoadGenerator { driver, context, planner, targets, .. } = &*self.generator;
        if let Some(action) = driver.custom_action(self.sent) {
            return action.into();
        }
        if context.mix == WorkloadOperationFamily::Requests {
            return OperationAction::Request(self.sent / targets.len() as u64).into();
        }
        let mut planner = planner.borrow_mut();
        planner.register_rereads.observe_node_stops(context.control.node_stops(), due);
        planner.next(self.sent + 1)
    }

    /// The next target in turn that can take an operation, or `None` if none can.
    fn next_node(&mut self) -> Option<usize> {
        let LoadGenerator { targets, context, .. } = &*self.generator;
        for _ in 0..targets.len() {
            let node = targets[self.next_target];
            self.next_target = (self.next_target + 1) % targets.len();
            if context.control.is_member(node) && (!D::SKIPS_DOWN_NODES || context.control.is_up(node)) {
                return Some(node);
            }
        }
        None
    }

    fn flush_records(&self) {
        self.generator.context.recorder.record_all(self.generator.records.take());
    }

    /// Records whether the generator kept up with its rate, and adds a note if it did not.
    fn record_pace(&self) {
        let Self { sent, unsent, .. } = *self;
        let recorder = &self.generator.context.recorder;
        let late = self.late.min(sent);
        // A shared machine stalls now and then, so up to 5% of the operations may be late.
        let kept_up = unsent == 0 && late * 20 <= sent;
        let (dropped, long_waits) = (self.generator.dropped_from_queue.get(), self.generator.long_waits.get());
        recorder
            .record(ServiceEventRecord::WorkloadPace { unsent: unsent + dropped, kept_up: kept_up && dropped == 0 });
        if dropped > 0 || 2 * long_waits > sent {
            recorder.note(format!(
                "The workload's own connections were all busy: {long_waits} of {sent} operations had to wait for one, and \
                 {dropped} were not sent. Latencies include that wait; raise connections, or lower the rate."
            ));
        }
        if !kept_up {
            recorder.note(format!(
                "The workload could not keep up with its rate: {unsent} operations were not sent, and about {late} of the {sent} \
                 that were went out over {:.0} ms late. Latencies include that delay; lower the rate.",
                1e3 * LATE_THRESHOLD_SECONDS
            ));
        }
    }
}
