//! Faults. A [trigger](triggers) fires, [targets](targets) are chosen, and the fault's kind turns them into
//! [steps](step): data that says what to do to each host and how to take it back.

mod checks;
mod clocks;
mod disks;
mod existing;
mod faultload;
mod firing;
mod links;
mod live;
pub mod message;
mod operator;
mod partition;
mod resources;
mod roster;
mod step;
mod targets;
mod triggers;

pub use checks::check;
pub use disks::disk_for;
pub use existing::objection_on_existing;
pub use faultload::check as check_faultload;
pub use resources::controller_for;
pub use roster::Roster;
pub use step::{Doing, Step};
pub use triggers::{run, run_all};

use crate::disk::Build;
use crate::file::fault::{Fault, Kind};
use crate::file::values::or_millis;
use crate::host::protocol::Equipment;
use crate::layout::Layout;
use crate::workload::Change;
use anyhow::Result;
use dice::Dice;

/// What one firing does to one host.
pub struct Hit {
    pub host: usize,
    pub apply: Step,
    pub undo: Option<Step>,
}

/// The key of a fault that is wrong, and how.
type Objection = (&'static str, String);
/// What applies a fault to one host, and what takes it back.
type Steps = Result<(Step, Option<Step>), Objection>;

fn needed<'a, T>(fault: &Fault, key: &str, value: &'a Option<T>) -> Result<&'a T, Objection> {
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

fn paths(fault: &Fault) -> Result<Vec<String>, Objection> {
    campaign::Globs::new("path", &fault.path, "/".as_ref())
        .map(|_| relative_paths(fault))
        .map_err(|error| ("path", error.to_string()))
}

/// Which nodes a kind of fault can be applied to.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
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
fn traits(kind: Kind) -> (Needs, &'static [&'static str]) {
    use Kind::*;
    match kind {
        Kill | Pause | Churn => (Needs::RunningNode, &[]),
        Stop | Leave => (Needs::RunningNode, &["grace"]),
        Join => (Needs::AbsentNode, &[]),
        Partition => (Needs::AnyHost, &["shape", "peers"]),
        Delay | Jitter | Loss | Duplication | Reordering | Corruption | Bandwidth => (Needs::AnyHost, &LINK_KEYS),
        Congestion => (Needs::AnyHost, &["traffic", "bandwidth", "peers", "direction"]),
        Rate => (Needs::Workload, &["rate", "factor"]),
        Flip => (Needs::RunningNode, &["model", "region", "in", "bits"]),
        Syscall => (Needs::RunningNode, &["calls", "path", "errors", "share"]),
        Message => (Needs::AnyNode, &message::KEYS),
        Command => (Needs::AnyHost, &["command", "undo"]),
        Cpu | Memory | Io | Processes | OpenFiles => (Needs::AnyNode, &["limit", "from", "over", "steps"]),
        CpuLoad => (Needs::AnyNode, &["limit", "workers"]),
        Oom => (Needs::RunningNode, &[]),
        Leak => (Needs::RunningNode, &["limit", "speed"]),
        Device => (Needs::AnyNode, &["device"]),
        DiskFull => (Needs::AnyNode, &["limit"]),
        ReadOnly | LostDisk => (Needs::AnyNode, &[]),
        SlowDisk => (Needs::AnyNode, &["delay", "path", "on", "share"]),
        DiskError => (Needs::AnyNode, &["errors", "path", "on", "share"]),
        BadBlocks => (Needs::AnyNode, &["blocks", "path"]),
        CorruptReads => (Needs::AnyNode, &["path", "share"]),
        PowerLoss => (Needs::RunningNode, &["tear", "entries"]),
        Clock => (Needs::AnyNode, &["clock", "offset", "jump", "drift"]),
        Delete => (Needs::AnyNode, &["path"]),
        CorruptFile => (Needs::AnyNode, &["path", "bits", "truncate"]),
        Misconfigure => (Needs::AnyNode, &["path", "replace", "with", "grace"]),
        Restart => (Needs::AnyNode, &["grace", "command"]),
    }
}

