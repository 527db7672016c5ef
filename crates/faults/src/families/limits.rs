//! What the faults that limit a node's resources have in common. A limit holds one value, or ramps to it in steps.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultEndingEvent, UndoPlan, join_evidence};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, require};
use anyhow::{Context, Result};
use async_trait::async_trait;
use node::LimitedResource;
use node::protocol::NodeAgentJob;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{self, ConfigDuration, ScalarValue};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

/// The length of each step of a smooth ramp.
const SMOOTH_STEP: Duration = Duration::from_millis(100);
/// How many times more steps than a smooth ramp has a fault may ask for.
const MAX_STEP_FACTOR: u32 = 10;

/// Reads the value of a key that limits a resource, in that resource's unit.
pub fn parse_limit(resource: LimitedResource, key: &str, given: &ScalarValue) -> FaultKeyResult<f64> {
    let (value, range, expected) = match resource {
        LimitedResource::Cgroup(CgroupController::Cpu) => {
            let share = values::parse_ratio(given).ok();
            let cores = linux::process::allowed_cores().map_or(1, |cores| cores.len()) as f64;
            let lacks_percent_sign = !given.to_string().contains('%') && share.is_some_and(|share| share > cores);
            let message = format!("{given} is more cores than there are; for a share of one, write \"{given}%\"");
            require(!lacks_percent_sign, key, message)?;
            (share, 0.001..=1024.0, "a share of a core from 0.1% up, such as \"20%\"")
        }
        LimitedResource::Cgroup(CgroupController::Memory) => {
            (values::parse_size(given).ok(), 65_536.0..=1e15, "a size from 64KiB up, such as \"64MiB\"")
        }
        LimitedResource::Transfer => {
            (values::parse_size(given).ok(), 1024.0..=1e15, "a size a second from 1KiB up, such as \"5MB/s\"")
        }
        LimitedResource::Cgroup(CgroupController::Pids) | LimitedResource::OpenFiles => {
            (given.to_string().parse::<u32>().ok().map(f64::from), 1.0..=4e6, "a count from 1 up")
        }
    };
    value
        .filter(|value| range.contains(value))
        .ok_or_else(|| FaultConfigError::new(key, format!("{given} is not {expected}")))
}

/// The keys of the faults whose limit on a resource can change over time.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeLimitFaultKeys {
    /// The limit: a share of a core for `cpu`, a size for `memory`, a size per second for `io`, and otherwise a count.
    pub limit: ScalarValue,
    /// The value at which the limit starts. It then moves to `limit` in the time `over`.
    pub from: Option<ScalarValue>,
    /// How long the limit takes to move from `from` to `limit`.
    pub over: Option<ConfigDuration>,
    /// The number of steps in which the limit moves; it moves smoothly by default.
    pub steps: Option<u32>,
}

impl NodeLimitFaultKeys {
    /// Checks that a resource limit which changes gradually has both `from` and `over`.
    pub fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        if self.from.is_some() || self.over.is_some() || self.steps.is_some() {
            validator.require_key(self.from.is_some(), "from")?;
            validator.require_key(self.over.is_some(), "over")?;
        }
        Ok(())
    }

    /// Builds the effect that limits `resource` as these keys say.
    pub fn effect(&self, resource: LimitedResource, hit: &PlannedHostFault) -> FaultKeyResult<NodeLimitFaultApplier> {
        let to = parse_limit(resource, "limit", &self.limit)?;
        let from = self.from.as_ref().map(|from| parse_limit(resource, "from", from)).transpose()?;
        let (Some(from), Some(ConfigDuration(duration))) = (from, self.over) else {
            return Ok(NodeLimitFaultApplier::constant(resource, to));
        };
        let lasts_long_enough = hit.length.is_none_or(|length| length >= duration);
        require(lasts_long_enough, "over", "the fault would end before it came to its limit; make for longer")?;
        let smooth_steps = (duration.div_duration_f64(SMOOTH_STEP) as u32).max(1);
        let max_steps = MAX_STEP_FACTOR * smooth_steps;
        let steps = self.steps.unwrap_or(smooth_steps);
        require((1..=max_steps).contains(&steps), "steps", format!("steps is from 1 to {max_steps}"))?;
        Ok(NodeLimitFaultApplier { resource, ramp: LimitRamp { from, to, duration, steps }, running: None })
    }
}

/// A resource limit that goes from one value to another in even steps.
#[derive(Clone, Copy)]
struct LimitRamp {
    from: f64,
    to: f64,
    duration: Duration,
    steps: u32,
}

impl LimitRamp {
    /// The value that is in force at this time after the ramp's start.
    fn value_at(self, time: Duration) -> f64 {
        self.later_values().take_while(|&(due, _)| due <= time).last().map_or(self.from, |(_, value)| value)
    }

    /// The values after the first, each with its time after the ramp's start.
    fn later_values(self) -> impl Iterator<Item = (Duration, f64)> {
        let shares = (1..=self.steps).map(move |step| f64::from(step) / f64::from(self.steps));
        shares.map(move |share| (self.duration.mul_f64(share), self.from + share * (self.to - self.from)))
    }
}

/// The background task that moves a limit along its ramp.
struct LimitRampTask {
    started_at: Instant,
    task: JoinHandle<()>,
}

