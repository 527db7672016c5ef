//! Gathers the evidence about a faulted run, and judges it against the golden run.

use crate::classification::{InjectionOutcomeEvidence, RunDataCondition};
use crate::compressed::SandboxedDecompressor;
use crate::damage::{FailedRunHarmFlags, FileModificationOrder, OutcomeMarkAssessor};
use crate::file_roles::{self, ProgramFileRoles};
use crate::harmless::{self, FailedCallTraits, HarmlessDifferenceRules};
use crate::memory_errors::MemoryErrorReport;
use crate::numbers::NumericErrorSize;
use crate::outputs::{self, ProgramOutputPaths};
use crate::stores::{ContentJudgedStores, DataStateCommand, DataStoreCondition};
use crate::{OutputCheckCommand, OutputComparator, RunStdoutAndFileChanges, guard_reports, messages};
use anyhow::Result;
use linux::memory::proc_fd_path;
use linux::process::signal_name;
use models::OutputComparisonOptions;
use results::{FindingSeverity, InjectionOutcome};
use sandbox::ComparableFileState::{self, Absent, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::run::{MemoryFaultSignals, ProgramLauncher, ProgramTermination, SandboxedRunFiles};

const LOST_HARD_LINKS_REMARK: &str = " (the sandbox does not show this under the file's other hard links)";

/// Whether a run has left its own version of a real file that has other names. The sandbox keeps only the links of the
/// files that the golden run changes.
fn has_lost_hard_links(launcher: &ProgramLauncher, path: &Path, left: &ComparableFileState) -> bool {
    left.content().is_some()
        && path.symlink_metadata().is_ok_and(|real| real.is_file() && real.nlink() > 1)
        && !launcher.sandbox.hard_links().iter().any(|group| group.names.contains(path))
}

/// Judges faulted runs by comparing their endings and results with those of the golden (fault-free) run.
pub struct OutcomeJudge {
    pub golden: RunStdoutAndFileChanges,
    pub golden_termination: ProgramTermination,
    pub comparator: OutputComparator,
    /// The user's own test of results that differ from the golden ones.
    pub check: Option<OutputCheckCommand>,
    pub stores: ContentJudgedStores,
    /// The errors that the program's guard reports even without a fault, which do not count as detections.
    golden_reports: Vec<String>,
    golden_memory_faults: MemoryFaultSignals,
    /// The golden results without the files whose bytes do not matter.
    golden_plain_files: ProgramOutputPaths,
    roles: ProgramFileRoles,
    /// Whether the program is git making a change to a repository, so that its stdout only tells what it has done.
    is_stdout_commentary: bool,
    modification_spans: FileModificationOrder,
    /// The time limit of each command that inspects a run's files.
    timeout: Duration,
}

/// The golden run against which a judge compares all others.
pub struct JudgedGoldenRun<'a> {
    pub termination: ProgramTermination,
    pub files: &'a SandboxedRunFiles,
    pub memory_faults: &'a MemoryFaultSignals,
    /// The log of the files that the run used.
    pub journal: &'a GoldenSandboxAccessLog,
}

/// A run into which a fault was injected, once it has ended.
#[derive(Clone, Copy)]
pub struct EndedFaultedRun<'a> {
    pub termination: ProgramTermination,
    pub files: &'a SandboxedRunFiles,
    /// What the run had written before the fault.
    pub at_fault: &'a SandboxedRunFiles,
    pub memory_faults: &'a MemoryFaultSignals,
    /// The fault, if it was a call that failed.
    pub failed_call: Option<FailedCallTraits<'a>>,
    /// Whether the run's threads were put in another order on purpose.
    pub is_reordered: bool,
}

