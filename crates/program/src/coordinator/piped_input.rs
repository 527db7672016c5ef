//! Takes faultload's own standard input as the program's, if the program reads any.
//!
//! The input may be meant for something else, such as a `while read` loop, or be a pipe that never closes. It is
//! therefore not touched until a trial run has shown that the program wants it.

use anyhow::{Context, Result, bail, ensure};
use linux::memory::proc_fd_path;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

const ADVICE: &str = "give it a file with --stdin, or no input with --stdin /dev/null";
const HASH_HEX_DIGITS: usize = 32;

/// A pipe, socket or file that is faultload's standard input and may have something left to read.
pub struct InheritedStdin(File);

/// The file from which every run can read what was given on faultload's standard input.
pub struct SavedStdin {
    pub path: PathBuf,
    /// Whether faultload has made the file, as opposed to the user.
    pub is_copy: bool,
}

/// Waits until a file can be read or has been closed. Returns what happened, which is nothing if the time ran out.
fn wait_for_input(file: &File, timeout: Duration) -> Result<PollFlags> {
    let mut polled = [PollFd::new(file.as_fd(), PollFlags::POLLIN)];
    match poll(&mut polled, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX)) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled[0].revents().unwrap_or(PollFlags::empty())),
        Err(error) => Err(error.into()),
    }
}

impl InheritedStdin {
    /// Returns the standard input unless it is a terminal, another device, or known to be at its end.
    pub fn find() -> Result<Option<Self>> {
        let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let metadata = file.metadata()?;
        let has_input = match metadata.file_type() {
            kind if kind.is_file() => file.stream_position()? < metadata.len(),
            kind if kind.is_fifo() || kind.is_socket() => wait_for_input(&file, Duration::ZERO)? != PollFlags::POLLHUP,
            _ => false,
        };
        Ok(has_input.then_some(Self(file)))
    }

    /// Consumes the input, and returns the file that holds it, or `None` if it was empty.
    pub fn save(mut self, time_limit: Duration) -> Result<Option<SavedStdin>> {
        let results_directory = std::path::absolute(results::DEFAULT_DIRECTORY)?;
        if let Some(path) = self.whole_file().filter(|path| !path.starts_with(&results_directory)) {
            self.0.seek(SeekFrom::End(0))?;
            return Ok(Some(SavedStdin { path, is_copy: false }));
        }
        let mut content = tempfile::tempfile().context("cannot make a temporary file for the piped input")?;
        let Some(hash) = self.copy_to(&mut content, time_limit)? else { return Ok(None) };
        // The name depends only on the content, so that shards and a resumed campaign have the same settings.
        let name = format!("stdin-{}", &hash.to_hex()[..HASH_HEX_DIGITS]);
        let path = keep_copy(&mut content, results_directory.join(&name))
            .or_else(|_| keep_copy(&mut content, std::env::temp_dir().join(format!("faultload-{name}"))))
            .context("cannot keep a copy of the piped input")?;
        Ok(Some(SavedStdin { path, is_copy: true }))
    }

    /// Returns the path of the input if it is a file that can be opened again, and none of it has been read.
    fn whole_file(&mut self) -> Option<PathBuf> {
        let path = fs::read_link(proc_fd_path(&self.0)).ok()?;
        let open = self.0.metadata().ok().filter(|metadata| metadata.is_file())?;
        let named = File::open(&path).ok()?.metadata().ok()?;
        ((open.dev(), open.ino()) == (named.dev(), named.ino()) && self.0.stream_position().ok()? == 0).then_some(path)
    }

    /// Copies the input to its end. Returns its hash, or `None` if it is empty.
    fn copy_to(&mut self, copy: &mut File, time_limit: Duration) -> Result<Option<blake3::Hash>> {
        let (start, max_bytes) = (Instant::now(), linux::process::total_memory()? / 8);
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; 1 << 16];
        loop {
            let Some(time_left) = time_limit.checked_sub(start.elapsed()) else {
                bail!(
                    "the program reads its standard input, which did not end within {time_limit:?}; {ADVICE}, or raise \
                     --golden-timeout"
                );
            };
            if wait_for_input(&self.0, time_left)?.is_empty() {
                continue;
            }
            let length = self.0.read(&mut buffer).context("cannot read the standard input")?;
            if length == 0 {
                return Ok((hasher.count() > 0).then(|| hasher.finalize()));
            }
            hasher.update(&buffer[..length]);
            ensure!(
                hasher.count() <= max_bytes,
                "the program reads its standard input, which is larger than an eighth of the machine's memory; {ADVICE}"
            );
            copy.write_all(&buffer[..length]).context("cannot keep a copy of the piped input")?;
        }
    }
}

/// Stores `content` at `path`, for its owner only, and returns the canonical path. An equal file that is there already
/// stays untouched, since another shard may be using it.
fn keep_copy(content: &mut File, path: PathBuf) -> io::Result<PathBuf> {
    let comparison = sandbox::content::FileContentComparison::compare(&proc_fd_path(&*content), &path);
    if !comparison.as_ref().is_ok_and(|comparison| comparison.is_same()) {
        let directory = path.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(directory)?;
        let mut draft = NamedTempFile::new_in(directory)?;
        content.rewind()?;
        io::copy(content, &mut draft)?;
        match if comparison.is_ok() { draft.persist(&path) } else { draft.persist_noclobber(&path) } {
            // Another shard has just stored the same input.
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists && File::open(&path).is_ok() => {}
            stored => drop(stored?),
        }
    }
    path.canonicalize()
}
