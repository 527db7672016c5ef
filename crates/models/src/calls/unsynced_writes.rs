//! Follows which data of a golden run has been written but not yet synced, and so could still be lost.
//!
//! The kernel reports a failed write-back to a later call that syncs or closes the file. `fsync`, `msync` and
//! `sync_file_range` consume the error. `close` and `syncfs` do not, so a later `fsync` reports it again.

use crate::FaultModelContext;
use crate::system_calls::lost_write::{MAX_SAVED_BYTES, WriteUndoRecord};
use crate::system_calls::request::{DecodedSyscall, FileId, IoBackingKind, file_id, path_in_process};
use crate::system_calls::signatures::SyscallFamily;
use libc::*;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tracer::kernel::proc_fd_link;

const WHOLE_FILE: Range<u64> = 0..u64::MAX;
/// The most files whose shared mappings are watched for stores.
const MAX_MAPPED_FILES: usize = 64;
/// The most bytes that are kept of all the mapped files together.
const MAX_MAPPED_BYTES: u64 = 128 << 20;
/// The most bytes of mapped files that are read in one run, which bounds the time spent on a program that syncs often.
const MAX_COMPARED_BYTES: u64 = 1 << 30;

/// A write whose failure a call that syncs or closes a file could report.
#[derive(Clone)]
pub struct UnsyncedWrite {
    pub undo: WriteUndoRecord,
    /// Set once a later call of the run would report the same failure again.
    is_reported_again: Rc<Cell<bool>>,
}

impl UnsyncedWrite {
    /// Whether no later call would report the failure, so that a program which ignores it cannot notice the loss.
    pub fn is_last_report(&self) -> bool {
        !self.is_reported_again.get()
    }
}

/// What a call does to the unsynced data if it succeeds.
pub enum UnsyncedDataChange {
    /// A buffered write to a file, with the file's path if that is the same in every run.
    Written(FileId, WriteUndoRecord, Option<PathBuf>),
    /// A write that has reached the disk when it returns. Undoing an earlier write could undo this one too.
    WrittenThrough(FileId),
    /// A shared mapping of a file, which ends at this offset.
    Mapped(FileId, File, u64),
    Closed(FileId),
    /// This range of the file has reached the disk.
    Synced(FileId, Range<u64>),
    /// All data has reached the disk. `reports_errors` is true for `syncfs` and false for `sync`.
    SyncedAll {
        reports_errors: bool,
    },
}

/// A file that has a shared mapping, through which the program can change it without a system call.
struct MappedFile {
    file: File,
    /// The content of the file's start when it was last known to be on the disk.
    synced: Vec<u8>,
}

/// An error that `close` or `syncfs` could have reported, and that a later sync would report again.
struct UnconsumedReport {
    is_from_close: bool,
    is_reported_again: Rc<Cell<bool>>,
}

/// A record of the writes of a run that have not been synced.
#[derive(Default)]
pub struct UnsyncedWriteTracker {
    /// The latest buffered write to each file that has been neither synced nor closed since.
    open_files: FxHashMap<FileId, WriteUndoRecord>,
    /// The latest buffered write of all, which `syncfs` can report even after its file has been closed.
    latest: Option<(FileId, WriteUndoRecord, PathBuf)>,
    mapped_files: FxHashMap<FileId, MappedFile>,
    unconsumed: FxHashMap<FileId, Vec<UnconsumedReport>>,
    compared_bytes: u64,
}

impl UnsyncedWriteTracker {
    /// Whether the tracker needs to see the system call with this family and number.
    pub fn follows(family: SyscallFamily, number: i64) -> bool {
        matches!(family, SyscallFamily::Write | SyscallFamily::Close | SyscallFamily::Sync) || number == SYS_mmap
    }