pub fn is_on_links(fault: &Fault) -> bool {
    fault.kind != Kind::Message && traits(fault.kind).1.contains(&"peers")
}

/// Whether it changes nothing but the nodes that it hits: no link, and not who is a member.
pub fn stays_on_its_node(fault: &Fault) -> bool {
    !is_on_links(fault) && !matches!(fault.kind, Kind::Rate | Kind::Join | Kind::Leave | Kind::Churn)
}

pub fn needs_equipment(fault: &Fault) -> bool {
    controller_for(fault).is_some() || disk_for(fault).is_some() || fault.kind == Kind::Clock
}

/// The hosts that the fault could come to hit.
pub fn reach(fault: &Fault, layout: &Layout) -> Vec<usize> {
    targets::candidates(&fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default(), layout)
}

/// What the host needs for those of the faults that could come to hit it.
pub fn equipment(faults: &[Fault], layout: &Layout, host: usize) -> Equipment {
    let may_hit = |fault: &&Fault| reach(fault, layout).contains(&host);
    let own: Vec<_> = faults.iter().filter(|fault| needs_equipment(fault)).filter(may_hit).collect();
    let both = |one: Build, other: Build| Build {
        ails: one.ails || other.ails,
        loses_power: one.loses_power || other.loses_power,
        loses_entries: one.loses_entries || other.loses_entries,
    };
    Equipment {
        cgroup: own.iter().any(|fault| controller_for(fault).is_some()),
        disk: own.iter().filter_map(|fault| disk_for(fault)).reduce(both),
        clock: own.iter().any(|fault| fault.kind == Kind::Clock),
    }
}

/// For a fault that is neither on links nor on messages.
fn steps(fault: &Fault, dice: &mut Dice) -> Steps {
    use Kind::*;
    let (grace, is_temporary) = (Some(or_millis(fault.grace, 10_000)), fault.length.is_some());
    Ok(match fault.kind {
        Kill => (Step::End { grace: None, may_restart: !is_temporary }, Some(Step::Start)),
        Stop => (Step::End { grace, may_restart: false }, Some(Step::Start)),
        Pause => (Step::Pause, Some(Step::Resume)),
        Join => (Step::Start, Some(Step::Leave { grace })),
        Leave => (Step::Leave { grace }, Some(Step::Start)),
        Churn => (Step::Leave { grace: None }, Some(Step::Replace)),
        Rate => {
            let change = fault.rate.map_or(Change::Times(fault.factor.unwrap_or(1.0)), Change::To);
            (Step::ChangeRate(change), Some(Step::RestoreRate))
        }
        Flip => (Step::Run(live::flip(fault, dice)), None),
        Syscall => (Step::Begin(live::failing_calls(fault, dice)), Some(Step::Finish)),
        Cpu | CpuLoad | Memory | Oom | Leak | Device | Io | Processes | OpenFiles => resources::steps(fault)?,
        Clock => clocks::steps(fault)?,
        _ if disk_for(fault).is_some() => disks::steps(fault, dice)?,
        _ => operator::steps(fault, dice)?,
    })
}

fn plan(fault: &Fault, targets: &[usize], layout: &Layout, dice: &mut Dice) -> Result<Vec<Hit>> {
    match fault.kind {
        Kind::Partition => partition::plan(fault, targets, layout, dice),
        Kind::Message => Ok(message::plan(fault, targets, layout, dice)),
        _ if is_on_links(fault) => links::plan(fault, targets, layout),
        _ => {
            let hit = |&host: &usize| steps(fault, dice).map(|(apply, undo)| Hit { host, apply, undo });
            targets.iter().map(hit).collect::<Result<_, _>>().map_err(|(_, why)| anyhow::anyhow!(why))
        }
    }
}
