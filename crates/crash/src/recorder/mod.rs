//! Records what one run does to files, through all of its processes and threads.
//!
//! The recorder makes each call that changes a file while the calling thread is stopped, and so do the tracer's own handlers
//! for calls with paths. No two such calls overlap, so the order of the trace is the real one.

mod mapped_file;
mod operations;
mod places;
mod request;
mod trace_builder;

use crate::recorded_run::{RecordedFileCall, RecordedRun, STORE_CALL};
use anyhow::{Context, Result};
use disk::{FileId, FileKind};
use linux::process::Pid;
use linux::tracee::Tracee;
use mapped_file::MappedFile;
use models::{PathGlobs, ProgramCampaignSpec};
use places::{CallPlaceTable, CallerStack};
use request::{FILE_CALLS, FileReference, FileRequest};
use rustc_hash::FxHashMap;
use sandbox::SandboxFileViewFactory;
use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use trace_builder::{BuiltTrace, TraceBuilder};
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::{SyscallOverride, fd_path, proc_fd_link};
use tracer::run::SandboxedRunFiles;

pub use trace_builder::is_in_memory;

/// The flags of which any one lets an `open` change its file.
const CHANGING_OPEN_FLAGS: i32 = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;

/// The device and inode numbers of a file in the sandbox.
type InodeIdentity = (u64, u64);

fn identity_of(metadata: &Metadata) -> InodeIdentity {
    (metadata.dev(), metadata.ino())
}

/// A file that the run has opened for writing. Its descriptors lead to it even when it has no name.
#[derive(Clone, Copy)]
struct WritableFile {
    file: FileId,
    /// The id of the stack that opened it last.
    opener: usize,
}

/// A file of the trace, with the path by which a call has reached it.
struct ReachedFile {
    file: FileId,
    path: PathBuf,
    opener: Option<usize>,
}

/// A system call that has begun, and is recorded if it succeeds.
struct PendingFileCall {
    name: &'static str,
    request: FileRequest,
    caller: CallerStack,
}

/// What the recorder has to do when a thread's call returns.
enum AwaitedSyscall {
    FileCall(PendingFileCall),
    OpenForReading,
    Print(CallerStack),
}

/// The hook that records a run in timed mode.
pub struct FileCallRecorder {
    builder: TraceBuilder,
    places: CallPlaceTable,
    directory: PathBuf,
    display: PathGlobs,
    /// Whether a command can see what the program has printed. Otherwise prints would only multiply the states.
    records_prints: bool,
    printed_bytes: u64,
    files: Option<SandboxedRunFiles>,
    writable: FxHashMap<InodeIdentity, WritableFile>,
    /// The files that have been mapped for writing, each with the call to which its stores are attributed.
    mapped: BTreeMap<u32, (MappedFile, RecordedFileCall)>,
    /// The files that are mapped only for reading so far, although `mprotect` could change that.
    mapped_read_only: BTreeMap<u32, (File, RecordedFileCall)>,
    awaited: FxHashMap<Pid, AwaitedSyscall>,
}

impl FileCallRecorder {
    /// Creates a recorder that saves the written bytes in `spool`. Without a spool it keeps only their hashes.
    pub fn new(spec: &ProgramCampaignSpec, sandbox: &SandboxFileViewFactory, spool: Option<File>) -> Result<Self> {
        let directory = spec.directory.path();
        Ok(Self {
            builder: TraceBuilder::new(sandbox, spool)?,
            places: CallPlaceTable::new(),
            directory: directory.into(),
            display: PathGlobs::new("--ignore", &[], directory)?,
            records_prints: spec.comparison.check.is_some() || spec.comparison.state.is_some(),
            printed_bytes: 0,
            files: None,
            writable: FxHashMap::default(),
            mapped: BTreeMap::new(),
            mapped_read_only: BTreeMap::new(),
            awaited: FxHashMap::default(),
        })
    }

    /// Gives the recorder the files of its run, which must be done before the run makes progress.
    pub fn attach(&mut self, files: &SandboxedRunFiles) {
        self.files = Some(files.clone());
    }

