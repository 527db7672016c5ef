//! Schedules of faults, and the space of those that a search may run.

pub mod catalogue;
pub mod edits;
mod space;
mod words;

pub use space::{SearchSpace, TargetGroup};
pub use words::{describe_step, format_ms};

use catalogue::{FaultFamily, SearchFault};
use faults::NodeLifeEvent;
use results::service::DiskOperationKind;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// How long the workload goes on after the last fault has ended, in milliseconds.
const TAIL_MS: u32 = 600;
/// The duration of a run without faults, in milliseconds.
const FAULT_FREE_MS: u32 = 3000;

/// A kind of fault together with its own keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FaultAction {
    pub fault: SearchFault,
    /// The keys as lines of TOML.
    pub keys: String,
}

/// The nodes of a group that a step hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    /// One node, by its index among the group's.
    Node(usize),
    /// The node that the leader's sensor names, or without one the node that has sent the most bytes.
    Leader,
    /// A random node other than the leader.
    Follower,
    /// This many random nodes.
    Pick(usize),
    All,
    /// The node on which the step's moment has come, or the nodes that the step before it has hit.
    Cause,
}

/// Something that happens on a node, at which a fault can be aimed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum NodeEvent {
    Life(NodeLifeEvent),
    /// The leader's sensor shows a new leader.
    Election,
    /// The node logs a line that matches this regular expression.
    Log(String),
    /// The node makes an operation on a file that matches the glob, or on any file.
    Disk(DiskOperationKind, Option<String>),
}

/// An event on any node of a group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment {
    /// The group's index in the search space.
    pub group: usize,
    pub event: NodeEvent,
}

/// What fires a step.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Trigger {
    /// The step fires at its `start_ms`.
    Time,
    /// The step fires after the one before it has been applied, by as much as their `start_ms` differ.
    Follows,
    /// The step fires `wait_ms` after the first such moment from `from_ms` on. If that is a file operation, the one that
    /// comes `operations_later` on the same node takes its place.
    Moment {
        moment: Moment,
        from_ms: u32,
        wait_ms: u32,
        #[serde(default)]
        operations_later: u32,
    },
}

/// One fault of a schedule.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub action: FaultAction,
    /// The index in the search space of the group that is hit.
    pub group: usize,
    pub target: Target,
    pub trigger: Trigger,
    /// The measured time at which the step fires. If it waits for an event, this is the time by which it should have.
    pub start_ms: u32,
    /// How long the fault lasts. For a kind without `for`, this is how long the run allows for it.
    pub length_ms: u32,
}

/// The faults of one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schedule(pub Vec<Step>);

impl Step {
    pub fn end_ms(&self) -> u32 {
        self.start_ms + self.length_ms
    }

    pub fn moment(&self) -> Option<&Moment> {
        if let Trigger::Moment { moment, .. } = &self.trigger { Some(moment) } else { None }
    }
}

impl Schedule {
    /// The measured time of a run of this schedule.
    pub fn duration_ms(&self) -> u32 {
        self.0.iter().map(Step::end_ms).max().map_or(FAULT_FREE_MS, |end| end + TAIL_MS)
    }

    /// The earliest time at which a step can fire.
    pub fn earliest_ms(&self, index: usize) -> u32 {
        let step = &self.0[index];
        match step.trigger {
            Trigger::Time => step.start_ms,
            Trigger::Moment { from_ms, wait_ms, .. } => from_ms + wait_ms,
            Trigger::Follows => self.earliest_ms(index - 1) + self.follow_wait_ms(index),
        }
    }

    /// The time from the step before a step that `Follows` it.
    pub fn follow_wait_ms(&self, index: usize) -> u32 {
        self.0[index].start_ms.saturating_sub(self.0[index - 1].start_ms)
    }

    /// The families of the schedule's faults.
    pub fn families(&self) -> BTreeSet<FaultFamily> {
        self.0.iter().map(|step| step.action.fault.family).collect()
    }

    /// Whether this schedule has every family of fault that `smaller` has, and so may fail for the same reason. A
    /// power loss is a crash too.
    pub fn includes_families_of(&self, smaller: &Self) -> bool {
        let mut own = self.families();
        if own.contains(&FaultFamily::PowerLoss) {
            own.insert(FaultFamily::Crash);
        }
        own.is_superset(&smaller.families())
    }
}
