//! How long a faulted run may go on. The machine's load never changes which side of the budget it ends on.

use crate::worker::protocol::GoldenProfile;
use std::time::{Duration, Instant};
use tracer::run::ExactRun;

/// Instructions after a fault that stay under the clock on every path. Nearly all crashes come within them.
pub const TRANSLATED_WINDOW: u64 = 100_000;
/// No core executes more instructions in a nanosecond.
const MAX_INSTRUCTIONS_PER_NANOSECOND: u64 = 32;
/// A faulted run may take this multiple of the golden run's instructions and ptrace stops, plus a fixed extra.
const GOLDEN_RUN_MULTIPLE: u64 = 4;
const EXTRA_INSTRUCTIONS: u64 = 100_000_000;
const EXTRA_STOPS: u64 = 10_000;
/// A faulted run may take this multiple of the translated golden run's CPU time, plus a fixed extra.
const CPU_TIME_MULTIPLE: u32 = 100;
const EXTRA_CPU_TIME: Duration = Duration::from_secs(20);

/// What the native golden run took.
pub struct NativeRunCost {
    pub cpu_time: Duration,
    pub stops: u64,
}

pub struct HangBudget {
    pub instructions: u64,
    stops: u64,
    /// A few instructions can take any time at all, if each copies or reads a great deal.
    cpu_time: Duration,
    timeout: Option<Duration>,
    pub golden_instructions: u64,
    /// How many times longer the golden run takes under the clock.
    pub slowdown: f64,
    /// For each step through the golden run, the native time from its start to the end.
    time_left: Vec<Duration>,
}

/// How much processor time a native tail can have used and still be known to have kept the budget.
#[derive(Clone, Copy)]
pub struct NativeCpuAllowance {
    pub any_termination: Duration,
    /// A run that ends as the golden one does has also had the rest of the golden run's work to do.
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
            stops: unless_timeout(GOLDEN_RUN_MULTIPLE * (native.stops + golden.calls) + EXTRA_STOPS),
            cpu_time: if timeout.is_some() {
                Duration::MAX
            } else {
                CPU_TIME_MULTIPLE * translated_time + EXTRA_CPU_TIME
            },
            timeout,
            golden_instructions,
            slowdown: translated_time.div_duration_f64(native.cpu_time),
            time_left: [Duration::ZERO].iter().chain(&golden.time_samples).map(native_time_left).collect(),
        }
    }

    /// For a fault that comes now.
    pub fn apply_to(&self, run: &mut ExactRun) {
        run.max_stops = self.stops;
        run.tracee.watchdog.deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        run.tracee.watchdog.cpu_limit = Some(self.cpu_time);
    }

    /// For a tail that starts after `executed` instructions. `None` if the budget is one of time anyway.
    pub fn native_allowance(&self, executed: u64) -> Option<NativeCpuAllowance> {
        if self.timeout.is_some() {
            return None;
        }
        let min_time_to_exhaust =
            |from: u64| Duration::from_nanos(self.instructions.saturating_sub(from) / MAX_INSTRUCTIONS_PER_NANOSECOND);
        let step = (self.time_left.len() as u64 - 1) * executed / self.golden_instructions.max(1);
        let golden_work = self.time_left.get(step as usize).copied().unwrap_or_default();
        let any_termination = min_time_to_exhaust(executed);
        Some(NativeCpuAllowance {
            any_termination,
            golden_termination: any_termination.max(golden_work + min_time_to_exhaust(self.golden_instructions)),
        })
    }
}
