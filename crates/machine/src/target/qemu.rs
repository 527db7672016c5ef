//! Starts QEMU guests. A guest boots only once. Each run is a new QEMU process that loads a snapshot of that boot.

use super::disk::{CopyOnWriteDiskImage, NbdDiskServer};
use super::qemu_process::{QEMU_TIMEOUT, QemuProcess};
use super::session::{MachineSession, MachineSessionTarget};
use crate::console::SerialConsole;
use crate::gdb::GdbClient;
use crate::spec::MachineCampaignConfig;
use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// How often QEMU is asked whether it has finished saving or loading a snapshot.
const MONITOR_POLL_INTERVAL: Duration = Duration::from_millis(3);

/// A private temporary directory for Unix sockets, which is needed only until QEMU has connected to them.
struct QemuSocketDirectory {
    directory: TempDir,
    opened: File,
}

/// A listening Unix socket, with the path by which QEMU reaches it.
struct QemuSocket {
    listener: UnixListener,
    path: String,
}

impl QemuSocketDirectory {
    fn new() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("faultload").tempdir()?;
        let opened = File::open(directory.path())?;
        Ok(Self { directory, opened })
    }

    /// Creates a socket. Its path goes through `/proc`, so it is short and has no character that is special to QEMU.
    fn listen(&self, name: &str) -> Result<QemuSocket> {
        let path = format!("/proc/{}/fd/{}/{name}", std::process::id(), self.opened.as_raw_fd());
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen in {}", self.directory.path().display()))?;
        Ok(QemuSocket { listener, path })
    }
}

/// Starts QEMU with its guest halted, and connects to it. The guest is loaded from `saved_state` if that is given.
fn launch(
    config: &MachineCampaignConfig,
    directory: &Path,
    image: Option<CopyOnWriteDiskImage>,
    saved_state: Option<&[u8]>,
) -> Result<MachineSession> {
    let sockets = QemuSocketDirectory::new()?;
    let gdb_socket = sockets.listen("gdb")?;
    let serial_socket = sockets.listen("serial")?;
    let disk_socket = sockets.listen("disk")?;
    let mut command = Command::new(&config.qemu[0]);
    command.current_dir(directory);
    command.args(&config.qemu[1..]).args(["-nodefaults", "-display", "none", "-S", "-no-reboot", "-no-shutdown"]);
    command.args(["-serial", &format!("unix:{}", serial_socket.path), "-gdb", &format!("unix:{}", gdb_socket.path)]);
    if image.is_some() {
        let interface = config.disk_interface.as_deref().unwrap_or("virtio");
        let drive = format!("if={interface},format=raw,file=nbd:unix:{},rerror=report,werror=report", disk_socket.path);
        command.args(["-drive", &drive]);
    }
    if saved_state.is_some() {
        command.args(["-incoming", "fd:0"]);
    }
    let (mut qemu, mut stdin) = QemuProcess::spawn(command)?;
    std::thread::scope(|scope| {
        // If this write fails, QEMU has exited, and the attempt to connect reports why.
        scope.spawn(move || stdin.write_all(saved_state.unwrap_or_default()));
        let connect = || {
            let disk = match image {
                Some(image) => Some(NbdDiskServer::serve(image, qemu.accept(&disk_socket.listener)?)?),
                None => None,
            };
            let console = SerialConsole::new(qemu.accept(&serial_socket.listener)?);
            let mut gdb = GdbClient::connect(qemu.accept(&gdb_socket.listener)?)?;
            poll_monitor_until(&mut gdb, "info status", |status| Ok(!status.contains("inmigrate")))?;
            if saved_state.is_none() {
                ensure_no_writable_drive(&mut gdb, &disk_socket.path)?;
            }
            Ok((gdb, console, disk))
        };
        match connect() {
            Ok((gdb, console, disk)) => Ok(MachineSession::new(gdb, console, MachineSessionTarget::Guest(qemu), disk)),
            Err(error) => {
                let error = qemu.explain_error(error);
                // Killing QEMU ends the write to its stdin, which the scope waits for.
                drop(qemu);
                Err(error)
            }
        }
    })
}

