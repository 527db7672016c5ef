//! Whether a node keeps its data where a disk fault would hit it.

use super::processes::NodeProcesses;
use anyhow::{Result, ensure};
use linux::process::Pid;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A file that is written whenever the node starts.
pub const START_MARKER: &str = "/run/faultload/.started";

fn has_change_since(path: &Path, time: SystemTime) -> bool {
    let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.any(|entry| match entry.metadata() {
        Ok(it) if it.is_dir() => has_change_since(&entry.path(), time),
        found => found.and_then(|it| it.modified()).is_ok_and(|modified| modified >= time),
    })
}

fn files_open_for_writing(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // The mode of such a link tells how its file is open.
    let writing = descriptors.filter(|it| it.metadata().is_ok_and(|link| !link.permissions().readonly()));
    writing.flat_map(|it| fs::read_link(it.path())).filter(|it| it.is_absolute())
}

/// Fails if the node is writing to files, and all of them lie outside `directory`. For a child of the keeper.
pub fn require_data_in(directory: &Path, members: &NodeProcesses) -> Result<()> {
    // Until its `exec`, a node that is just starting has the keeper's files, such as the tool's own output.
    let inherited: Vec<_> = files_open_for_writing(Pid::parent()).collect();
    let files: Vec<_> =
        members.pids().into_iter().flat_map(files_open_for_writing).filter(|it| !inherited.contains(it)).collect();
    // The kernel's own files hold no data.
    let homes = [directory, "/dev".as_ref(), "/proc".as_ref(), "/sys".as_ref()];
    let Some(stray) = files.iter().find(|it| !homes.iter().any(|home| it.starts_with(home)) && it.is_file()) else {
        return Ok(());
    };
    let started = fs::metadata(START_MARKER)?.modified()?;
    ensure!(
        files.iter().any(|file| file.starts_with(directory)) || has_change_since(directory, started),
        "it writes to {}, and a disk fault hits only $NODE_DIR; keep its data there",
        stray.display()
    );
    Ok(())
}
