//! One run of the machine from its start to its end, with a fault or without.

use crate::fault::{Blow, Effect, Fault};
use crate::remote::Stop;
use crate::target::{Event, Session, Target};
use crate::verdict::{Ending, Judge};
use anyhow::{Context, Result};
use results::{Injection, Outcome, Route};
use std::time::Duration;

/// A machine that has told of a crash gets so long after its last word to tell of worse.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// An end that is the last thing heard may be only the start of one, as with `^sum \d+`. The rest gets so long to come.
const LINGER: Duration = Duration::from_millis(200);
/// As much of the console is searched again when more has come.
const OVERLAP: usize = 4096;

pub struct Trial<'a> {
    pub session: Session,
    judge: &'a Judge,
    /// The functions of `crash_at`, by their address.
    traps: Vec<(u64, &'a str)>,
    budget: Duration,
    /// How much of the console has been searched.
    searched: usize,
    /// When it last printed anything.
    pub last_word: Duration,
    heard: Heard,
}

/// What the console has had so far.
#[derive(Default)]
struct Heard {
    trouble: bool,
    crash: bool,
    end: bool,
    /// And no more can be a part of it.
    whole_end: bool,
}

/// Where a trial has got to.
pub enum Pause {
    /// It has halted at the time that was asked for.
    Time,
    Breakpoint(u64),
    Over(Ending),
}

impl<'a> Trial<'a> {
    pub fn begin(target: &'a Target, judge: &'a Judge, budget: Duration) -> Result<Self> {
        let (mut session, mut traps) = (target.begin()?, Vec::new());
        for name in target.table.crash_at.iter() {
            let address = target.symbols.entry_of(name, &session.remote.processor).context("crash_at")?;
            session.remote.set_breakpoint(address)?;
            traps.push((address, name.as_str()));
        }
        Ok(Self { session, judge, traps, budget, searched: 0, last_word: Duration::ZERO, heard: Heard::default() })
    }

    fn read_on(&mut self) {
        let text = &self.session.console.text;
        if text.len() == self.searched {
            return;
        }
        let start = text[..self.searched.min(text.len()).saturating_sub(OVERLAP)].rfind('\n').map_or(0, |at| at + 1);
        let (new, end) = (&text[start..], self.judge.end_in(&text[start..]));
        self.heard = Heard {
            trouble: self.heard.trouble || self.judge.trouble(new).is_some(),
            crash: self.heard.crash || self.judge.tells_of_crash(new),
            end: end.is_some(),
            whole_end: end.is_some_and(|end| end < new.len() || new.ends_with('\n')),
        };
        (self.searched, self.last_word) = (text.len(), self.session.time());
    }

    /// Lets it run until the time has come, if one is given.
    pub fn run(&mut self, until: Option<Duration>) -> Result<Pause> {
        self.session.resume()?;
        loop {
            // After a mere error it may work on in silence, and so has all of its time.
            let waits = [self.heard.end.then_some(LINGER), self.heard.crash.then_some(LAST_WORDS)];
            let limit = waits
                .into_iter()
                .flatten()
                .map(|wait| self.last_word + wait)
                .chain(until)
                .fold(self.budget, Duration::min);
            let event = match self.session.next(limit)? {
                Event::Late => self.session.halt()?.unwrap_or(Event::Late),
                event => event,
            };
            self.read_on();
            let is_silent = || self.session.time() >= self.last_word + LAST_WORDS.min(self.budget / 2);
            return Ok(match event {
                Event::Output if !self.heard.whole_end => continue,
                _ if self.heard.end => Pause::Over(Ending::Finished),
                Event::Output => continue,
                Event::Ended(how) => Pause::Over(Ending::Crashed(how)),
                Event::Breakpoint(address) => match self.traps.iter().find(|trap| trap.0 == address) {
                    Some((_, name)) => Pause::Over(Ending::Crashed(format!("came to {name}"))),
                    None => Pause::Breakpoint(address),
                },
                Event::Late if Some(limit) == until => Pause::Time,
                Event::Late if self.heard.trouble && is_silent() => Pause::Over(Ending::FellSilent),
                // It has printed more just as it was halted.
                Event::Late if limit < self.budget => {
                    self.session.resume()?;
                    continue;
                }
                Event::Late => Pause::Over(Ending::TimedOut(self.budget)),
            });
        }
    }

