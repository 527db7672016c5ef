//! Takes a fault to its outcome, by the shortest way that gives the same row as the plain one.
//!
//! One pilot goes through the golden run and is forked at each fault. The fork stays under the clock for a window, is
//! compared with an unharmed twin, leaps over what cannot feel the fault, and otherwise runs on natively. The plain way
//! is a run of its own, all under the clock.

use super::atlas::Atlas;
use super::budget::{Budget, WINDOW};
use super::leaps::{Arrival, Experience, Leaper};
use super::room::Room;
use crate::models::{Blow, Dice, Label, Model, Series, Target};
use crate::plan::Order;
use crate::run::{Ending, Files, Hang, Progress, Run, Unforkable};
use crate::stacks::{Frame, Stacks};
use crate::worker::bench::Bench;
use crate::worker::protocol::Report;
use anyhow::Result;
use clock::{Clock, Until};
use linux::maps::{self, Mapping};
use linux::process;
use results::{Outcome, Route};

/// What an atlas costs, in golden runs and in instructions besides.
const ATLAS_COST: (u64, u64) = (6, 200_000_000);

/// So many are sure to pay for those runs.
const MANY_FAULTS: u64 = 500;

pub struct Injector {
    pub bench: Bench,
    /// Each model has a clock of its own, which counts its sites.
    pub clocks: Vec<Clock>,
    pub budget: Budget,
    /// Then two runs cannot go side by side, as they share the worker's network.
    pub binds_address: bool,
    /// With the model and the moment that it stands at.
    pilot: Option<(Run, usize, u64)>,
    /// By model. One is drawn once the faults have run as long without it as it takes, so a small campaign has none.
    atlases: Vec<Guide>,
    /// For each of them.
    room: Room,
}

enum Guide {
    /// With the instructions that it could have saved.
    NotYet(u64),
    Drawn(Atlas, Box<Experience>),
    Never,
}

/// A fault whose place has been chosen.
pub struct Aimed<'a> {
    order: &'a Order,
    blow: Blow,
    /// For the places of the run's later faults.
    dice: Dice,
    mappings: Vec<Mapping>,
    /// As far as it is known before the fault.
    report: Report,
}

/// How far a struck run came.
enum Fate {
    /// The fault changed nothing, or the run ended before it could.
    Missed,
    Converged,
    /// With the instructions since the fault, if all were counted.
    Ended(Ending, Option<u64>),
    /// Natively it took so long that only the clock can tell whether it kept its budget.
    Undecided,
}

impl Injector {
    pub fn new(bench: Bench, clocks: Vec<Clock>, budget: Budget, repeats: bool, workers: usize) -> Result<Self> {
        let can_have_atlas = repeats && Atlas::suits(budget.golden_instructions);
        let atlases = clocks.iter().map(|_| if can_have_atlas { Guide::NotYet(0) } else { Guide::Never }).collect();
        let room = Room::new(workers as u64, clocks.len() as u64)?;
        Ok(Self { bench, clocks, budget, binds_address: false, pilot: None, atlases, room })
    }

    fn draw_atlas_if_due(&mut self, model: usize) -> Result<()> {
        let golden = (self.bench.judge.golden_ending, self.budget.golden_instructions);
        let runs =
            if self.bench.tools.spec.faults.is_none_or(|faults| faults >= MANY_FAULTS) { 0 } else { ATLAS_COST.0 };
        if matches!(self.atlases[model], Guide::NotYet(wasted) if wasted > runs * golden.1 + ATLAS_COST.1) {
            // It may hold a port.
            self.pilot = None;
            let atlas = Atlas::draw(&self.bench.launcher, &mut self.clocks[model], golden, self.room.clone())?;
            self.atlases[model] =
                atlas.map_or(Guide::Never, |atlas| Guide::Drawn(atlas, Experience::new(self.budget.slowdown).into()));
        }
        Ok(())
    }

    pub fn inject_by_fork(&mut self, order: &Order) -> Result<Report> {
        self.draw_atlas_if_due(order.model)?;
        let (mut pilot, aimed) = match self.approach(order)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        if pilot.can_fork(&aimed.mappings)? {
            match self.strike_forks(&mut pilot, &aimed) {
                Err(error) if error.is::<Unforkable>() => {}
                report => {
                    self.pilot = Some((pilot, order.model, order.moment));
                    return report;
                }
            }
        }
        // The pilot is a run of its own, and no other is then left to hold a port or share a mapping.
        let at_fault = pilot.files.copy(true)?;
        match self.follow_natively(&mut pilot, &aimed, None)? {
            Fate::Undecided => {
                drop(pilot);
                self.inject_plainly(order)
            }
            fate => self.report(&aimed, fate, pilot, &at_fault, Route::Plain),
        }
    }