    fn files(&self) -> Result<SandboxedRunFiles> {
        self.files.clone().context("the recorder has no run")
    }

    /// Completes the recording of a run that has ended.
    pub fn finish(mut self) -> Result<RecordedRun> {
        self.record_stores()?;
        let BuiltTrace { trace, calls, openings, data } = self.builder.finish()?;
        Ok(RecordedRun { trace, calls, places: self.places.finish(&self.directory), openings, data })
    }

    /// Finds the file that a thread's descriptor leads to, if that is one that a disk holds.
    fn reach_descriptor(&mut self, thread: Pid, fd: i32) -> Result<Option<ReachedFile>> {
        let Ok(metadata) = fs::metadata(proc_fd_link(thread, fd)) else { return Ok(None) };
        if !metadata.is_file() && !metadata.is_dir() {
            return Ok(None);
        }
        let path = fd_path(thread, fd)?;
        Ok(match self.writable.get(&identity_of(&metadata)) {
            Some(&WritableFile { file, opener }) => Some(ReachedFile { file, path, opener: Some(opener) }),
            // The path of a file that has been removed may belong to another by now.
            None if metadata.nlink() == 0 => None,
            None => self.builder.find(&path)?.map(|file| ReachedFile { file, path, opener: None }),
        })
    }

    fn reach(&mut self, thread: Pid, reference: &FileReference) -> Result<Option<ReachedFile>> {
        match reference {
            FileReference::Descriptor(fd) => self.reach_descriptor(thread, *fd),
            FileReference::Path(path) => {
                Ok(self.builder.find(path)?.map(|file| ReachedFile { file, path: path.clone(), opener: None }))
            }
        }
    }

    /// Describes a call on these paths. `opener` is the stack that opened the file, if the call uses a descriptor.
    fn describe_call(
        &mut self,
        name: &str,
        caller: &CallerStack,
        paths: &[&Path],
        opener: Option<usize>,
    ) -> RecordedFileCall {
        let shown = |path: &&Path| match self.display.relative(path) {
            path if path == self.directory => ".".into(),
            path => path.to_string_lossy().into_owned(),
        };
        // The name of a new file may be a random one.
        let lasting_name = paths.iter().rfind(|path| path.symlink_metadata().is_ok()).map(shown);
        let origin = opener.map_or(stacks::CallFileOrigin::Unopened, stacks::CallFileOrigin::OpenedBy);
        RecordedFileCall {
            name: name.into(),
            paths: paths.iter().map(shown).collect(),
            place: Some(self.places.record(caller, name, lasting_name.as_deref(), origin)),
            ..RecordedFileCall::default()
        }
    }

    fn is_stdout(&self, thread: Pid, fd: i32) -> Result<bool> {
        let stdout = identity_of(&self.files()?.stdout.metadata()?);
        Ok(fs::metadata(proc_fd_link(thread, fd)).is_ok_and(|metadata| identity_of(&metadata) == stdout))
    }

    fn record_print(&mut self, caller: &CallerStack) -> Result<()> {
        let stdout = self.files()?.stdout;
        let start = std::mem::replace(&mut self.printed_bytes, stdout.metadata()?.len());
        if self.printed_bytes > start {
            let call = self.describe_call("print", caller, &[], None);
            self.builder.push_print(&stdout, start, self.printed_bytes - start, call)?;
        }
        Ok(())
    }

