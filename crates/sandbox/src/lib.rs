//! Contains the processes that faults are injected into.
//!
//! [`enter()`] moves into namespaces where every real file is read-only, the only network is a loopback, and no outside
//! process is visible. There a [`SandboxFileViewFactory`] makes [`OverlayTree`]s: private, writable views of the real
//! files, whose changes stay in memory. Where namespaces are forbidden, [`enter_or_landlock`] falls back on Landlock
//! and seccomp, and the trees are read-only.

#![forbid(unsafe_code)]

mod advice;
pub mod cgroup;
mod changes;
pub mod content;
mod devices;
mod doctor;
mod enter;
mod hard_links;
mod landlock_fallback;
mod layers;
mod layout;
mod mounts;
mod namespaces;
mod socket_isolation;
mod tree;
mod virtual_host;
mod writers;

pub use advice::suggested_fix;
pub use changes::{ComparableFileState, FileChanges, SandboxFileChange};
pub use devices::{EXPOSED_FILES_DIR, SAFE_DEVICES};
pub use doctor::{DoctorFinding, MissingPrerequisiteError};
pub use enter::{enter, enter_or_landlock, enter_writable};
pub use hard_links::HardLinkGroup;
pub use layers::SandboxFileViewFactory;
pub use namespaces::SandboxHostContext;
pub use tree::{OverlayTree, copy_recursively, inner_path};
pub use virtual_host::{make_proc_writable, unplug_device};
pub use writers::SandboxFileWriter;
