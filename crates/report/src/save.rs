//! Writes a report so that it either arrives in full or the write returns an error.

use anyhow::{Context, Result, bail};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

const MAX_SYMLINKS: usize = 40;

/// Writes all of `content`, and syncs a regular file, since a full disk may only be reported then.
fn write_and_sync(mut file: &File, content: &[u8]) -> io::Result<()> {
    file.write_all(content)?;
    if file.metadata()?.is_file() { file.sync_all() } else { Ok(()) }
}

/// Writes to stdout and reports every failure, including a bad descriptor, which `io::stdout` ignores, and a closed
/// pipe.
pub fn write_to_stdout(content: &[u8]) -> Result<()> {
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    stdout.and_then(|stdout| write_and_sync(&stdout.into(), content)).context("cannot write to stdout")
}

/// Follows symbolic links to the path that they end in, which need not exist. It returns `None` for a path that leads
/// to an open descriptor, as `/dev/stdout` does.
fn resolve_symlinks(path: &Path) -> Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINKS {
        if path.starts_with("/proc") || path.starts_with("/dev/fd") {
            return Ok(None);
        }
        match fs::symlink_metadata(&path) {
            Ok(metadata) if metadata.is_symlink() => path = path.with_file_name("").join(fs::read_link(&path)?),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => return Ok(Some(path)),
        }
    }
    bail!("its links go round in a circle")
}

fn replace(path: &Path, content: &[u8]) -> Result<()> {
    // Opening the file for appending changes nothing, and shows whether we may write to it.
    let old_file = match File::options().append(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        opened => Some(opened?),
    };
    let old_metadata = old_file.as_ref().map(File::metadata).transpose()?;
    let is_regular = old_metadata.as_ref().is_none_or(Metadata::is_file);
    let Some(target) = resolve_symlinks(path)?.filter(|_| is_regular) else {
        // A device, a pipe or an open descriptor cannot be replaced, so it is written in place.
        return Ok(write_and_sync(&old_file.context("there is no such descriptor")?, content)?);
    };
    let directory = target.parent().context("it is no file")?;
    let mode = Permissions::from_mode(if old_metadata.is_some() { 0o600 } else { 0o666 });
    let draft = match tempfile::Builder::new().prefix(".faultload").permissions(mode).tempfile_in(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("its directory does not exist; make it first"),
        draft => draft?,
    };
    if let Some(metadata) = &old_metadata {
        // Only root may give a file away. For anyone else this fails, and the new file is rightly their own.
        let _ = fchown(draft.as_file(), Some(metadata.uid()), Some(metadata.gid()));
        draft.as_file().set_permissions(metadata.permissions())?;
    }
    write_and_sync(draft.as_file(), content)?;
    let persisted = if old_metadata.is_some() { draft.persist(&target) } else { draft.persist_noclobber(&target) };
    persisted.map_err(|failure| failure.error)?;
    Ok(())
}

/// Replaces a file so that, whatever fails, it has either all of its old content or all of the new. The file keeps its
/// mode, and symbolic links to it stay links.
pub fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    replace(path, content).with_context(|| format!("cannot write {}", path.display()))
}
