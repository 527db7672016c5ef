//! Turns each system call that has succeeded into the operations of the trace.

use super::request::{FileReference, FileRequest, FileSyncKind};
use super::trace_builder::{kind_of, permission_bits};
use super::{FileCallRecorder, PendingFileCall, ReachedFile, WritableFile, identity_of, is_in_memory};
use crate::recorded_run::RecordedFileCall;
use anyhow::{Result, ensure};
use disk::{DiskOperation, FileId, FileKind, SyncScope};
use linux::process::Pid;
use linux::status::ProcStatus;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tracer::kernel::{fd_path, proc_fd_link};

impl FileCallRecorder {
    /// Records a call that has returned `result`, which is no error.
    pub(super) fn record_call(&mut self, thread: Pid, call: &PendingFileCall, result: u64) -> Result<()> {
        match call.request {
            FileRequest::Open { flags } => self.record_open(thread, call, result as i32, flags),
            FileRequest::Write { fd, offset, flags } => self.record_write(thread, call, fd, offset, flags, result),
            FileRequest::Truncate { ref file, size } => {
                let Some(reached) = self.reach(thread, file)? else { return Ok(()) };
                self.truncate(call, &reached, size)
            }
            FileRequest::Allocate { fd, mode, offset, length } => {
                self.record_allocate(thread, call, fd, mode, offset, length)
            }
            FileRequest::Make { ref path } => self.record_make(call, path),
            FileRequest::Link { ref file, ref path } => self.record_link(thread, call, file, path),
            FileRequest::Remove { ref path } => self.record_remove(call, path),
            FileRequest::Rename { ref from, ref to, exchanges } => self.record_rename(call, from, to, exchanges),
            FileRequest::SetMode { ref file } => {
                let Some(reached) = self.reach(thread, file)? else { return Ok(()) };
                let real = match file {
                    FileReference::Descriptor(fd) => proc_fd_link(thread, *fd),
                    FileReference::Path(path) => self.files()?.tree.outer_path(path),
                };
                let mode = permission_bits(fs::metadata(real)?.mode());
                self.push_on(call, &reached, DiskOperation::SetMode { file: reached.file, mode })
            }
            FileRequest::Sync { fd, kind } => {
                let Some(reached) = self.reach_descriptor(thread, fd)? else { return Ok(()) };
                let scope = match kind {
                    FileSyncKind::DataAndMetadata => SyncScope::File(reached.file),
                    FileSyncKind::Data => SyncScope::Data(reached.file),
                    FileSyncKind::Writeback => SyncScope::Writeback(reached.file),
                };
                self.push_on(call, &reached, DiskOperation::Sync(scope))
            }
            FileRequest::SyncEverything => self.push_at(call, &[], &[], DiskOperation::Sync(SyncScope::Everything)),
            FileRequest::SyncMapping { address, length } => {
                for (reached, range) in self.mapped_ranges(thread, address, length)? {
                    let scope =
                        SyncScope::Range { file: reached.file, offset: range.start, length: range.end - range.start };
                    self.push_on(call, &reached, DiskOperation::Sync(scope))?;
                }
                Ok(())
            }
        }
    }

    fn describe_call_on(&mut self, call: &PendingFileCall, reached: &ReachedFile) -> RecordedFileCall {
        self.describe_call(call.name, &call.caller, &[&reached.path], reached.opener)
    }

    /// Adds an operation on a file.
    fn push_on(&mut self, call: &PendingFileCall, reached: &ReachedFile, operation: DiskOperation) -> Result<()> {
        let described = self.describe_call_on(call, reached);
        self.builder.push(operation, described)
    }

    /// Adds an operation on names, which takes one from each of the `unnamed` files.
    fn push_at(
        &mut self,
        call: &PendingFileCall,
        paths: &[&Path],
        unnamed: &[FileId],
        operation: DiskOperation,
    ) -> Result<()> {
        let described = self.describe_call(call.name, &call.caller, paths, None);
        self.builder.push(operation, RecordedFileCall { unnamed: unnamed.into(), ..described })
    }

    fn record_open(&mut self, thread: Pid, call: &PendingFileCall, fd: i32, flags: i32) -> Result<()> {
        let (metadata, path) = (fs::metadata(proc_fd_link(thread, fd))?, fd_path(thread, fd)?);
        if !metadata.is_file() || is_in_memory(&path) {
            return Ok(());
        }
        let is_nameless = flags & libc::O_TMPFILE == libc::O_TMPFILE;
        let opener = call.caller.stack.id;
        let (entry, existing) = match self.writable.get(&identity_of(&metadata)) {
            _ if is_nameless => (None, None),
            Some(known) if metadata.nlink() == 0 => (None, Some(known.file)),
            _ => match self.builder.entry(&path)? {
                Some((entry, existing)) if metadata.nlink() > 0 => (Some(entry), existing),
                _ => return Ok(()),
            },
        };
        let file = existing.unwrap_or_else(|| self.builder.new_file(FileKind::Regular, metadata.mode()));
        self.writable.insert(identity_of(&metadata), WritableFile { file, opener });
        let access = flags & libc::O_ACCMODE;
        let truncates = flags & libc::O_TRUNC != 0;
        let reached = ReachedFile { file, path, opener: Some(opener) };
        if existing.is_none() {
            return self.push_on(call, &reached, DiskOperation::Create { file, entry });
        }
        self.builder.record_opening(file, access != libc::O_WRONLY && !truncates, access != libc::O_RDONLY)?;
        if truncates { self.truncate(call, &reached, 0) } else { Ok(()) }
    }

