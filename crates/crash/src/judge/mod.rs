//! Decides what is wrong with the files in one crash state.
//!
//! A command of the user's decides alone, if there is one. Otherwise databases and repositories are judged by their content,
//! and all other files by the rule that old data must survive.

mod commands;
mod history;
mod plain_files;
mod stores;
mod versions;

use crate::recorded_run::RecordedRun;
use crate::states::{RecordedRunStates, absolute_path};
use anyhow::Result;
use commands::{CrashCheckCommand, CrashStateCommand};
use disk::{DiskTree, FileKind, TreeEntry};
use models::ProgramCampaignSpec;
use outcome::{ContentJudgedStores, OutputComparator, ProgramFileRoles, RunStdoutAndFileChanges};
use plain_files::PlainFileJudge;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::Duration;
use stores::CrashedStoreJudge;
use tracer::run::ProgramLauncher;

const LATE_OUTPUT_NOTE: &str = "The program prints only after its last change to a file, so the command sees no earlier \
    acknowledgement. If it buffers its output, make it flush, for example with stdbuf -oL.";

/// The ways in which a crash state can be bad, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CrashHarm {
    /// Data is lost or corrupt.
    Lost,
    /// A change is half made. The program may be able to recover from that.
    Partial,
    /// The data is whole, but lacks a change that the program has acknowledged.
    NotDurable,
    /// The data is whole, but under the name of a backup.
    Untidy,
    /// A lock file is left, which may keep the program from starting again.
    StaleLock,
}

impl CrashHarm {
    pub fn is_damage(self) -> bool {
        self <= Self::Partial
    }
}

/// One thing that is wrong in a crash state.
#[derive(Clone)]
pub struct CrashProblem {
    pub harm: CrashHarm,
    /// The file or store that it concerns, as a path in a tree. It is empty if the problem is one of all files together.
    pub subject: PathBuf,
    pub description: String,
}

impl CrashProblem {
    /// Whether a problem in another state is the same one, if perhaps in another form.
    pub fn is_like(&self, other: &Self) -> bool {
        self.subject == other.subject && (self.harm == other.harm || (self.harm.is_damage() && other.harm.is_damage()))
    }
}

/// Returns a number that only equal lists of entries share.
pub fn digest_of<'a>(entries: impl Iterator<Item = &'a TreeEntry>) -> u128 {
    let mut hasher = DefaultHasher::new();
    // A link's target is no part of its content, but belongs to its file.
    entries.for_each(|entry| {
        (&entry.path, entry.digest, entry.mode, (entry.content.size() == 0).then_some(entry.file)).hash(&mut hasher)
    });
    let low = hasher.finish();
    hasher.write_u8(1);
    u128::from(hasher.finish()) << 64 | u128::from(low)
}

enum CrashJudgingMethod {
    BuiltIn { files: Box<PlainFileJudge>, stores: Box<CrashedStoreJudge> },
    Check(CrashCheckCommand),
    State(CrashStateCommand),
}

/// The judge of the crash states of one recorded run.
pub struct CrashStateJudge<'a> {
    launcher: &'a ProgramLauncher,
    comparator: OutputComparator,
    method: CrashJudgingMethod,
    /// Caveats for the user.
    pub notes: Vec<String>,
}

/// Whether the program prints, but only once it has made all its changes and syncs.
fn prints_only_at_the_end(run: &RecordedRun) -> bool {
    let first_print = run.calls.iter().position(|call| call.printed.is_some());
    first_print.is_some_and(|first| (first..run.end()).all(|index| run.subject(index).is_none()))
}

/// Names a path of a tree as the user would.
fn show_path(comparator: &OutputComparator, path: &Path) -> String {
    comparator.ignored.relative(&Path::new("/").join(path)).to_string_lossy().into_owned()
}

