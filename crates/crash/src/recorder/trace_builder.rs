//! Builds a trace from operations on paths, and adds to it each real file as the run first touches it.

use crate::recorded_run::{FileOpening, RecordedFileCall};
use crate::written_data::{RecordedData, RecordedDataWriter};
use anyhow::{Context, Result, ensure};
use disk::{DiskOperation, DiskTrace, EntryName, FileId, FileKind};
use rustc_hash::{FxHashMap, FxHashSet};
use sandbox::SandboxFileViewFactory;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The most operations and real files together that a recording may have.
const MAX_RECORDED_ITEMS: usize = 500_000;
/// The number of writes in a row, each starting where the last ended, after which further ones count as one write.
const MAX_SEPARATE_WRITES: usize = 64;

/// Whether a path is on a file system that no disk holds.
pub fn is_in_memory(path: &Path) -> bool {
    !path.is_absolute() || ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top))
}

/// Returns the kind of the file at `path`, unless it is one that holds no data, such as a socket.
pub fn kind_of(path: &Path, metadata: &Metadata) -> Result<Option<FileKind>> {
    Ok(match metadata.file_type() {
        kind if kind.is_file() => Some(FileKind::Regular),
        kind if kind.is_dir() => Some(FileKind::Directory),
        kind if kind.is_symlink() => Some(FileKind::Symlink(fs::read_link(path)?)),
        _ => None,
    })
}

pub fn permission_bits(mode: u32) -> u32 {
    mode & 0o7777
}

/// Writes to one file, each of which starts where the one before it ended, with no other operation between them.
struct SequentialWrites {
    file: FileId,
    end: u64,
    count: usize,
    /// The offset and the first call of the writes that are being joined, and are not yet in the trace.
    joined: Option<(u64, RecordedFileCall)>,
}

/// The parts of a recorded run that a [`TraceBuilder`] makes.
pub struct BuiltTrace {
    pub trace: DiskTrace,
    pub calls: Vec<RecordedFileCall>,
    pub openings: Vec<FileOpening>,
    pub data: RecordedData,
}

/// The trace of a run that is being recorded.
pub struct TraceBuilder {
    sandbox: SandboxFileViewFactory,
    trace: DiskTrace,
    calls: Vec<RecordedFileCall>,
    openings: Vec<FileOpening>,
    data: RecordedDataWriter,
    /// The real path of each directory that existed before the run.
    real_directories: FxHashMap<FileId, PathBuf>,
    /// The real files by device and inode, so that hard links stay one file.
    real_files: FxHashMap<(u64, u64), FileId>,
    /// The entries of real directories that have been looked for among the real files.
    examined: FxHashSet<(FileId, OsString)>,
    /// The point at which each path that the trace does not know was first opened for reading.
    early_reads: FxHashMap<PathBuf, usize>,
    sequential: Option<SequentialWrites>,
}

impl TraceBuilder {
    pub fn new(sandbox: &SandboxFileViewFactory, spool: Option<File>) -> Result<Self> {
        let mut builder = Self {
            sandbox: sandbox.clone(),
            trace: DiskTrace::new(),
            calls: Vec::new(),
            openings: Vec::new(),
            data: RecordedDataWriter::new(spool),
            real_directories: FxHashMap::from_iter([(FileId::ROOT, "/".into())]),
            real_files: FxHashMap::default(),
            examined: FxHashSet::default(),
            early_reads: FxHashMap::default(),
            sequential: None,
        };
        for name in sandbox.hard_links().iter().flat_map(|group| &group.names) {
            builder.find(name)?;
        }
        Ok(builder)
    }

    pub fn kind(&self, file: FileId) -> &FileKind {
        self.trace.kind(file)
    }

    pub fn new_file(&mut self, kind: FileKind, mode: u32) -> FileId {
        self.trace.new_file(kind, permission_bits(mode))
    }

    pub fn size(&self, file: FileId) -> u64 {
        let joined_end = self.sequential.as_ref().filter(|writes| writes.file == file).map_or(0, |writes| writes.end);
        self.trace.size(file).max(joined_end)
    }

