//! Measures what a run in timed mode uses, and compares that with its budget.

use crate::TimedModeHangLimits;
use crate::state::{TimedModeRun, TracedThread};
use linux::memory_usage::resident_bytes;
use linux::process;
use linux::status::ProcStatus;
use std::time::Duration;
use tracer::run::HangReason;

impl TimedModeRun {
    /// Updates the run's usage, and returns the budget that it has passed, if any. `passed` is the time since the
    /// previous call.
    pub(crate) fn check_budget(&mut self, budget: &TimedModeHangLimits, passed: Duration) -> Option<HangReason> {
        let mut cpu_time_used = Duration::ZERO;
        for (&pid, process) in &mut self.processes {
            let now = process::cpu_time(pid).unwrap_or(process.cpu_time);
            cpu_time_used += now.saturating_sub(std::mem::replace(&mut process.cpu_time, now));
        }
        let is_busy = |(id, thread): (_, &TracedThread)| {
            ProcStatus::for_pid(id).is_ok_and(|status| {
                status.is_runnable() || status.is_in_tracing_stop() && thread.delayed_until.is_none()
            })
        };
        let is_idle = cpu_time_used < passed / 2 && !self.threads.iter().any(is_busy);
        self.usage.charged_time += if is_idle { passed } else { cpu_time_used };
        self.measure_memory();
        if self.usage.charged_time > budget.charged_time || self.started.elapsed() > budget.wall_time {
            return Some(HangReason::Time);
        }
        (self.usage.peak_resident > budget.resident).then_some(HangReason::Memory)
    }

    /// Updates the peaks of memory and file space. A process that has just exited counts as empty.
    pub(crate) fn measure_memory(&mut self) {
        let mut resident = self.memory_files.bytes(self.processes.keys().copied());
        for status in self.processes.keys().flat_map(ProcStatus::for_pid) {
            resident += resident_bytes(&status);
            self.usage.peak_address_space =
                self.usage.peak_address_space.max(status.size_in_bytes("VmPeak").unwrap_or(0));
        }
        self.usage.peak_resident = self.usage.peak_resident.max(resident);
        self.usage.peak_file_bytes = self.usage.peak_file_bytes.max(self.files.tree.used_bytes().unwrap_or(0));
    }
}
