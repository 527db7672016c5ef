//! The state that all tasks of a run share on one machine. They run on one thread, and hold it by reference count.

mod clock;
mod interrupt;
mod network;
mod proxies;
mod state;

pub use clock::ServiceRunPhase;
pub use interrupt::{RunInterrupted, unless_interrupted};
pub use network::RunNetworkEmulation;
pub use proxies::NodeProxies;
pub use state::{ExperimentRunContext, FiringCounter};