/// Fails if the guest could write to a file on the host. QEMU is asked for its drives, because its options do not show
/// an image that is given as a bare argument or in a configuration file.
fn ensure_no_writable_drive(gdb: &mut GdbClient, nbd_path: &str) -> Result<()> {
    let listing = gdb.monitor("info block")?;
    let mut drives = listing.lines().filter(|line| !line.starts_with(' ')).filter_map(|line| line.split_once(": "));
    let is_safe = |drive: &str| [nbd_path, "read-only", "[not inserted]"].iter().any(|sign| drive.contains(sign));
    match drives.find(|(_, drive)| !is_safe(drive)) {
        Some((_, drive)) => bail!("the guest could write to {drive}; give it as disk = \"FILE\", or with readonly=on"),
        None => Ok(()),
    }
}

/// Repeats a command of QEMU's monitor until its output satisfies `is_awaited`.
fn poll_monitor_until(gdb: &mut GdbClient, command: &str, is_awaited: impl Fn(&str) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_awaited(&gdb.monitor(command)?)? {
        ensure!(start.elapsed() < QEMU_TIMEOUT, "QEMU does not get on with the snapshot");
        std::thread::sleep(MONITOR_POLL_INTERVAL);
    }
    Ok(())
}

/// Starts a guest that is halted before its first instruction.
pub fn boot(config: &MachineCampaignConfig, directory: &Path) -> Result<MachineSession> {
    let image = config.disk.as_ref().map(|path| CopyOnWriteDiskImage::open(&directory.join(path))).transpose()?;
    launch(config, directory, image, None)
}

/// Changes the run state in a snapshot from `debug` to `paused`. QEMU records the first for a guest that stands at a
/// breakpoint, but refuses to load a guest in that state. The state's name is a padded string in its own section.
fn patch_run_state_to_paused(state: &mut [u8]) {
    const SECTION: &[u8] = b"\x0bglobalstate";
    const MAX_NAME_OFFSET: usize = 40;
    const DEBUG: &[u8; 6] = b"debug\0";
    let Some(start) = state.windows(SECTION.len()).rposition(|window| window == SECTION) else { return };
    let section = &mut state[start..];
    if let Some(offset) = section.windows(DEBUG.len()).take(MAX_NAME_OFFSET).position(|window| window == DEBUG) {
        section[offset..][..DEBUG.len()].copy_from_slice(b"paused");
    }
}

/// The saved memory, processors, devices and disk of a QEMU guest, from which each run starts.
pub struct QemuSnapshot {
    /// QEMU's migration stream.
    state: Vec<u8>,
    image: Option<CopyOnWriteDiskImage>,
}

impl QemuSnapshot {
    /// Saves the state of a halted guest.
    pub fn capture(session: &mut MachineSession) -> Result<Self> {
        let MachineSession { gdb, hardware: MachineSessionTarget::Guest(qemu), disk, .. } = session else {
            bail!("it is no guest")
        };
        let sockets = QemuSocketDirectory::new()?;
        let QemuSocket { listener, path } = sockets.listen("state")?;
        gdb.monitor("migrate_set_parameter max-bandwidth 100G")?;
        let complaint = gdb.monitor(&format!("migrate -d unix:{path}"))?;
        ensure!(complaint.trim().is_empty(), "QEMU cannot take a snapshot of this machine: {}", complaint.trim());
        let mut state = Vec::new();
        qemu.accept(&listener)?.read_to_end(&mut state)?;
        poll_monitor_until(gdb, "info migrate", |status| {
            ensure!(!status.contains("failed"), "QEMU cannot take a snapshot of this machine: {}", status.trim());
            Ok(status.contains("completed"))
        })?;
        patch_run_state_to_paused(&mut state);
        Ok(Self { state, image: disk.as_ref().map(NbdDiskServer::image) })
    }

    /// Starts a new guest from the snapshot, halted.
    pub fn restore(&self, config: &MachineCampaignConfig, directory: &Path) -> Result<MachineSession> {
        let mut session = launch(config, directory, self.image.clone(), Some(&self.state))?;
        if session.disk.is_some() {
            // QEMU activates its disks only on its monitor's `cont`. A breakpoint keeps the guest in place meanwhile.
            let gdb = &mut session.gdb;
            let address = gdb.program_counter()?;
            gdb.set_breakpoint(address)?;
            gdb.monitor("cont")?;
            gdb.interrupt()?;
            gdb.clear_breakpoint(address)?;
        }
        Ok(session)
    }
}
