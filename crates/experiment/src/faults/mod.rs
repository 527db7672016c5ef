//! Faults. A [trigger](triggers) fires, [targets](targets) are chosen, and the fault's kind turns them into
//! [steps](step): data that says what to do to each host and how to take it back.

mod clocks;
mod disks;
mod external;
mod faultload;
mod firing;
mod links;
mod live;
pub mod message;
mod operator;
mod partition;
mod registry;
mod resources;
mod step;
mod targets;
mod triggers;
mod validation;

pub use disks::disk_features_for;
pub use external::unsupported_on_external;
pub use faultload::validate as check_faultload;
pub use registry::FaultRegistry;
pub use resources::cgroup_controller_for;
pub use step::{ActiveFault, FaultStep};
pub use triggers::{run, run_all};
pub use validation::validate;

use crate::file::fault::{Fault, FaultKind};
use anyhow::Result;
use node::disk::DiskFeatures;
use node::protocol::NodeFeatures;
use rng::SeededRng;
use spec::layout::HostLayout;
use spec::values::duration_or_millis;
use workload::RateChange;

/// What one firing does to one host.
pub struct PlannedHit {
    pub host: usize,
    pub apply: FaultStep,
    pub undo: Option<FaultStep>,
}

/// The key of a fault that is wrong, and how.
type FaultKeyError = (&'static str, String);
/// What applies a fault to one host, and what takes it back.
type ApplyAndUndoSteps = Result<(FaultStep, Option<FaultStep>), FaultKeyError>;

fn required_key<'a, T>(fault: &Fault, key: &str, value: &'a Option<T>) -> Result<&'a T, FaultKeyError> {
    value.as_ref().ok_or_else(|| ("", format!("this {} fault needs the key {key}", fault.kind.name())))
}

/// No shell sees these, but `$NODE_DIR` is what people write.
fn relative_paths(fault: &Fault) -> Vec<String> {
    fault
        .path
        .iter()
        .map(|path| path.trim_start_matches("$NODE_DIR/").trim_start_matches("${NODE_DIR}/").into())
        .collect()
}

fn validated_paths(fault: &Fault) -> Result<Vec<String>, FaultKeyError> {
    models::PathGlobs::new("path", &fault.path, "/".as_ref())
        .map(|_| relative_paths(fault))
        .map_err(|error| ("path", error.to_string()))
}

/// Which nodes a kind of fault can be applied to.
#[derive(Clone, Copy, PartialEq)]
enum TargetRequirement {
    RunningNode,
    AbsentNode,
    /// With no target, all nodes.
    AnyHost,
    /// Whether it is running or not.
    AnyNode,
    /// It has no target.
    Workload,
}

const LINK_KEYS: [&str; 9] =
    ["delay", "jitter", "loss", "duplication", "reordering", "corruption", "bandwidth", "peers", "direction"];

/// What a kind can be applied to, and its own keys.
fn requirement_and_keys(kind: FaultKind) -> (TargetRequirement, &'static [&'static str]) {
    use FaultKind::*;
    match kind {
        Kill | Pause | Churn => (TargetRequirement::RunningNode, &[]),
        Stop | Leave => (TargetRequirement::RunningNode, &["grace"]),
        Join => (TargetRequirement::AbsentNode, &[]),
        Partition => (TargetRequirement::AnyHost, &["shape", "peers"]),
        Delay | Jitter | Loss | Duplication | Reordering | Corruption | Bandwidth => {
            (TargetRequirement::AnyHost, &LINK_KEYS)
        }
        Congestion => (TargetRequirement::AnyHost, &["traffic", "bandwidth", "peers", "direction"]),
        Rate => (TargetRequirement::Workload, &["rate", "factor"]),
        Flip => (TargetRequirement::RunningNode, &["model", "region", "in", "bits"]),
        Syscall => (TargetRequirement::RunningNode, &["calls", "path", "errors", "share"]),
        Message => (TargetRequirement::AnyNode, &message::KEYS),
        Command => (TargetRequirement::AnyHost, &["command", "undo"]),
        Cpu | Memory | Io | Processes | OpenFiles => (TargetRequirement::AnyNode, &["limit", "from", "over", "steps"]),
        CpuLoad => (TargetRequirement::AnyNode, &["limit", "workers"]),
        Oom => (TargetRequirement::RunningNode, &[]),
        Leak => (TargetRequirement::RunningNode, &["limit", "speed"]),
        Device => (TargetRequirement::AnyNode, &["device"]),
        DiskFull => (TargetRequirement::AnyNode, &["limit"]),
        ReadOnly | LostDisk => (TargetRequirement::AnyNode, &[]),
        SlowDisk => (TargetRequirement::AnyNode, &["delay", "path", "on", "share"]),
        DiskError => (TargetRequirement::AnyNode, &["errors", "path", "on", "share"]),
        BadBlocks => (TargetRequirement::AnyNode, &["blocks", "path"]),
        CorruptReads => (TargetRequirement::AnyNode, &["path", "share"]),
        PowerLoss => (TargetRequirement::RunningNode, &["tear", "entries"]),
        Clock => (TargetRequirement::AnyNode, &["clock", "offset", "jump", "drift"]),
        Delete => (TargetRequirement::AnyNode, &["path"]),
        CorruptFile => (TargetRequirement::AnyNode, &["path", "bits", "truncate"]),
        Misconfigure => (TargetRequirement::AnyNode, &["path", "replace", "with", "grace"]),
        Restart => (TargetRequirement::AnyNode, &["grace", "command"]),
    }
}

