//! Keeps a paused node paused, although processes enter it or something else resumes one.

use crate::processes::{self, NodeProcessScope};
use anyhow::{Error, Result};
use linux::process::Pid;

/// What a node agent knows about the pause of its node.
#[derive(Default)]
pub struct NodePause {
    /// The processes that the node had when it was last sent `SIGSTOP`.
    stopped: Vec<Pid>,
    /// The first failure to stop the node again.
    error: Option<Error>,
}

impl NodePause {
    /// Begins to watch a node that is about to be stopped.
    pub fn new(members: &NodeProcessScope) -> Self {
        Self { stopped: members.stoppable_pids(), error: None }
    }

    /// Calls `stop_node` if the node has a process that is new or can run. A failure is kept for [`Self::finish`].
    pub fn reapply(&mut self, members: &NodeProcessScope, stop_node: impl FnOnce() -> Result<usize>) {
        let pids = members.stoppable_pids();
        if pids.iter().all(|pid| self.stopped.contains(pid) && processes::is_still(pid)) {
            return;
        }
        self.stopped = pids;
        if let Err(error) = stop_node() {
            self.error.get_or_insert(error);
        }
    }

    /// Fails if a process has escaped the pause.
    pub fn finish(self) -> Result<()> {
        self.error.map_or(Ok(()), |error| Err(error.context("a process escaped the pause")))
    }
}
