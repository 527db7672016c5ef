//! What a run in timed mode uses, and may use.

use super::{TimedRun, TracedThread};
use crate::run::HangReason;
use linux::process;
use linux::status::ProcStatus;
use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct ResourceUsage {
    /// Until the program itself ended.
    pub wall_time: Duration,
    /// The most at once.
    pub peak_threads: usize,
    /// The most resident bytes of all processes together, and the largest address space of one.
    pub peak_resident: u64,
    pub peak_address_space: u64,
    /// The most bytes that it was seen to have in files.
    pub peak_file_bytes: u64,
    /// Time spent computing, or with no thread able to. Time spent waiting for a core or for the tracer is not its own.
    charged_time: Duration,
}

pub struct ResourceBudget {
    pub charged_time: Duration,
    pub wall_time: Duration,
    pub threads: usize,
    pub resident: u64,
}

impl ResourceBudget {
    /// For a faulted run, which may also wait for `delay`.
    pub fn from_golden(golden: &ResourceUsage, delay: Duration) -> Self {
        let own_time = 4 * golden.wall_time + Duration::from_secs(1) + delay;
        let (threads, resident) = (4 * golden.peak_threads + 256, 4 * golden.peak_resident + (1 << 30));
        // The processor time of processes that come and go between two looks is not seen.
        Self { charged_time: own_time, wall_time: 10 * own_time, threads, resident }
    }
}

impl TimedRun {
    /// To be called at each tick, with the time since the last.
    pub(super) fn check_budget(&mut self, budget: &ResourceBudget, passed: Duration) -> Option<HangReason> {
        let mut computed = Duration::ZERO;
        for (&pid, process) in &mut self.processes {
            let now = process::cpu_time(pid).unwrap_or(process.cpu_time);
            computed += now.saturating_sub(std::mem::replace(&mut process.cpu_time, now));
        }
        let is_busy = |(id, thread): (_, &TracedThread)| {
            ProcStatus::for_pid(id)
                .is_ok_and(|it| it.is_runnable() || it.is_in_tracing_stop() && thread.delayed_until.is_none())
        };
        let is_idle = computed < passed / 2 && !self.threads.iter().any(is_busy);
        self.usage.charged_time += if is_idle { passed } else { computed };
        self.measure_memory();
        if self.usage.charged_time > budget.charged_time || self.started.elapsed() > budget.wall_time {
            return Some(HangReason::Time);
        }
        (self.usage.peak_resident > budget.resident).then_some(HangReason::Memory)
    }

    pub(super) fn measure_memory(&mut self) {
        let mut resident = 0;
        for status in self.processes.keys().flat_map(ProcStatus::for_pid) {
            resident += status.size_in_bytes("RssAnon").unwrap_or(0) + status.size_in_bytes("RssShmem").unwrap_or(0);
            self.usage.peak_address_space =
                self.usage.peak_address_space.max(status.size_in_bytes("VmPeak").unwrap_or(0));
        }
        self.usage.peak_resident = self.usage.peak_resident.max(resident);
        self.usage.peak_file_bytes = self.usage.peak_file_bytes.max(self.files.tree.used_bytes().unwrap_or(0));
    }
}
