//! Writes that either succeed in full or say that they did not.

use anyhow::{Context, Result, bail};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

const MAX_SYMLINKS: usize = 40;

/// A full disk may only show when the data is synced.
fn write_and_sync(mut file: &File, content: &[u8]) -> io::Result<()> {
    file.write_all(content)?;
    if file.metadata()?.is_file() { file.sync_all() } else { Ok(()) }
}

/// Unlike `io::stdout`, this takes no error for success, and nor is a reader that has gone away excused.
pub fn write_to_stdout(content: &[u8]) -> Result<()> {
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    stdout.and_then(|stdout| write_and_sync(&stdout.into(), content)).context("cannot write to stdout")
}

/// Where a path leads, whether or not there is a file. `None` if it leads to a descriptor, as `/dev/stdout` does.
fn resolve_symlinks(path: &Path) -> Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINKS {
        if path.starts_with("/proc") || path.starts_with("/dev/fd") {
            return Ok(None);
        }
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_symlink() => path = path.with_file_name("").join(fs::read_link(&path)?),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => return Ok(Some(path)),
        }
    }
    bail!("its links go round in a circle")
}

fn replace(path: &Path, content: &[u8]) -> Result<()> {
    // Opening it changes nothing, and shows whether it may be changed.
    let old = match File::options().append(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        opened => Some(opened?),
    };
    let (found, target) = (old.as_ref().map(File::metadata).transpose()?, resolve_symlinks(path)?);
    let Some(target) = target.filter(|_| found.as_ref().is_none_or(|found| found.is_file())) else {
        return Ok(write_and_sync(&old.context("there is no such descriptor")?, content)?);
    };
    let directory = target.parent().context("it is no file")?;
    let mode = Permissions::from_mode(if found.is_some() { 0o600 } else { 0o666 });
    let draft = match tempfile::Builder::new().prefix(".faultload").permissions(mode).tempfile_in(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("its directory does not exist; make it first"),
        draft => draft?,
    };
    if let Some(found) = &found {
        // Only root may give a file away.
        let _ = fchown(draft.as_file(), Some(found.uid()), Some(found.gid()));
        draft.as_file().set_permissions(found.permissions())?;
    }
    write_and_sync(draft.as_file(), content)?;
    let kept = if found.is_some() { draft.persist(&target) } else { draft.persist_noclobber(&target) };
    Ok(kept.map(drop).map_err(|failed| failed.error)?)
}

/// Whatever fails, the file has all of its old content or all of the new. It keeps its mode, and links to it stay.
pub fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    replace(path, content).with_context(|| format!("cannot write {}", path.display()))
}
