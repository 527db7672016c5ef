//! Takes a fault to its outcome, by the shortest way that gives the same row as the plain one.
//!
//! One pilot goes through the golden run and is forked at each fault. The fork stays under the clock for a window, is
//! compared with an unharmed twin, and otherwise runs on natively. The plain way is a run of its own, all under the clock.

use super::budget::{Budget, WINDOW};
use super::golden::Bench;
use super::protocol::{Golden, Report};
use crate::models::{self, Flip, Moment};
use crate::objects;
use crate::run::{Ending, Files, Hang, Progress, Run, Unforkable};
use crate::verdict::Verdict;
use anyhow::Result;
use clock::{Clock, Until};
use linux::maps::{self, Mapping};
use linux::process;
use results::{Injection, Outcome, Route};

pub struct Injector {
    bench: Bench,
    golden: Golden,
    budget: Budget,
    /// With the moment that it stands at.
    pilot: Option<(Run, Moment)>,
}

/// A fault whose place has been chosen.
pub struct Aimed {
    model: usize,
    pub flip: Flip,
    /// The row as far as it is known before the fault.
    row: Injection,
}

/// How far a struck run came.
enum Fate {
    /// It ended before the fault could be applied.
    Missed,
    Converged,
    /// With the instructions since the fault, if all were counted.
    Ended(Ending, Option<u64>),
    /// Natively it took so long that only the clock can tell whether it kept its budget.
    Undecided,
}

impl Injector {
    pub fn new(bench: Bench, golden: Golden) -> Self {
        let budget = Budget::new(&golden, &bench.native, bench.spec.timeout);
        Self { bench, golden, budget, pilot: None }
    }

    pub fn inject(&mut self, id: u64) -> Result<Report> {
        if !self.bench.spec.shortcuts {
            return self.inject_plainly(id);
        }
        let (mut pilot, aimed, mappings) = match self.approach(id)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        if pilot.can_fork(&mappings)? {
            match self.strike_forks(&mut pilot, &aimed) {
                Err(error) if error.is::<Unforkable>() => {}
                report => {
                    self.pilot = Some((pilot, models::draw(self.bench.spec.seed, id, &self.golden.sites).0));
                    return report;
                }
            }
        }
        // The pilot is a run of its own, and no other is then left to hold a port or share a mapping.
        let at_fault = pilot.files.copy(true)?;
        match self.follow_natively(&mut pilot, &aimed, None)? {
            Fate::Undecided => {
                drop(pilot);
                self.inject_plainly(id)
            }
            fate => self.report(&aimed, fate, pilot, &at_fault, Route::Plain),
        }
    }

    pub fn inject_plainly(&mut self, id: u64) -> Result<Report> {
        self.pilot = None;
        let (mut run, aimed, _) = match self.approach(id)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        let at_fault = run.files.copy(true)?;
        let fate = self.follow_counting(&mut run, &aimed)?;
        self.report(&aimed, fate, run, &at_fault, Route::Plain)
    }

    pub fn clock(&mut self, aimed: &Aimed) -> &mut Clock {
        &mut self.bench.models[aimed.model].1
    }

    /// Brings the pilot, or a new one, to a fault's moment and aims. If there is nothing to hit, gives the report.
    pub fn approach(&mut self, id: u64) -> Result<Result<(Run, Aimed, Vec<Mapping>), Box<Report>>> {
        let (moment, mut dice) = models::draw(self.bench.spec.seed, id, &self.golden.sites);
        let (model, clock) = &mut self.bench.models[moment.model];
        let mut run = match self.pilot.take().filter(|(_, at)| at.model == moment.model && at.site <= moment.site) {
            Some((pilot, _)) => pilot,
            None => self.bench.launcher.start(clock, None)?,
        };
        let mut row = blank_row(id, self.bench.spec.models[moment.model].name());
        let missed = |row, why: &str| {
            Err(Report { row: Injection { fault: why.into(), ..row }, instructions: None, differences: Vec::new() }
                .into())
        };
        if run.advance(clock, Until::site(moment.site))? != Progress::Reached {
            return Ok(missed(row, "the run ended before the fault's moment"));
        }
        let (mappings, address) = (maps::of(run.tracee.pid())?, run.tracee.registers.rip);
        row.instruction = Some(run.instructions());
        if let Some(mapping) = mappings.iter().find(|mapping| mapping.range.contains(&address)) {
            row.object = objects::file_of(mapping).map(|file| file.to_string_lossy().into_owned());
            row.address =
                Some(address.wrapping_sub(self.bench.objects.loaded_at(mapping).map_or(0, |(_, shift)| shift)));
        }
        let Some(flip) = model.aim(&run, &mappings, &mut dice)? else {
            self.pilot = Some((run, moment));
            return Ok(missed(row, "nothing to hit at this moment"));
        };
        row.fault = flip.description.clone();
        Ok(Ok((run, Aimed { model: moment.model, flip, row }, mappings)))
    }