/// The outcome of a faulted run, with its marks and the reasons for it.
pub struct JudgedOutcome {
    pub outcome: InjectionOutcome,
    /// How serious the run is as a finding, or `None` if it is no finding.
    pub severity: Option<FindingSeverity>,
    /// Whether the run put out wrong bytes before it stopped.
    pub leaked: bool,
    /// Whether the run destroyed data that existed before it.
    pub damaged: bool,
    /// The first file that the run destroyed after a failed call, as the user would name it.
    pub lost_file: Option<String>,
    /// A line for each way in which the results differ from the golden ones, the most serious first.
    pub differences: Vec<String>,
    /// The first of the guard's checks that reported an error.
    pub mechanism: Option<String>,
    /// The memory error that the run had, unless that simply killed it with a signal.
    pub memory_error: Option<MemoryErrorReport>,
    /// The size of the errors in the outputs of a run that ended as if all were well, if only their numbers differ.
    pub numeric_error: Option<NumericErrorSize>,
}

/// The ways in which a run's results differ from the golden ones, each as a line.
#[derive(Default)]
struct ResultDifferences {
    wrong_data: Vec<String>,
    harmless: Vec<String>,
    /// The worst condition of a data store that does not hold the expected content.
    worst_store: Option<DataStoreCondition>,
}

impl ResultDifferences {
    fn add(&mut self, is_harmless: bool, line: String) {
        if is_harmless { &mut self.harmless } else { &mut self.wrong_data }.push(line);
    }
}

impl OutcomeJudge {
    /// Creates a judge from the golden run's results and the log of its calls. `timeout` limits each command that
    /// inspects a run's files.
    pub fn new(
        options: &OutputComparisonOptions,
        launcher: &ProgramLauncher,
        JudgedGoldenRun { termination: golden_termination, files: golden, memory_faults, journal }: JudgedGoldenRun,
        check: Option<OutputCheckCommand>,
        timeout: Duration,
    ) -> Result<Self> {
        // With a check command, the comparator only spares that command the runs whose results are the golden ones.
        let mut comparator = OutputComparator::new(options, &launcher.directory)?;
        let outputs = RunStdoutAndFileChanges::collect(golden, &comparator);
        comparator.formats.identify(outputs.state.contents())?;
        let uses_name_service = journal.opened.contains(Path::new("/etc/nsswitch.conf"));
        let roles = ProgramFileRoles::new(
            &launcher.directory,
            &launcher.arguments,
            &outputs.state,
            &journal.modified,
            uses_name_service,
        );
        let stores = match &options.state {
            Some(script) => {
                let state = DataStateCommand::new(script, timeout, launcher, golden, &comparator)?;
                ContentJudgedStores::from_state_command(state, &comparator)?
            }
            None if check.is_some() => ContentJudgedStores::default(),
            None => {
                let written = outputs.state.changes.keys().chain(&journal.modified).map(PathBuf::as_path);
                let data = written.filter(|path| !comparator.ignored.matches(path) && !roles.is_cache(path));
                ContentJudgedStores::discover(launcher, golden, &data.collect(), timeout)?
            }
        };
        Ok(Self {
            golden_reports: guard_reports::read_mechanisms(&golden.stderr)?,
            golden_memory_faults: memory_faults.clone(),
            golden_plain_files: outputs.state.without(|path| stores.covers(path) || roles.is_cache(path)),
            is_stdout_commentary: launcher.program.ends_with("git") && stores.has_changed_repository(),
            golden: outputs,
            golden_termination,
            comparator,
            check,
            stores,
            roles,
            modification_spans: FileModificationOrder::new(&journal.modified, &journal.opened),
            timeout,
        })
    }

    /// Lists what is wrong with the data of a run without a fault, one line each.
    pub fn output_errors(&self, launcher: &ProgramLauncher, actual: &RunStdoutAndFileChanges) -> Result<Vec<String>> {
        let differences = self.compare(launcher, actual, None, false)?;
        Ok(self.apply_check(launcher, actual, differences)?.wrong_data)
    }