    /// Starts to watch the file that a thread is about to map, if stores can reach the file through the mapping.
    fn before_mmap(&mut self, tracee: &Tracee, caller: CallingThread) -> Result<()> {
        let [_, _, protection, flags, fd, _] = tracee.registers.syscall_arguments().map(|argument| argument as i32);
        if flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) != libc::MAP_SHARED {
            return Ok(());
        }
        let reached = self.reach_descriptor(tracee.pid(), fd)?;
        let Some(ReachedFile { file, path, opener: opener @ Some(_) }) = reached else { return Ok(()) };
        let log = path.to_str().and_then(|path| path.strip_suffix("-shm")).map(|database| format!("{database}-wal"));
        let lacks_log = log.map(|log| self.builder.find(Path::new(&log))).transpose()? == Some(None);
        if self.mapped.contains_key(&file.0) || (is_scratch_mapping(&path) && !lacks_log) {
            return Ok(());
        }
        let stack = self.places.read_stack(tracee, caller)?;
        let call = self.describe_call(STORE_CALL, &stack, &[&path], opener);
        let content = File::open(proc_fd_link(tracee.pid(), fd))?;
        if protection & libc::PROT_WRITE == 0 {
            self.mapped_read_only.insert(file.0, (content, call));
        } else {
            self.mapped.insert(file.0, (MappedFile::new(content)?, call));
        }
        Ok(())
    }

    fn before_mprotect(&mut self, tracee: &Tracee) -> Result<()> {
        let [address, length, protection, ..] = tracee.registers.syscall_arguments();
        if self.mapped_read_only.is_empty() || protection as i32 & libc::PROT_WRITE == 0 {
            return Ok(());
        }
        for (reached, _) in self.mapped_ranges(tracee.pid(), address, length)? {
            if let Some((content, call)) = self.mapped_read_only.remove(&reached.file.0)
                && !self.mapped.contains_key(&reached.file.0)
            {
                self.mapped.insert(reached.file.0, (MappedFile::new(content)?, call));
            }
        }
        Ok(())
    }

    /// Lists the files that a process has mapped and shared at these addresses, each with the range of its bytes there.
    fn mapped_ranges(
        &mut self,
        thread: Pid,
        address: u64,
        length: u64,
    ) -> Result<Vec<(ReachedFile, std::ops::Range<u64>)>> {
        let end = address.saturating_add(length).saturating_add(linux::PAGE_SIZE - 1) & !(linux::PAGE_SIZE - 1);
        let mut ranges = Vec::new();
        for mapping in linux::maps::read(thread)?.into_iter().filter(|mapping| mapping.shared && mapping.is_file()) {
            let overlap = address.max(mapping.range.start)..end.min(mapping.range.end);
            if !overlap.is_empty()
                && let Some(reached) = self.reach(thread, &FileReference::Path(sandbox::inner_path(&mapping.name)))?
                && *self.builder.kind(reached.file) == FileKind::Regular
            {
                let in_file = |address: u64| address - mapping.range.start + mapping.offset;
                ranges.push((reached, in_file(overlap.start)..in_file(overlap.end)));
            }
        }
        Ok(ranges)
    }

    /// Records the stores that have been made through shared mappings since the last recorded call.
    fn record_stores(&mut self) -> Result<()> {
        let mut is_unordered = false;
        for (&file, (mapped, call)) in &mut self.mapped {
            for range in mapped.find_stores()? {
                let call = RecordedFileCall { is_unordered, ..call.clone() };
                self.builder.push_write(FileId(file), &mapped.content, range.start, range.end - range.start, call)?;
                is_unordered = true;
            }
        }
        Ok(())
    }

    /// Decides what is to be done when the call that a thread is entering returns.
    fn await_call(
        &mut self,
        tracee: &Tracee,
        caller: CallingThread,
        name: &'static str,
    ) -> Result<Option<AwaitedSyscall>> {
        let Some(request) = FileRequest::decode(tracee, &self.files()?.tree) else { return Ok(None) };
        let thread = tracee.pid();
        let is_print = match (&request, request.descriptor()) {
            (FileRequest::Open { flags }, _) if flags & CHANGING_OPEN_FLAGS == 0 => {
                return Ok((flags & (libc::O_PATH | libc::O_DIRECTORY) == 0).then_some(AwaitedSyscall::OpenForReading));
            }
            (FileRequest::Write { fd, .. }, _) if self.records_prints && self.is_stdout(thread, *fd)? => true,
            (_, Some(fd)) if self.reach_descriptor(thread, fd)?.is_none() => return Ok(None),
            _ => false,
        };
        self.record_stores()?;
        let caller = self.places.read_stack(tracee, caller)?;
        Ok(Some(match is_print {
            true => AwaitedSyscall::Print(caller),
            false => AwaitedSyscall::FileCall(PendingFileCall { name, request, caller }),
        }))
    }
}

