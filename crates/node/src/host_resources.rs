//! The handles that hosts inherit from outside the sandbox.

use sandbox::cgroup::Cgroup;
use std::fs::File;

/// Handles that some faults need, and that only a process outside the sandbox can open.
pub struct CgroupAndFuseHandles {
    /// The run's cgroup, in which each node that resource faults may hit gets a child group.
    pub cgroup: Option<Cgroup>,
    /// `/dev/fuse`, for the nodes that disk faults may hit.
    pub fuse: Option<File>,
}
