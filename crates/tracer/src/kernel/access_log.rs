//! The record of which files and system calls a golden run uses.

use std::collections::BTreeSet;
use std::path::PathBuf;

/// What a golden run shows of the program's needs.
#[derive(Default)]
pub struct GoldenAccessLog {
    pub opened: BTreeSet<PathBuf>,
    /// Files with code.
    pub objects: BTreeSet<PathBuf>,
    /// What it failed to change, perhaps only for want of a private layer.
    pub denied_writes: BTreeSet<PathBuf>,
    /// What it only asked whether it may change.
    pub probed_writes: BTreeSet<PathBuf>,
    /// The names that it made, changed or removed, in order.
    pub modified: Vec<PathBuf>,
    pub unknown_syscalls: BTreeSet<i64>,
    /// It has bound a socket to an address, or a fence has denied it that.
    pub needs_network: bool,
}
