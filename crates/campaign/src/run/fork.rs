//! Forks of a run, which must behave just as a run of their own would.
//!
//! A fork costs little as long as it shares its descriptors and its tree with the pilot, which waits meanwhile. Most
//! that crash never need more. It gets descriptors of its own before its first system call, and a tree of its own
//! before it can change a file.

use super::files::copy_in_memory;
use super::{Files, Run, Words};
use crate::kernel::{link_to, name_of};
use crate::objects;
use anyhow::{Context, Result, ensure};
use libc::*;
use linux::maps::Mapping;
use linux::memory::{is_constant, path_of};
use linux::process::{self, Pid};
use linux::status::Status;
use nix::fcntl::{FcntlArg, fcntl};
use rustc_hash::FxHashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{collections::hash_map::Entry, fmt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Everything,
    Tree,
    Nothing,
}

/// The process has state that a fork cannot be given a copy of, so the fault needs a run of its own.
#[derive(Debug)]
pub struct Unforkable;

impl fmt::Display for Unforkable {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the run cannot be forked here")
    }
}

impl std::error::Error for Unforkable {}

struct Descriptor {
    number: i32,
    flags: i32,
    position: u64,
    name: PathBuf,
    /// In memory or removed, so that no name in a tree leads to it.
    nameless: bool,
    metadata: Metadata,
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn descriptors_of(pid: Pid) -> Result<Vec<Descriptor>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let number = entry?.file_name().to_string_lossy().parse()?;
        let (link, info) = (link_to(pid, number), Status::read(&format!("/proc/{pid}/fdinfo/{number}"))?);
        Ok(Descriptor {
            number,
            flags: info.number("flags", 8)? as i32,
            position: info.number("pos", 10)?,
            name: name_of(pid, number)?,
            nameless: fs::read_link(&link)?.as_os_str().as_bytes().ends_with(b" (deleted)"),
            metadata: fs::metadata(&link)?,
        })
    };
    fs::read_dir(format!("/proc/{pid}/fd"))?.map(describe).collect()
}

impl Descriptor {
    fn can_change_the_tree(&self) -> bool {
        self.flags & O_ACCMODE != O_RDONLY && self.metadata.is_file() && !self.nameless
    }

    /// Opens `path` just as this is open.
    fn reopen(&self, path: &Path) -> io::Result<File> {
        let (access, others) = (self.flags & O_ACCMODE, self.flags & !(O_ACCMODE | O_NOFOLLOW | O_TMPFILE));
        let mut file =
            File::options().read(access != O_WRONLY).write(access != O_RDONLY).custom_flags(others).open(path)?;
        if self.position != 0 {
            file.seek(SeekFrom::Start(self.position))?;
        }
        Ok(file)
    }

    /// A stand-in for a pipe, or for a file with no name.
    fn copy_of_file(&self, pid: Pid) -> Result<File> {
        if self.metadata.file_type().is_fifo() {
            let old = File::options().read(true).custom_flags(O_NONBLOCK).open(link_to(pid, self.number))?;
            let (new, writer) = io::pipe()?;
            let size = fcntl(&old, FcntlArg::F_GETPIPE_SZ)?;
            fcntl(&new, FcntlArg::F_SETPIPE_SZ(size))?;
            match nix::fcntl::tee(&old, &writer, size as usize, nix::fcntl::SpliceFFlags::SPLICE_F_NONBLOCK) {
                Ok(0) | Err(nix::Error::EAGAIN) => return Ok(OwnedFd::from(new).into()),
                _ => return Err(Unforkable.into()),
            }
        }
        let old = File::open(link_to(pid, self.number))?;
        // The program may yet seal a file in memory of its own, or link one that it made with O_TMPFILE.
        ensure!(self.name.is_absolute() && self.flags & O_TMPFILE != O_TMPFILE && self.metadata.is_file(), Unforkable);
        if is_constant(&old) { Ok(old) } else { copy_in_memory(&self.name.to_string_lossy(), &old) }
    }
}

impl Run {
    /// Whether a fork, which has these mappings too, would be sure to leave this run alone and to miss nothing.
    pub fn can_fork(&self, mappings: &[Mapping]) -> Result<bool> {
        let is_tied = |mapping: &Mapping| match objects::file_of(mapping) {
            Some(file) => {
                (mapping.shared && mapping.writable)
                    || file.as_os_str().as_bytes().ends_with(b" (deleted)")
                    || self.files.tree.has_own(&file)
            }
            None => mapping.shared,
        };
        Ok(!mappings.iter().any(is_tied) && !self.tracee.has_pending_signal()?)
    }

    /// This run must not go on while the fork lives.
    pub fn fork(&mut self) -> Result<Self> {
        let mut tracee = self.tracee.fork().context(Unforkable)?;
        self.kernel.watch_alarm(&mut tracee);
        Ok(Self {
            tracee,
            reading: self.reading.clone(),
            files: self.files.clone(),
            journal: None,
            kernel: self.kernel.clone(),
            evidence: Default::default(),
            fault: None,
            sharing: Sharing::Everything,
            ..*self
        })
    }

