//! The directory of a node that has disk faults: a file system in memory, served through FUSE by a process of its own.
//!
//! That server never touches its own mount. Killed while waiting for itself, it could never be reaped.

mod ailments;
mod block;
mod content;
mod device;
mod fuse;
mod vigil;
mod volume;

pub use ailments::{Access, DiskFault, Trouble};

use ailments::Ailments;
use anyhow::{Context, Result, anyhow};
use device::{Device, State};
use dice::Dice;
use linux::memory::path_of;
use linux::process::{self, Pid};
use linux::seccomp::{Action, Condition, Filter};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use vigil::Vigil;
use volume::Volume;

/// What a node's faults need of its disk.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Build {
    /// It has faults that last, besides power losses.
    pub ails: bool,
    pub loses_power: bool,
    pub loses_entries: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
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
pub struct Disk {
    server: Pid,
    socket: BufReader<UnixStream>,
    directory: PathBuf,
}

/// To be called outside the sandbox. The error says what to do.
pub fn open_fuse() -> Result<File> {
    File::options().read(true).write(true).open("/dev/fuse").map_err(|error| {
        let fix =
            if error.kind() == io::ErrorKind::NotFound { "sudo modprobe fuse" } else { "sudo chmod 666 /dev/fuse" };
        anyhow!("cannot open /dev/fuse: {error}; run it as root, or first: {fix}")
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
fn catch_syncs(directory: &Path) -> Result<()> {
    let notify = |filter: Filter, call| filter.rule(&[Condition::Call(call)], Action::Notify);
    let filter =
        [libc::SYS_sync, libc::SYS_syncfs].into_iter().fold(Filter::lenient(), notify).otherwise(Action::Allow);
    let listener = filter.install_with_listener().context("cannot watch the node's sync calls")?;
    let serve = || loop {
        // A caller may be killed while it waits.
        let _ = listener.serve(|| sync_all(directory).err().and_then(|error| error.raw_os_error()).unwrap_or(0));
    };
    process::fork(serve).map(drop)
}

impl Disk {
    /// Mounts an empty one at `directory`.
    pub fn new(build: Build, directory: &Path, owner: [u32; 2], fuse: &File) -> Result<Self> {
        let ((ours, theirs), capacity) = (UnixStream::pair()?, process::total_memory()? / 4);
        let server = process::fork(move || {
            let (volume, ailments) = (Volume::new(owner, build.loses_entries), Ailments::new(directory));
            let device = Device::new(State { volume, ailments, capacity, mount: 0, changes: 0 });
            i32::from(Server { device, build, owner, fuse, opened: None }.serve(theirs).is_err())
        })?;
        let mut disk = Self { server, socket: BufReader::new(ours), directory: directory.into() };
        disk.mount()?;
        build.loses_power.then(|| catch_syncs(directory)).transpose()?;
        Ok(disk)
    }

    fn ask(&mut self, order: &Order) -> Result<String> {
        let mut line = String::new();
        writeln!(self.socket.get_mut(), "{}", serde_json::to_string(order)?)?;
        self.socket.read_line(&mut line)?;
        let answer: Result<String, String> = serde_json::from_str(&line).context("its disk's server has ended")?;
        answer.map_err(|reason| anyhow!(reason))
    }

    fn mount(&mut self) -> Result<()> {
        let channel = process::borrow_descriptor(self.server, self.ask(&Order::Open)?.parse()?)?;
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
        self.ask(&Order::Serve).map(drop)
    }

    /// Gives the evidence.
    pub fn carry_out(&mut self, order: Order) -> Result<String> {
        if !matches!(order, Order::LosePower { .. } | Order::Format) {
            return self.ask(&order);
        }
        // A new mount is the one way to make the kernel forget all that it has cached.
        umount2(&self.directory, MntFlags::MNT_DETACH).context("cannot unmount its disk")?;
        let evidence = self.ask(&order)?;
        self.mount().map(|()| evidence)
    }
}

struct Server<'a> {
    device: Device,
    build: Build,
    owner: [u32; 2],
    fuse: &'a File,
    opened: Option<File>,
}

impl Server<'_> {
    fn serve(mut self, socket: UnixStream) -> Result<()> {
        for line in BufReader::new(&socket).lines() {
            let answer = self.carry_out(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
            writeln!(&socket, "{}", serde_json::to_string(&answer)?)?;
        }
        Ok(())
    }

    fn carry_out(&mut self, order: Order) -> Result<String> {
        let mut guard = self.device.lock();
        let State { volume, ailments, mount, changes, .. } = &mut *guard;
        let mut said = String::new();
        match order {
            Order::Begin(firing, fault) => {
                *changes += 1;
                said = ailments.begin(firing, fault, volume)?;
            }
            Order::End(firing) => {
                *changes += 1;
                self.device.wake();
                said = ailments.end(firing)?;
            }
            Order::LosePower { tears, drops_entries } => {
                (*volume, said) = volume.lose_power(tears.map(|seed| Dice::new(seed, 0)), drops_entries);
                *mount += 1;
            }
            Order::Format => (*volume, *mount) = (Volume::new(self.owner, self.build.loses_entries), *mount + 1),
            Order::Open => {
                // Opened anew, it belongs to the namespace that is to mount it.
                let channel = File::options().read(true).write(true).open(path_of(self.fuse))?;
                said = self.opened.insert(channel).as_raw_fd().to_string();
            }
            Order::Serve => {
                drop(guard);
                let channel = self.opened.take().context("nothing is mounted")?.into();
                let files = fuse::Mount::new(self.device.clone(), self.build, Vigil::new(&channel)?);
                let session = fuser::Session::from_fd(files, channel, fuser::SessionACL::All, Default::default())?;
                std::thread::spawn(move || session.run());
            }
        }
        Ok(said)
    }
}