    fn truncate(&mut self, call: &PendingFileCall, reached: &ReachedFile, size: u64) -> Result<()> {
        if size == self.builder.size(reached.file) {
            return Ok(());
        }
        self.accept_change(reached.file, size..u64::MAX)?;
        self.push_on(call, reached, DiskOperation::Truncate { file: reached.file, size })
    }

    /// Keeps a change that a call has made to a mapped file from being mistaken for a store.
    fn accept_change(&mut self, file: FileId, range: Range<u64>) -> Result<()> {
        self.mapped.get_mut(&file.0).map_or(Ok(()), |(mapped, _)| mapped.accept_change(range))
    }

    fn record_write(
        &mut self,
        thread: Pid,
        call: &PendingFileCall,
        fd: i32,
        offset: Option<u64>,
        call_flags: i32,
        length: u64,
    ) -> Result<()> {
        let Some(reached) = self.reach_descriptor(thread, fd)?.filter(|_| length > 0) else { return Ok(()) };
        let info = ProcStatus::read(&format!("/proc/{thread}/fdinfo/{fd}"))?;
        let flags = info.number("flags", 8)? as i32;
        let appends = flags & libc::O_APPEND != 0 || call_flags & libc::RWF_APPEND != 0;
        let offset = match offset {
            _ if appends && call_flags & libc::RWF_NOAPPEND == 0 => self.builder.size(reached.file),
            Some(offset) => offset,
            None => info.number("pos", 10)?.saturating_sub(length),
        };
        let (file, described) = (reached.file, self.describe_call_on(call, &reached));
        self.builder.push_write(file, &File::open(proc_fd_link(thread, fd))?, offset, length, described)?;
        self.accept_change(file, offset..offset + length)?;
        // The bits of `O_SYNC` include that of `O_DSYNC`.
        if flags & libc::O_DSYNC != 0 || call_flags & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0 {
            let sync = RecordedFileCall { name: "O_SYNC".into(), ..self.describe_call_on(call, &reached) };
            self.builder.push(DiskOperation::Sync(SyncScope::Range { file, offset, length }), sync)?;
        }
        Ok(())
    }

    fn record_allocate(
        &mut self,
        thread: Pid,
        call: &PendingFileCall,
        fd: i32,
        mode: i32,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let Some(reached) = self.reach_descriptor(thread, fd)? else { return Ok(()) };
        let shifts = mode & (libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE) != 0;
        ensure!(!shifts, "the program shifts a file's content with fallocate, which the model of a disk does not have");
        let keeps_size = mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        let zeroes = mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) != 0;
        if zeroes {
            self.accept_change(reached.file, offset..offset + length)?;
        }
        self.push_on(call, &reached, DiskOperation::Allocate { file: reached.file, offset, length, keeps_size, zeroes })
    }

    fn record_make(&mut self, call: &PendingFileCall, path: &Path) -> Result<()> {
        let Some((entry, _)) = self.builder.entry(path)? else { return Ok(()) };
        let made = self.files()?.tree.outer_path(path);
        let metadata = made.symlink_metadata()?;
        let Some(kind) = kind_of(&made, &metadata)? else { return Ok(()) };
        let file = self.builder.new_file(kind, metadata.mode());
        self.push_at(call, &[path], &[], DiskOperation::Create { file, entry: Some(entry) })
    }

    fn record_link(&mut self, thread: Pid, call: &PendingFileCall, file: &FileReference, path: &Path) -> Result<()> {
        let Some((reached, (entry, _))) = self.reach(thread, file)?.zip(self.builder.entry(path)?) else {
            return Ok(());
        };
        self.push_at(call, &[&reached.path, path], &[], DiskOperation::Link { file: reached.file, entry })
    }

    fn record_remove(&mut self, call: &PendingFileCall, path: &Path) -> Result<()> {
        let Some((entry, Some(file))) = self.builder.entry(path)? else { return Ok(()) };
        self.push_at(call, &[path], &[file], DiskOperation::Remove { entry })
    }

    fn record_rename(
        &mut self,
        call: &PendingFileCall,
        from_path: &Path,
        to_path: &Path,
        exchanges: bool,
    ) -> Result<()> {
        let Some(((from, moved), (to, replaced))) = self.builder.entry(from_path)?.zip(self.builder.entry(to_path)?)
        else {
            return Ok(());
        };
        let unnamed: Vec<_> = moved.into_iter().chain(replaced).collect();
        for &file in &unnamed {
            self.builder.add_real_subtree(file)?;
        }
        // A socket or a pipe is not in the trace, so its name counts as free.
        let operation = match (moved, replaced) {
            _ if moved == replaced => return Ok(()),
            (Some(_), Some(_)) if exchanges => DiskOperation::Exchange { first: from, second: to },
            (Some(_), _) => DiskOperation::Rename { from, to },
            (None, _) if exchanges => DiskOperation::Rename { from: to, to: from },
            (None, _) => DiskOperation::Remove { entry: to },
        };
        self.push_at(call, &[from_path, to_path], &unnamed, operation)
    }
}
