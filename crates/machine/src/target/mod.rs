//! A machine that can be put at the start of a run again and again.

mod board;
mod disk;
mod qemu;
mod session;

pub use disk::BLOCK_SIZE;
pub use session::{MachineEvent, MachineSession};

use crate::spec::{MachineConfig, compile_pattern};
use crate::symbols::MachineSymbolTable;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct TargetMachine {
    pub config: MachineConfig,
    pub symbols: MachineSymbolTable,
    directory: PathBuf,
    board: Option<board::HardwareBoard>,
    /// A board has none, and is reset.
    snapshot: Option<qemu::QemuSnapshot>,
}

impl TargetMachine {
    /// A guest is booted as far as its start. So is a board, for the symbols that it may print.
    pub fn prepare(config: MachineConfig, directory: &Path) -> Result<Self> {
        let symbols = MachineSymbolTable::load(&config.symbols, directory)?;
        let board = board::HardwareBoard::from_config(&config, directory)?;
        let mut target = Self { config, board, symbols, directory: directory.into(), snapshot: None };
        let mut session = target.boot()?;
        target.symbols.add_kallsyms(&session.console.text, "the console");
        target.symbols.normalize_for(&session.gdb.processor);
        target.snapshot = target.is_guest().then(|| qemu::QemuSnapshot::capture(&mut session)).transpose()?;
        Ok(target)
    }

    pub fn is_guest(&self) -> bool {
        self.board.is_none()
    }

    pub fn golden_timeout(&self) -> Duration {
        self.config.golden_timeout.map_or(Duration::from_secs(120), |time| time.0)
    }

    fn boot(&self) -> Result<MachineSession> {
        let boot = || qemu::boot(&self.config, &self.directory);
        let mut session = self.board.as_ref().map_or_else(boot, board::HardwareBoard::reset)?;
        self.run_to_start(&mut session).map_err(|error| anyhow::anyhow!("{error:#}; {}", session.console.tail()))?;
        Ok(session)
    }

    fn run_to_start(&self, session: &mut MachineSession) -> Result<()> {
        let (limit, line) = (self.golden_timeout(), self.config.start.as_deref().map(compile_pattern).transpose()?);
        if let Some(line) = line {
            let mut seen = 0;
            session.resume()?;
            while !line.is_match(&session.console.text[seen..]) {
                // It may go over a few lines, and a long list of symbols is not searched again and again.
                seen = session.console.text.rmatch_indices('\n').nth(20).map_or(0, |(at, _)| at + 1);
                match session.next_event(limit)? {
                    MachineEvent::Output => seen = seen.min(session.console.text.len()),
                    MachineEvent::TimedOut => bail!("the machine did not print start within {limit:?}"),
                    MachineEvent::Ended(how) => bail!("{how} before it printed start"),
                    MachineEvent::Breakpoint(address) => bail!("the machine halted at {address:#x}"),
                }
            }
            session.gdb.halt()?;
        }
        if let Some(name) = &self.config.start_at {
            let address = self.symbols.entry_address(name, &session.gdb.processor).context("start_at")?;
            session.gdb.set_breakpoint(address).and_then(|()| session.resume())?;
            loop {
                match session.next_event(limit)? {
                    MachineEvent::Output => {}
                    MachineEvent::Breakpoint(_) => break,
                    MachineEvent::TimedOut => bail!("the machine did not come to {name} within {limit:?}"),
                    MachineEvent::Ended(how) => bail!("{how} before it came to {name}"),
                }
            }
            session.gdb.clear_breakpoint(address)?;
        }
        session.console.read_available().map(drop)
    }

    /// Halted at the start, with an empty console and its clock at zero.
    pub fn start_session(&self) -> Result<MachineSession> {
        let mut session = match &self.snapshot {
            Some(snapshot) => snapshot.restore(&self.config, &self.directory),
            None => self.boot(),
        }?;
        session.begin_run(self.config.input.clone());
        Ok(session)
    }
}
