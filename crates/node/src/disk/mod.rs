//! The directory of a node that has disk faults: a file system in memory, served through FUSE by a process of its own.
//!
//! That server never touches its own mount. Killed while waiting for itself, it could never be reaped.

mod block;
mod busy_poll;
mod content;
mod device;
mod faults;
mod fuse;
mod volume;

pub use faults::{DiskAccessKind, DiskFault, DiskFaultKind};

use anyhow::{Context, Result, anyhow};
use busy_poll::BusyPoll;
use device::{DiskState, SharedDisk};
use faults::DiskFaults;
use linux::memory::proc_fd_path;
use linux::process::{self, Pid};
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use volume::MemoryFileSystem;

/// What a node's faults need of its disk.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DiskFeatures {
    /// It has faults that last, besides power losses.
    pub has_io_faults: bool,
    pub loses_power: bool,
    pub loses_entries: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum DiskCommand {
    /// With its firing.
    Begin(u64, DiskFault),
    End(u64),
    /// The node's processes have to be gone. It tears writes if it has a seed.
    LosePower {
        tears: Option<u64>,
        drops_entries: bool,
    },
    Format,
    /// The answer is the number of the server's descriptor for a new mount.
    Open,
    /// Once that is mounted.
    Serve,
}

/// The keeper's end.
pub struct FuseDisk {
    server: Pid,
    socket: BufReader<UnixStream>,
    directory: PathBuf,
}

/// To be called outside the sandbox. The error says what to do.
pub fn open_fuse() -> Result<File> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(|error| {
        let fix =
            if error.kind() == io::ErrorKind::NotFound { "sudo modprobe fuse" } else { "sudo chmod 666 /dev/fuse" };
        let cause = format!("cannot open /dev/fuse: {error}");
        sandbox::SetupError { cause, fix: format!("run it as root, or first: {fix}") }.into()
    })
}

/// Makes all that is in a directory outlast a power loss.
pub fn sync_all(path: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    for entry in kind.is_dir().then(|| fs::read_dir(path)).transpose()?.into_iter().flatten() {
        match sync_all(&entry?.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            done => done?,
        }
    }
    if kind.is_dir() || kind.is_file() { File::open(path)?.sync_all() } else { Ok(()) }
}

/// The kernel does not tell FUSE of `sync` and `syncfs`, so those of this process's descendants go to a helper.
fn intercept_syncs(directory: &Path) -> Result<()> {
    let notify = |filter: SeccompFilter, call| filter.rule(&[SeccompCondition::Syscall(call)], SeccompAction::Notify);
    let filter = [libc::SYS_sync, libc::SYS_syncfs]
        .into_iter()
        .fold(SeccompFilter::allowing_32_bit(), notify)
        .otherwise(SeccompAction::Allow);
    let listener = filter.install_with_listener().context("cannot watch the node's sync calls")?;
    let serve = || loop {
        // A caller may be killed while it waits.
        let _ = listener.handle_next(|| sync_all(directory).err().and_then(|error| error.raw_os_error()).unwrap_or(0));
    };
    process::fork(serve).map(drop)
}

impl FuseDisk {
    /// Mounts an empty one at `directory`.
    pub fn new(features: DiskFeatures, directory: &Path, owner: [u32; 2], fuse: &File) -> Result<Self> {
        let ((ours, theirs), capacity) = (UnixStream::pair()?, process::total_memory()? / 4);
        let server = process::fork(move || {
            let (volume, faults) = (MemoryFileSystem::new(owner, features.loses_entries), DiskFaults::new(directory));
            let device = SharedDisk::new(DiskState { volume, faults, capacity, mount_generation: 0, fault_changes: 0 });
            i32::from(DiskServer { device, features, owner, fuse, opened: None }.serve(theirs).is_err())
        })?;
        let mut disk = Self { server, socket: BufReader::new(ours), directory: directory.into() };
        disk.mount()?;
        features.loses_power.then(|| intercept_syncs(directory)).transpose()?;
        Ok(disk)
    }

    fn request(&mut self, command: &DiskCommand) -> Result<String> {
        let mut line = String::new();
        writeln!(self.socket.get_mut(), "{}", serde_json::to_string(command)?)?;
        self.socket.read_line(&mut line)?;
        let response: Result<String, String> = serde_json::from_str(&line).context("its disk's server has ended")?;
        response.map_err(|reason| anyhow!(reason))
    }

    fn mount(&mut self) -> Result<()> {
        let channel = process::duplicate_descriptor(self.server, self.request(&DiskCommand::Open)?.parse()?)?;
        let (number, user, group) = (channel.as_raw_fd(), nix::unistd::getuid(), nix::unistd::getgid());
        let options =
            format!("fd={number},rootmode=40000,user_id={user},group_id={group},allow_other,default_permissions");
        mount(
            Some("faultload"),
            &self.directory,
            Some("fuse"),
            MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
            Some(&*options),
        )
        .context("cannot mount its disk")?;
        self.request(&DiskCommand::Serve).map(drop)
    }

    /// Gives the evidence.
    pub fn execute(&mut self, command: DiskCommand) -> Result<String> {
        if !matches!(command, DiskCommand::LosePower { .. } | DiskCommand::Format) {
            return self.request(&command);
        }
        // A new mount is the one way to make the kernel forget all that it has cached.
        umount2(&self.directory, MntFlags::MNT_DETACH).context("cannot unmount its disk")?;
        let evidence = self.request(&command)?;
        self.mount().map(|()| evidence)
    }
}

struct DiskServer<'a> {
    device: SharedDisk,
    features: DiskFeatures,
    owner: [u32; 2],
    fuse: &'a File,
    opened: Option<File>,
}

impl DiskServer<'_> {
    fn serve(mut self, socket: UnixStream) -> Result<()> {
        for line in BufReader::new(&socket).lines() {
            let response = self.execute(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
            writeln!(&socket, "{}", serde_json::to_string(&response)?)?;
        }
        Ok(())
    }

    fn execute(&mut self, command: DiskCommand) -> Result<String> {
        let mut guard = self.device.lock();
        let DiskState { volume, faults, mount_generation: mount, fault_changes: changes, .. } = &mut *guard;
        let mut message = String::new();
        match command {
            DiskCommand::Begin(firing, fault) => {
                *changes += 1;
                message = faults.activate(firing, fault, volume)?;
            }
            DiskCommand::End(firing) => {
                *changes += 1;
                self.device.wake();
                message = faults.deactivate(firing)?;
            }
            DiskCommand::LosePower { tears, drops_entries } => {
                (*volume, message) = volume.lose_power(tears.map(|seed| SeededRng::new(seed, 0)), drops_entries);
                *mount += 1;
            }
            DiskCommand::Format => {
                (*volume, *mount) = (MemoryFileSystem::new(self.owner, self.features.loses_entries), *mount + 1)
            }
            DiskCommand::Open => {
                // Opened anew, it belongs to the namespace that is to mount it.
                let channel = File::options().read(true).write(true).open(proc_fd_path(self.fuse))?;
                message = self.opened.insert(channel).as_raw_fd().to_string();
            }
            DiskCommand::Serve => {
                drop(guard);
                let channel = self.opened.take().context("nothing is mounted")?.into();
                let files = fuse::FuseMount::new(self.device.clone(), self.features, BusyPoll::new(&channel)?);
                let session = fuser::Session::from_fd(files, channel, fuser::SessionACL::All, Default::default())?;
                std::thread::spawn(move || session.run());
            }
        }
        Ok(message)
    }
}