    fn strike_forks(&mut self, pilot: &mut Run, aimed: &Aimed) -> Result<Report> {
        let mut run = pilot.fork()?;
        let mut fate = self.follow_natively(&mut run, aimed, Some(pilot))?;
        let route = match fate {
            Fate::Converged => Route::Converged,
            Fate::Ended(_, None) => Route::Native,
            Fate::Ended(..) | Fate::Missed => Route::Early,
            Fate::Undecided => {
                drop(run);
                run = pilot.fork()?;
                fate = self.follow_counting(&mut run, aimed)?;
                Route::Rerun
            }
        };
        self.report(aimed, fate, run, &pilot.files, route)
    }

    /// Applies the fault, and starts the budget. False if the run ended first.
    pub fn strike(&mut self, run: &mut Run, aimed: &Aimed) -> Result<bool> {
        if aimed.flip.afterwards
            && run.advance(self.clock(aimed), Until::instructions(run.instructions() + 1))? != Progress::Reached
        {
            return Ok(false);
        }
        aimed.flip.apply(&mut run.tracee)?;
        run.most_stops = self.budget.stops;
        run.tracee.watch.deadline = self.budget.deadline();
        run.tracee.watch.cpu_limit = Some(self.budget.cpu_time);
        Ok(true)
    }

    fn follow_counting(&mut self, run: &mut Run, aimed: &Aimed) -> Result<Fate> {
        let (start, until) = (run.instructions(), Until::instructions(self.budget.instructions));
        if !self.strike(run, aimed)? {
            return Ok(Fate::Missed);
        }
        let ending = match run.advance(self.clock(aimed), until)? {
            Progress::Ended(ending) => ending,
            _ => Ending::Hang(Hang::Instructions),
        };
        Ok(Fate::Ended(ending, Some(run.instructions() - start)))
    }

    fn follow_natively(&mut self, run: &mut Run, aimed: &Aimed, pilot: Option<&mut Run>) -> Result<Fate> {
        let start = run.instructions();
        if !self.strike(run, aimed)? {
            return Ok(Fate::Missed);
        }
        // An instruction that faults is not counted, so a latency of the whole window needs one more.
        let (window, clock) = (Until::instructions(start + WINDOW + 1), &mut self.bench.models[aimed.model].1);
        let mut progress = run.advance(clock, Until { next_call: true, ..window })?;
        if let Some(pilot) = pilot.filter(|_| !matches!(progress, Progress::Ended(_)) && run.has_made_no_call()) {
            let mut twin = pilot.fork()?;
            let until = Until { next_call: true, ..Until::instructions(run.instructions()) };
            if twin.advance(clock, until)? == Progress::Reached && run.has_same_state_as(&twin, aimed.flip.address())? {
                return Ok(Fate::Converged);
            }
        }
        if progress == Progress::BeforeCall {
            progress = run.advance(clock, window)?;
        }
        if let Progress::Ended(ending) = progress {
            return Ok(Fate::Ended(ending, Some(run.instructions() - start)));
        }
        let Some(allowance) = self.budget.allowance(run.instructions()) else {
            return Ok(Fate::Ended(run.finish_natively(clock)?, None));
        };
        let (pid, before) = (run.tracee.pid(), process::cpu_time(run.tracee.pid())?);
        run.tracee.watch.cpu_limit = Some(before + allowance.golden_ending);
        let ending = run.finish_natively(clock)?;
        let allowed =
            if ending == self.bench.judge.golden_ending { allowance.golden_ending } else { allowance.any_ending };
        let in_time =
            ending != Ending::Hang(Hang::Time) && process::cpu_time(pid).is_ok_and(|now| now - before <= allowed);
        Ok(if in_time { Fate::Ended(ending, None) } else { Fate::Undecided })
    }

    fn report(&self, aimed: &Aimed, fate: Fate, run: Run, at_fault: &Files, route: Route) -> Result<Report> {
        let (files, judge) = (run.files.clone(), &self.bench.judge);
        drop(run);
        let (verdict, ending, instructions) = match fate {
            Fate::Missed | Fate::Undecided => (Verdict::plain(Outcome::NotInjected), None, None),
            Fate::Converged => (Verdict::plain(Outcome::Correct), Some(judge.golden_ending), None),
            Fate::Ended(ending, counted) => {
                (judge.judge(&self.bench.launcher, ending, &files, at_fault)?, Some(ending), counted)
            }
        };
        let Verdict { outcome, leaked, damaged, differences } = verdict;
        let row = Injection {
            outcome,
            leaked,
            damaged,
            latency: instructions
                .filter(|&count| count <= WINDOW && matches!(outcome, Outcome::Crash | Outcome::Detected)),
            ending: ending.map(|ending| ending.to_string()),
            stderr: if matches!(outcome, Outcome::Correct | Outcome::NotInjected) {
                None
            } else {
                files.last_words()?
            },
            route,
            ..aimed.row.clone()
        };
        Ok(Report { row, instructions, differences })
    }
}

fn blank_row(id: u64, model: &str) -> Injection {
    Injection {
        id,
        model: model.into(),
        fault: String::new(),
        instruction: None,
        object: None,
        address: None,
        function: None,
        file: None,
        line: None,
        outcome: Outcome::NotInjected,
        leaked: false,
        damaged: false,
        latency: None,
        ending: None,
        stderr: None,
        route: Route::Early,
    }
}