    /// Returns the write whose failure the call that a tracee is entering could report, if there is one.
    pub fn reportable_write(
        &mut self,
        request: &DecodedSyscall,
        tracee: &Tracee,
        context: &FaultModelContext,
    ) -> Option<UnsyncedWrite> {
        let number = request.signature.number;
        let is_close = request.family() == SyscallFamily::Close && request.flags & O_ACCMODE != O_RDONLY;
        if !is_close && !request.waits_for_write_back() {
            return None;
        }
        let own_file = request.file_id(tracee)?;
        let buffered = self.open_files.get(&own_file).cloned();
        let (file, undo) = match buffered {
            _ if number == SYS_msync => {
                let path = request.paths.first().filter(|path| has_stable_name(path, context))?;
                (own_file, self.first_stored_page(own_file, synced_range(request))?.at_path(path))
            }
            Some(undo) => (own_file, undo),
            None if number == SYS_syncfs => {
                let (file, undo, path) = self.latest.as_ref()?;
                let found = fs::symlink_metadata(path_in_process(tracee.pid(), path)).ok()?;
                (file_id(&found) == *file).then(|| (*file, undo.clone().at_path(path)))?
            }
            None if is_close => return None,
            None => (own_file, self.first_stored_page(own_file, synced_range(request))?),
        };
        let is_reported_again = Rc::<Cell<bool>>::default();
        if is_close || number == SYS_syncfs {
            let report = UnconsumedReport { is_from_close: is_close, is_reported_again: is_reported_again.clone() };
            self.unconsumed.entry(file).or_default().push(report);
        }
        Some(UnsyncedWrite { undo, is_reported_again })
    }

    /// Returns what the call that a tracee is entering does to the unsynced data if it succeeds.
    pub fn change_by(
        request: &DecodedSyscall,
        tracee: &Tracee,
        context: &FaultModelContext,
    ) -> Option<UnsyncedDataChange> {
        let number = request.signature.number;
        if number == SYS_sync || number == SYS_syncfs {
            return Some(UnsyncedDataChange::SyncedAll { reports_errors: number == SYS_syncfs });
        }
        if number == SYS_mmap {
            return shared_mapping(request, tracee);
        }
        let is_writable = request.flags & O_ACCMODE != O_RDONLY;
        match request.family() {
            SyscallFamily::Write => {
                let file = request.file_id(tracee)?;
                let is_buffered =
                    request.flags & (O_DSYNC | O_DIRECT) == 0 && !request.has_transfer_flag(RWF_DSYNC | RWF_SYNC);
                let path = request.paths.first().filter(|path| has_stable_name(path, context)).cloned();
                Some(match is_buffered.then(|| WriteUndoRecord::before_write(request, tracee)).flatten() {
                    Some(undo) => UnsyncedDataChange::Written(file, undo, path),
                    None => UnsyncedDataChange::WrittenThrough(file),
                })
            }
            SyscallFamily::Close if is_writable => request.file_id(tracee).map(UnsyncedDataChange::Closed),
            SyscallFamily::Sync if request.waits_for_write_back() => {
                const WRITE_AND_WAIT: u32 = SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
                let completes =
                    number != SYS_sync_file_range || request.arguments[3] as u32 & WRITE_AND_WAIT == WRITE_AND_WAIT;
                let range = if completes { synced_range(request) } else { 0..0 };
                Some(UnsyncedDataChange::Synced(request.file_id(tracee)?, range))
            }
            _ => None,
        }
    }

    /// Records the change that a call has made. `result` is what the call returned, which is not an error.
    pub fn apply(&mut self, change: UnsyncedDataChange, result: i64) {
        match change {
            UnsyncedDataChange::Written(..) if result == 0 => {}
            UnsyncedDataChange::Written(file, undo, path) => {
                if let Some(path) = path.filter(|path| !path.starts_with("/dev")) {
                    self.latest = Some((file, undo.clone(), path));
                }
                self.open_files.insert(file, undo);
            }
            UnsyncedDataChange::WrittenThrough(file) => {
                self.forget_writes(file, &WHOLE_FILE);
                self.note_synced_content(file, WHOLE_FILE);
            }
            UnsyncedDataChange::Mapped(id, file, end) => self.watch_mapping(id, file, end),
            UnsyncedDataChange::Closed(file) => drop(self.open_files.remove(&file)),
            UnsyncedDataChange::Synced(file, range) => {
                for report in self.unconsumed.remove(&file).unwrap_or_default() {
                    report.is_reported_again.set(true);
                }
                self.forget_writes(file, &range);
                self.note_synced_content(file, range);
            }
            UnsyncedDataChange::SyncedAll { reports_errors } => {
                for reports in self.unconsumed.values_mut().filter(|_| reports_errors) {
                    for report in reports.extract_if(.., |report| report.is_from_close) {
                        report.is_reported_again.set(true);
                    }
                }
                self.unconsumed.retain(|_, reports| !reports.is_empty());
                self.open_files.clear();
                self.latest = None;
                for file in self.mapped_files.keys().copied().collect::<Vec<_>>() {
                    self.note_synced_content(file, WHOLE_FILE);
                }
            }
        }
    }

    fn forget_writes(&mut self, file: FileId, range: &Range<u64>) {
        if self.open_files.get(&file).is_some_and(|undo| undo.starts_in(range)) {
            self.open_files.remove(&file);
        }
        self.latest.take_if(|(written, undo, _)| *written == file && undo.starts_in(range));
    }

