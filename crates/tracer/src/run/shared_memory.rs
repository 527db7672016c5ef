//! Shared mappings in a forked run, which must not stay shared with the original run.
//!
//! The process that is running gets a private copy of each at the fork, since it may write to it at once. When the
//! fork gets its own files, all its processes share copies of the mappings again.

use super::UnforkableError;
use crate::objects;
use anyhow::{Result, ensure};
use libc::*;
use linux::maps::MemoryMapping;
use linux::memory::anonymous_file;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use sandbox::OverlayTree;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

/// The most bytes of shared mappings that a process may have and still be forked.
const MAX_COPIED_BYTES: u64 = 8 << 20;

/// A shared mapping, with what it held when it was read.
pub(super) struct SharedMappingSnapshot {
    pub mapping: MemoryMapping,
    content: Vec<u8>,
}

/// Whether a mapping is shared memory without a file. The kernel names that after `/dev/zero`, and so do the copies.
fn is_anonymous(mapping: &MemoryMapping) -> bool {
    mapping.is_named("/dev/zero (deleted)") || mapping.is_named("/memfd:/dev/zero (deleted)")
}

/// Lists the mappings of a process that a fork needs copies of. Returns `None` if it has one that cannot be copied: a
/// file that was removed, or that the run has changed and not mapped for writing, or the same memory twice.
pub(super) fn mappings_to_copy(mappings: &[MemoryMapping], tree: &OverlayTree) -> Option<Vec<MemoryMapping>> {
    let mut copied: Vec<MemoryMapping> = Vec::new();
    for mapping in mappings {
        let Some(file) = objects::mapped_file(mapping) else {
            if mapping.shared {
                return None;
            }
            continue;
        };
        let is_removed = file.as_os_str().as_bytes().ends_with(b" (deleted)");
        if is_anonymous(mapping) || (mapping.shared && mapping.writable && !is_removed) {
            if mapping.executable || copied.iter().any(|earlier| earlier.inode == mapping.inode) {
                return None;
            }
            copied.push(mapping.clone());
        } else if is_removed || tree.is_in_upper_layer(&file) {
            return None;
        }
    }
    (copied.iter().map(MemoryMapping::size).sum::<u64>() <= MAX_COPIED_BYTES).then_some(copied)
}

/// Replaces a mapping with another that has the same addresses and permissions.
fn remap(tracee: &mut Tracee, mapping: &MemoryMapping, flags: i32, descriptor: i32) -> Result<()> {
    let protection = if mapping.readable { PROT_READ } else { 0 } | if mapping.writable { PROT_WRITE } else { 0 };
    let [protection, flags, descriptor] = [protection, flags | MAP_FIXED, descriptor].map(|number| number as u64);
    let arguments = [mapping.range.start, mapping.size(), protection, flags, descriptor, mapping.offset];
    tracee.checked_syscall(SYS_mmap, &arguments).map(drop)
}

impl SharedMappingSnapshot {
    pub fn read(tracee: &Tracee, mapping: &MemoryMapping) -> Result<Self> {
        let mut content = vec![0; mapping.size() as usize];
        // Pages past the end of a file cannot be read, and a copy would not fault there.
        ensure!(tracee.peek(mapping.range.start, &mut content)? == content.len(), UnforkableError);
        Ok(Self { mapping: mapping.clone(), content })
    }

    pub fn is_file(&self) -> bool {
        !is_anonymous(&self.mapping)
    }

    pub fn has_changed_in(&self, tracee: &Tracee) -> Result<bool> {
        Ok(Self::read(tracee, &self.mapping)?.content != self.content)
    }

    /// Gives a fork a private copy in place of the mapping.
    pub fn make_private(&self, tracee: &mut Tracee) -> Result<()> {
        remap(tracee, &self.mapping, MAP_PRIVATE | MAP_ANONYMOUS, -1)?;
        Ok(tracee.poke(self.mapping.range.start, &self.content)?)
    }

    /// Maps the fork's own copy of the shared memory into one of its processes, and stores the snapshot in it. A file is
    /// opened in `tree`. Other memory is looked up in `copies` by its original inode, or added there.
    pub fn share_again(
        &self,
        tracee: &mut Tracee,
        tree: &OverlayTree,
        copies: &mut FxHashMap<u64, File>,
    ) -> Result<()> {
        let Self { mapping, content } = self;
        let file = match (copies.entry(mapping.inode), objects::mapped_file(mapping).filter(|_| self.is_file())) {
            (Entry::Occupied(copy), _) => copy.into_mut(),
            (Entry::Vacant(slot), Some(path)) => {
                slot.insert(File::options().read(true).write(true).open(tree.outer_path(&path))?)
            }
            (Entry::Vacant(slot), None) => slot.insert(anonymous_file("/dev/zero")?),
        };
        let length = if self.is_file() { file.metadata()?.len().saturating_sub(mapping.offset) } else { u64::MAX };
        file.write_all_at(&content[..length.min(mapping.size()) as usize], mapping.offset)?;
        let descriptors = tracee.send_descriptors(&[file.as_fd()])?;
        remap(tracee, mapping, MAP_SHARED, descriptors[0])?;
        tracee.close_all(&descriptors)
    }
}
