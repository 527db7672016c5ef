//! Load generators that compete with a node inside its cgroup, and so take nothing from the rest of the machine.

use anyhow::Result;
use bytesize::ByteSize;
use linux::process::{self, Pid};
use sandbox::cgroup::Cgroup;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// Joins the cgroup and keeps `threads` threads spinning until `SIGTERM` arrives. Returns the evidence.
pub fn burn_cpu(cgroup: &Cgroup, threads: usize) -> Result<String> {
    let is_over = process::catch_interrupts()?;
    cgroup.add(Pid::from_raw(0))?;
    let cores = process::allowed_cores()?;
    std::thread::scope(|scope| {
        let spin = move |core| {
            // Unpinned threads may be crowded onto one core, and a node that is alone on another then gets half of the
            // cgroup's share. A thread that cannot be pinned still adds load.
            let _ = process::pin_to_core(core);
            while !is_over.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        };
        let start = |&core| std::thread::Builder::new().spawn_scoped(scope, move || spin(core)).map(drop);
        cores.iter().cycle().take(threads).try_for_each(start)
    })?;
    Ok(format!("{threads} busy threads took {:.2?} of its processor time", process::cpu_time(Pid::this())?))
}

/// Joins the cgroup and allocates memory steadily, and returns the evidence. It stops at `SIGTERM` or when the OOM
/// killer ends a process, since a real leak ends with the program that has it.
pub fn leak_memory(cgroup: &Cgroup, bytes_per_second: f64) -> Result<String> {
    let is_over = process::catch_interrupts()?;
    let start = Instant::now();
    let leaked = cgroup.fill_memory(|leaked| {
        while leaked as f64 > bytes_per_second * start.elapsed().as_secs_f64() && !is_over.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(5));
        }
        !is_over.load(Ordering::Relaxed)
    })?;
    Ok(format!("{} leaked", ByteSize(leaked)))
}
