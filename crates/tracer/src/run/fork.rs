//! Forks of an exact-mode run, which must behave exactly as a fresh run would.
//!
//! A fork is cheap while it shares its descriptors and its file tree with the run that it was forked from, which must
//! not advance meanwhile. Most forks that crash never need more. A fork gets its own descriptors before its first
//! system call, and its own tree before it can change a file.

use super::files::copy_to_memfd;
use super::state::StateSharedWithParent;
use super::{ExactModeRun, MemoryDiff, SandboxedRunFiles};
use crate::kernel::{fd_path, proc_fd_link};
use crate::objects;
use anyhow::{Context, Result, ensure};
use libc::*;
use linux::maps::MemoryMapping;
use linux::memory::{is_sealed, proc_fd_path};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use nix::fcntl::{FcntlArg, fcntl};
use rustc_hash::FxHashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{collections::hash_map::Entry, fmt};

/// The error for a run with state that a fork cannot be given a copy of. The fault then needs a fresh run.
#[derive(Debug)]
pub struct UnforkableError;

impl fmt::Display for UnforkableError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the run cannot be forked here")
    }
}

impl std::error::Error for UnforkableError {}

/// An open file descriptor of a traced process, with what is needed to open its file again in the same way.
struct OpenDescriptor {
    number: i32,
    flags: i32,
    position: u64,
    name: PathBuf,
    /// Whether the file is in memory or was removed, so that no path in a tree leads to it.
    unlinked: bool,
    metadata: Metadata,
}

fn file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn list_descriptors(pid: Pid) -> Result<Vec<OpenDescriptor>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let number = entry?.file_name().to_string_lossy().parse()?;
        let link = proc_fd_link(pid, number);
        let info = ProcStatus::read(&format!("/proc/{pid}/fdinfo/{number}"))?;
        Ok(OpenDescriptor {
            number,
            flags: info.number("flags", 8)? as i32,
            position: info.number("pos", 10)?,
            name: fd_path(pid, number)?,
            unlinked: fs::read_link(&link)?.as_os_str().as_bytes().ends_with(b" (deleted)"),
            metadata: fs::metadata(&link)?,
        })
    };
    fs::read_dir(format!("/proc/{pid}/fd"))?.map(describe).collect()
}

impl OpenDescriptor {
    fn can_modify_tree(&self) -> bool {
        self.flags & O_ACCMODE != O_RDONLY && self.metadata.is_file() && !self.unlinked
    }

    /// Opens `path` with this descriptor's flags and at its position.
    fn reopen(&self, path: &Path) -> io::Result<File> {
        let access = self.flags & O_ACCMODE;
        let other_flags = self.flags & !(O_ACCMODE | O_NOFOLLOW | O_TMPFILE);
        let mut file =
            File::options().read(access != O_WRONLY).write(access != O_RDONLY).custom_flags(other_flags).open(path)?;
        if self.position != 0 {
            file.seek(SeekFrom::Start(self.position))?;
        }
        Ok(file)
    }

    /// Creates a replacement for an empty pipe, or a copy of a file that has no path.
    fn copy_backing_file(&self, pid: Pid) -> Result<File> {
        if self.metadata.file_type().is_fifo() {
            let old = File::options().read(true).custom_flags(O_NONBLOCK).open(proc_fd_link(pid, self.number))?;
            let (new, writer) = io::pipe()?;
            let size = fcntl(&old, FcntlArg::F_GETPIPE_SZ)?;
            fcntl(&new, FcntlArg::F_SETPIPE_SZ(size))?;
            match nix::fcntl::tee(&old, &writer, size as usize, nix::fcntl::SpliceFFlags::SPLICE_F_NONBLOCK) {
                Ok(0) | Err(nix::Error::EAGAIN) => return Ok(OwnedFd::from(new).into()),
                _ => return Err(UnforkableError.into()),
            }
        }
        let old = File::open(proc_fd_link(pid, self.number))?;
        // The program might still seal an in-memory file of its own, or link one that it created with `O_TMPFILE`.
        ensure!(
            self.name.is_absolute() && self.flags & O_TMPFILE != O_TMPFILE && self.metadata.is_file(),
            UnforkableError
        );
        if is_sealed(&old) { Ok(old) } else { copy_to_memfd(&self.name.to_string_lossy(), &old) }
    }
}

