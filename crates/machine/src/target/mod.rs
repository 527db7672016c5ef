//! The machine under test, which can be put back to the same start point for every run.

mod board;
mod disk;
mod qemu;
mod qemu_process;
mod session;

pub use disk::BLOCK_SIZE;
pub use session::{MachineEvent, MachineSession, ensure_not_interrupted};

use crate::spec::{MachineCampaignConfig, compile_pattern};
use crate::symbols::MachineSymbolTable;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_GOLDEN_TIMEOUT: Duration = Duration::from_secs(120);
/// The number of old console lines that are searched again for the `start` pattern, whose match may span several.
const START_SEARCH_OVERLAP_LINES: usize = 20;

/// The QEMU guest or hardware board that faults are injected into, with its symbols.
pub struct TargetMachine {
    pub config: MachineCampaignConfig,
    pub symbols: MachineSymbolTable,
    /// The directory that the paths in the settings are relative to.
    directory: PathBuf,
    board: Option<board::HardwareBoardConnection>,
    /// The guest's state at the start point. A board has no snapshot, and is reset instead.
    snapshot: Option<qemu::QemuSnapshot>,
}

impl TargetMachine {
    /// Boots the machine to its start point, collects the symbols that it prints on the way, and snapshots a guest.
    pub fn prepare(config: MachineCampaignConfig, directory: &Path) -> Result<Self> {
        let symbols = MachineSymbolTable::load(&config.symbols, directory)?;
        let board = board::HardwareBoardConnection::from_config(&config, directory)?;
        let mut target = Self { config, board, symbols, directory: directory.into(), snapshot: None };
        let mut session = target.boot()?;
        target.symbols.add_kallsyms(&session.console.text, "the console");
        target.symbols.normalize_for(&session.gdb.processor);
        if target.is_guest() {
            target.snapshot = Some(qemu::QemuSnapshot::capture(&mut session)?);
        }
        Ok(target)
    }

    /// Returns whether the machine is a QEMU guest and not a hardware board.
    pub fn is_guest(&self) -> bool {
        self.board.is_none()
    }

    /// Returns the time limit for booting to the start point, and for a run without a fault.
    pub fn golden_timeout(&self) -> Duration {
        self.config.golden_timeout.map_or(DEFAULT_GOLDEN_TIMEOUT, |time| time.0)
    }

    /// Boots or resets the machine, and runs it to its start point.
    fn boot(&self) -> Result<MachineSession> {
        let mut session = match &self.board {
            Some(board) => board.reset()?,
            None => qemu::boot(&self.config, &self.directory)?,
        };
        self.run_to_start(&mut session).map_err(|error| anyhow::anyhow!("{error:#}; {}", session.console.tail()))?;
        Ok(session)
    }

    fn run_to_start(&self, session: &mut MachineSession) -> Result<()> {
        if let Some(pattern) = &self.config.start {
            self.run_to_start_pattern(session, pattern)?;
        }
        if let Some(function) = &self.config.start_at {
            self.run_to_start_function(session, function)?;
        }
        session.console.read_available()?;
        Ok(())
    }

    fn run_to_start_pattern(&self, session: &mut MachineSession, pattern: &str) -> Result<()> {
        let pattern = compile_pattern(pattern)?;
        let limit = self.golden_timeout();
        // The search skips old output, which may include a long list of symbols.
        let mut search_start = 0;
        session.resume()?;
        while !pattern.is_match(&session.console.text[search_start..]) {
            let newline = session.console.text.rmatch_indices('\n').nth(START_SEARCH_OVERLAP_LINES);
            search_start = newline.map_or(0, |(index, _)| index + 1);
            match session.next_event(limit)? {
                MachineEvent::Output => search_start = search_start.min(session.console.text.len()),
                MachineEvent::TimedOut => bail!("the machine did not print start within {limit:?}"),
                MachineEvent::Crashed(crash) => bail!("{crash} before it printed start"),
                MachineEvent::Breakpoint(address) => bail!("the machine halted at {address:#x}"),
            }
        }
        session.gdb.halt()?;
        Ok(())
    }

    fn run_to_start_function(&self, session: &mut MachineSession, function: &str) -> Result<()> {
        let limit = self.golden_timeout();
        let address = self.symbols.entry_address(function, &session.gdb.processor).context("start_at")?;
        session.gdb.set_breakpoint(address)?;
        session.resume()?;
        loop {
            match session.next_event(limit)? {
                MachineEvent::Output => {}
                MachineEvent::Breakpoint(_) => return session.gdb.clear_breakpoint(address),
                MachineEvent::TimedOut => bail!("the machine did not come to {function} within {limit:?}"),
                MachineEvent::Crashed(crash) => bail!("{crash} before it came to {function}"),
            }
        }
    }

    /// Returns a session in which the machine is halted at its start point, with an empty console and no running time.
    pub fn start_session(&self) -> Result<MachineSession> {
        let mut session = match &self.snapshot {
            Some(snapshot) => snapshot.restore(&self.config, &self.directory),
            None => self.boot(),
        }?;
        session.begin_run(self.config.input.clone());
        Ok(session)
    }
}
