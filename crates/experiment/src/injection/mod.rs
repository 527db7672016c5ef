//! Injects an experiment's faults while it runs.
//!
//! The scheduler watches each fault's trigger. When it fires, the fault's targets are chosen and its hits planned. Each
//! hit gets a row in the results, with its undo, before the injector applies it on the machine that runs the host.

mod collisions;
mod firing;
mod injector;
mod node_events;
mod recorded_hit;
mod registry;
mod scheduler;

pub use injector::{ActiveHostFault, ServiceFaultInjector};
pub use registry::RegisteredRunFault;
pub use scheduler::FaultScheduler;
