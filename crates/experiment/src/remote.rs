//! The interface for running one experiment across several machines.
//!
//! The controller is the machine on which the user has started the run. It has the workload and the results. On each
//! other machine a remote agent starts and watches the nodes that are placed there, injects their faults, and itself
//! fires the faults that concern those nodes alone. The caller chooses the machines, and provides a socket to each and
//! a [`FrameTunnel`] between them.

pub use crate::controller::{AgentConnection, DeployedAgents};
pub use crate::file::{NodeRequirements, PlacementRequirements, RemoteHostsConfig};
pub use crate::supervisor::run_assignment;
pub use crate::wire::AgentAssignment;
pub use network::{FrameLossReport, FrameTunnel, SentFrameCount};
pub use spec::layout::CONTROLLER;