    /// Starts to keep the content of a file up to the offset `end`, as far as the limits allow.
    fn watch_mapping(&mut self, id: FileId, file: File, end: u64) {
        if self.mapped_files.len() == MAX_MAPPED_FILES && !self.mapped_files.contains_key(&id) {
            return;
        }
        let kept: u64 = self.mapped_files.values().map(|mapped| mapped.synced.len() as u64).sum();
        let mapped = self.mapped_files.entry(id).or_insert(MappedFile { file, synced: Vec::new() });
        let start = mapped.synced.len() as u64;
        let end = end.clamp(start, start + (MAX_MAPPED_BYTES - kept));
        // What lies past the end of the file reads as zeros once the file has grown.
        mapped.synced.resize(end as usize, 0);
        self.note_synced_content(id, start..end);
    }

    /// Reads the part of a range of a mapped file that is being watched, and returns it with its offset.
    fn read_mapped(&mut self, id: FileId, range: Range<u64>) -> Option<(usize, Vec<u8>)> {
        let mapped = self.mapped_files.get(&id)?;
        let end = range.end.min(mapped.synced.len() as u64).min(mapped.file.metadata().ok()?.len());
        let length = end.checked_sub(range.start)?;
        self.compared_bytes += length;
        if self.compared_bytes > MAX_COMPARED_BYTES {
            return None;
        }
        let mut content = vec![0; length as usize];
        mapped.file.read_exact_at(&mut content, range.start).ok()?;
        Some((range.start as usize, content))
    }

    fn note_synced_content(&mut self, id: FileId, range: Range<u64>) {
        if let Some((start, content)) = self.read_mapped(id, range)
            && let Some(mapped) = self.mapped_files.get_mut(&id)
        {
            mapped.synced[start..start + content.len()].copy_from_slice(&content);
        }
    }

    /// Returns the undo record of the first page in a range of a mapped file that has changed since it was synced.
    fn first_stored_page(&mut self, id: FileId, range: Range<u64>) -> Option<WriteUndoRecord> {
        const PAGE: usize = MAX_SAVED_BYTES as usize;
        let (start, content) = self.read_mapped(id, range)?;
        let synced = &self.mapped_files.get(&id)?.synced[start..start + content.len()];
        let mut pages = synced.chunks(PAGE).zip(content.chunks(PAGE)).enumerate();
        let (index, (old, _)) = pages.find(|(_, (old, new))| old != new)?;
        Some(WriteUndoRecord::for_stores((start + index * PAGE) as u64, old))
    }
}

/// Whether a file has this path in every run. In timed mode, the names of temporary files and directories differ.
fn has_stable_name(path: &Path, context: &FaultModelContext) -> bool {
    let is_stable =
        |part: &Path| part.exists() || part.file_name().is_some_and(|name| context.created_names.contains(name));
    !context.timed || path.ancestors().all(is_stable)
}

/// Returns the range of its file that a call of the `Sync` family writes back.
fn synced_range(request: &DecodedSyscall) -> Range<u64> {
    match (request.mapped_offset.or(request.argument("offset")), request.argument("length")) {
        (Some(start), Some(0)) if request.signature.number == SYS_sync_file_range => start..u64::MAX,
        (Some(start), Some(length)) => {
            let end = start.saturating_add(length).checked_next_multiple_of(linux::PAGE_SIZE);
            start - start % linux::PAGE_SIZE..end.unwrap_or(u64::MAX)
        }
        _ => WHOLE_FILE,
    }
}

/// Returns the change that an `mmap` call makes, if it maps a file on a disk so that stores reach the file.
fn shared_mapping(request: &DecodedSyscall, tracee: &Tracee) -> Option<UnsyncedDataChange> {
    let [_, length, protection, flags, fd, offset] = request.arguments;
    if flags as i32 & (MAP_SHARED | MAP_ANONYMOUS) != MAP_SHARED || protection as i32 & PROT_WRITE == 0 {
        return None;
    }
    let path = tracer::kernel::fd_path(tracee.pid(), fd as i32).ok()?;
    let link = proc_fd_link(tracee.pid(), fd as i32);
    // Opening a named pipe would block the tracer.
    if IoBackingKind::of_path(&path) != IoBackingKind::Disk || !link.is_file() {
        return None;
    }
    let file = File::open(link).ok()?;
    Some(UnsyncedDataChange::Mapped(file_id(&file.metadata().ok()?), file, offset.saturating_add(length)))
}