    /// Goes on as a fork, and gives the process that it has been so far, which stands still. `None` if it cannot.
    pub fn leave_copy(&mut self) -> Result<Option<Self>> {
        if !self.can_fork(&linux::maps::of(self.tracee.pid())?)? {
            return Ok(None);
        }
        match self.fork().and_then(|mut fork| fork.detach().map(|()| fork)) {
            Err(error) if error.is::<Unforkable>() => Ok(None),
            fork => Ok(Some(std::mem::replace(self, fork?))),
        }
    }

    /// Becomes a fork of `golden` with these words in its memory, and `lag` more instructions behind it.
    pub fn go_on_from(&mut self, golden: &mut Self, words: &Words, lag: i64) -> Result<()> {
        let mut fork = golden.fork()?;
        for &(address, word) in words {
            fork.tracee.poke(address, &word.to_ne_bytes())?;
        }
        fork.reading.count.instructions = golden.instructions().saturating_add_signed(lag);
        (fork.most_stops, fork.evidence) = (self.most_stops, std::mem::take(&mut self.evidence));
        (fork.tracee.watch.deadline, fork.tracee.watch.cpu_limit) =
            (self.tracee.watch.deadline, self.tracee.watch.cpu_limit);
        *self = Self { has_leapt: true, ..fork };
        Ok(())
    }

    /// Gives a fork descriptors of its own.
    pub fn detach(&mut self) -> Result<()> {
        if self.sharing == Sharing::Everything { self.part(false).context(Unforkable) } else { Ok(()) }
    }

    pub(super) fn own_tree(&mut self) -> Result<()> {
        if self.files.tree.is_fenced() {
            return self.detach();
        }
        if self.sharing == Sharing::Nothing { Ok(()) } else { self.part(true).context(Unforkable) }
    }

    fn part(&mut self, needs_tree: bool) -> Result<()> {
        let pid = self.tracee.pid();
        // Since the fork it may have mapped a file that it is about to leave behind.
        ensure!(self.sharing == Sharing::Everything || self.can_fork(&linux::maps::of(pid)?)?, Unforkable);
        let descriptors = descriptors_of(pid)?;
        let needs_tree = needs_tree || descriptors.iter().any(Descriptor::can_change_the_tree);
        let files = self.files.copy(needs_tree)?;
        let (mut opened, sources) = self.reopen_all(&descriptors, &files)?;
        if needs_tree {
            opened.push(File::open(files.tree.root())?);
            opened.push(File::open(files.tree.outer_path(&name_of(pid, AT_FDCWD)?))?);
        }
        let given = self.tracee.give(&opened.iter().map(File::as_fd).collect::<Vec<_>>())?;
        for (descriptor, source) in descriptors.iter().zip(sources) {
            let arguments = [given[source], descriptor.number, descriptor.flags & O_CLOEXEC];
            self.tracee.must_call(SYS_dup3, &arguments.map(|argument| argument as u64))?;
        }
        if let (true, &[.., root, directory]) = (needs_tree, &given[..]) {
            self.tracee.write(linux::tracee::SCRATCH, b".\0")?;
            self.tracee.must_call(SYS_fchdir, &[root as u64])?;
            self.tracee.must_call(SYS_chroot, &[linux::tracee::SCRATCH])?;
            self.tracee.must_call(SYS_fchdir, &[directory as u64])?;
        }
        self.tracee.close_all(&given)?;
        self.files = files;
        self.sharing = if needs_tree { Sharing::Nothing } else { Sharing::Tree };
        Ok(())
    }

    /// Open files like the process's own but in `files`, and for each descriptor the index of the one that it gets.
    fn reopen_all(&self, descriptors: &[Descriptor], files: &Files) -> Result<(Vec<File>, Vec<usize>)> {
        let pid = self.tracee.pid();
        let mut copies = FxHashMap::default();
        for (old, new) in [(&self.files.stdout, &files.stdout), (&self.files.stderr, &files.stderr)] {
            copies.insert(identity(&old.metadata()?), new.try_clone()?);
        }
        let (mut opened, mut sources) = (Vec::new(), Vec::new());
        for (index, descriptor) in descriptors.iter().enumerate() {
            let mut twin = None;
            for (earlier, &source) in descriptors[..index].iter().zip(&sources) {
                if identity(&earlier.metadata) == identity(&descriptor.metadata)
                    && process::same_open_file(pid, earlier.number, descriptor.number)?
                {
                    twin = Some(source);
                }
            }
            sources.push(twin.unwrap_or(opened.len()));
            if twin.is_some() {
                continue;
            }
            let Descriptor { name, metadata, nameless, .. } = descriptor;
            let is_pipe = metadata.file_type().is_fifo();
            let path = if *nameless || (is_pipe && !name.is_absolute()) {
                match copies.entry(identity(metadata)) {
                    Entry::Occupied(copy) => path_of(copy.get()),
                    Entry::Vacant(place) => path_of(place.insert(descriptor.copy_of_file(pid)?)),
                }
            } else {
                ensure!(
                    name.is_absolute() && !name.starts_with("/proc") && !is_pipe && !metadata.is_symlink(),
                    Unforkable
                );
                files.tree.outer_path(name)
            };
            opened.push(descriptor.reopen(&path)?);
        }
        Ok((opened, sources))
    }
}
