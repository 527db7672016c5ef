//! A guest under QEMU. It boots once, and each run is a new QEMU that takes over the state which that one had.

use super::disk::{Disk, Image};
use super::session::{Hardware, Session};
use crate::console::{Console, is_readable};
use crate::remote::Remote;
use crate::spec::Table;
use anyhow::{Context, Result, bail, ensure};
use linux::memory::{anonymous_file, path_of};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(120);

/// Dropping it ends QEMU.
pub struct Guest {
    child: Child,
    complaints: File,
}

impl Guest {
    /// By its busiest thread.
    pub fn time_without_a_core(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).into_iter().flatten().flatten();
        let waited = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
        };
        Duration::from_nanos(threads.filter_map(waited).max().unwrap_or(0))
    }

    /// Waits for QEMU to end, and says how it did. It is an error if that cannot have been the guest's doing.
    pub fn ending(&mut self) -> Result<String> {
        let status = self.child.wait()?;
        let is_from_outside = matches!(status.signal(), Some(9 | 15));
        let said = String::from_utf8_lossy(&fs::read(path_of(&self.complaints))?).into_owned();
        ensure!(
            !is_from_outside && !said.contains("terminating on signal"),
            "QEMU was killed; is the machine out of memory?"
        );
        let lines = || said.lines().filter(|line| !line.contains("warning"));
        Ok(match lines().find(|line| line.contains("Lockup")).ok_or(lines().next()) {
            Ok(_) => "the processor locked up".into(),
            Err(Some(line)) => format!("QEMU gave up, saying {line:.300}"),
            Err(None) => format!("QEMU ended, with {status}"),
        })
    }

    /// The connection that QEMU makes, unless it ends first.
    fn accept(&mut self, listener: &UnixListener) -> Result<UnixStream> {
        let start = Instant::now();
        while !is_readable(&[listener.as_fd()], Duration::from_millis(50))? {
            ensure!(self.child.try_wait()?.is_none() && start.elapsed() < PATIENCE, "QEMU does not connect");
        }
        Ok(listener.accept()?.0)
    }

    /// QEMU's own words, if it has ended.
    fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        let has_ended = error.is::<crate::remote::Gone>() || self.child.try_wait().is_ok_and(|it| it.is_some());
        if has_ended { self.ending().map_or_else(|error| error, anyhow::Error::msg) } else { error }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A private directory of sockets, which is there only until QEMU has connected.
struct Sockets(TempDir, File);

impl Sockets {
    fn new() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("faultload").tempdir()?;
        let opened = File::open(directory.path())?;
        Ok(Self(directory, opened))
    }

    /// With a path that is short, and has no letter that QEMU would take for something else.
    fn listen(&self, name: &str) -> Result<(UnixListener, String)> {
        let path = format!("/proc/{}/fd/{}/{name}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&self.1));
        let listener =
            UnixListener::bind(&path).with_context(|| format!("cannot listen in {}", self.0.path().display()))?;
        Ok((listener, path))
    }
}

fn launch(table: &Table, directory: &Path, image: Option<Image>, state: Option<&[u8]>) -> Result<Session> {
    let sockets = Sockets::new()?;
    let [(debugger, gdb_path), (console, serial_path), (blocks, disk_path)] =
        [sockets.listen("gdb")?, sockets.listen("serial")?, sockets.listen("disk")?];
    let mut command = Command::new(&table.qemu[0]);
    command.args(&table.qemu[1..]).args(["-nodefaults", "-display", "none", "-S", "-no-reboot", "-no-shutdown"]);
    command.args(["-serial", &format!("unix:{serial_path}"), "-gdb", &format!("unix:{gdb_path}")]);
    let interface = table.disk_interface.as_deref().unwrap_or("virtio");
    let drive = format!("if={interface},format=raw,file=nbd:unix:{disk_path},rerror=report,werror=report");
    command.args(image.iter().flat_map(|_| ["-drive", &drive])).args(state.iter().flat_map(|_| ["-incoming", "fd:0"]));
    let complaints = anonymous_file("stderr")?;
    // Ctrl-C is for the tool, which must not take what it does to QEMU for a crash.
    command.current_dir(directory).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(complaints.try_clone()?);
    linux::process::tie_to_this_thread(&mut command);
    let child = command.spawn().with_context(|| format!("cannot run {}", table.qemu[0]))?;
    let mut guest = Guest { child, complaints };
    let mut stdin = guest.child.stdin.take().context("QEMU has no input")?;
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(state.unwrap_or_default()));
        let connect = || {
            let disk = image.map(|image| guest.accept(&blocks).and_then(|it| Disk::serve(image, it))).transpose()?;
            let console = Console::over(guest.accept(&console)?);
            let mut remote = Remote::over(guest.accept(&debugger)?)?;
            await_answer(&mut remote, "info status", |status| Ok(!status.contains("inmigrate")))?;
            state.is_none().then(|| require_no_writable_drive(&mut remote, &disk_path)).transpose()?;
            Ok((remote, console, disk))
        };
        match connect() {
            Ok((remote, console, disk)) => Ok(Session::new(remote, console, Hardware::Guest(guest), disk)),
            Err(error) => {
                let error = guest.explain(error);
                drop(guest);
                Err(error)
            }
        }
    })
}