/// The effect that limits one resource of a node. Its undo reports the counter of how often the limit was reached.
pub struct NodeLimitFaultApplier {
    resource: LimitedResource,
    ramp: LimitRamp,
    running: Option<LimitRampTask>,
}

impl NodeLimitFaultApplier {
    /// A limit that keeps one value.
    pub fn constant(resource: LimitedResource, value: f64) -> Self {
        let ramp = LimitRamp { from: value, to: value, duration: Duration::ZERO, steps: 0 };
        Self { resource, ramp, running: None }
    }

    /// Stops the ramp. If it has not come to its last value, this leaves a note and returns evidence of how far it got.
    fn stop_ramp(&mut self, hit: &HostFaultContext) -> String {
        let Some(LimitRampTask { started_at, task }) = self.running.take() else { return String::new() };
        task.abort();
        let elapsed = started_at.elapsed();
        if elapsed >= self.ramp.duration {
            return String::new();
        }
        let shortfall = format!("had come only to {}", self.resource.describe(self.ramp.value_at(elapsed)));
        let note = format!("The limit of fault {} on {} {shortfall} when it ended.", hit.id.firing, hit.node_name());
        hit.run.recorder().note(note);
        format!("it {shortfall}")
    }
}

#[async_trait(?Send)]
impl FaultApplier for NodeLimitFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let Self { resource, ramp, .. } = *self;
        let firing = hit.id.firing;
        let started_at = Instant::now();
        hit.agent().set_limit(firing, resource, Some(ramp.from)).await?;
        let agent = hit.agent().clone();
        let recorder = hit.run.recorder().clone();
        let node = hit.node_name().to_owned();
        let task = tokio::task::spawn_local(async move {
            for (time, value) in ramp.later_values() {
                sleep_until(started_at + time).await;
                if let Err(error) = agent.set_limit(firing, resource, Some(value)).await {
                    recorder.note_failure(format!("The limit of fault {firing} on {node} could not move on: {error}."));
                    return;
                }
            }
        });
        self.running = Some(LimitRampTask { started_at, task });
        let from = if ramp.steps > 0 { format!("from {} ", resource.describe(ramp.from)) } else { String::new() };
        Ok(format!("limited {from}to {}", resource.describe(ramp.to)))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::new("lift the limit"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let shortfall = self.stop_ramp(hit);
        Ok(join_evidence([shortfall, hit.agent().set_limit(hit.id.firing, self.resource, None).await?]))
    }
}

/// The effect that limits a resource of a node, and runs a job in the node's cgroup that competes for it.
pub struct StressorFaultApplier {
    limit: NodeLimitFaultApplier,
    job: NodeAgentJob,
    /// The event that ends the fault early. Without one, the stressor follows the node through restarts.
    ended_by: Option<FaultEndingEvent>,
    running: Option<StressorTask>,
}

/// The background task that keeps a stressor running, and whose result is the stressor's evidence.
struct StressorTask {
    /// The channel whose closing tells the task to stop the stressor.
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<String>>,
}

impl StressorFaultApplier {
    pub fn new(limit: NodeLimitFaultApplier, job: NodeAgentJob, ended_by: Option<FaultEndingEvent>) -> Self {
        Self { limit, job, ended_by, running: None }
    }
}

/// Runs a stressor until `stop` is closed, and returns its evidence. The cgroup of an external node goes with each exit
/// of the node, so there each restart gets a new stressor.
async fn run_stressor(mut hit: HostFaultContext, job: NodeAgentJob, mut stop: oneshot::Receiver<()>) -> Result<String> {
    let is_external = hit.run.layout().hosts[hit.host].external.is_some();
    let mut evidence = Vec::new();
    loop {
        hit.status_before = hit.status();
        let has_cgroup = hit.status_before.is_running || !is_external;
        let running = has_cgroup.then(|| hit.agent().spawn_job(job.clone()));
        let has_restarted = tokio::select! {
            biased;
            _ = &mut stop => false,
            () = hit.run.wait_for_restart(hit.host, hit.status_before.generation), if is_external => true,
        };
        if let Some(running) = running {
            evidence.push(hit.excuse_if_node_died(running.stop().await).await?);
        }
        if !has_restarted {
            return Ok(join_evidence(evidence));
        }
    }
}

#[async_trait(?Send)]
impl FaultApplier for StressorFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let evidence = self.limit.apply(hit).await?;
        let (stop, stopped) = oneshot::channel();
        let task = tokio::task::spawn_local(run_stressor(hit.clone(), self.job.clone(), stopped));
        self.running = Some(StressorTask { stop, task });
        Ok(evidence)
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan { ended_by: self.ended_by, ..UndoPlan::with_evidence("stop the stressor, and lift the limit") })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let StressorTask { stop, task } = self.running.take().context("nothing was begun")?;
        drop(stop);
        let stopped = task.await?;
        // The limit is lifted even if the stressor has failed.
        let lifted = self.limit.undo(hit).await;
        Ok(join_evidence([stopped?, lifted?]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ramp_holds_each_value_until_the_next_step_and_ends_at_its_limit() {
        let ramp = LimitRamp { from: 100.0, to: 20.0, duration: Duration::from_secs(4), steps: 2 };
        let values = [0, 1, 2, 3, 4, 9].map(|seconds| ramp.value_at(Duration::from_secs(seconds)));
        assert_eq!(values, [100.0, 100.0, 60.0, 60.0, 20.0, 20.0]);
    }
}
