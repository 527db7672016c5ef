//! The states that a power loss can leave of a recorded run.
//!
//! `steps` splits the run's operations into steps, each of which reaches the disk whole or not at all. `order` works
//! out, for one file system, which steps need which others and when each has been synced. A state is a crash point and
//! a set of missing steps that fits that order. `tree` builds its files, and `explore` chooses the states to try.

mod content;
mod digest;
mod explore;
mod model;
mod order;
mod pending;
mod sampling;
mod state;
mod steps;
mod tree;

pub use content::{Extent, ExtentSource, FileContent};
pub use digest::ContentDigest;
pub use explore::{Coverage, Exploration, ExploreOptions};
pub use model::CrashModel;
pub use state::{CrashState, Loss, LostOperation};
pub use tree::{DiskTree, TreeEntry};