    /// Compares a run's stdout, files and data stores with the golden run's.
    fn compare(
        &self,
        launcher: &ProgramLauncher,
        actual: &RunStdoutAndFileChanges,
        failed_call: Option<FailedCallTraits>,
        is_reordered: bool,
    ) -> Result<ResultDifferences> {
        let (golden, comparator) = (&self.golden.state, &self.comparator);
        let rules = HarmlessDifferenceRules {
            golden,
            roles: &self.roles,
            comparator,
            decompressor: SandboxedDecompressor { launcher, timeout: self.timeout },
            failed_call,
            is_reordered,
            is_stdout_commentary: self.is_stdout_commentary,
        };
        let mut differences = ResultDifferences::default();
        if let Some(how) = outputs::content_difference(&actual.state.stdout, &golden.stdout, comparator)? {
            differences.add(rules.allow_stdout(&actual.state.stdout)?, format!("stdout {how}"));
        }
        let mut differing_in_stores = Vec::new();
        for (path, before) in actual.state.paths_changed_by_either(golden) {
            let (left, wanted) = (actual.state.final_entry(path, before), golden.final_entry(path, before));
            let Some(how) = outputs::entry_difference(left, wanted, comparator)? else { continue };
            let line = |how: &str| format!("{} {how}", comparator.ignored.relative(path).display());
            if !self.stores.covers(path) {
                let remark = if has_lost_hard_links(launcher, path, left) { LOST_HARD_LINKS_REMARK } else { "" };
                differences.add(rules.allow_file(path, before, left)?, line(&how) + remark);
                continue;
            }
            differing_in_stores.push(path);
            match (left, wanted) {
                (File { mode, .. }, File { mode: golden, .. })
                    if self.stores.does_mode_matter(path) && harmless::is_wrong_mode(*mode, *golden) =>
                {
                    differences.add(false, line(&outputs::describe_mode(*mode, *golden)));
                }
                (File { .. }, Absent) if *before == Absent && self.roles.is_temporary(path) => {
                    differences.add(true, line(&how));
                }
                _ => {}
            }
        }
        if !self.stores.is_empty() {
            let assessments = self.stores.assess(launcher, &actual.files, &differing_in_stores, comparator)?;
            differences.worst_store = assessments.iter().map(|store| store.condition).max();
            differences.wrong_data.splice(..0, assessments.into_iter().map(|store| store.description));
        }
        Ok(differences)
    }

    /// Lets the check command, if there is one, decide about results that differ from the golden ones in any way.
    fn apply_check(
        &self,
        launcher: &ProgramLauncher,
        actual: &RunStdoutAndFileChanges,
        differences: ResultDifferences,
    ) -> Result<ResultDifferences> {
        let Some(check) = &self.check else { return Ok(differences) };
        let mut lines = [differences.wrong_data, differences.harmless].concat();
        // The files of a server are not compared, so only the check can tell whether they are right.
        if !lines.is_empty() || launcher.server.is_some() {
            match check.run(launcher, &actual.files, &self.golden.files)? {
                Some(message) => lines.insert(0, format!("--check finds the results wrong{message}")),
                None => lines.clear(),
            }
        }
        Ok(ResultDifferences { wrong_data: lines, ..ResultDifferences::default() })
    }

