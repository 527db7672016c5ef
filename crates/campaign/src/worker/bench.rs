//! What a worker runs and judges faults with, in either mode.

use super::protocol::{Conditions, Golden, Report, Setup};
use super::trial::{self, Trial};
use crate::Text;
use crate::kernel::Journal;
use crate::models::{self, Label, Listing, Model, Tools};
use crate::plan::{Order, Plan, Population};
use crate::run::{Ending, Files, Launcher};
use crate::verdict::{Check, Judge, Outputs, Verdict};
use anyhow::{Result, bail, ensure};
use results::{Injection, Outcome};
use std::time::Duration;

pub struct Bench {
    pub tools: Tools,
    pub launcher: Launcher,
    pub models: Vec<Model>,
    pub judge: Judge,
    pub golden_timeout: Duration,
    conditions: Conditions,
}

impl Golden {
    pub fn take_in(&mut self, Listing { faults, calls, note }: Listing) -> Population {
        self.calls = self.calls.max(calls);
        self.notes.extend(note.filter(|note| !self.notes.contains(note)));
        Population::List(faults)
    }
}

impl Bench {
    /// `conditions` are those that the trial suggests, and give way to the ones of an earlier survey.
    pub fn new(
        tools: Tools,
        mut launcher: Launcher,
        setup: &Setup,
        trial: &Trial,
        conditions: Conditions,
    ) -> Result<Self> {
        let (spec, golden_timeout) = (&setup.spec, setup.golden_timeout);
        let conditions = setup.conditions.clone().unwrap_or(conditions);
        launcher.limits = conditions.limits;
        let check = match spec.judging.check.clone() {
            Some(command) => Some(Check { command, before: launcher.fresh_tree()?, time_limit: golden_timeout }),
            None => None,
        };
        let judge = Judge::new(&spec.judging, &launcher, &trial.files, trial.ending, &trial.journal.touched, check)?;
        let models = spec.models.iter().map(|(name, _)| name.build(&tools)).collect::<Result<_>>()?;
        Ok(Self { tools, launcher, models, judge, golden_timeout, conditions })
    }

    fn digest(&self, outputs: &Outputs) -> Result<String> {
        Ok(format!("{}, {}", self.judge.golden_ending, outputs.digest()?))
    }

    /// Takes over another worker's survey.
    pub fn adopt(&self, golden: Golden) -> Result<Golden> {
        let own = self.digest(&self.judge.golden)?;
        ensure!(
            golden.digest.as_ref().is_none_or(|digest| *digest == own),
            "the golden run differs between workers; is something changing the files that it reads?"
        );
        Ok(golden)
    }

    /// Checks the options against the trial, and gives what is known of the golden run so far.
    pub fn begin_survey(&self, journal: &Journal) -> Result<Golden> {
        models::check_scope(&self.tools, &journal.objects)?;
        for model in &self.models {
            if let Model::Random(model) = model {
                model.check(&journal.objects)?;
            }
        }
        let files = &self.judge.golden.files;
        if let Some(check) = &self.judge.check
            && let Some(said) = check.objection(&self.launcher, files, files)?
        {
            bail!("--check must pass on the golden run, but exits 1{said}");
        }
        let inputs = journal.objects.iter().chain(&journal.opened).chain(&self.launcher.stdin);
        Ok(Golden {
            conditions: self.conditions.clone(),
            instructions: None,
            calls: 0,
            digest: Some(self.digest(&self.judge.golden)?),
            repeats: true,
            inputs: inputs.filter(|path| path.is_file() && !path.starts_with("/sys")).map(Text::new).collect(),
            pace: Vec::new(),
            cost: Default::default(),
            notes: self.notes(journal)?,
        })
    }

    /// Fails unless another run without a fault has come out as the first.
    pub fn confirm(&self, golden: &mut Golden, ending: Ending, files: &Files) -> Result<()> {
        trial::refuse_unless_exited(ending, files, self.golden_timeout)?;
        let (outputs, first) = (Outputs::of(files, &self.judge.comparison), self.judge.golden_ending);
        ensure!(ending == first, "the golden run differs from itself: {first} the first time, {ending} the next");
        if let Some(how) = self.judge.objections(&self.launcher, &outputs)?.first() {
            bail!(
                "the golden run differs from itself: {how}; leave that out with --mask or --ignore, or judge with --check"
            );
        }
        golden.digest = golden.digest.take().filter(|digest| self.digest(&outputs).is_ok_and(|own| own == *digest));
        Ok(())
    }

    /// Fails if a model has found nothing to hit. `populations` are in the order of the models.
    pub fn plan(&self, populations: Vec<Population>) -> Result<Plan> {
        let spec = &*self.tools.spec;
        match populations.iter().position(Population::is_empty) {
            Some(model) => Err(models::no_site(spec.models[model].0, spec)),
            None => Ok(Plan::new(spec, populations)),
        }
    }

    fn notes(&self, journal: &Journal) -> Result<Vec<String>> {
        let (golden, mut notes) = (&self.judge.golden, Vec::new());
        if self.judge.golden_ending != Ending::Exit(0) {
            let words = trial::last_line(&golden.files)?;
            notes.push(format!("The golden run ends with {}{words}", self.judge.golden_ending));
        }
        if golden.is_empty()? {
            notes
                .push("The golden run has no output and changes no file, so there is little that can be wrong.".into());
        }
        if let Some(reason) = self.launcher.sandbox.fenced() {
            notes.push(format!("No fault could change a file, so none counts as damage: {reason}."));
        }
        let name =
            |&number: &i64| syscalls::Sysno::new(number as usize).map_or(number.to_string(), |call| call.name().into());
        let unknown: Vec<_> = journal.unknown_calls.iter().map(name).collect();
        if !unknown.is_empty() {
            notes.push(format!(
                "The sandbox does not offer these system calls, which failed with ENOSYS: {}.",
                unknown.join(", ")
            ));
        }
        Ok(notes)
    }

    /// The report of a fault that has not been injected, so far.
    pub fn blank_report(&self, order: &Order, label: Label) -> Report {
        let Label { fault, model, kind, odc, call, path, level } = label;
        let model = model.unwrap_or(self.tools.spec.models[order.model].0).name().into();
        Report {
            row: Injection { id: order.id, model, fault, kind, odc, call, path, level, ..Default::default() },
            ..Default::default()
        }
    }

    /// Fills in the outcome of a run that met its fault. `at_fault` has what had been written before that.
    pub fn judge(&self, report: &mut Report, ending: Ending, files: &Files, at_fault: &Files) -> Result<()> {
        let Verdict { outcome, leaked, damaged, differences, mechanism } =
            self.judge.judge(&self.launcher, ending, files, at_fault)?;
        let row = &mut report.row;
        (row.outcome, row.leaked, row.damaged, row.ending) = (outcome, leaked, damaged, Some(ending.to_string()));
        row.mechanism = mechanism;
        row.stderr = if outcome == Outcome::Correct { None } else { files.last_words()? };
        // How far a run that hangs has come depends on when it is stopped.
        let is_finding = outcome == Outcome::Silent || (damaged && outcome != Outcome::Hang);
        row.difference = is_finding.then(|| differences[..differences.len().min(3)].join("; "));
        report.differences = differences;
        Ok(())
    }
}