pub fn is_link_fault(fault: &Fault) -> bool {
    fault.kind != FaultKind::Message && requirement_and_keys(fault.kind).1.contains(&"peers")
}

/// Whether it changes nothing but the nodes that it hits: no link, and not who is a member.
pub fn is_node_local(fault: &Fault) -> bool {
    !is_link_fault(fault)
        && !matches!(fault.kind, FaultKind::Rate | FaultKind::Join | FaultKind::Leave | FaultKind::Churn)
}

pub fn needs_node_features(fault: &Fault) -> bool {
    cgroup_controller_for(fault).is_some() || disk_features_for(fault).is_some() || fault.kind == FaultKind::Clock
}

/// The hosts that the fault could come to hit.
pub fn possible_targets(fault: &Fault, layout: &HostLayout) -> Vec<usize> {
    targets::candidates(&fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default(), layout)
}

/// What the host needs for those of the faults that could come to hit it.
pub fn node_features(faults: &[Fault], layout: &HostLayout, host: usize) -> NodeFeatures {
    let may_hit = |fault: &&Fault| possible_targets(fault, layout).contains(&host);
    let own: Vec<_> = faults.iter().filter(|fault| needs_node_features(fault)).filter(may_hit).collect();
    let both = |one: DiskFeatures, other: DiskFeatures| DiskFeatures {
        has_io_faults: one.has_io_faults || other.has_io_faults,
        loses_power: one.loses_power || other.loses_power,
        loses_entries: one.loses_entries || other.loses_entries,
    };
    NodeFeatures {
        cgroup: own.iter().any(|fault| cgroup_controller_for(fault).is_some()),
        disk: own.iter().filter_map(|fault| disk_features_for(fault)).reduce(both),
        clock: own.iter().any(|fault| fault.kind == FaultKind::Clock),
    }
}

/// For a fault that is neither on links nor on messages.
fn steps(fault: &Fault, rng: &mut SeededRng) -> ApplyAndUndoSteps {
    use FaultKind::*;
    let (grace, is_temporary) = (Some(duration_or_millis(fault.grace, 10_000)), fault.length.is_some());
    Ok(match fault.kind {
        Kill => (FaultStep::Terminate { grace: None, may_restart: !is_temporary }, Some(FaultStep::Start)),
        Stop => (FaultStep::Terminate { grace, may_restart: false }, Some(FaultStep::Start)),
        Pause => (FaultStep::Pause, Some(FaultStep::Resume)),
        Join => (FaultStep::Start, Some(FaultStep::Leave { grace })),
        Leave => (FaultStep::Leave { grace }, Some(FaultStep::Start)),
        Churn => (FaultStep::Leave { grace: None }, Some(FaultStep::Replace)),
        Rate => {
            let change = fault.rate.map_or(RateChange::Times(fault.factor.unwrap_or(1.0)), RateChange::To);
            (FaultStep::ChangeRate(change), Some(FaultStep::RestoreRate))
        }
        Flip => (FaultStep::Run(live::bit_flip_job(fault, rng)), None),
        Syscall => (FaultStep::StartJob(live::failing_calls_job(fault, rng)), Some(FaultStep::StopJob)),
        Cpu | CpuLoad | Memory | Oom | Leak | Device | Io | Processes | OpenFiles => resources::steps(fault)?,
        Clock => clocks::steps(fault)?,
        _ if disk_features_for(fault).is_some() => disks::steps(fault, rng)?,
        _ => operator::steps(fault, rng)?,
    })
}

fn plan(fault: &Fault, targets: &[usize], layout: &HostLayout, rng: &mut SeededRng) -> Result<Vec<PlannedHit>> {
    match fault.kind {
        FaultKind::Partition => partition::plan(fault, targets, layout, rng),
        FaultKind::Message => Ok(message::plan(fault, targets, layout, rng)),
        _ if is_link_fault(fault) => links::plan(fault, targets, layout),
        _ => {
            let hit = |&host: &usize| steps(fault, rng).map(|(apply, undo)| PlannedHit { host, apply, undo });
            targets.iter().map(hit).collect::<Result<_, _>>().map_err(|(_, why)| anyhow::anyhow!(why))
        }
    }
}