    /// Judges a run into which a fault was injected.
    pub fn judge(&self, launcher: &ProgramLauncher, run: EndedFaultedRun) -> Result<JudgedOutcome> {
        let EndedFaultedRun { termination, files, failed_call, is_reordered, .. } = run;
        let actual = RunStdoutAndFileChanges::collect(files, &self.comparator);
        let reports = guard_reports::read_mechanisms(&files.stderr)?;
        let mechanism = guard_reports::first_not_in_golden(reports, &self.golden_reports);
        let has_child_aborted = run.memory_faults.has_child_aborted && !self.golden_memory_faults.has_child_aborted;
        let mut evidence = InjectionOutcomeEvidence {
            has_guard_report: mechanism.is_some(),
            is_failed_call: failed_call.is_some(),
            is_reordered,
            is_judged_by_check: self.check.is_some(),
            has_uncaught_error: is_reordered
                && failed_call.is_none()
                && (has_child_aborted || messages::has_uncaught_error(&self.new_stderr(files)?)),
            ..InjectionOutcomeEvidence::new(termination, self.golden_termination)
        };
        let mut differences = self.compare(launcher, &actual, failed_call, is_reordered)?;
        let mut numeric_error = None;
        if evidence.claims_success() {
            if !differences.wrong_data.is_empty() || self.comparator.has_tolerance() {
                numeric_error = actual.state.numeric_error(&self.golden_plain_files, &self.comparator)?;
            }
            differences = self.apply_check(launcher, &actual, differences)?;
            if termination != self.golden_termination {
                differences
                    .wrong_data
                    .push(format!("the run ends with {termination}, not {}", self.golden_termination));
            }
            evidence.data = self.condition_after_success(&actual.state, &differences)?;
            evidence.has_warning = evidence.data == RunDataCondition::Wrong && self.has_warning(run, &actual.state)?;
        }
        let mut memory_error = None;
        if failed_call.is_some() || is_reordered {
            let has_gone_wrong = !evidence.claims_success() || !differences.wrong_data.is_empty();
            memory_error = self.find_memory_error(run, &actual.state, has_gone_wrong)?;
            evidence.has_memory_error = memory_error.is_some() || termination.is_memory_fault();
        }
        let outcome = evidence.outcome();
        let mut marks = FailedRunHarmFlags::default();
        if !matches!(outcome, InjectionOutcome::Correct | InjectionOutcome::Silent) {
            marks = self.marks(launcher, &actual, run.at_fault, differences.worst_store)?;
            evidence.data = match differences.worst_store {
                _ if marks.damaged => RunDataCondition::Destroyed,
                Some(DataStoreCondition::Incomplete) => RunDataCondition::Wrong,
                _ => RunDataCondition::Right,
            };
        }
        let mut lost_file = None;
        if marks.damaged && failed_call.is_some() {
            let files = self.plain_files(&actual.state);
            let lost = self.assessor(differences.worst_store).first_lost_file(&files)?;
            lost_file = lost.map(|path| self.comparator.ignored.relative(path).to_string_lossy().into_owned());
        }
        Ok(JudgedOutcome {
            lost_file,
            outcome,
            severity: evidence.severity(outcome),
            leaked: marks.leaked,
            damaged: marks.damaged,
            differences: [differences.wrong_data, differences.harmless].concat(),
            mechanism,
            memory_error,
            numeric_error,
        })
    }

    /// Sums up the results of a run that ended as if all were well.
    fn condition_after_success(
        &self,
        actual: &ProgramOutputPaths,
        differences: &ResultDifferences,
    ) -> Result<RunDataCondition> {
        if differences.wrong_data.is_empty() {
            return Ok(if differences.harmless.is_empty() {
                RunDataCondition::Right
            } else {
                RunDataCondition::Untidy
            });
        }
        let is_destroyed = differences.worst_store == Some(DataStoreCondition::Destroyed)
            || self.assessor(differences.worst_store).has_cut_short(&self.plain_files(actual))?;
        Ok(if is_destroyed { RunDataCondition::Destroyed } else { RunDataCondition::Wrong })
    }

