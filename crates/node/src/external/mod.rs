//! External nodes: containers, systemd units and processes that faultload did not start, and that outlive the run.
//!
//! Each has an ordinary node agent, which stays outside the sandbox but has a network namespace of its own. That
//! namespace is the gateway between the node and the experiment's switch. Before the agent changes anything, it writes
//! the action that undoes the change to a journal on disk. A watchdog process carries the journal out when the run has
//! ended, even if it was killed.

mod compose;
mod compose_containers;
mod config;
mod discovery;
mod entrance;
mod gateway;
mod interception;
mod journal;
mod manager;
mod node;
mod process_identity;
mod relay;
mod scaffold;
mod subprocess;
mod undo;
mod volumes;
mod watchdog;

pub(crate) use self::node::ExternalNode;
pub use compose::ComposeProject;
pub use config::{ExternalNodeDiscoveryContext, ExternalNodeNeeds};
pub(crate) use discovery::start_and_discover;
pub use discovery::validate;
pub use journal::{UndoJournalEntryResult, clean};
pub use scaffold::scaffold_experiment;
pub(crate) use subprocess::set_parent_death_signal;
pub(crate) use watchdog::UndoWatchdog;
