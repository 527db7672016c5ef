//! A contained place for processes.
//!
//! [`enter`] moves into namespaces where every real file is read-only, the only network is a loopback and no outside
//! process has a number. There a [`Sandbox`] makes [`Tree`]s: views of the real files that can be written to, in memory.
//! Where namespaces are forbidden, [`enter_or_fence`] makes do with a fence, whose trees cannot be written to.

#![forbid(unsafe_code)]

mod advice;
pub mod cgroup;
mod changes;
pub mod content;
mod doctor;
mod landlock_fallback;
mod layers;
mod mounts;
mod namespaces;
mod tree;
mod virtual_host;

pub use advice::suggested_fix;
pub use changes::{FileChange, FileChanges, PathState};
pub use doctor::{DoctorFinding, SetupError};
pub use layers::Sandbox;
pub use namespaces::{HostEnvironment, SAFE_DEVICES, enter, enter_or_landlock, enter_writable};
pub use tree::{OverlayTree, copy_recursively, inner_path};
pub use virtual_host::{make_proc_writable, unplug_device};