impl ExactModeRun {
    /// Whether a fork would be independent of this run and lose nothing. Shared memory, a mapped file that the run has
    /// changed or removed, and a pending signal all prevent that.
    pub fn can_fork(&self, mappings: &[MemoryMapping]) -> Result<bool> {
        let prevents_fork = |mapping: &MemoryMapping| match objects::mapped_file(mapping) {
            Some(file) => {
                (mapping.shared && mapping.writable)
                    || file.as_os_str().as_bytes().ends_with(b" (deleted)")
                    || self.files.tree.is_in_upper_layer(&file)
            }
            None => mapping.shared,
        };
        Ok(!mappings.iter().any(prevents_fork) && !self.tracee.has_pending_signal()?)
    }

    /// Forks the run. This run must not advance while the fork exists.
    pub fn fork(&mut self) -> Result<Self> {
        let mut tracee = self.tracee.fork().context(UnforkableError)?;
        self.kernel.set_alarm_wakeup(&mut tracee);
        Ok(Self {
            tracee,
            translator_state: self.translator_state.clone(),
            files: self.files.clone(),
            access_log: None,
            kernel: self.kernel.clone(),
            effects: Default::default(),
            memory_faults: self.memory_faults.clone(),
            fault: None,
            sharing: StateSharedWithParent::Everything,
            ..*self
        })
    }

    /// Continues the run in a fork, and returns the original process as a checkpoint. Returns `None` if the run cannot
    /// be forked here.
    pub fn take_checkpoint(&mut self) -> Result<Option<Self>> {
        if !self.can_fork(&linux::maps::read(self.tracee.pid())?)? {
            return Ok(None);
        }
        match self.fork().and_then(|mut fork| fork.unshare_descriptors().map(|()| fork)) {
            Err(error) if error.is::<UnforkableError>() => Ok(None),
            fork => Ok(Some(std::mem::replace(self, fork?))),
        }
    }

    /// Replaces this run with a fork of the checkpoint `golden` that has `words` written to its memory. `lag` is how
    /// many more instructions than the checkpoint this run counts as having executed.
    pub fn resume_from_checkpoint(&mut self, golden: &mut Self, words: &MemoryDiff, lag: i64) -> Result<()> {
        let mut fork = golden.fork()?;
        for &(address, word) in words {
            fork.tracee.poke(address, &word.to_ne_bytes())?;
        }
        fork.translator_state.count.instructions = golden.instructions().saturating_add_signed(lag);
        fork.max_stops = self.max_stops;
        fork.max_cpu_queries = self.max_cpu_queries;
        fork.tracee.watchdog.resident_limit = self.tracee.watchdog.resident_limit;
        fork.effects = std::mem::take(&mut self.effects);
        fork.tracee.watchdog.deadline = self.tracee.watchdog.deadline;
        fork.tracee.watchdog.cpu_limit = self.tracee.watchdog.cpu_limit;
        *self = Self { fast_forwarded: true, ..fork };
        Ok(())
    }

    /// Gives a fork its own descriptors, unless it has them already.
    pub fn unshare_descriptors(&mut self) -> Result<()> {
        if self.sharing == StateSharedWithParent::Everything {
            self.unshare(false).context(UnforkableError)
        } else {
            Ok(())
        }
    }

    /// Gives a fork its own file tree and descriptors, unless it has them already. Under Landlock no file can change,
    /// so the tree stays shared.
    pub(super) fn unshare_tree(&mut self) -> Result<()> {
        if self.files.tree.uses_landlock() {
            return self.unshare_descriptors();
        }
        if self.sharing == StateSharedWithParent::Nothing {
            Ok(())
        } else {
            self.unshare(true).context(UnforkableError)
        }
    }

