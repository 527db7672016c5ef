//! Finds a campaign's executable and its standard input, and explains why one of them cannot be used.

use anyhow::{Context, Result, bail, ensure};
use linux::memory::ReadOnlyFileMmap;
use models::{CliOptionError, ProgramCampaignSpec};
use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

/// Finds the executable that the campaign's command names, and checks that faultload can run it.
pub fn find(spec: &ProgramCampaignSpec) -> Result<PathBuf> {
    let name = spec.command.first().context("no program was given; put its command line after --")?.path();
    let shown = name.display();
    let Ok(path) = which::which_in(name, std::env::var_os("PATH"), spec.directory.path()) else {
        let local_path = spec.directory.path().join(name);
        let has_directory = name.components().count() > 1;
        match (has_directory, local_path.is_file()) {
            (true, true) => bail!("{shown} is not executable; run chmod +x on it"),
            (true, false) if local_path.exists() => bail!("{shown} is not a file, and so not a program"),
            (true, false) => bail!("there is no program {shown}"),
            (false, true) => {
                bail!("there is no program {shown} in PATH; for the one in this directory, write ./{shown}")
            }
            (false, false) if name.to_string_lossy().contains(' ') => {
                bail!("there is no program \"{shown}\"; give its arguments as separate words")
            }
            (false, false) => bail!("there is no program {shown} in PATH"),
        }
    };
    validate_format(&path)?;
    Ok(path)
}

fn validate_format(path: &Path) -> Result<()> {
    let shown = path.display();
    let content = File::open(path)
        .and_then(|file| ReadOnlyFileMmap::map(&file))
        .with_context(|| format!("cannot read {shown}"))?;
    if content.starts_with(b"#!") {
        let first_line = content.split(|&byte| byte == b'\n').next().unwrap_or_default();
        ensure!(
            !first_line.ends_with(b"\r"),
            "{shown} has Windows line ends, which Linux takes for part of its interpreter's name; run dos2unix on it"
        );
        return Ok(());
    }
    match linux::elf::foreign_architecture(&content) {
        Ok(None) => Ok(()),
        Ok(Some(architecture)) => bail!("{shown} is a program for {architecture}, and faultload runs x86-64 ones only"),
        Err(_) => bail!("{shown} is neither an x86-64 Linux program nor a script that starts with #!"),
    }
}

/// Returns the canonical path of the file for `--stdin`, and checks that every run can read the same bytes from it.
pub fn find_input(path: &Path) -> Result<PathBuf> {
    let shown = path.display();
    let error = |reason| CliOptionError::new("--stdin", reason);
    let metadata = fs::metadata(path).with_context(|| error(format!("cannot open {shown}")))?;
    let canonical = fs::canonicalize(path).ok().filter(|path| metadata.is_file() || path == Path::new("/dev/null"));
    let canonical = canonical.with_context(|| {
        error(format!("{shown} is not a file that can be read again for each run; save the input to one"))
    })?;
    File::open(&canonical).with_context(|| error(format!("cannot read {shown}")))?;
    Ok(canonical)
}