    pub fn finish(&mut self) -> Result<Ending> {
        Ok(match self.run(None)? {
            Pause::Over(ending) => ending,
            // On a board, an instruction can be a breakpoint of its own.
            Pause::Breakpoint(_) | Pause::Time => Ending::Crashed("the processor halted by itself".into()),
        })
    }

    /// Whether it came that far.
    fn go_to(&mut self, fault: &Fault, target: &Target) -> Result<bool> {
        if !fault.at.is_zero() && !matches!(self.run(Some(fault.at))?, Pause::Time) {
            return Ok(false);
        }
        let Some((place, hits)) = &fault.breakpoint else { return Ok(true) };
        let address = place.address(&target.symbols)?;
        self.session.remote.set_breakpoint(address)?;
        for hit in 0..*hits {
            let is_on = hit == 0 || self.session.remote.step_over(address)? == Stop::Trapped;
            if !is_on || !matches!(self.run(None)?, Pause::Breakpoint(here) if here == address) {
                return Ok(false);
            }
        }
        let is_trap = self.traps.iter().any(|trap| trap.0 == address);
        if is_trap { Ok(true) } else { self.session.remote.clear_breakpoint(address).map(|()| true) }
    }

    /// Gives the row, without its source line.
    pub fn inject(&mut self, id: u64, fault: &Fault, target: &Target, golden: &str) -> Result<Injection> {
        let (model, route) = (fault.model().name().into(), Route::Timed);
        let mut row = Injection { id, model, fault: fault.describe(), route, ..Injection::default() };
        if let Blow::Mutant { kind, odc, .. } = &fault.blow {
            (row.kind, row.odc) = (Some(kind.clone()), Some(odc.clone()));
        }
        let missed = |row, why: &str| Ok(Injection { outcome: Outcome::NotInjected, ending: Some(why.into()), ..row });
        // Its time is not the run's own: a page with a breakpoint is emulated slowly.
        let budget = std::mem::replace(&mut self.budget, target.golden_timeout() + fault.at);
        if !self.go_to(fault, target)? {
            return missed(row, "the run ended before the fault was due");
        }
        self.budget = budget + self.session.time();
        let (is_on_disk, before) = (matches!(fault.blow, Blow::BadBlock(_)), self.session.remote.program_counter()?);
        let effect = fault.apply(&mut self.session, &target.symbols)?;
        // Another core may have been chosen for it.
        let is_on_core = matches!(&fault.blow, Blow::Register { name, .. } if *name != self.session.remote.processor.counter()?.name);
        row.address =
            if is_on_core { Some(self.session.remote.program_counter()?) } else { (!is_on_disk).then_some(before) };
        let symbol = row.address.and_then(|address| target.symbols.at(address));
        (row.function, row.object) = symbol.map(|it| (it.name.clone(), it.object.clone())).unzip();
        row.object.get_or_insert("the machine".into());
        match effect {
            Effect::Applied => {}
            Effect::None => return missed(Injection { no_effect: true, ..row }, "the register kept its value"),
            Effect::Missed(why) => return missed(row, why),
        }
        let ending = match self.finish()? {
            Ending::TimedOut(_) => Ending::TimedOut(budget),
            other => other,
        };
        if self.session.disk.as_ref().is_some_and(|disk| is_on_disk && disk.state().failures == 0) {
            return missed(row, "the block was not used");
        }
        self.judge.judge(&self.session.console.text, &ending, golden, &mut row);
        Ok(row)
    }
}