/// Whether a mapped file is named like one whose content no program trusts after a crash: SQLite's index of its write-ahead log, and
/// the counters of a Java virtual machine. Both change all the time.
pub fn is_scratch_mapping(path: &Path) -> bool {
    let directory = path.parent().and_then(Path::file_name).unwrap_or_default();
    path.to_string_lossy().ends_with("-shm") || directory.to_string_lossy().starts_with("hsperfdata_")
}

/// Makes the `copy_file_range` that a thread is entering by means of `sendfile`, since it does not work between the
/// sandbox's layers. Returns the call's result.
fn copy_file_range(tracee: &mut Tracee) -> Result<i64> {
    let [input, input_offset, output, output_offset, length, _] = tracee.registers.syscall_arguments();
    // `sendfile` refuses a length that would take an offset past the largest one.
    let arguments = [output, input, input_offset, length.min(i32::MAX as u64)];
    if fs::metadata(proc_fd_link(tracee.pid(), input as i32)).is_ok_and(|metadata| !metadata.is_file()) {
        return Ok(-i64::from(libc::EINVAL));
    }
    if output_offset == 0 {
        return tracee.syscall(libc::SYS_sendfile, &arguments);
    }
    let [offset] = tracee.read_words(output_offset)?;
    let position = tracee.checked_syscall(libc::SYS_lseek, &[output, 0, libc::SEEK_CUR as u64])?;
    let result = match tracee.syscall(libc::SYS_lseek, &[output, offset, libc::SEEK_SET as u64])? {
        error @ ..0 => error,
        _ => tracee.syscall(libc::SYS_sendfile, &arguments)?,
    };
    tracee.checked_syscall(libc::SYS_lseek, &[output, position, libc::SEEK_SET as u64])?;
    tracee.write_words(output_offset, &[offset + result.max(0) as u64])?;
    Ok(result)
}

impl InjectionHook for FileCallRecorder {
    fn traced_syscalls(&self) -> Vec<i64> {
        FILE_CALLS.iter().map(|&(number, _)| number).chain([libc::SYS_mmap, libc::SYS_mprotect]).collect()
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, caller: CallingThread) -> Result<Option<SyscallOverride>> {
        let number = tracee.registers.syscall_number();
        let Some(&(_, name)) = FILE_CALLS.iter().find(|&&(known, _)| known == number) else {
            match number {
                libc::SYS_mmap => self.before_mmap(tracee, caller)?,
                libc::SYS_mprotect => self.before_mprotect(tracee)?,
                _ => {}
            }
            return Ok(None);
        };
        let Some(awaited) = self.await_call(tracee, caller, name)? else { return Ok(None) };
        let is_made_here = match &awaited {
            AwaitedSyscall::Print(_) if number == libc::SYS_copy_file_range => false,
            // This call may wait for another process, which cannot run while the tracer does.
            _ if number == libc::SYS_splice => false,
            AwaitedSyscall::FileCall(call) => {
                call.request.descriptor().is_some() || matches!(call.request, FileRequest::SyncMapping { .. })
            }
            AwaitedSyscall::Print(_) => true,
            AwaitedSyscall::OpenForReading => false,
        };
        self.awaited.insert(tracee.pid(), awaited);
        let unchanged = SyscallOverride::new(tracee);
        Ok(Some(match is_made_here {
            true if number == libc::SYS_copy_file_range => unchanged.skip_with_result(copy_file_range(tracee)?),
            true => unchanged.skip_with_result(tracee.syscall(number, &unchanged.arguments)?),
            false => unchanged,
        }))
    }

    fn after_syscall(&mut self, thread: Pid, result: i64) -> Result<()> {
        match self.awaited.remove(&thread).filter(|_| result >= 0) {
            Some(AwaitedSyscall::FileCall(call)) => self.record_call(thread, &call, result as u64),
            Some(AwaitedSyscall::Print(caller)) => self.record_print(&caller),
            Some(AwaitedSyscall::OpenForReading) => {
                let path = fd_path(thread, result as i32)?;
                if !is_in_memory(&path) {
                    self.builder.record_read(path);
                }
                Ok(())
            }
            None => Ok(()),
        }
    }
}
