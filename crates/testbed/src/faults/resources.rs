//! Faults that starve a node: limits that hold, step or ramp, loads that compete with it, and devices that go missing.

use super::{Objection, Step, Steps, needed};
use crate::file::fault::{Fault, Kind};
use crate::file::values::{self, Scalar};
use crate::host::Resource;
use crate::host::protocol::Job;
use sandbox::cgroup::Controller;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The node's head start as the kernel's victim is as large as the limit, and has to outweigh the process that leaks.
const LEAST_FOR_LEAK: f64 = (24 << 20) as f64;
/// A smooth ramp is steps of this length.
const SMOOTH: Duration = Duration::from_millis(100);

/// A limit that goes from one value to another in even steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ramp {
    pub from: f64,
    pub to: f64,
    pub over: Duration,
    pub steps: u32,
}

impl Ramp {
    /// The value that is in force so long after its start.
    pub fn at(self, time: Duration) -> f64 {
        self.later().take_while(|&(due, _)| due <= time).last().map_or(self.from, |(_, value)| value)
    }
    /// The values after the first, each with its time.
    pub fn later(self) -> impl Iterator<Item = (Duration, f64)> {
        let shares = (1..=self.steps).map(move |step| f64::from(step) / f64::from(self.steps));
        shares.map(move |share| (self.over.mul_f64(share), self.from + share * (self.to - self.from)))
    }
}

pub fn controller_for(fault: &Fault) -> Option<Controller> {
    match fault.kind {
        Kind::Cpu | Kind::CpuLoad => Some(Controller::Cpu),
        Kind::Memory | Kind::Oom | Kind::Leak => Some(Controller::Memory),
        Kind::Processes => Some(Controller::Pids),
        _ => None,
    }
}

fn value(resource: Resource, key: &'static str, given: &Scalar) -> Result<f64, Objection> {
    let (read, sane, advice) = match resource {
        Resource::Of(Controller::Cpu) => {
            (values::ratio(given), 0.001..=1024.0, "a share of a core from 0.1% up, such as \"20%\"")
        }
        Resource::Of(Controller::Memory) => {
            (values::size(given), 65_536.0..=1e15, "a size from 64KiB up, such as \"64MiB\"")
        }
        Resource::Transfer => (values::size(given), 1024.0..=1e15, "a size a second from 1KiB up, such as \"5MB/s\""),
        _ => {
            (given.to_string().parse::<u32>().map(f64::from).map_err(|_| String::new()), 1.0..=4e6, "a count from 1 up")
        }
    };
    let is_bare = resource == Resource::Of(Controller::Cpu) && !given.to_string().contains('%');
    let cores = linux::process::cores().map_or(1, |cores| cores.len()) as f64;
    if is_bare && read.as_ref().is_ok_and(|&share| share > cores) {
        return Err((key, format!("{given} is more cores than there are; for a share of one, write \"{given}%\"")));
    }
    read.ok().filter(|value| sane.contains(value)).ok_or((key, format!("{given} is not {advice}")))
}

fn ramp(fault: &Fault, resource: Resource, limit: &Scalar) -> Result<Ramp, Objection> {
    let to = value(resource, "limit", limit)?;
    if fault.from.is_none() && fault.over.is_none() && fault.steps.is_none() {
        return Ok(Ramp { from: to, to, over: Duration::ZERO, steps: 0 });
    }
    let (from, over) =
        (value(resource, "from", needed(fault, "from", &fault.from)?)?, needed(fault, "over", &fault.over)?.0);
    if fault.length.is_some_and(|length| length.0 < over) {
        return Err(("over", "the fault would end before it came to its limit; make for longer".into()));
    }
    let smooth = (over.div_duration_f64(SMOOTH) as u32).max(1);
    let steps = fault.steps.map_or(Some(smooth), |steps| (1..=10 * smooth).contains(&steps).then_some(steps));
    Ok(Ramp { from, to, over, steps: steps.ok_or(("steps", format!("steps is from 1 to {}", 10 * smooth)))? })
}

pub fn steps(fault: &Fault) -> Steps {
    let resource = controller_for(fault)
        .map_or(if fault.kind == Kind::Io { Resource::Transfer } else { Resource::OpenFiles }, Resource::Of);
    let (limit, lift) = (|limit: &Scalar| ramp(fault, resource, limit), Step::Unlimit(resource));
    let beside = |ramp, job| {
        (
            Step::All(vec![Step::Limit(resource, ramp), Step::Begin(job)]),
            Some(Step::All(vec![Step::Finish, lift.clone()])),
        )
    };
    Ok(match fault.kind {
        Kind::Device => {
            let device = needed(fault, "device", &fault.device)?;
            (Step::Plug(device.clone(), false), Some(Step::Plug(device.clone(), true)))
        }
        Kind::Oom => (Step::ExhaustMemory, Some(Step::Start)),
        Kind::CpuLoad => {
            let workers = Some(fault.workers.unwrap_or(8)).filter(|count| (1..=1000).contains(count));
            let one_core = Scalar::Whole(1);
            beside(
                limit(fault.limit.as_ref().unwrap_or(&one_core))?,
                Job::Spin(workers.ok_or(("workers", "workers is from 1 to 1000".into()))?),
            )
        }
        Kind::Leak => {
            let ramp = limit(needed(fault, "limit", &fault.limit)?)?;
            if ramp.from.min(ramp.to) < LEAST_FOR_LEAK {
                return Err((
                    "limit",
                    "under 24MiB the kernel may kill the leak and not the node; use more, or oom".into(),
                ));
            }
            let speed = fault.speed.as_ref().map(|speed| value(Resource::Transfer, "speed", speed)).transpose()?;
            beside(ramp, Job::Leak(speed.unwrap_or(ramp.to / 5.0)))
        }
        Kind::Io => {
            let throttle = Step::Limit(resource, limit(needed(fault, "limit", &fault.limit)?)?);
            (Step::All(vec![Step::CheckDisk, throttle]), Some(lift))
        }
        _ => (Step::Limit(resource, limit(needed(fault, "limit", &fault.limit)?)?), Some(lift)),
    })
}
