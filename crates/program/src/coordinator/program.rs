//! Finds the program, and says plainly why one cannot be run.

use anyhow::{Context, Result, bail, ensure};
use linux::memory::MappedFile;
use models::CampaignSpec;
use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

pub fn find(spec: &CampaignSpec) -> Result<PathBuf> {
    let name = spec.command.first().context("no program was given; put its command line after --")?.path();
    let (shown, here) = (name.display(), spec.directory.path().join(name));
    let Ok(path) = which::which_in(name, std::env::var_os("PATH"), spec.directory.path()) else {
        match (name.components().count() > 1, here.is_file()) {
            (true, true) => bail!("{shown} is not executable; run chmod +x on it"),
            (true, false) if here.exists() => bail!("{shown} is not a file, and so not a program"),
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
    validate_format(&path).map(|()| path)
}

fn validate_format(path: &Path) -> Result<()> {
    let shown = path.display();
    let content =
        File::open(path).and_then(|file| MappedFile::map(&file)).with_context(|| format!("cannot read {shown}"))?;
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

/// The whole path of `--stdin`'s file, which has to give the same bytes to every run.
pub fn find_input(path: &Path) -> Result<PathBuf> {
    let shown = path.display();
    let found = fs::metadata(path).with_context(|| format!("--stdin: cannot open {shown}"))?;
    let whole = fs::canonicalize(path).ok().filter(|whole| found.is_file() || whole == Path::new("/dev/null"));
    let whole = whole.with_context(|| {
        format!("--stdin: {shown} is not a file that can be read again for each run; save the input to one")
    })?;
    File::open(&whole).with_context(|| format!("--stdin: cannot read {shown}")).map(|_| whole)
}
