//! A hardware board behind a debug server such as OpenOCD, with its console on a serial port.

use super::session::{MachineSession, MachineSessionTarget};
use crate::console::SerialConsole;
use crate::gdb::GdbClient;
use crate::spec::MachineCampaignConfig;
use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::termios::{self, BaudRate, ControlFlags, SetArg};
use std::fs::File;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

const DEFAULT_BAUD_RATE: u32 = 115_200;
/// How long output that a board printed before its reset can take to arrive.
const RESET_SETTLE_TIME: Duration = Duration::from_millis(50);

fn connect(address: &str) -> Result<File> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    Ok(OwnedFd::from(stream).into())
}

fn open_serial_port(path: &Path, baud: u32) -> Result<File> {
    use BaudRate::*;
    let rate = match baud {
        9600 => B9600,
        19_200 => B19200,
        38_400 => B38400,
        57_600 => B57600,
        115_200 => B115200,
        230_400 => B230400,
        460_800 => B460800,
        921_600 => B921600,
        1_000_000 => B1000000,
        2_000_000 => B2000000,
        _ => bail!("{baud} is not a usual baud rate"),
    };
    // O_NONBLOCK keeps the open from waiting for a modem's carrier signal.
    let port =
        File::options().read(true).write(true).custom_flags((OFlag::O_NOCTTY | OFlag::O_NONBLOCK).bits()).open(path)?;
    let mut settings = termios::tcgetattr(&port).context("it is no serial port")?;
    termios::cfmakeraw(&mut settings);
    termios::cfsetspeed(&mut settings, rate)?;
    settings.control_flags |= ControlFlags::CLOCAL | ControlFlags::CREAD;
    termios::tcsetattr(&port, SetArg::TCSANOW, &settings)?;
    fcntl(&port, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(port)
}

/// The connections to a real board's debug server and serial port. They stay open for the whole campaign, because
/// opening a port resets some boards and loses the first bytes of others.
pub struct HardwareBoardConnection {
    server: File,
    serial: File,
    reset_commands: Vec<String>,
}

impl HardwareBoardConnection {
    /// Connects to the board, or returns `None` if the machine is a QEMU guest.
    pub fn from_config(config: &MachineCampaignConfig, directory: &Path) -> Result<Option<Self>> {
        let Some((server, serial)) = config.gdb.as_ref().zip(config.serial.as_ref()) else { return Ok(None) };
        let is_network_address = serial.contains(':') && !serial.contains('/');
        let console = if is_network_address {
            connect(serial)
        } else {
            open_serial_port(&directory.join(serial), config.baud.unwrap_or(DEFAULT_BAUD_RATE))
        };
        Ok(Some(Self {
            serial: console.with_context(|| format!("cannot open the console {serial}"))?,
            server: connect(server).with_context(|| format!("cannot reach a debug server at {server}"))?,
            reset_commands: if config.reset.is_empty() { vec!["reset halt".into()] } else { config.reset.to_vec() },
        }))
    }

    /// Resets the board, and returns a session in which it is halted and its console is empty.
    pub fn reset(&self) -> Result<MachineSession> {
        let mut gdb = GdbClient::connect(self.server.try_clone()?)?;
        let mut console = SerialConsole::new(self.serial.try_clone()?);
        for command in &self.reset_commands {
            gdb.monitor(command)?;
        }
        std::thread::sleep(RESET_SETTLE_TIME);
        console.read_available()?;
        console.text.clear();
        let hardware = MachineSessionTarget::Board { reset_commands: self.reset_commands.clone(), patches: Vec::new() };
        Ok(MachineSession::new(gdb, console, hardware, None))
    }
}
