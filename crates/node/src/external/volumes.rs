//! Puts a FUSE disk in the place of a container's volumes, so that disk faults hit a copy of the user's data.
//!
//! Each volume is copied to the disk before the container starts, and the copy is mounted over the volume's directory.
//! Docker then hands the container that mount. The volume itself is only read, and is as it was once the mount is gone.

use super::journal::ExternalNodeUndoJournal;
use super::manager::{self, ExternalNodeStatus};
use super::subprocess::{capture_output, command};
use super::undo::ExternalNodeUndoAction;
use crate::disk::{self, DiskFaultRequirements, FuseDiskHandle, MOUNT_SOURCE};
use ::disk::FileOwner;
use anyhow::{Context, Result, bail, ensure};
use linux::process::Pid;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// The directory in which the disks are mounted, each under its container's id.
const DISKS_DIRECTORY: &str = "/run/faultload-disks";
/// Docker names an anonymous volume by this many hexadecimal digits.
const ANONYMOUS_NAME_BYTES: usize = 64;
const JOURNAL_KEY: &str = "volumes";

/// One volume of a container.
#[derive(Clone, Serialize, Deserialize)]
struct ContainerVolume {
    /// The directory in which Docker keeps the volume.
    source: PathBuf,
    /// The volume's path in the Compose file, which can lead through symbolic links of the image.
    destination: PathBuf,
}

/// The volumes of one container, in whose place it gets a disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReplacedVolumes {
    container: String,
    /// Where the disk is mounted. Each volume has the same path below it as in the container.
    pub directory: PathBuf,
    volumes: Vec<ContainerVolume>,
}

/// A container's disk, with the volumes that it stands in for.
pub struct ContainerDisk {
    pub handle: FuseDiskHandle,
    pub volumes: ReplacedVolumes,
}

/// A mount that faultload has made.
struct OwnMount {
    /// The directory of the file system that is mounted.
    root: PathBuf,
    mount_point: PathBuf,
}

/// Lists the mounts that faultload has made, as the process `pid` sees them.
fn own_mounts(pid: Pid) -> Result<Vec<OwnMount>> {
    const ESCAPES: [(&str, &str); 4] = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    let path = |field: &str| ESCAPES.iter().fold(field.to_owned(), |text, (code, plain)| text.replace(code, plain));
    let parse = |line: &str| {
        let source = line.split(" - ").nth(1)?.split(' ').nth(1)?;
        let mut fields = line.split(' ').skip(3).map(path).map(PathBuf::from);
        (source == MOUNT_SOURCE).then_some(OwnMount { root: fields.next()?, mount_point: fields.next()? })
    };
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/mountinfo"))?).lines().filter_map(parse).collect())
}

/// Counts the mounts that faultload has made at a path, as the process `pid` sees them.
fn count_own_mounts(pid: Pid, path: &Path) -> Result<usize> {
    Ok(own_mounts(pid)?.iter().filter(|mount| mount.mount_point == path).count())
}

/// Removes faultload's mounts at a path, all but the lowest `kept`.
fn unmount_own(path: &Path, kept: usize) -> Result<()> {
    for _ in kept..count_own_mounts(Pid::this(), path)? {
        umount2(path, MntFlags::MNT_DETACH).with_context(|| format!("cannot unmount {}", path.display()))?;
    }
    Ok(())
}

fn mounts_of(container: &ExternalNodeStatus) -> impl Iterator<Item = &Value> {
    container.details["Mounts"].as_array().into_iter().flatten()
}

fn volumes_of(container: &ExternalNodeStatus) -> impl Iterator<Item = &Value> {
    mounts_of(container).filter(|mount| mount["Type"] == "volume")
}

/// The name of one of the user's own volumes that a container can write to, if it has any.
pub fn writable_named_volume(container: &ExternalNodeStatus) -> Option<&str> {
    let is_anonymous =
        |name: &str| name.len() == ANONYMOUS_NAME_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let names =
        volumes_of(container).filter(|volume| volume["RW"] == true).filter_map(|volume| volume["Name"].as_str());
    names.into_iter().find(|name| !is_anonymous(name))
}

