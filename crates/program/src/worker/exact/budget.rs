//! The budget after which a faulted run counts as a hang.
//!
//! The budget is counted in instructions and ptrace stops, so that the machine's load does not change an outcome. A
//! generous limit on CPU time only backs it up. `--timeout` replaces all three with a wall-clock deadline.
//!
//! A run that finishes natively has no instruction count. Its outcome is accepted only if it used too little CPU time
//! to have exceeded the budget. Otherwise the injector repeats it under the translator, which counts.
//!
//! A run that uses up its instructions may only be spinning, while the thread or the timer that it waits for never gets
//! its turn. If there is one, the run gets a second, smaller budget, in which its threads are preempted.

use crate::worker::protocol::GoldenProfile;
use outcome::FailedCallTraits;
use results::InjectionRecord;
use std::time::{Duration, Instant};
use tracer::run::ExactModeRun;

/// The number of instructions after a fault for which a run does not go native, so that the latency of a crash is
/// measured. Nearly all crashes happen within this window.
pub const TRANSLATED_WINDOW: u64 = 100_000;
/// An upper bound on the speed of any core.
const MAX_INSTRUCTIONS_PER_NANOSECOND: u64 = 32;
/// A faulted run may take this multiple of the golden run's instructions and ptrace stops, plus a fixed extra.
const GOLDEN_RUN_MULTIPLE: u64 = 4;
const EXTRA_INSTRUCTIONS: u64 = 100_000_000;
/// A failed call may lead into correct code that the golden run never executes. Printing one backtrace with its source
/// lines takes several hundred million instructions.
const ERROR_PATH_INSTRUCTIONS: u64 = 5_000_000_000;
/// It may also sleep before it tries again while another thread polls, and run commands.
const ERROR_PATH_STOPS_WHILE_SLEEPING: u64 = 250_000;
const ERROR_PATH_IMAGES: u64 = 1_000;
/// A run with another schedule may take this multiple of the longest that has ended, plus a fixed extra. Its threads
/// spin while they wait for one that is held back.
const SCHEDULE_MULTIPLE: u64 = 10;
const EXTRA_SCHEDULE_INSTRUCTIONS: u64 = 1_000_000_000;
const EXTRA_SCHEDULE_STOPS_PER_THREAD: u64 = 4_000;
const EXTRA_STOPS: u64 = 10_000;
const EXTRA_CPU_QUERIES: u64 = 2_000;
const EXTRA_THREADS: usize = 256;
/// A faulted run may take this multiple of the translated golden run's CPU time, plus a fixed extra.
const CPU_TIME_MULTIPLE: u32 = 100;
const EXTRA_CPU_TIME: Duration = Duration::from_secs(20);

/// The CPU time and the number of ptrace stops that the golden run took without the translator.
pub struct NativeRunCost {
    pub cpu_time: Duration,
    pub stops: u64,
    /// The most threads that it had at once, or 0 if it only ever had one.
    pub peak_threads: usize,
}

/// The limits on instructions, ptrace stops and time beyond which a faulted run counts as a hang.
#[derive(Clone)]
pub struct HangBudget {
    instructions: u64,
    /// The further instructions for which the threads of a run are preempted.
    preempted_instructions: u64,
    threads: usize,
    stops: u64,
    cpu_queries: u64,
    /// The limit on CPU time. A few instructions can take any time at all, if each copies or reads a great deal.
    cpu_time: Duration,
    timeout: Option<Duration>,
    pub golden_instructions: u64,
    pub golden_stops: u64,
    /// The factor by which the golden run is slower under the translator than natively.
    pub slowdown: f64,
    /// Whether the golden run has threads, and saves more in ptrace stops under the translator than it loses there.
    pub is_translator_faster: bool,
    /// The native CPU time that the golden run still needs, at evenly spaced instruction counts from its start to its
    /// end.
    time_left: Vec<Duration>,
}

/// The CPU time within which a run that finishes natively is known to have kept its instruction budget.
#[derive(Clone, Copy)]
pub struct NativeRunCpuTimeAllowance {
    /// The allowance for a run that ends in any way.
    pub any_termination: Duration,
    /// The allowance for a run that ends as the golden run does, and so has also had the rest of that run's work to do.
    pub golden_termination: Duration,
}

