//! The state that lasts from one start of an external node to its next exit.

use super::network::ExternalNodeNetworkAttachment;
use crate::external::process_identity::ProcessIdentity;
use crate::processes::NodeProcessScope;
use sandbox::cgroup::Cgroup;
use std::os::fd::OwnedFd;

/// One life of an external node, from a start to the next exit.
pub struct ExternalNodeIncarnation {
    /// The node's main process.
    pub process: ProcessIdentity,
    /// The pidfd of the main process, which becomes readable when that process exits.
    pub pidfd: OwnedFd,
    pub members: NodeProcessScope,
    pub connection: ExternalNodeNetworkAttachment,
    /// The cgroup that limits are set on, if resource faults may hit the node.
    pub cgroup: Option<Cgroup>,
    /// The agent's stressor jobs in the node's cgroup, which are stopped when the node exits.
    pub stressors: Vec<ProcessIdentity>,
}
