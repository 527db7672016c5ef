//! The state that all tasks of a run share on one machine. They run on one thread, and hold it by reference count.

mod clock;
mod network;
mod state;

pub use clock::RunPhase;
pub use network::{NodeProxies, RunNetwork};
pub use state::{FiringCounter, RunState};
