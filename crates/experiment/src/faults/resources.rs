//! Faults that starve a node: limits that hold, step or ramp, loads that compete with it, and devices that go missing.

use super::{ApplyAndUndoSteps, FaultKeyError, FaultStep, required_key};
use crate::file::fault::{Fault, FaultKind};
use node::LimitedResource;
use node::protocol::NodeJob;
use sandbox::cgroup::CgroupController;
use serde::{Deserialize, Serialize};
use spec::values;
use spec::values::ScalarValue;
use std::time::Duration;

/// The node's head start as the kernel's victim is as large as the limit, and has to outweigh the process that leaks.
const MIN_LEAK_LIMIT: f64 = (24 << 20) as f64;
/// A smooth ramp is steps of this length.
const SMOOTH_RAMP_STEP: Duration = Duration::from_millis(100);

/// A limit that goes from one value to another in even steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LimitRamp {
    pub from: f64,
    pub to: f64,
    pub duration: Duration,
    pub steps: u32,
}

impl LimitRamp {
    /// The value that is in force so long after its start.
    pub fn value_at(self, time: Duration) -> f64 {
        self.later_values().take_while(|&(due, _)| due <= time).last().map_or(self.from, |(_, value)| value)
    }
    /// The values after the first, each with its time.
    pub fn later_values(self) -> impl Iterator<Item = (Duration, f64)> {
        let shares = (1..=self.steps).map(move |step| f64::from(step) / f64::from(self.steps));
        shares.map(move |share| (self.duration.mul_f64(share), self.from + share * (self.to - self.from)))
    }
}

pub fn cgroup_controller_for(fault: &Fault) -> Option<CgroupController> {
    match fault.kind {
        FaultKind::Cpu | FaultKind::CpuLoad => Some(CgroupController::Cpu),
        FaultKind::Memory | FaultKind::Oom | FaultKind::Leak => Some(CgroupController::Memory),
        FaultKind::Processes => Some(CgroupController::Pids),
        _ => None,
    }
}

fn parse_limit(resource: LimitedResource, key: &'static str, given: &ScalarValue) -> Result<f64, FaultKeyError> {
    let (read, sane, advice) = match resource {
        LimitedResource::Cgroup(CgroupController::Cpu) => {
            (values::parse_ratio(given), 0.001..=1024.0, "a share of a core from 0.1% up, such as \"20%\"")
        }
        LimitedResource::Cgroup(CgroupController::Memory) => {
            (values::parse_size(given), 65_536.0..=1e15, "a size from 64KiB up, such as \"64MiB\"")
        }
        LimitedResource::Transfer => {
            (values::parse_size(given), 1024.0..=1e15, "a size a second from 1KiB up, such as \"5MB/s\"")
        }
        _ => {
            (given.to_string().parse::<u32>().map(f64::from).map_err(|_| String::new()), 1.0..=4e6, "a count from 1 up")
        }
    };
    let is_bare = resource == LimitedResource::Cgroup(CgroupController::Cpu) && !given.to_string().contains('%');
    let cores = linux::process::allowed_cores().map_or(1, |cores| cores.len()) as f64;
    if is_bare && read.as_ref().is_ok_and(|&share| share > cores) {
        return Err((key, format!("{given} is more cores than there are; for a share of one, write \"{given}%\"")));
    }
    read.ok().filter(|value| sane.contains(value)).ok_or((key, format!("{given} is not {advice}")))
}

fn parse_ramp(fault: &Fault, resource: LimitedResource, limit: &ScalarValue) -> Result<LimitRamp, FaultKeyError> {
    let to = parse_limit(resource, "limit", limit)?;
    if fault.from.is_none() && fault.over.is_none() && fault.steps.is_none() {
        return Ok(LimitRamp { from: to, to, duration: Duration::ZERO, steps: 0 });
    }
    let (from, over) = (
        parse_limit(resource, "from", required_key(fault, "from", &fault.from)?)?,
        required_key(fault, "over", &fault.over)?.0,
    );
    if fault.length.is_some_and(|length| length.0 < over) {
        return Err(("over", "the fault would end before it came to its limit; make for longer".into()));
    }
    let smooth = (over.div_duration_f64(SMOOTH_RAMP_STEP) as u32).max(1);
    let steps = fault.steps.map_or(Some(smooth), |steps| (1..=10 * smooth).contains(&steps).then_some(steps));
    Ok(LimitRamp {
        from,
        to,
        duration: over,
        steps: steps.ok_or(("steps", format!("steps is from 1 to {}", 10 * smooth)))?,
    })
}

pub fn steps(fault: &Fault) -> ApplyAndUndoSteps {
    let resource = cgroup_controller_for(fault).map_or(
        if fault.kind == FaultKind::Io { LimitedResource::Transfer } else { LimitedResource::OpenFiles },
        LimitedResource::Cgroup,
    );
    let (limit, lift) = (|limit: &ScalarValue| parse_ramp(fault, resource, limit), FaultStep::Unlimit(resource));
    let beside = |ramp, job| {
        (
            FaultStep::All(vec![FaultStep::Limit(resource, ramp), FaultStep::StartJob(job)]),
            Some(FaultStep::All(vec![FaultStep::StopJob, lift.clone()])),
        )
    };
    Ok(match fault.kind {
        FaultKind::Device => {
            let device = required_key(fault, "device", &fault.device)?;
            (
                FaultStep::SetDevicePresent(device.clone(), false),
                Some(FaultStep::SetDevicePresent(device.clone(), true)),
            )
        }
        FaultKind::Oom => (FaultStep::ExhaustMemory, Some(FaultStep::Start)),
        FaultKind::CpuLoad => {
            let workers = Some(fault.workers.unwrap_or(8)).filter(|count| (1..=1000).contains(count));
            let one_core = ScalarValue::Integer(1);
            beside(
                limit(fault.limit.as_ref().unwrap_or(&one_core))?,
                NodeJob::Spin(workers.ok_or(("workers", "workers is from 1 to 1000".into()))?),
            )
        }
        FaultKind::Leak => {
            let ramp = limit(required_key(fault, "limit", &fault.limit)?)?;
            if ramp.from.min(ramp.to) < MIN_LEAK_LIMIT {
                return Err((
                    "limit",
                    "under 24MiB the kernel may kill the leak and not the node; use more, or oom".into(),
                ));
            }
            let speed =
                fault.speed.as_ref().map(|speed| parse_limit(LimitedResource::Transfer, "speed", speed)).transpose()?;
            beside(ramp, NodeJob::Leak(speed.unwrap_or(ramp.to / 5.0)))
        }
        FaultKind::Io => {
            let throttle = FaultStep::Limit(resource, limit(required_key(fault, "limit", &fault.limit)?)?);
            (FaultStep::All(vec![FaultStep::CheckDisk, throttle]), Some(lift))
        }
        _ => (FaultStep::Limit(resource, limit(required_key(fault, "limit", &fault.limit)?)?), Some(lift)),
    })
}