    pub fn inject_plainly(&mut self, order: &Order) -> Result<Report> {
        self.pilot = None;
        let (mut run, aimed) = match self.approach(order)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        let at_fault = run.files.copy(true)?;
        let fate = self.follow_counting(&mut run, &aimed)?;
        self.report(&aimed, fate, run, &at_fault, Route::Plain)
    }

    /// Brings the pilot, or a new one, to a fault's moment and aims. If there is nothing to hit, gives the report.
    pub fn approach<'a>(&mut self, order: &'a Order) -> Result<Result<(Run, Aimed<'a>), Box<Report>>> {
        let (bench, clock) = (&self.bench, &mut self.clocks[order.model]);
        let mut run = match self.pilot.take().filter(|&(_, model, at)| model == order.model && at <= order.moment) {
            Some((pilot, ..)) => pilot,
            None => bench.launcher.start(clock, None)?,
        };
        let missed = |why: &str| bench.blank_report(order, Label { fault: why.into(), ..Label::default() });
        let until = if order.shot.is_some() { Until::instructions(order.moment) } else { Until::site(order.moment) };
        if run.advance(clock, until)? != Progress::Reached {
            return Ok(Err(missed("the run ended before the fault's moment").into()));
        }
        let (mappings, mut dice) = (maps::of(run.tracee.pid())?, Dice::for_place(bench.tools.spec.seed, order.id));
        let shot = match &bench.models[order.model] {
            Model::Random(model) => model
                .aim(&Target { tracee: &run.tracee, mappings: &mappings, stack_base: run.stack_base }, &mut dice)?,
            _ => order.shot.clone(),
        };
        let (label, blow) = shot.map(|shot| (shot.label, shot.blow)).unzip();
        let mut report =
            label.map_or_else(|| missed("nothing to hit at this moment"), |label| bench.blank_report(order, label));
        report.row.instruction = Some(run.instructions());
        report.frames = match report.row.call {
            Some(_) => Stacks::new(&bench.tools.objects).backtrace(&run.tracee)?,
            None => vec![Frame::at(run.tracee.registers.rip, &mappings, &bench.tools.objects)],
        };
        let Some(blow) = blow else {
            self.pilot = Some((run, order.model, order.moment));
            return Ok(Err(report.into()));
        };
        Ok(Ok((run, Aimed { order, blow, dice, mappings, report })))
    }

    fn strike_forks(&mut self, pilot: &mut Run, aimed: &Aimed) -> Result<Report> {
        let mut run = pilot.fork()?;
        let mut fate = self.follow_natively(&mut run, aimed, Some(pilot))?;
        let route = match fate {
            Fate::Converged | Fate::Ended(..) if run.has_leapt => Route::Leapt,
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

    /// Has the fault strike as soon as the run goes on.
    pub fn arm(&self, run: &mut Run, Aimed { order, blow, dice, .. }: &Aimed) -> Result<()> {
        let spec = self.bench.tools.spec.clone();
        let first = blow.fault(&spec, self.budget.golden_instructions)?;
        run.arm(match self.bench.models[order.model].clone() {
            Model::Random(model) if !order.later.is_empty() => Box::new(Series {
                current: Some(first),
                later: order.later.clone().into(),
                model,
                dice: dice.clone(),
                spec,
            }),
            _ => first,
        });
        Ok(())
    }

    /// Starts the budget, and follows the fault for as long as it acts. Gives the run's fate if that settles it.
    fn strike(&mut self, run: &mut Run, aimed: &Aimed) -> Result<Option<Fate>> {
        self.arm(run, aimed)?;
        self.budget.impose_on(run);
        let (start, budget) = (run.instructions(), self.budget.instructions);
        let ending = run.follow_fault(&mut self.clocks[aimed.order.model], budget)?;
        let ending = ending.or((run.instructions() >= budget).then_some(Ending::Hang(Hang::Instructions)));
        Ok(if run.evidence.applied {
            ending.map(|ending| Fate::Ended(ending, Some(run.instructions() - start)))
        } else {
            Some(Fate::Missed)
        })
    }

    fn follow_counting(&mut self, run: &mut Run, aimed: &Aimed) -> Result<Fate> {
        let start = run.instructions();
        if let Some(fate) = self.strike(run, aimed)? {
            return Ok(fate);
        }
        let ending = run.finish_counting(&mut self.clocks[aimed.order.model], self.budget.instructions)?;
        Ok(Fate::Ended(ending, Some(run.instructions() - start)))
    }

    /// Takes a fork of `pilot`, whose fault is over and which has made no call, as far as the golden run can guide it.
    fn shorten(&mut self, run: &mut Run, aimed: &Aimed, pilot: &mut Run, window: Until) -> Result<Arrival> {
        let (clock, guide) = (&mut self.clocks[aimed.order.model], &mut self.atlases[aimed.order.model]);
        let mut known = None;
        if let Guide::Drawn(atlas, _) = guide {
            let now = atlas.stretch_at(run.instructions());
            known =
                run.poked_words(pilot, &aimed.mappings)?.filter(|words| atlas.first_to_touch(now, words) != Some(now));
        }
        if known.is_none() {
            if let Progress::Ended(ending) = run.advance(clock, Until { next_call: true, ..window })? {
                return Ok(Arrival::Ended(ending));
            }
            let (mut twin, until) =
                (pilot.fork()?, Until { next_call: true, ..Until::instructions(run.instructions()) });
            if twin.advance(clock, until)? == Progress::Reached {
                known = run.difference_from(&twin, |_| false)?;
            }
        }
        match guide {
            _ if known.as_ref().is_some_and(Vec::is_empty) => return Ok(Arrival::Golden),
            Guide::Drawn(atlas, experience) => {
                return Leaper::new(atlas, experience, pilot.instructions()).follow(run, clock, known);
            }
            Guide::NotYet(wasted) => *wasted += self.budget.golden_instructions.saturating_sub(run.instructions()),
            Guide::Never => {}
        }
        Ok(Arrival::Parted)
    }

    fn follow_natively(&mut self, run: &mut Run, aimed: &Aimed, pilot: Option<&mut Run>) -> Result<Fate> {
        let start = run.instructions();
        if let Some(fate) = self.strike(run, aimed)? {
            return Ok(fate);
        }
        // An instruction that faults is not counted, so a latency of the whole window needs one more.
        let window = Until::instructions(start + WINDOW + 1);
        let arrival = match pilot {
            Some(pilot) if run.has_made_no_call() && !run.has_lurking_fault() => {
                self.shorten(run, aimed, pilot, window)?
            }
            _ => Arrival::Parted,
        };
        let clock = &mut self.clocks[aimed.order.model];
        let progress = match arrival {
            Arrival::Golden => return Ok(Fate::Converged),
            Arrival::Ended(ending) => Progress::Ended(ending),
            Arrival::Parted => run.advance(clock, window)?,
        };
        if let Progress::Ended(ending) = progress {
            return Ok(Fate::Ended(ending, Some(run.instructions() - start)));
        }
        if self.bench.tools.spec.full_latency {
            let ending = run.finish_counting(clock, self.budget.instructions)?;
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

    fn report(&self, aimed: &Aimed, fate: Fate, mut run: Run, at_fault: &Files, route: Route) -> Result<Report> {
        let (files, evidence, mut report) =
            (run.files.clone(), std::mem::take(&mut run.evidence), aimed.report.clone());
        let denied = run.kernel.denied;
        drop(run);
        report.row.fault += &evidence.sequel;
        report.row.route = route;
        match fate {
            Fate::Missed | Fate::Undecided => report.row.no_effect = evidence.had_chance,
            Fate::Converged => {
                (report.row.outcome, report.row.ending) =
                    (Outcome::Correct, Some(self.bench.judge.golden_ending.to_string()));
            }
            Fate::Ended(ending, counted) => {
                self.bench.judge(&mut report, ending, &files, at_fault)?;
                if let Some(what) = denied {
                    report.row.ending = Some(format!("{ending}, after it was denied {what}"));
                }
                // Of an error that was reported on the way to the usual end, the moment is not known.
                let has_stopped = matches!(report.row.outcome, Outcome::Crash | Outcome::Detected)
                    && ending != self.bench.judge.golden_ending;
                let longest = if self.bench.tools.spec.full_latency { u64::MAX } else { WINDOW };
                (report.instructions, report.row.latency) =
                    (counted, counted.filter(|&count| count <= longest && has_stopped));
            }
        }
        Ok(report)
    }
}
