//! A guest under QEMU. It boots once, and each run is a new QEMU that takes over the state which that one had.

use super::disk::{CopyOnWriteDiskImage, NbdDiskServer};
use super::session::{MachineBackend, MachineSession};
use crate::console::{SerialConsole, poll_readable};
use crate::gdb::GdbClient;
use crate::spec::MachineConfig;
use anyhow::{Context, Result, bail, ensure};
use linux::memory::{anonymous_file, proc_fd_path};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const QEMU_TIMEOUT: Duration = Duration::from_secs(120);

/// Dropping it ends QEMU.
pub struct QemuGuest {
    child: Child,
    stderr: File,
}

impl QemuGuest {
    /// By its busiest thread.
    pub fn run_queue_wait(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).into_iter().flatten().flatten();
        let waited = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
        };
        Duration::from_nanos(threads.filter_map(waited).max().unwrap_or(0))
    }

    /// Waits for QEMU to end, and says how it did. It is an error if that cannot have been the guest's doing.
    pub fn wait_for_exit(&mut self) -> Result<String> {
        let status = self.child.wait()?;
        let is_from_outside = matches!(status.signal(), Some(9 | 15));
        let said = String::from_utf8_lossy(&fs::read(proc_fd_path(&self.stderr))?).into_owned();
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
        while !poll_readable(&[listener.as_fd()], Duration::from_millis(50))? {
            ensure!(self.child.try_wait()?.is_none() && start.elapsed() < QEMU_TIMEOUT, "QEMU does not connect");
        }
        Ok(listener.accept()?.0)
    }

    /// QEMU's own words, if it has ended.
    fn explain_error(&mut self, error: anyhow::Error) -> anyhow::Error {
        let has_ended =
            error.is::<crate::gdb::DebugServerDisconnected>() || self.child.try_wait().is_ok_and(|it| it.is_some());
        if has_ended { self.wait_for_exit().map_or_else(|error| error, anyhow::Error::msg) } else { error }
    }
}

impl Drop for QemuGuest {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// A private directory of sockets, which is there only until QEMU has connected.
struct SocketDirectory(TempDir, File);

impl SocketDirectory {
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

fn launch(
    config: &MachineConfig,
    directory: &Path,
    image: Option<CopyOnWriteDiskImage>,
    state: Option<&[u8]>,
) -> Result<MachineSession> {
    let sockets = SocketDirectory::new()?;
    let [(debugger, gdb_path), (console, serial_path), (blocks, disk_path)] =
        [sockets.listen("gdb")?, sockets.listen("serial")?, sockets.listen("disk")?];
    let mut command = Command::new(&config.qemu[0]);
    command.args(&config.qemu[1..]).args(["-nodefaults", "-display", "none", "-S", "-no-reboot", "-no-shutdown"]);
    command.args(["-serial", &format!("unix:{serial_path}"), "-gdb", &format!("unix:{gdb_path}")]);
    let interface = config.disk_interface.as_deref().unwrap_or("virtio");
    let drive = format!("if={interface},format=raw,file=nbd:unix:{disk_path},rerror=report,werror=report");
    command.args(image.iter().flat_map(|_| ["-drive", &drive])).args(state.iter().flat_map(|_| ["-incoming", "fd:0"]));
    let stderr = anonymous_file("stderr")?;
    // Ctrl-C is for the tool, which must not take what it does to QEMU for a crash.
    command.current_dir(directory).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
    linux::process::kill_on_parent_exit(&mut command);
    let child = command.spawn().with_context(|| format!("cannot run {}", config.qemu[0]))?;
    let mut guest = QemuGuest { child, stderr };
    let mut stdin = guest.child.stdin.take().context("QEMU has no input")?;
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(state.unwrap_or_default()));
        let connect = || {
            let disk =
                image.map(|image| guest.accept(&blocks).and_then(|it| NbdDiskServer::serve(image, it))).transpose()?;
            let console = SerialConsole::new(guest.accept(&console)?);
            let mut gdb = GdbClient::connect(guest.accept(&debugger)?)?;
            poll_monitor_until(&mut gdb, "info status", |status| Ok(!status.contains("inmigrate")))?;
            state.is_none().then(|| ensure_no_writable_drive(&mut gdb, &disk_path)).transpose()?;
            Ok((gdb, console, disk))
        };
        match connect() {
            Ok((gdb, console, disk)) => Ok(MachineSession::new(gdb, console, MachineBackend::Guest(guest), disk)),
            Err(error) => {
                let error = guest.explain_error(error);
                drop(guest);
                Err(error)
            }
        }
    })
}