/// Fails unless Docker's engine sees faultload's mount at this path. A container would otherwise start on the real volume.
fn require_visible_to_docker(path: &Path) -> Result<()> {
    let is_engine =
        |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == "dockerd");
    let counts = linux::process::all_pids()
        .filter(is_engine)
        .map(|pid| count_own_mounts(pid, path))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        counts.iter().any(|&count| count > 0),
        "Docker would not see its disk; run faultload in the mount namespace of Docker's engine"
    );
    Ok(())
}

/// Checks that a volume is a plain directory, and that none of the `others`, nor any running container, has it too.
fn check_volume(name: &str, others: &[&ExternalNodeStatus]) -> Result<()> {
    let details: Value = serde_json::from_str(&capture_output(&mut command("docker", ["volume", "inspect", name]))?)?;
    let has_options = details[0]["Options"].as_object().is_some_and(|options| !options.is_empty());
    ensure!(
        details[0]["Driver"] == "local" && !has_options,
        "its volume {name} has a driver or options; give it a plain one"
    );
    let running = capture_output(&mut command("docker", ["ps", "--quiet", &format!("--filter=volume={name}")]))?;
    let is_shared = others.iter().flat_map(|other| volumes_of(other)).any(|volume| volume["Name"] == name);
    ensure!(
        !is_shared && running.trim().is_empty(),
        "another container has its volume {name} too; give it one of its own"
    );
    Ok(())
}

impl ReplacedVolumes {
    /// Lists the writable volumes of a container that has not been started. `others` are the rest of its project.
    pub fn find(container: &ExternalNodeStatus, others: &[&ExternalNodeStatus]) -> Result<Self> {
        let mut volumes = Vec::new();
        // The volumes go back to what they were, and would then no longer fit files that have changed for good.
        if let Some(bind) = mounts_of(container).find(|mount| mount["Type"] == "bind" && mount["RW"] == true) {
            let path = bind["Destination"].as_str().unwrap_or_default();
            bail!("a disk fault would miss its bind mount at {path}; add :ro to that, or make it a volume");
        }
        for volume in volumes_of(container).filter(|volume| volume["RW"] == true) {
            let [name, source, destination] =
                ["Name", "Source", "Destination"].map(|key| volume[key].as_str().unwrap_or_default());
            check_volume(name, others)?;
            ensure!(Path::new(source).is_dir(), "its volume {name} is not on this machine");
            let source = fs::canonicalize(source)?;
            ensure!(
                count_own_mounts(Pid::this(), &source)? == 0,
                "another run is using its volume {name}; wait until that has ended"
            );
            ensure!(
                volumes.iter().all(|other: &ContainerVolume| other.source != source),
                "it has the volume {name} twice"
            );
            volumes.push(ContainerVolume { source, destination: destination.into() });
        }
        ensure!(
            !volumes.is_empty(),
            "a disk fault hits only volumes, and it has none; keep its data in one, and not in a bind mount"
        );
        let tmpfs_keys =
            container.details["HostConfig"]["Tmpfs"].as_object().into_iter().flat_map(|paths| paths.keys());
        let tmpfs_mounts = mounts_of(container).filter(|mount| mount["Type"] == "tmpfs");
        let mut in_memory =
            tmpfs_keys.map(String::as_str).chain(tmpfs_mounts.filter_map(|mount| mount["Destination"].as_str()));
        if let Some(path) =
            in_memory.find(|path| volumes.iter().any(|volume| Path::new(path).starts_with(&volume.destination)))
        {
            bail!("a disk fault would miss its tmpfs at {path}, which lies within a volume; move that out");
        }
        // A volume within another is copied after that one.
        volumes.sort_by(|one, other| one.destination.cmp(&other.destination));
        Ok(Self {
            container: container.name.clone(),
            directory: Path::new(DISKS_DIRECTORY).join(&container.name),
            volumes,
        })
    }

