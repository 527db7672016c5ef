//! What a run in timed mode uses, and may use.

use super::{Crowd, Thread};
use crate::run::Hang;
use linux::process;
use linux::status::Status;
use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Until the program itself ended.
    pub wall_time: Duration,
    /// The most at once.
    pub threads: usize,
    /// The most resident bytes of all processes together, and the largest address space of one.
    pub resident: u64,
    pub address_space: u64,
    /// The most bytes that it was seen to have in files.
    pub stored: u64,
    /// Time spent computing, or with no thread able to. Time spent waiting for a core or for the tracer is not its own.
    own_time: Duration,
}

pub struct Allowance {
    pub own_time: Duration,
    pub wall_time: Duration,
    pub threads: usize,
    pub resident: u64,
}

impl Allowance {
    /// For a faulted run, which may also wait for `delay`.
    pub fn beyond(golden: &Usage, delay: Duration) -> Self {
        let own_time = 4 * golden.wall_time + Duration::from_secs(1) + delay;
        let (threads, resident) = (4 * golden.threads + 256, 4 * golden.resident + (1 << 30));
        // The processor time of processes that come and go between two looks is not seen.
        Self { own_time, wall_time: 10 * own_time, threads, resident }
    }
}

impl Crowd {
    /// To be called at each tick, with the time since the last.
    pub(super) fn measure(&mut self, allowance: &Allowance, passed: Duration) -> Option<Hang> {
        let mut computed = Duration::ZERO;
        for (&pid, process) in &mut self.processes {
            let now = process::cpu_time(pid).unwrap_or(process.cpu_time);
            computed += now.saturating_sub(std::mem::replace(&mut process.cpu_time, now));
        }
        let is_busy = |(id, thread): (_, &Thread)| {
            Status::of(id).is_ok_and(|it| it.is_runnable() || it.awaits_tracer() && thread.held_until.is_none())
        };
        let is_idle = computed < passed / 2 && !self.threads.iter().any(is_busy);
        self.usage.own_time += if is_idle { passed } else { computed };
        self.measure_memory();
        if self.usage.own_time > allowance.own_time || self.started.elapsed() > allowance.wall_time {
            return Some(Hang::Time);
        }
        (self.usage.resident > allowance.resident).then_some(Hang::Memory)
    }

    pub(super) fn measure_memory(&mut self) {
        let mut resident = 0;
        for status in self.processes.keys().flat_map(Status::of) {
            resident += status.size("RssAnon").unwrap_or(0) + status.size("RssShmem").unwrap_or(0);
            self.usage.address_space = self.usage.address_space.max(status.size("VmPeak").unwrap_or(0));
        }
        self.usage.resident = self.usage.resident.max(resident);
        self.usage.stored = self.usage.stored.max(self.files.tree.used().unwrap_or(0));
    }
}