/// No option gives it away if an image is just named, or is in a file of settings.
fn require_no_writable_drive(remote: &mut Remote, own: &str) -> Result<()> {
    let listing = remote.monitor("info block")?;
    let mut drives = listing.lines().filter(|line| !line.starts_with(' ')).filter_map(|line| line.split_once(": "));
    match drives.find(|(_, it)| ![own, "read-only", "[not inserted]"].iter().any(|sign| it.contains(sign))) {
        Some((_, drive)) => bail!("the guest could write to {drive}; give it as disk = \"FILE\", or with readonly=on"),
        None => Ok(()),
    }
}

fn await_answer(remote: &mut Remote, command: &str, is_awaited: impl Fn(&str) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_awaited(&remote.monitor(command)?)? {
        ensure!(start.elapsed() < PATIENCE, "QEMU does not get on with the snapshot");
        std::thread::sleep(Duration::from_millis(3));
    }
    Ok(())
}

/// Halted before its first instruction.
pub fn boot(table: &Table, directory: &Path) -> Result<Session> {
    launch(table, directory, table.disk.as_ref().map(|path| Image::open(&directory.join(path))).transpose()?, None)
}

/// QEMU writes down that a guest stood at a breakpoint, and then refuses to take one over in that state. The name of
/// the state is a padded string near the start of its section.
fn call_it_paused(state: &mut [u8]) {
    const SECTION: &[u8] = b"\x0bglobalstate";
    let Some(start) = state.windows(SECTION.len()).rposition(|it| it == SECTION) else { return };
    if let Some(at) = state[start..].windows(6).take(40).position(|it| it == b"debug\0") {
        state[start + at..][..6].copy_from_slice(b"paused");
    }
}

/// Memory, processors, devices and the disk.
pub struct Snapshot {
    state: Vec<u8>,
    image: Option<Image>,
}

impl Snapshot {
    pub fn of(session: &mut Session) -> Result<Self> {
        let Session { remote, hardware: Hardware::Guest(guest), disk, .. } = session else { bail!("it is no guest") };
        let (sockets, mut state) = (Sockets::new()?, Vec::new());
        let (listener, path) = sockets.listen("state")?;
        remote.monitor("migrate_set_parameter max-bandwidth 100G")?;
        let complaint = remote.monitor(&format!("migrate -d unix:{path}"))?;
        ensure!(complaint.trim().is_empty(), "QEMU cannot take a snapshot of this machine: {}", complaint.trim());
        guest.accept(&listener)?.read_to_end(&mut state)?;
        await_answer(remote, "info migrate", |status| {
            ensure!(!status.contains("failed"), "QEMU cannot take a snapshot of this machine: {}", status.trim());
            Ok(status.contains("completed"))
        })?;
        call_it_paused(&mut state);
        Ok(Self { state, image: disk.as_ref().map(Disk::image) })
    }

    pub fn restore(&self, table: &Table, directory: &Path) -> Result<Session> {
        let mut session = launch(table, directory, self.image.clone(), Some(&self.state))?;
        if session.disk.is_some() {
            // QEMU takes up its disks only on its own `cont`. The breakpoint keeps the guest where it is meanwhile.
            let (here, remote) = (session.remote.program_counter()?, &mut session.remote);
            remote.set_breakpoint(here)?;
            remote.monitor("cont")?;
            remote.interrupt().and_then(|()| remote.clear_breakpoint(here))?;
        }
        Ok(session)
    }
}
