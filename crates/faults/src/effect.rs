//! What a fault does to one host, and how that is undone.

use crate::context::HostFaultContext;
use anyhow::Result;
use async_trait::async_trait;

/// The change that one firing of a fault makes to one host. It keeps whatever its undo needs to know about its apply.
///
/// Both steps return evidence that they took effect, which may be empty, and fail if they did not take effect.
#[async_trait(?Send)]
pub trait FaultApplier {
    /// Whether applying the effect acts on the node, on its life cycle or on the whole service.
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::Node
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String>;

    /// Describes the undo, or returns `None` if the effect cannot be undone. The answer is recorded in the results
    /// before the effect is applied.
    fn undo_plan(&self) -> Option<UndoPlan>;

    /// Takes the effect back. It is called at most once, and only if there is an [`undo_plan`](Self::undo_plan).
    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String>;
}

/// What the apply or the undo of a fault acts on. It decides which machine runs the step, and lets the controller
/// foresee the state of a node on another machine, whose agent would report it too late for the next choice of targets.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultApplyOrUndoScope {
    /// The step acts on the node, and does not itself end or start it.
    Node,
    /// The step ends the node, and may start it again.
    EndsNode,
    /// The step ends the node and takes it out of the service.
    RemovesNode,
    /// The step starts the node, which then belongs to the service.
    StartsNode,
    /// The step acts on links, on the workload or on other nodes, so it runs on the machine that fired the fault.
    Service,
}

/// An event in a node's life after which a fault no longer acts, so that the fault is over before its time.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultEndingEvent {
    /// Something else starts the node that the fault has ended.
    NodeStarts,
    /// The node ends, or a fault begins to end it.
    NodeExits,
    /// The node leaves the service, and loses its files.
    NodeLeaves,
}

/// What the run has to know about a fault's undo before it is made.
#[derive(Clone)]
pub struct UndoPlan {
    /// What the undo will do, for the results file.
    pub description: String,
    pub scope: FaultApplyOrUndoScope,
    /// Whether a fault without `for` is undone too, when the run ends. An undo that only starts or removes a node is
    /// not made then.
    pub runs_at_end: bool,
    /// The event that ends the fault early, or `None` if the fault follows the node through restarts. The undo is then
    /// made at once if it `runs_at_end`, and otherwise not at all.
    pub ended_by: Option<FaultEndingEvent>,
    /// Whether the undo collects the fault's evidence, so that its failure means that the fault had no effect.
    pub gives_evidence: bool,
    /// The user's shell command, if that is the undo. It runs even after a failed apply, which may have done part of
    /// its work, and it is journalled on an external node in case faultload is killed.
    pub user_command: Option<String>,
}

impl UndoPlan {
    /// An ordinary undo, which acts on the node and runs at the end of the run at the latest.
    pub fn new(description: impl Into<String>) -> Self {
        Self {
            description: description.into(),
            scope: FaultApplyOrUndoScope::Node,
            runs_at_end: true,
            ended_by: None,
            gives_evidence: false,
            user_command: None,
        }
    }

    /// An undo that fails if the fault turns out to have had no effect.
    pub fn with_evidence(description: impl Into<String>) -> Self {
        Self { gives_evidence: true, ..Self::new(description) }
    }

    /// The undo of a fault that has ended the node.
    pub fn start_node() -> Self {
        Self { scope: FaultApplyOrUndoScope::StartsNode, runs_at_end: false, ..Self::new("start the node") }
            .until(FaultEndingEvent::NodeStarts)
    }

    /// Makes an event end the fault early.
    pub fn until(self, event: FaultEndingEvent) -> Self {
        Self { ended_by: Some(event), ..self }
    }
}

/// Joins the evidence of several steps, and leaves out those that gave none.
pub fn join_evidence(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")
}
