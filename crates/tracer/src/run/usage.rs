//! The processor time and the memory that all processes of an exact-mode run use together.

use super::ExactModeRun;
use linux::memory_usage::resident_bytes;
use linux::process;
use linux::status::ProcStatus;
use std::time::Duration;

/// The CPU time after which a process's memory is measured again when it is switched out.
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_millis(4);

/// What one process had used when it was last switched out.
#[derive(Clone, Copy, Default)]
pub(super) struct ProcessUsageSample {
    cpu_time: Duration,
    resident: u64,
    /// The CPU time that the process had used when `resident` was measured.
    resident_measured_at: Duration,
}

/// What a run has needed, from which the limits of faulted runs are derived. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub struct ExactRunResourceUsage {
    /// The most threads that existed at once, in all processes, or 0 if there was only ever one.
    pub peak_threads: usize,
    /// The most resident memory of any process, with that of the others at its end.
    pub peak_resident: u64,
    /// The part of that which no file backs.
    pub peak_private: u64,
    /// The largest address space of any process, with the resident memory of the others at its end.
    pub peak_address_space: u64,
    /// The bytes that all processes have written.
    pub written: u64,
}

impl ExactModeRun {
    /// The CPU time that the run's processes have used since it was started or forked.
    pub fn cpu_time(&self) -> Duration {
        self.cpu_time_elsewhere + self.own_cpu_time()
    }

    fn own_cpu_time(&self) -> Duration {
        let measured = (!self.tracee.has_ended()).then(|| process::cpu_time(self.tracee.pid()).ok()).flatten();
        measured.unwrap_or(self.own_usage.cpu_time)
    }

    /// Makes the run end as a hang once [`cpu_time`](Self::cpu_time) passes `limit`.
    pub fn limit_cpu_time(&mut self, limit: Duration) {
        self.tracee.watchdog.cpu_limit = Some(limit.saturating_sub(self.cpu_time_elsewhere));
    }

    /// Returns what a golden run that has ended has needed.
    pub fn resource_usage(&mut self) -> ExactRunResourceUsage {
        self.record_process_usage();
        self.usage
    }

    /// Notes what the current process has used, before it ends.
    pub(super) fn record_process_usage(&mut self) {
        self.own_usage.cpu_time = self.own_cpu_time();
        let pid = self.tracee.pid();
        let is_golden = self.access_log.is_some() && !self.tracee.has_ended();
        let Some(Ok(status)) = is_golden.then(|| ProcStatus::for_pid(pid)) else { return };
        let size = |field| status.size_in_bytes(field).unwrap_or(0);
        let others: u64 = self.switched_out.values().map(|process| process.usage.resident).sum();
        let usage = &mut self.usage;
        usage.peak_resident = usage.peak_resident.max(size("VmHWM") + others);
        usage.peak_private = usage.peak_private.max(size("VmHWM").saturating_sub(size("RssFile")) + others);
        usage.peak_address_space = usage.peak_address_space.max(size("VmPeak") + others);
        // A kernel without I/O accounting has no such file. The count only adds headroom to a limit.
        usage.written +=
            ProcStatus::read(&format!("/proc/{pid}/io")).and_then(|io| io.number("wchar", 10)).unwrap_or(0);
    }

    /// Measures the current process, which another with the usage `incoming` is about to replace, and returns its
    /// usage. The watchdog's limits, which apply to one process, become what the others leave to that one.
    pub(super) fn exchange_usage(&mut self, incoming: ProcessUsageSample) -> ProcessUsageSample {
        let mut outgoing = ProcessUsageSample { cpu_time: self.own_cpu_time(), ..self.own_usage };
        if self.tracee.has_ended() {
            outgoing.resident = 0;
        } else if outgoing.cpu_time > outgoing.resident_measured_at + MEMORY_SAMPLE_INTERVAL {
            outgoing.resident = ProcStatus::for_pid(self.tracee.pid()).map_or(0, |status| resident_bytes(&status));
            outgoing.resident_measured_at = outgoing.cpu_time;
        }
        self.cpu_time_elsewhere = (self.cpu_time_elsewhere + outgoing.cpu_time).saturating_sub(incoming.cpu_time);
        let watchdog = &mut self.tracee.watchdog;
        watchdog.cpu_limit =
            watchdog.cpu_limit.map(|limit| limit.saturating_add(incoming.cpu_time).saturating_sub(outgoing.cpu_time));
        watchdog.resident_limit = watchdog
            .resident_limit
            .map(|limit| limit.saturating_add(incoming.resident).saturating_sub(outgoing.resident));
        self.own_usage = incoming;
        outgoing
    }
}
