//! The keys, checks and effects that several kinds of fault share.

pub mod disks;
pub mod files;
pub mod lifecycle;
pub mod limits;
pub mod links;
pub mod packets;
pub mod proxies;
