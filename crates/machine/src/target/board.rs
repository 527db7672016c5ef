//! A board behind a debug server such as OpenOCD, with its console on a serial port.

use super::session::{MachineBackend, MachineSession};
use crate::console::SerialConsole;
use crate::gdb::GdbClient;
use crate::spec::MachineConfig;
use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::termios::{self, BaudRate, ControlFlags, SetArg};
use std::fs::File;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// What the board printed before its reset may still be on its way for so long.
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
    // Without waiting for a modem's carrier.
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

/// It stays connected, as opening a port resets some boards and loses the first bytes of others.
pub struct HardwareBoard {
    server: File,
    serial: File,
    reset: Vec<String>,
}

impl HardwareBoard {
    /// `None` if the machine is a guest.
    pub fn from_config(config: &MachineConfig, directory: &Path) -> Result<Option<Self>> {
        let Some((server, serial)) = config.gdb.as_ref().zip(config.serial.as_ref()) else { return Ok(None) };
        let console = match serial.contains(':') && !serial.contains('/') {
            true => connect(serial),
            false => open_serial_port(&directory.join(serial), config.baud.unwrap_or(115_200)),
        };
        Ok(Some(Self {
            serial: console.with_context(|| format!("cannot open the console {serial}"))?,
            server: connect(server).with_context(|| format!("cannot reach a debug server at {server}"))?,
            reset: if config.reset.is_empty() { vec!["reset halt".into()] } else { config.reset.to_vec() },
        }))
    }

    /// Halted where that leaves it.
    pub fn reset(&self) -> Result<MachineSession> {
        let (mut gdb, mut console) =
            (GdbClient::connect(self.server.try_clone()?)?, SerialConsole::new(self.serial.try_clone()?));
        self.reset.iter().try_for_each(|command| gdb.monitor(command).map(drop))?;
        std::thread::sleep(RESET_SETTLE_TIME);
        console.read_available()?;
        console.text.clear();
        Ok(MachineSession::new(gdb, console, MachineBackend::Board(self.reset.clone(), Vec::new()), None))
    }
}
