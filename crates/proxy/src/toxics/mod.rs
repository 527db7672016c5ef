//! Toxiproxy's toxics: faults that act on a stream of bytes without parsing it.

mod chain;
mod config;
mod queue;
mod stage;
#[cfg(test)]
mod tests;

pub use chain::ToxicChain;
pub use config::{ToxicConfig, ToxicKind, ToxicSelectionKey};
pub use queue::ToxicStreamEvent;
pub use stage::millis;
