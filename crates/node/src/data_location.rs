//! Checks that a node keeps its data in `$NODE_DIR`, or a container in its volumes, which is the only place that disk faults hit.

use super::processes::NodeProcessScope;
use anyhow::{Result, ensure};
use linux::process::Pid;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A file whose modification time is the node's latest start.
pub const START_MARKER: &str = "/run/faultload/.started";

fn has_change_since(path: &Path, time: SystemTime) -> bool {
    let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.any(|entry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => has_change_since(&entry.path(), time),
        found => found.and_then(|metadata| metadata.modified()).is_ok_and(|modified| modified >= time),
    })
}

fn files_open_for_writing(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // The permissions of a link in `/proc/PID/fd` show whether the file is open for writing.
    let writing = descriptors.filter(|entry| entry.metadata().is_ok_and(|link| !link.permissions().readonly()));
    writing.flat_map(|entry| fs::read_link(entry.path())).filter(|path| path.is_absolute())
}

/// Fails if the node has a file outside `directory` open for writing, and has neither one open for writing inside it
/// nor changed one there since it started. The caller must be a child of the node agent.
pub fn require_data_in(directory: &Path, members: &NodeProcessScope) -> Result<()> {
    // Until its `exec`, a node that is just starting has the agent's files open, such as faultload's own output.
    let inherited: Vec<_> = files_open_for_writing(Pid::parent()).collect();
    let files: Vec<_> =
        members.pids().into_iter().flat_map(files_open_for_writing).filter(|path| !inherited.contains(path)).collect();
    // The kernel's own files hold no data.
    let allowed = [directory, "/dev".as_ref(), "/proc".as_ref(), "/sys".as_ref()];
    let Some(stray) =
        files.iter().find(|path| !allowed.iter().any(|prefix| path.starts_with(prefix)) && path.is_file())
    else {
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

/// Makes the same check for a container that started at `started`. Its disk is mounted at `disk`, and it sees that at the
/// paths in `volumes`.
pub fn require_data_in_volumes(
    disk: &Path,
    volumes: &[PathBuf],
    members: &NodeProcessScope,
    started: SystemTime,
) -> Result<()> {
    let is_data = |pid: Pid, path: &Path| {
        !["/dev", "/proc", "/sys"].iter().any(|prefix| path.starts_with(prefix))
            && Path::new(&format!("/proc/{pid}/root{}", path.display())).is_file()
    };
    let open = members.pids().into_iter().flat_map(|pid| files_open_for_writing(pid).map(move |path| (pid, path)));
    let (inside, outside): (Vec<_>, Vec<_>) =
        open.partition(|(_, path)| volumes.iter().any(|volume| path.starts_with(volume)));
    let Some((_, stray)) = outside.iter().find(|(pid, path)| is_data(*pid, path)) else { return Ok(()) };
    ensure!(
        !inside.is_empty() || has_change_since(disk, started),
        "it writes to {}, and a disk fault hits only its volumes; keep its data in one",
        stray.display()
    );
    Ok(())
}