/// No option gives it away if an image is just named, or is in a file of settings.
fn ensure_no_writable_drive(gdb: &mut GdbClient, own: &str) -> Result<()> {
    let listing = gdb.monitor("info block")?;
    let mut drives = listing.lines().filter(|line| !line.starts_with(' ')).filter_map(|line| line.split_once(": "));
    match drives.find(|(_, it)| ![own, "read-only", "[not inserted]"].iter().any(|sign| it.contains(sign))) {
        Some((_, drive)) => bail!("the guest could write to {drive}; give it as disk = \"FILE\", or with readonly=on"),
        None => Ok(()),
    }
}

fn poll_monitor_until(gdb: &mut GdbClient, command: &str, is_awaited: impl Fn(&str) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_awaited(&gdb.monitor(command)?)? {
        ensure!(start.elapsed() < QEMU_TIMEOUT, "QEMU does not get on with the snapshot");
        std::thread::sleep(Duration::from_millis(3));
    }
    Ok(())
}

/// Halted before its first instruction.
pub fn boot(config: &MachineConfig, directory: &Path) -> Result<MachineSession> {
    launch(
        config,
        directory,
        config.disk.as_ref().map(|path| CopyOnWriteDiskImage::open(&directory.join(path))).transpose()?,
        None,
    )
}

/// QEMU writes down that a guest stood at a breakpoint, and then refuses to take one over in that state. The name of
/// the state is a padded string near the start of its section.
fn patch_run_state_to_paused(state: &mut [u8]) {
    const SECTION: &[u8] = b"\x0bglobalstate";
    let Some(start) = state.windows(SECTION.len()).rposition(|it| it == SECTION) else { return };
    if let Some(at) = state[start..].windows(6).take(40).position(|it| it == b"debug\0") {
        state[start + at..][..6].copy_from_slice(b"paused");
    }
}

/// Memory, processors, devices and the disk.
pub struct QemuSnapshot {
    state: Vec<u8>,
    image: Option<CopyOnWriteDiskImage>,
}

impl QemuSnapshot {
    pub fn capture(session: &mut MachineSession) -> Result<Self> {
        let MachineSession { gdb, backend: MachineBackend::Guest(guest), disk, .. } = session else {
            bail!("it is no guest")
        };
        let (sockets, mut state) = (SocketDirectory::new()?, Vec::new());
        let (listener, path) = sockets.listen("state")?;
        gdb.monitor("migrate_set_parameter max-bandwidth 100G")?;
        let complaint = gdb.monitor(&format!("migrate -d unix:{path}"))?;
        ensure!(complaint.trim().is_empty(), "QEMU cannot take a snapshot of this machine: {}", complaint.trim());
        guest.accept(&listener)?.read_to_end(&mut state)?;
        poll_monitor_until(gdb, "info migrate", |status| {
            ensure!(!status.contains("failed"), "QEMU cannot take a snapshot of this machine: {}", status.trim());
            Ok(status.contains("completed"))
        })?;
        patch_run_state_to_paused(&mut state);
        Ok(Self { state, image: disk.as_ref().map(NbdDiskServer::image) })
    }

    pub fn restore(&self, config: &MachineConfig, directory: &Path) -> Result<MachineSession> {
        let mut session = launch(config, directory, self.image.clone(), Some(&self.state))?;
        if session.disk.is_some() {
            // QEMU takes up its disks only on its own `cont`. The breakpoint keeps the guest where it is meanwhile.
            let (here, gdb) = (session.gdb.program_counter()?, &mut session.gdb);
            gdb.set_breakpoint(here)?;
            gdb.monitor("cont")?;
            gdb.interrupt().and_then(|()| gdb.clear_breakpoint(here))?;
        }
        Ok(session)
    }
}
