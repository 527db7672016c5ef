//! Reads the text files that users give, however an editor or a shell has saved them.

use anyhow::{Result, bail, ensure};
use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

/// Reads a text file or pipe of at most `max_mib` MiB. It must be UTF-8, unless a byte order mark says that it is
/// UTF-16.
pub fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    read_and_decode(File::open(path)?, max_mib)
}

/// Reads stdin as [`read_text`] reads a file. Stdin may be a socket, which cannot be opened by a path.
pub fn read_stdin(max_mib: u64) -> Result<String> {
    read_and_decode(std::io::stdin().as_fd().try_clone_to_owned()?.into(), max_mib)
}

fn read_and_decode(file: File, max_mib: u64) -> Result<String> {
    let max_bytes = max_mib << 20;
    let too_large = || format!("it is larger than {max_mib} MiB; check that it is the right file, or split it");
    let size = file.metadata()?.len();
    ensure!(size <= max_bytes, too_large());
    // A pipe reports no size, so the limit is enforced while reading too.
    let mut bytes = Vec::with_capacity(size as usize);
    ensure!(file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 <= max_bytes, too_large());
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
        bail!("line {line}: this is not UTF-8 text; save it as UTF-8");
    }
    Ok(match text {
        Cow::Borrowed(whole) if whole.len() == bytes.len() => String::from_utf8(bytes)?,
        other => other.into_owned(),
    })
}