    /// Returns the entry for a path and the file that it names now, or `None` if its directory is none that a disk holds.
    pub fn entry(&mut self, path: &Path) -> Result<Option<(EntryName, Option<FileId>)>> {
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| !is_in_memory(path)) else {
            return Ok(None);
        };
        let Some(directory) = self.find(parent)? else { return Ok(None) };
        let entry = EntryName { directory, name: name.into() };
        let file = self.look_up(&entry)?;
        Ok(Some((entry, file)))
    }

    /// Returns the file that a path names now.
    pub fn find(&mut self, path: &Path) -> Result<Option<FileId>> {
        if path == Path::new("/") {
            return Ok(Some(FileId::ROOT));
        }
        Ok(self.entry(path)?.and_then(|(_, file)| file))
    }

    fn look_up(&mut self, entry: &EntryName) -> Result<Option<FileId>> {
        if let Some(directory) = self.real_directories.get(&entry.directory)
            && self.examined.insert((entry.directory, entry.name.clone()))
        {
            let path = directory.join(&entry.name);
            self.add_real_file(entry, path)?;
        }
        Ok(self.trace.lookup(entry))
    }

    fn add_real_file(&mut self, entry: &EntryName, path: PathBuf) -> Result<()> {
        let Some(metadata) = path.symlink_metadata().ok().filter(|_| !self.sandbox.is_hidden(&path)) else {
            return Ok(());
        };
        let Some(kind) = kind_of(&path, &metadata)? else { return Ok(()) };
        self.ensure_room()?;
        let identity = (metadata.dev(), metadata.ino());
        let linked = self.real_files.get(&identity).copied().filter(|_| metadata.is_file());
        let file = linked.unwrap_or_else(|| self.new_file(kind, metadata.mode()));
        self.real_files.insert(identity, file);
        self.trace.add_existing(entry.clone(), file);
        if linked.is_none() && metadata.is_file() && metadata.len() > 0 {
            let content = self.data.add_existing(&path, metadata.len());
            self.trace.set_existing_content(file, content);
        }
        if let Some(point) = self.early_reads.remove(&path) {
            self.openings.push(FileOpening { file, point, can_read: true, can_write: false });
        }
        if metadata.is_dir() {
            self.real_directories.insert(file, path);
        }
        Ok(())
    }

    /// Adds all that a real directory holds to the trace, which is needed once the directory moves.
    pub fn add_real_subtree(&mut self, directory: FileId) -> Result<()> {
        let Some(path) = self.real_directories.get(&directory).cloned() else { return Ok(()) };
        let names = fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<OsString> = names.with_context(|| format!("cannot list {}", path.display()))?;
        names.sort();
        for name in names {
            if let Some(file) = self.look_up(&EntryName { directory, name })? {
                self.add_real_subtree(file)?;
            }
        }
        Ok(())
    }

    /// The number of operations so far, with the writes that are being joined.
    fn point(&self) -> usize {
        self.calls.len() + usize::from(self.sequential.as_ref().is_some_and(|writes| writes.joined.is_some()))
    }

    pub fn record_opening(&mut self, file: FileId, can_read: bool, can_write: bool) -> Result<()> {
        self.end_sequential_writes()?;
        self.openings.push(FileOpening { file, point: self.point(), can_read, can_write });
        Ok(())
    }

    /// Records that a path was opened for reading. Most such files are never changed, and so stay out of the trace.
    pub fn record_read(&mut self, path: PathBuf) {
        let mut names = path.iter().skip(1).map(OsString::from);
        let known = names.try_fold(FileId::ROOT, |directory, name| self.trace.lookup(&EntryName { directory, name }));
        let point = self.point();
        match known {
            Some(file) => self.openings.push(FileOpening { file, point, can_read: true, can_write: false }),
            None => drop(self.early_reads.entry(path).or_insert(point)),
        }
    }

    fn ensure_room(&self) -> Result<()> {
        ensure!(
            self.calls.len() + self.real_files.len() < MAX_RECORDED_ITEMS,
            "the program makes more than {MAX_RECORDED_ITEMS} changes to files; give it a smaller input"
        );
        Ok(())
    }

    pub fn push(&mut self, operation: DiskOperation, call: RecordedFileCall) -> Result<()> {
        self.end_sequential_writes()?;
        self.push_now(operation, call)
    }

    fn push_now(&mut self, operation: DiskOperation, call: RecordedFileCall) -> Result<()> {
        self.ensure_room()?;
        self.trace.push(operation).with_context(|| format!("cannot record {call}"))?;
        self.calls.push(call);
        Ok(())
    }

    /// Records a write, and reads its bytes back from `content`, which is the written file.
    pub fn push_write(
        &mut self,
        file: FileId,
        content: &File,
        offset: u64,
        length: u64,
        call: RecordedFileCall,
    ) -> Result<()> {
        if self.sequential.as_ref().is_none_or(|writes| (writes.file, writes.end) != (file, offset)) {
            self.end_sequential_writes()?;
        }
        self.data.append_from(content, offset, length)?;
        let writes = self.sequential.get_or_insert(SequentialWrites { file, end: offset, count: 0, joined: None });
        writes.end += length;
        writes.count += 1;
        if writes.count > MAX_SEPARATE_WRITES {
            writes.joined.get_or_insert((offset, call));
            return Ok(());
        }
        let data = self.data.finish_piece();
        self.push_now(DiskOperation::Write { file, offset, data }, call)
    }

    /// Records a print, and reads its bytes back from `stdout`.
    pub fn push_print(&mut self, stdout: &File, offset: u64, length: u64, call: RecordedFileCall) -> Result<()> {
        self.end_sequential_writes()?;
        self.data.append_from(stdout, offset, length)?;
        let printed = Some(self.data.finish_piece());
        self.push_now(DiskOperation::Print, RecordedFileCall { printed, ..call })
    }

    fn end_sequential_writes(&mut self) -> Result<()> {
        let Some(SequentialWrites { file, joined: Some((offset, call)), .. }) = self.sequential.take() else {
            return Ok(());
        };
        let data = self.data.finish_piece();
        self.push_now(DiskOperation::Write { file, offset, data }, call)
    }

    /// Ends the trace with the program's exit.
    pub fn finish(mut self) -> Result<BuiltTrace> {
        self.push(DiskOperation::Print, RecordedFileCall { name: "exit".into(), ..Default::default() })?;
        self.openings.sort_by_key(|opening| opening.point);
        Ok(BuiltTrace { trace: self.trace, calls: self.calls, openings: self.openings, data: self.data.finish() })
    }
}
