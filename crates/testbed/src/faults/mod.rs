//! Faults. A [trigger](triggers) fires, [targets](targets) are chosen, and the fault's kind turns them into
//! [steps](step): data that says what to do to each host and how to take it back.

mod checks;
mod firing;
mod links;
mod live;
mod partition;
mod step;
mod targets;
mod triggers;

pub use checks::check;
pub use triggers::run_all;

use crate::file::fault::{Fault, Kind};
use crate::file::values::or_millis;
use crate::host::protocol::Job;
use crate::layout::Layout;
use crate::workload::Change;
use anyhow::Result;
use campaign::live::Dice;
use step::Step;

/// What one firing does to one host.
pub struct Hit {
    pub host: usize,
    pub apply: Step,
    pub undo: Option<Step>,
}

/// Which nodes a kind of fault can be applied to.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    RunningNode,
    AbsentNode,
    /// With no target, all nodes.
    AnyHost,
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
        Command => (Needs::AnyHost, &["command", "undo"]),
    }
}

pub fn is_on_links(fault: &Fault) -> bool {
    traits(fault.kind).1.contains(&"peers")
}

fn plan(fault: &Fault, targets: &[usize], layout: &Layout, dice: &mut Dice) -> Result<Vec<Hit>> {
    let (grace, is_temporary) = (Some(or_millis(fault.grace, 10_000)), fault.length.is_some());
    let mut steps = || match fault.kind {
        Kind::Kill => (Step::End { grace: None, may_restart: !is_temporary }, Some(Step::Start)),
        Kind::Stop => (Step::End { grace, may_restart: false }, Some(Step::Start)),
        Kind::Pause => (Step::Pause, Some(Step::Resume)),
        Kind::Join => (Step::Start, Some(Step::Leave { grace })),
        Kind::Leave => (Step::Leave { grace }, Some(Step::Start)),
        Kind::Churn => (Step::Leave { grace: None }, Some(Step::Replace)),
        Kind::Rate => (
            Step::ChangeRate(fault.rate.map_or(Change::Times(fault.factor.unwrap_or(1.0)), Change::To)),
            Some(Step::RestoreRate),
        ),
        Kind::Flip => (Step::Run(live::flip(fault, dice)), None),
        Kind::Syscall => (Step::Begin(live::failing_calls(fault, dice)), Some(Step::Finish)),
        _ => {
            let [apply, undo] =
                [&fault.command, &fault.undo].map(|command| command.clone().map(Job::Shell).map(Step::Run));
            (apply.unwrap_or(Step::Finish), undo)
        }
    };
    match fault.kind {
        Kind::Partition => partition::plan(fault, targets, layout, dice),
        _ if is_on_links(fault) => links::plan(fault, targets, layout),
        _ => Ok(targets
            .iter()
            .map(|&host| (host, steps()))
            .map(|(host, (apply, undo))| Hit { host, apply, undo })
            .collect()),
    }
}