    fn unshare(&mut self, needs_tree: bool) -> Result<()> {
        let pid = self.tracee.pid();
        // Since the fork, the process may have mapped a file of the tree that it is about to leave.
        ensure!(
            self.sharing == StateSharedWithParent::Everything || self.can_fork(&linux::maps::read(pid)?)?,
            UnforkableError
        );
        let descriptors = list_descriptors(pid)?;
        let needs_tree = needs_tree || descriptors.iter().any(OpenDescriptor::can_modify_tree);
        let files = self.files.copy(needs_tree)?;
        let (mut opened, sources) = self.reopen_all(&descriptors, &files)?;
        if needs_tree {
            opened.push(File::open(files.tree.root())?);
            opened.push(File::open(files.tree.outer_path(&fd_path(pid, AT_FDCWD)?))?);
        }
        let received = self.tracee.send_descriptors(&opened.iter().map(File::as_fd).collect::<Vec<_>>())?;
        for (descriptor, source) in descriptors.iter().zip(sources) {
            let arguments = [received[source], descriptor.number, descriptor.flags & O_CLOEXEC];
            self.tracee.checked_syscall(SYS_dup3, &arguments.map(|argument| argument as u64))?;
        }
        if let (true, &[.., root, directory]) = (needs_tree, &received[..]) {
            self.tracee.write(linux::tracee::SCRATCH, b".\0")?;
            self.tracee.checked_syscall(SYS_fchdir, &[root as u64])?;
            self.tracee.checked_syscall(SYS_chroot, &[linux::tracee::SCRATCH])?;
            self.tracee.checked_syscall(SYS_fchdir, &[directory as u64])?;
        }
        self.tracee.close_all(&received)?;
        self.files = files;
        self.sharing = if needs_tree { StateSharedWithParent::Nothing } else { StateSharedWithParent::Tree };
        Ok(())
    }

    /// Opens the process's files again within `files`. Returns the new files and, for each descriptor, the index of the
    /// one that replaces it.
    fn reopen_all(&self, descriptors: &[OpenDescriptor], files: &SandboxedRunFiles) -> Result<(Vec<File>, Vec<usize>)> {
        let pid = self.tracee.pid();
        let mut copies = FxHashMap::default();
        for (old, new) in [(&self.files.stdout, &files.stdout), (&self.files.stderr, &files.stderr)] {
            copies.insert(file_id(&old.metadata()?), new.try_clone()?);
        }
        let mut opened = Vec::new();
        let mut sources = Vec::new();
        for (index, descriptor) in descriptors.iter().enumerate() {
            let mut duplicate = None;
            for (earlier, &source) in descriptors[..index].iter().zip(&sources) {
                if file_id(&earlier.metadata) == file_id(&descriptor.metadata)
                    && process::same_open_file(pid, earlier.number, descriptor.number)?
                {
                    duplicate = Some(source);
                }
            }
            sources.push(duplicate.unwrap_or(opened.len()));
            if duplicate.is_some() {
                continue;
            }
            let OpenDescriptor { name, metadata, unlinked, .. } = descriptor;
            let is_pipe = metadata.file_type().is_fifo();
            let path = if *unlinked || (is_pipe && !name.is_absolute()) {
                match copies.entry(file_id(metadata)) {
                    Entry::Occupied(copy) => proc_fd_path(copy.get()),
                    Entry::Vacant(slot) => proc_fd_path(slot.insert(descriptor.copy_backing_file(pid)?)),
                }
            } else {
                ensure!(
                    name.is_absolute() && !name.starts_with("/proc") && !is_pipe && !metadata.is_symlink(),
                    UnforkableError
                );
                files.tree.outer_path(name)
            };
            opened.push(descriptor.reopen(&path)?);
        }
        Ok((opened, sources))
    }
}
