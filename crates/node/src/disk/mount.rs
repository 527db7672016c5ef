//! The node agent's side of a FUSE disk, which starts the disk server and mounts it.

use super::protocol::{DiskFaultCommand, DiskFaultRequirements, DiskServerMessage, DiskServerRequest};
use super::server::FuseDiskServer;
use super::sync::intercept_syncs;
use crate::child::{describe_status, shell_status};
use anyhow::{Context, Result, anyhow, bail};
use channel::JsonLinesChannel;
use disk::FileOwner;
use linux::process::{self, Pid};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use results::service::DiskOperationCount;
use sandbox::MissingPrerequisiteError;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// The name by which the mount table shows a disk.
pub const MOUNT_SOURCE: &str = "faultload";
const SERVER_ENDED: &str = "its disk's server has ended";
const UNEXPECTED_RESPONSE: &str = "its disk's server gave the wrong kind of response";

/// A node agent's handle to the node's mounted FUSE disk, and to the server process behind it.
pub struct FuseDiskHandle {
    server: Pid,
    channel: JsonLinesChannel,
    /// The socket on which the server sends the id of each watch that has matched.
    watch_matches: UnixStream,
    directory: PathBuf,
    /// Whether the kernel caches writes to the disk.
    is_cached: bool,
}

/// Opens `/dev/fuse`, which must be done outside the sandbox. The error is a [`MissingPrerequisiteError`].
pub fn open_fuse() -> Result<File> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(|error| {
        let is_missing = error.kind() == io::ErrorKind::NotFound;
        let command = if is_missing { "sudo modprobe fuse" } else { "sudo chmod 666 /dev/fuse" };
        let cause = format!("cannot open /dev/fuse: {error}");
        MissingPrerequisiteError { cause, fix: format!("run it as root, or first: {command}") }.into()
    })
}

impl FuseDiskHandle {
    /// Forks a disk server, and mounts its empty disk at `directory`. The disk holds a quarter of the machine's memory.
    /// The `sync` calls of this process's later descendants then reach it.
    pub fn new(features: DiskFaultRequirements, directory: &Path, owner: FileOwner, fuse: &File) -> Result<Self> {
        let disk = Self::start(features, directory, owner, fuse)?;
        if features.loses_power {
            intercept_syncs(directory)?;
        }
        Ok(disk)
    }

    /// Makes a disk as [`Self::new`] does, and leaves the calling process as it is. The server ends once this handle has
    /// been dropped in every process.
    pub fn start(features: DiskFaultRequirements, directory: &Path, owner: FileOwner, fuse: &File) -> Result<Self> {
        let (agent_end, server_end) = UnixStream::pair()?;
        let mut agent_end = Some(agent_end);
        let inherited_end = &mut agent_end;
        let (watch_matches, match_sender) = UnixStream::pair()?;
        let capacity = process::total_memory()? / 4;
        let server = process::fork(move || {
            *inherited_end = None;
            FuseDiskServer::new(server_end, match_sender, features, directory, owner, capacity, fuse).run()
        })?;
        let channel = JsonLinesChannel::new(agent_end.context(SERVER_ENDED)?);
        let mut disk =
            Self { server, channel, watch_matches, directory: directory.into(), is_cached: !features.has_io_faults };
        disk.mount().map(|()| disk)
    }

    pub fn is_cached(&self) -> bool {
        self.is_cached
    }

    pub fn server_pid(&self) -> Pid {
        self.server
    }