impl<'a> CrashStateJudge<'a> {
    /// `timeout` limits each command that inspects a state.
    pub fn new(
        spec: &ProgramCampaignSpec,
        launcher: &'a ProgramLauncher,
        states: &mut RecordedRunStates,
        timeout: Duration,
    ) -> Result<Self> {
        let comparator = OutputComparator::new(&spec.comparison, &launcher.directory)?;
        let mut notes = Vec::new();
        let method = match (&spec.comparison.check, &spec.comparison.state) {
            (Some(script), _) => CrashJudgingMethod::Check(CrashCheckCommand::new(script, timeout, states, launcher)?),
            (None, Some(script)) => {
                let command = CrashStateCommand::new(script, timeout, states, launcher, &comparator)?;
                notes.extend((!command.sees_change).then(|| outcome::BLIND_STATE_NOTE.into()));
                CrashJudgingMethod::State(command)
            }
            (None, None) => {
                let golden = states.sandbox_with(launcher, &states.after, 0)?;
                let outputs = RunStdoutAndFileChanges::collect(&golden, &comparator);
                let roles = ProgramFileRoles::new(&launcher.directory, &launcher.arguments, &outputs.state, &[], false);
                let touched = states.after.entries.iter().filter(|entry| *states.kind(entry) != FileKind::Directory);
                let mut touched: Vec<_> = touched.map(absolute_path).collect();
                touched.extend(outputs.state.changes.into_keys());
                touched.retain(|path| !comparator.ignored.matches(path) && !roles.is_cache(path));
                let touched = touched.iter().map(PathBuf::as_path).collect();
                let known = ContentJudgedStores::discover(launcher, &golden, &touched, timeout)?;
                notes.extend(known.notes.iter().cloned());
                let stores = CrashedStoreJudge::new(states, known, golden, &|path| show_path(&comparator, path));
                let files = PlainFileJudge::new(states, &roles, &comparator, &stores)?;
                CrashJudgingMethod::BuiltIn { files: files.into(), stores: stores.into() }
            }
        };
        if !matches!(method, CrashJudgingMethod::BuiltIn { .. }) && prints_only_at_the_end(states.run) {
            notes.push(LATE_OUTPUT_NOTE.into());
        }
        Ok(Self { launcher, comparator, method, notes })
    }

    /// Whether judging a state runs a command of the user's, which takes long enough to be worth remembering.
    pub fn runs_command(&self) -> bool {
        !matches!(self.method, CrashJudgingMethod::BuiltIn { .. })
    }

    /// Lists what is wrong with the files that a crash at `crash_point` leaves, the worst first.
    pub fn judge(
        &mut self,
        states: &mut RecordedRunStates,
        tree: &DiskTree,
        crash_point: usize,
    ) -> Result<Vec<CrashProblem>> {
        let Self { launcher, comparator, method, .. } = self;
        let (files, stores) = match method {
            CrashJudgingMethod::Check(command) => {
                return Ok(Vec::from_iter(command.judge(states, launcher, tree, crash_point)?));
            }
            CrashJudgingMethod::State(command) => {
                return Ok(Vec::from_iter(command.judge(states, launcher, comparator, tree, crash_point)?));
            }
            CrashJudgingMethod::BuiltIn { files, stores } => (files, stores),
        };
        let name = |path: &Path| show_path(comparator, path);
        let verdict = stores.judge(states, launcher, tree, crash_point, &name)?;
        let mut problems = verdict.problems;
        problems.extend(files.find_losses(states, tree, &verdict.unchanged, &name)?);
        if crash_point == states.run.end()
            && let Some(description) = files.find_missing_results(states, tree, &name)?
        {
            problems.push(CrashProblem { harm: CrashHarm::NotDurable, subject: PathBuf::new(), description });
        }
        let is_stale_lock = |entry: &&TreeEntry| {
            outcome::has_lock_name(&entry.path)
                && states.before.get(&entry.path).or(states.after.get(&entry.path)).is_none()
                && !comparator.ignored.matches(&absolute_path(entry))
        };
        problems.extend(tree.entries.iter().filter(is_stale_lock).map(|lock| CrashProblem {
            harm: CrashHarm::StaleLock,
            subject: lock.path.clone(),
            description: format!("the lock {} is left behind", name(&lock.path)),
        }));
        problems.sort_by_key(|problem| problem.harm);
        Ok(problems)
    }
}
