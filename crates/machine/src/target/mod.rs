//! A machine that can be put at the start of a run again and again.

mod board;
mod disk;
mod qemu;
mod session;

pub use disk::BLOCK;
pub use session::{Event, Session};

use crate::spec::{Table, pattern};
use crate::symbols::Symbols;
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Target {
    pub table: Table,
    pub symbols: Symbols,
    directory: PathBuf,
    board: Option<board::Board>,
    /// A board has none, and is reset.
    snapshot: Option<qemu::Snapshot>,
}

impl Target {
    /// A guest is booted as far as its start. So is a board, for the symbols that it may print.
    pub fn prepare(table: Table, directory: &Path) -> Result<Self> {
        let symbols = Symbols::load(&table.symbols, directory)?;
        let board = board::Board::of(&table, directory)?;
        let mut target = Self { table, board, symbols, directory: directory.into(), snapshot: None };
        let mut session = target.boot()?;
        target.symbols.add_listed(&session.console.text, "the console");
        target.symbols.fit(&session.remote.processor);
        target.snapshot = target.is_guest().then(|| qemu::Snapshot::of(&mut session)).transpose()?;
        Ok(target)
    }

    pub fn is_guest(&self) -> bool {
        self.board.is_none()
    }

    pub fn golden_timeout(&self) -> Duration {
        self.table.golden_timeout.map_or(Duration::from_secs(120), |time| time.0)
    }

    fn boot(&self) -> Result<Session> {
        let boot = || qemu::boot(&self.table, &self.directory);
        let mut session = self.board.as_ref().map_or_else(boot, board::Board::reset)?;
        self.run_to_start(&mut session).map_err(|error| anyhow::anyhow!("{error:#}; {}", session.console.tail()))?;
        Ok(session)
    }

    fn run_to_start(&self, session: &mut Session) -> Result<()> {
        let (limit, line) = (self.golden_timeout(), self.table.start.as_deref().map(pattern).transpose()?);
        if let Some(line) = line {
            let mut seen = 0;
            session.resume()?;
            while !line.is_match(&session.console.text[seen..]) {
                // It may go over a few lines, and a long list of symbols is not searched again and again.
                seen = session.console.text.rmatch_indices('\n').nth(20).map_or(0, |(at, _)| at + 1);
                match session.next(limit)? {
                    Event::Output => seen = seen.min(session.console.text.len()),
                    Event::Late => bail!("the machine did not print start within {limit:?}"),
                    Event::Ended(how) => bail!("{how} before it printed start"),
                    Event::Breakpoint(address) => bail!("the machine halted at {address:#x}"),
                }
            }
            session.remote.halt()?;
        }
        if let Some(name) = &self.table.start_at {
            let address = self.symbols.entry_of(name, &session.remote.processor).context("start_at")?;
            session.remote.set_breakpoint(address).and_then(|()| session.resume())?;
            loop {
                match session.next(limit)? {
                    Event::Output => {}
                    Event::Breakpoint(_) => break,
                    Event::Late => bail!("the machine did not come to {name} within {limit:?}"),
                    Event::Ended(how) => bail!("{how} before it came to {name}"),
                }
            }
            session.remote.clear_breakpoint(address)?;
        }
        session.console.listen().map(drop)
    }

    /// Halted at the start, with an empty console and its clock at zero.
    pub fn begin(&self) -> Result<Session> {
        let mut session = match &self.snapshot {
            Some(snapshot) => snapshot.restore(&self.table, &self.directory),
            None => self.boot(),
        }?;
        session.begin(self.table.input.clone());
        Ok(session)
    }
}