    /// The descriptor that is readable when a watch has matched.
    pub fn watch_matches(&self) -> BorrowedFd<'_> {
        self.watch_matches.as_fd()
    }

    /// Waits for the id of the next watch that has matched. Returns `None` if the server has ended.
    pub fn receive_watch_match(&self) -> Result<Option<u64>> {
        Ok(channel::receive_unbuffered(&self.watch_matches)?)
    }

    pub fn count_operations(&mut self) -> Result<Vec<DiskOperationCount>> {
        let DiskServerMessage::Counted(counts) = self.request(&DiskServerRequest::CountOperations)? else {
            bail!(UNEXPECTED_RESPONSE)
        };
        Ok(counts)
    }

    /// Explains why the disk server ended, once it has been reaped with this `status`.
    pub fn server_failure(&mut self, status: ExitStatus) -> anyhow::Error {
        match self.channel.receive() {
            Ok(Some(DiskServerMessage::Failed(reason))) => anyhow!("{SERVER_ENDED}: {reason}"),
            _ => anyhow!("{SERVER_ENDED} with {}", describe_status(shell_status(status))),
        }
    }

    fn request(&mut self, request: &DiskServerRequest) -> Result<DiskServerMessage> {
        match self.channel.send(request) {
            // The server has exited, and may have left its reason.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            sent => sent?,
        }
        match self.channel.receive().context(SERVER_ENDED)?.context(SERVER_ENDED)? {
            DiskServerMessage::Refused(reason) => bail!(reason),
            DiskServerMessage::Failed(reason) => bail!("{SERVER_ENDED}: {reason}"),
            response => Ok(response),
        }
    }

    fn mount(&mut self) -> Result<()> {
        let DiskServerMessage::FuseOpened(number) = self.request(&DiskServerRequest::OpenFuse)? else {
            bail!(UNEXPECTED_RESPONSE)
        };
        let fuse = process::duplicate_descriptor(self.server, number)?;
        let options = format!(
            "fd={},rootmode=40000,user_id={},group_id={},allow_other,default_permissions",
            fuse.as_raw_fd(),
            nix::unistd::getuid(),
            nix::unistd::getgid()
        );
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        mount(Some(MOUNT_SOURCE), &self.directory, Some("fuse"), flags, Some(&*options))
            .context("cannot mount its disk")?;
        self.request(&DiskServerRequest::ServeMount).map(drop)
    }

    /// Carries out a command, and returns its evidence.
    pub fn execute(&mut self, command: DiskFaultCommand) -> Result<String> {
        // A new mount is the only way to make the kernel forget all that it has cached.
        let needs_remount = matches!(command, DiskFaultCommand::LosePower { .. } | DiskFaultCommand::Format);
        if needs_remount {
            umount2(&self.directory, MntFlags::MNT_DETACH).context("cannot unmount its disk")?;
        }
        let DiskServerMessage::Executed(evidence) = self.request(&DiskServerRequest::Execute(command))? else {
            bail!(UNEXPECTED_RESPONSE)
        };
        if needs_remount {
            self.mount()?;
        }
        Ok(evidence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;

    /// Returns a disk whose server has ended because it was sent a line that is no request.
    fn disk_with_failed_server() -> FuseDiskHandle {
        let (mut agent_end, server_end) = UnixStream::pair().unwrap();
        agent_end.write_all(b"\"Explode\"\n").unwrap();
        let (owner, unused_fuse) = (FileOwner { user: 0, group: 0 }, tempfile::tempfile().unwrap());
        let (watch_matches, match_sender) = UnixStream::pair().unwrap();
        let server = FuseDiskServer::new(
            server_end,
            match_sender,
            DiskFaultRequirements::default(),
            "/disk".as_ref(),
            owner,
            0,
            &unused_fuse,
        );
        assert_eq!(server.run(), 1);
        FuseDiskHandle {
            server: Pid::this(),
            channel: JsonLinesChannel::new(agent_end),
            watch_matches,
            directory: "/disk".into(),
            is_cached: true,
        }
    }

    #[test]
    fn the_reason_of_a_failed_server_is_reported_when_it_is_reaped_or_asked() {
        let when_reaped = disk_with_failed_server().server_failure(ExitStatus::from_raw(1 << 8));
        let when_asked = disk_with_failed_server().execute(DiskFaultCommand::Deactivate { firing: 1 }).unwrap_err();
        for error in [when_reaped, when_asked] {
            assert!(error.to_string().starts_with("its disk's server has ended: unknown variant `Explode`"), "{error}");
        }
    }
}
