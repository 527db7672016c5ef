//! Load generators that compete with a node inside its cgroup, and so take nothing from the rest of the machine.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use linux::process::{self, Pid};
use sandbox::cgroup::{Cgroup, Controller};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const CHUNK: usize = 256 << 10;

/// Until `SIGTERM` comes.
pub fn spin(cgroup: &Cgroup, threads: usize) -> Result<String> {
    let is_over = process::catch_interrupts()?;
    cgroup.add(Pid::from_raw(0))?;
    std::thread::scope(|scope| {
        let spin = || {
            while !is_over.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        };
        (0..threads).try_for_each(|_| std::thread::Builder::new().spawn_scoped(scope, spin).map(drop))
    })?;
    Ok(format!("{threads} busy threads took {:.2?} of its processor time", process::cpu_time(Pid::this())?))
}

/// Until `SIGTERM` comes, or the kernel kills a process: a leak ends with the program that has it.
pub fn leak(cgroup: &Cgroup, speed: f64) -> Result<String> {
    let (is_over, kills) = (process::catch_interrupts()?, cgroup.enforcements(Controller::Memory)?);
    cgroup.add(Pid::from_raw(0))?;
    let (start, mut leaked) = (Instant::now(), 0);
    while !is_over.load(Ordering::Relaxed) && cgroup.enforcements(Controller::Memory)? == kills {
        if leaked as f64 > speed * start.elapsed().as_secs_f64() {
            std::thread::sleep(Duration::from_millis(5));
        } else {
            leaked += std::hint::black_box(vec![1u8; CHUNK].leak()).len();
        }
    }
    Ok(format!("{} leaked", ByteSize(leaked as u64)))
}

/// Leaves a limit behind, which the caller has to lift.
pub fn exhaust_memory(cgroup: &Cgroup) -> Result<String> {
    const HEADROOM: u64 = 4 << 20;
    let kills = cgroup.enforcements(Controller::Memory)?;
    cgroup.limit(Controller::Memory, Some((cgroup.memory_in_use()? + HEADROOM) as f64))?;
    leak(cgroup, f64::MAX)?;
    ensure!(cgroup.enforcements(Controller::Memory)? > kills, "the kernel killed nothing");
    Ok(String::new())
}