    fn copy_path(&self, volume: &ContainerVolume) -> PathBuf {
        self.directory.join(volume.destination.strip_prefix("/").unwrap_or(&volume.destination))
    }

    /// Returns the paths, free of symbolic links, at which the container whose main process is `pid` has its disk. Fails
    /// unless it has really been given the disk in the place of each volume.
    pub fn mount_points(&self, pid: Pid) -> Result<Vec<PathBuf>> {
        let mounts = own_mounts(pid)?;
        for ContainerVolume { destination, .. } in &self.volumes {
            let advice = "run faultload in the mount namespace of Docker's engine";
            let is_mounted = mounts.iter().any(|mount| mount.root == *destination);
            ensure!(is_mounted, "its {} is not the disk for faults; {advice}", destination.display());
        }
        Ok(mounts.into_iter().map(|mount| mount.mount_point).collect())
    }

    /// Makes the disk, copies the volumes to it, and mounts the copies in their place. The caller must have one thread.
    pub fn replace(
        self,
        features: DiskFaultRequirements,
        fuse: &File,
        journal: &ExternalNodeUndoJournal,
    ) -> Result<ContainerDisk> {
        journal.write(JOURNAL_KEY, &ExternalNodeUndoAction::RestoreVolumes(self.clone()))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let handle = FuseDiskHandle::start(features, &self.directory, FileOwner { user: 0, group: 0 }, fuse)?;
        for volume in &self.volumes {
            // The link is meant for the container, and here it would lead to the machine's own files.
            ensure!(
                !self.copy_path(volume).ancestors().take_while(|path| *path != self.directory).any(Path::is_symlink),
                "its volume at {} lies behind a symbolic link in another volume; mount it where that link leads",
                volume.destination.display()
            );
            fs::create_dir_all(self.copy_path(volume))?;
            let copied = capture_output(command("cp", ["-aT", "--"]).arg(&volume.source).arg(self.copy_path(volume)));
            copied.with_context(|| format!("cannot copy its {} to a disk in memory", volume.destination.display()))?;
            // While the disk is being mounted again, this keeps the volume out of the container's reach.
            mount(Some(MOUNT_SOURCE), &volume.source, Some("tmpfs"), MsFlags::MS_RDONLY, None::<&str>)?;
        }
        disk::sync_all(&self.directory)?;
        self.mount_copies()?;
        self.volumes.iter().try_for_each(|volume| require_visible_to_docker(&volume.source))?;
        Ok(ContainerDisk { handle, volumes: self })
    }

    /// Mounts each copy over its volume, in place of any from before a power loss.
    pub fn mount_copies(&self) -> Result<()> {
        for volume in &self.volumes {
            unmount_own(&volume.source, 1)?;
            mount(Some(&self.copy_path(volume)), &volume.source, None::<&str>, MsFlags::MS_BIND, None::<&str>)
                .with_context(|| format!("cannot mount its disk at {}", volume.source.display()))?;
        }
        Ok(())
    }

    /// Removes every mount. The container is stopped first, since a restart would otherwise give it the real volumes.
    pub fn restore(&self) -> Result<()> {
        let paths = self.volumes.iter().map(|volume| &volume.source).chain([&self.directory]);
        if paths.map(|path| count_own_mounts(Pid::this(), path)).sum::<Result<usize>>()? == 0 {
            // After a reboot, the container may be running on the real volumes, and must not be killed.
            return Ok(());
        }
        match capture_output(&mut command("docker", ["stop", "-t", "0", &self.container])) {
            Err(error) if !manager::is_removed_error(&error) => return Err(error),
            _ => {}
        }
        self.volumes.iter().try_for_each(|volume| unmount_own(&volume.source, 0))?;
        unmount_own(&self.directory, 0)?;
        // Either directory may be gone already, and the outer one may hold another run's disk.
        let _ = fs::remove_dir(&self.directory).and_then(|()| fs::remove_dir(DISKS_DIRECTORY));
        Ok(())
    }
}
