//! The directory of a node that disk faults may hit: a [`::disk::PowerLossMemoryFileSystem`], mounted through FUSE.
//!
//! The node agent mounts the disk and sends it commands. A process of its own, the disk server, holds the data and
//! answers the kernel. The server never touches its own mount: if it were killed while it waited for itself, it could
//! never be reaped.

mod busy_poll;
mod device;
mod faults;
mod fuse;
mod mount;
mod protocol;
mod server;
mod sync;
mod watch;

pub use ::disk::LostNames;
pub use faults::{DiskAccessKind, DiskFaultKind, FuseDiskFaultRule};
pub use mount::open_fuse;
pub(crate) use mount::{FuseDiskHandle, MOUNT_SOURCE};
pub use protocol::{DiskFaultCommand, DiskFaultRequirements};
pub(crate) use sync::{serve_syncs, sync_all, sync_filter, sync_name};
pub use watch::DiskWatchSpec;
