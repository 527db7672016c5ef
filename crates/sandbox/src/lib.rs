//! A contained place for processes.
//!
//! [`enter`] moves into namespaces where every real file is read-only, the only network is a loopback and no outside
//! process has a number. There a [`Sandbox`] makes [`Tree`]s: views of the real files that can be written to, in memory.
//! Where namespaces are forbidden, [`enter_or_fence`] makes do with a fence, whose trees cannot be written to.

#![forbid(unsafe_code)]

pub mod cgroup;
mod changes;
pub mod content;
mod fence;
mod layers;
mod machine;
mod mounts;
mod namespaces;
mod remedy;
mod tree;

pub use changes::{Change, Changes, Entry};
pub use layers::Sandbox;
pub use machine::{make_proc_writable, unplug};
pub use namespaces::{HARMLESS_DEVICES, Host, enter, enter_or_fence, enter_unsealed};
pub use remedy::remedy;
pub use tree::{Tree, copy_whole, inner_path};
