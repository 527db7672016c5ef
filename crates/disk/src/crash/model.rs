//! The model of one recorded run, which turns the name of a state into its files and its lost operations.

use super::content::FileContent;
use super::digest::ContentDigest;
use super::order::PersistenceOrder;
use super::pending::{MissingSteps, PendingSteps};
use super::state::{CrashState, LostOperation, Omission, loss_of};
use super::steps::StepList;
use super::tree::{DiskTree, StepsOnDisk, TreeBuilder};
use crate::rules::FileSystem;
use crate::spool::Spool;
use crate::trace::{DiskOperation, DiskTrace};
use std::io;
use std::ops::RangeInclusive;

/// The most pieces in which a write reaches the disk, unless the caller asks for more.
const DEFAULT_MAX_PIECES: usize = 3;

/// The crash states of one trace. Its methods are fastest when they are given states in the order of their crash
/// points.
pub struct CrashModel<'a> {
    pub(super) trace: &'a DiskTrace,
    pub(super) steps: StepList<'a>,
    pub(super) builder: TreeBuilder<'a>,
    /// The pending steps of each file system that has been asked about.
    pending: [Option<PendingSteps>; FileSystem::ALL.len()],
    /// The indices of the prints.
    prints: Vec<usize>,
}

impl<'a> CrashModel<'a> {
    /// Makes a model in which a write can tear into three pieces.
    pub fn new(trace: &'a DiskTrace, spool: &'a dyn Spool) -> Self {
        Self::with_max_pieces(trace, spool, DEFAULT_MAX_PIECES)
    }

    /// Makes a model in which a write can tear at each sector, if that gives no more than `max_pieces`.
    pub fn with_max_pieces(trace: &'a DiskTrace, spool: &'a dyn Spool, max_pieces: usize) -> Self {
        let steps = StepList::new(trace, max_pieces.max(1));
        let weakest = PersistenceOrder::new(trace, &steps, FileSystem::Posix);
        let builder = TreeBuilder::new(trace, spool, &steps, &weakest);
        let mut pending = FileSystem::ALL.map(|_| None);
        pending[FileSystem::Posix as usize] = Some(PendingSteps::new(weakest, &steps));
        let operations = trace.operations();
        let prints = (0..operations.len()).filter(|&index| operations[index] == DiskOperation::Print).collect();
        Self { trace, steps, builder, pending, prints }
    }

    /// Returns the files of a state.
    pub fn tree(&mut self, state: &CrashState) -> io::Result<DiskTree> {
        let missing = self.missing(state).steps;
        let on_disk =
            StepsOnDisk { crash_point: state.crash_point, missing: &missing, shows_garbage: state.shows_garbage };
        self.builder.tree(&self.steps, on_disk)
    }

    /// Returns the files as they were after so many operations, with nothing lost.
    pub fn tree_after(&mut self, operations: usize) -> io::Result<DiskTree> {
        self.builder.tree(&self.steps, StepsOnDisk { crash_point: operations, missing: &[], shows_garbage: false })
    }

    /// Returns the operations before a state's crash point that are not wholly on the disk, in order.
    pub fn losses(&mut self, state: &CrashState) -> Vec<LostOperation> {
        let MissingSteps { steps, causes } = self.missing(state);
        let mut operations: Vec<_> = steps.iter().map(|&step| self.steps.operation_of(step)).collect();
        operations.dedup();
        let describe = |index| {
            let loss = loss_of(&self.steps, index, |step| steps.binary_search(&step).is_ok())?;
            let is_cause = self.steps.of_operation(index).any(|step| causes.binary_search(&step).is_ok());
            Some(LostOperation { index, loss, is_cause })
        };
        operations.into_iter().filter_map(describe).collect()
    }

    /// Returns the state that has the same losses, at an earlier crash point. Its `file_systems` are not worked out again.
    pub fn cut_earlier(&mut self, state: &CrashState, crash_point: usize) -> CrashState {
        self.with_causes(state, crash_point, |operation| operation < crash_point)
    }

    /// Returns the state in which the operations at `indices`, and what was lost only because of them, reached the disk
    /// after all. Its `file_systems` are not worked out again.
    pub fn without_causes(&mut self, state: &CrashState, indices: RangeInclusive<usize>) -> CrashState {
        self.with_causes(state, state.crash_point, |operation| !indices.contains(&operation))
    }

    /// Returns a state that has only those causes of another whose operations are kept.
    fn with_causes(&mut self, state: &CrashState, crash_point: usize, is_kept: impl Fn(usize) -> bool) -> CrashState {
        let causes = self.missing(state).causes.into_iter().filter(|&step| is_kept(self.steps.operation_of(step)));
        let &CrashState { file_systems, rules_of, shows_garbage, .. } = state;
        CrashState { file_systems, shows_garbage, ..self.state(rules_of, crash_point, Omission::of_steps(causes)) }
    }

    /// Returns the digest that a file with only the first `length` bytes of this content would have.
    pub fn prefix_digest(&mut self, content: &FileContent, length: u64) -> io::Result<ContentDigest> {
        self.builder.hasher.digest(content, length)
    }

    /// Searches every state that a file system can have at a crash point, and returns the first whose files are wanted.
    /// Lost bytes read as zeros. The time is exponential in the number of unsynced steps.
    pub fn find_state(
        &mut self,
        file_system: FileSystem,
        crash_point: usize,
        mut is_wanted: impl FnMut(&DiskTree) -> bool,
    ) -> io::Result<Option<CrashState>> {
        let mut next = Some(Omission::NOTHING);
        while let Some(omission) = next {
            let state = self.state(file_system, crash_point, omission);
            if is_wanted(&self.tree(&state)?) {
                return Ok(Some(state));
            }
            let missing = self.missing(&state);
            next = self.pending_at(file_system, crash_point).0.next_combination(&missing);
        }
        Ok(None)
    }

    pub(super) fn state(&self, file_system: FileSystem, crash_point: usize, omission: Omission) -> CrashState {
        CrashState {
            crash_point,
            prints: self.prints.partition_point(|&print| print < crash_point),
            file_systems: [file_system].into_iter().collect(),
            omission,
            rules_of: file_system,
            shows_garbage: false,
        }
    }

    pub(super) fn missing(&mut self, state: &CrashState) -> MissingSteps {
        if state.is_prefix() {
            return MissingSteps::default();
        }
        let (pending, steps) = self.pending_at(state.rules_of, state.crash_point);
        pending.missing(steps, &state.omission)
    }

    /// Returns a file system's pending steps at a crash point, and the list that their methods need.
    pub(super) fn pending_at(
        &mut self,
        file_system: FileSystem,
        crash_point: usize,
    ) -> (&mut PendingSteps, &StepList<'a>) {
        let Self { trace, steps, .. } = self;
        let pending = self.pending[file_system as usize]
            .get_or_insert_with(|| PendingSteps::new(PersistenceOrder::new(trace, steps, file_system), steps));
        pending.move_to(steps, crash_point);
        (pending, steps)
    }
}