impl HangBudget {
    pub fn new(golden: &GoldenProfile, native: &NativeRunCost, timeout: Option<Duration>) -> Self {
        let translated_time = golden.time_samples.last().copied().unwrap_or_default();
        let native_time_left =
            |spent: &Duration| native.cpu_time.mul_f64(1.0 - spent.div_duration_f64(translated_time).min(1.0));
        let golden_instructions = golden.instructions.unwrap_or(0);
        let unless_timeout = |budget| if timeout.is_some() { u64::MAX } else { budget };
        Self {
            instructions: unless_timeout(GOLDEN_RUN_MULTIPLE * golden_instructions + EXTRA_INSTRUCTIONS),
            preempted_instructions: golden_instructions + EXTRA_INSTRUCTIONS,
            threads: GOLDEN_RUN_MULTIPLE as usize * native.peak_threads + EXTRA_THREADS,
            stops: unless_timeout(GOLDEN_RUN_MULTIPLE * (native.stops + golden.calls) + EXTRA_STOPS),
            cpu_queries: unless_timeout(GOLDEN_RUN_MULTIPLE * golden.cpu_queries + EXTRA_CPU_QUERIES),
            cpu_time: if timeout.is_some() {
                Duration::MAX
            } else {
                CPU_TIME_MULTIPLE * translated_time + EXTRA_CPU_TIME
            },
            timeout,
            golden_instructions,
            golden_stops: native.stops,
            slowdown: translated_time.div_duration_f64(native.cpu_time),
            is_translator_faster: native.peak_threads > 0 && translated_time < native.cpu_time,
            time_left: [Duration::ZERO].iter().chain(&golden.time_samples).map(native_time_left).collect(),
        }
    }

    /// Makes room for runs whose threads are in any order, given the most instructions, stops and threads so far.
    pub fn widen_for_schedules(&mut self, instructions: u64, stops: u64, threads: u64) {
        let instructions = instructions.max(self.golden_instructions);
        self.instructions = self.instructions.max(SCHEDULE_MULTIPLE * instructions + EXTRA_SCHEDULE_INSTRUCTIONS);
        self.stops = self.stops.max(SCHEDULE_MULTIPLE * stops + EXTRA_SCHEDULE_STOPS_PER_THREAD * threads);
    }

    /// The CPU time that the golden run takes without the translator.
    pub fn native_time(&self) -> Duration {
        self.time_left[0]
    }

    /// Returns the limit on the instructions of the run that has this row's fault, counted from the program's start.
    pub fn instruction_limit(&self, row: &InjectionRecord) -> u64 {
        self.unpreempted_limit(row).saturating_add(self.preempted_instructions)
    }

    /// Returns the part of that limit for which the run keeps the campaign's scheduling policy.
    fn unpreempted_limit(&self, row: &InjectionRecord) -> u64 {
        self.instructions.saturating_add(FailedCallTraits::of(row).map_or(0, |_| ERROR_PATH_INSTRUCTIONS))
    }

    /// Has the threads of a row's run preempted once it has used up the instructions for which they are not.
    pub fn preempt_once_overdue(&self, run: &mut ExactModeRun, row: &InjectionRecord) {
        run.preemptive_from = self.unpreempted_limit(row);
    }

    /// Sets the limits on stops, time and memory in a run that is about to get the fault of this row.
    pub fn apply_to(&self, run: &mut ExactModeRun, row: &InjectionRecord) {
        self.preempt_once_overdue(run, row);
        run.max_threads = self.threads;
        run.max_stops = self.stops;
        run.max_cpu_queries = self.cpu_queries;
        if FailedCallTraits::of(row).is_some() {
            run.spare_stops_while_sleeping = ERROR_PATH_STOPS_WHILE_SLEEPING;
            run.max_credited_images = ERROR_PATH_IMAGES;
        }
        run.tracee.watchdog.resident_limit = Some(run.kernel.memory_cap());
        run.tracee.watchdog.deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        run.limit_cpu_time(self.cpu_time);
    }

    /// Returns the allowance for the run of a row that goes native after `executed` instructions, or `None` if
    /// `--timeout` replaces the instruction budget.
    pub fn native_allowance(&self, executed: u64, row: &InjectionRecord) -> Option<NativeRunCpuTimeAllowance> {
        if self.timeout.is_some() {
            return None;
        }
        let limit = self.unpreempted_limit(row);
        let min_time_to_exhaust =
            |from: u64| Duration::from_nanos(limit.saturating_sub(from) / MAX_INSTRUCTIONS_PER_NANOSECOND);
        let step = (self.time_left.len() as u64 - 1) * executed / self.golden_instructions.max(1);
        let golden_work = self.time_left.get(step as usize).copied().unwrap_or_default();
        let any_termination = min_time_to_exhaust(executed);
        Some(NativeRunCpuTimeAllowance {
            any_termination,
            golden_termination: any_termination.max(golden_work + min_time_to_exhaust(self.golden_instructions)),
        })
    }
}
