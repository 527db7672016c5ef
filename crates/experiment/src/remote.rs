//! The interface for running one experiment across several machines.
//!
//! The controller is the machine on which the user has started the run. It has the workload and the results. On each
//! other machine a remote agent starts and watches the nodes that are placed there, injects their faults, and itself
//! fires the faults that concern those nodes alone. The caller chooses the machines, and provides a socket to each and
//! a [`EthernetFrameTunnel`] between them.

pub use crate::controller::{DeployedAgents, RemoteAgentConnection};
pub use crate::file::{NodePlacementRequirements, PlacementRequirements, RemoteHostsConfig};
pub use crate::supervisor::run_assignment;
pub use crate::wire::AgentAssignment;
pub use network::{EthernetFrameTunnel, RealNetworkLossReport, TunnelSentFrameCount};
pub use spec::layout::CONTROLLER;