    /// Whether a run has told of trouble. A warning is stderr that the golden run lacks. After a failed call, a message
    /// on stdout or in a log counts too, and so does a stderr that could not be written to.
    fn has_warning(&self, run: EndedFaultedRun, actual: &ProgramOutputPaths) -> Result<bool> {
        if !self.new_stderr(run.files)?.is_empty() {
            return Ok(true);
        }
        let Some(failed_call) = run.failed_call else { return Ok(false) };
        if failed_call.hits_stderr() || messages::has_error_message(&actual.stdout, &self.golden.state.stdout)? {
            return Ok(true);
        }
        for (path, change) in actual.changes.iter().filter(|(path, _)| file_roles::has_log_name(path)) {
            let golden = self.golden.state.final_entry(path, &change.before).content();
            if let Some(log) = change.after.content()
                && messages::has_error_message(log, golden.unwrap_or(Path::new("/dev/null")))?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn new_stderr(&self, files: &SandboxedRunFiles) -> Result<Vec<u8>> {
        messages::read_new_lines(&proc_fd_path(&*files.stderr), &proc_fd_path(&*self.golden.files.stderr))
    }

    /// Looks for a memory error that the run's own ending does not show. A memory fault that the program catches
    /// counts only if the run `has_gone_wrong`, and only if the golden run has none: some runtimes use them on purpose.
    fn find_memory_error(
        &self,
        run: EndedFaultedRun,
        outputs: &ProgramOutputPaths,
        has_gone_wrong: bool,
    ) -> Result<Option<MemoryErrorReport>> {
        let report = self.find_memory_error_report(run, outputs)?;
        if report.is_some() || run.termination.is_memory_fault() {
            return Ok(report);
        }
        let (actual, golden) = (run.memory_faults, &self.golden_memory_faults);
        let cause = match (actual.killed_child, actual.raised) {
            (Some(signal), _) if golden.killed_child.is_none() => format!("{} in a child process", signal_name(signal)),
            (_, Some(signal)) if has_gone_wrong && golden.raised.is_none() => {
                format!("{} that the program caught", signal_name(signal))
            }
            _ => return Ok(None),
        };
        Ok(Some(MemoryErrorReport { cause, text: run.files.stderr_tail()?.unwrap_or_default() }))
    }

    /// Looks for a report of a memory error wherever the run's stderr may lead: to stderr itself, to stdout, to a file,
    /// or nowhere.
    fn find_memory_error_report(
        &self,
        run: EndedFaultedRun,
        outputs: &ProgramOutputPaths,
    ) -> Result<Option<MemoryErrorReport>> {
        let abort_message = run.memory_faults.abort_message.as_ref();
        let new_abort_message = abort_message.filter(|_| self.golden_memory_faults.abort_message.is_none());
        let mut report = MemoryErrorReport::find(&self.new_stderr(run.files)?)
            .or_else(|| MemoryErrorReport::find(new_abort_message?));
        let golden = &self.golden.state;
        let files = outputs.changes.iter().filter_map(|(path, change)| {
            let usual = golden.final_entry(path, &change.before).content().or(change.before.content());
            Some((change.after.content()?, usual.unwrap_or(Path::new("/dev/null"))))
        });
        for (actual, usual) in [(&*outputs.stdout, &*golden.stdout)].into_iter().chain(files) {
            if report.is_none() && messages::is_text(actual) {
                report = MemoryErrorReport::find(&messages::read_new_lines(actual, usual)?);
            }
        }
        Ok(report)
    }

    /// Leaves out of a run's results the files whose bytes do not matter.
    fn plain_files(&self, outputs: &ProgramOutputPaths) -> ProgramOutputPaths {
        outputs.without(|path| self.stores.covers(path) || self.roles.is_cache(path))
    }

    fn assessor(&self, worst_store: Option<DataStoreCondition>) -> OutcomeMarkAssessor<'_> {
        OutcomeMarkAssessor {
            golden: &self.golden_plain_files,
            comparator: &self.comparator,
            modification_spans: &self.modification_spans,
            stores: &self.stores,
            are_stores_complete: self.stores.is_changed_by(&self.golden.state.changes).then_some(worst_store.is_none()),
        }
    }

    /// Finds the harm that a run did before it stopped. Results that the check command accepts have done none.
    fn marks(
        &self,
        launcher: &ProgramLauncher,
        actual: &RunStdoutAndFileChanges,
        at_fault: &SandboxedRunFiles,
        worst_store: Option<DataStoreCondition>,
    ) -> Result<FailedRunHarmFlags> {
        let at_fault = RunStdoutAndFileChanges::collect(at_fault, &self.comparator).state;
        let mut marks = self.assessor(worst_store).marks(&self.plain_files(&actual.state), &at_fault)?;
        marks.damaged |= worst_store == Some(DataStoreCondition::Destroyed);
        let is_excused = marks != FailedRunHarmFlags::default()
            && self.check.is_some()
            && self.output_errors(launcher, actual)?.is_empty();
        Ok(if is_excused { FailedRunHarmFlags::default() } else { marks })
    }
}
