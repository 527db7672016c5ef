//! Judges the files of no known format. Data that was there before the run must survive, as it was or in a whole
//! replacement.

use super::stores::CrashedStoreJudge;
use super::versions::{FileLifeHistory, FileVersion, WholeFileVersions, is_empty_file};
use super::{CrashHarm, CrashProblem};
use crate::states::{RecordedRunStates, absolute_path, tree_path};
use anyhow::Result;
use disk::{DiskTree, FileId, FileKind, TreeEntry};
use outcome::{OutputComparator, ProgramFileRoles};
use rustc_hash::{FxHashMap, FxHashSet};
use sandbox::ComparableFileState;
use std::path::{Path, PathBuf};

/// A file that takes the place of one that the run removes.
struct ReplacementFile {
    file: FileId,
    /// The point from which it has all that the run writes to it before the removal.
    complete_from: usize,
    /// Whether another replacement is named after the removed file and this one is not, so that it may hold no data.
    is_doubtful: bool,
}

/// What a path is to the judge.
#[derive(Clone, Copy, PartialEq)]
enum JudgedPathRole {
    Data,
    /// A part of a database or a repository, which is judged by its content.
    InStore,
    /// A cache, or a file that `--ignore` names.
    Ignored,
}

/// The rules for the files of one recorded run.
pub struct PlainFileJudge {
    versions: WholeFileVersions,
    /// The files with data from before the run, and the entries that the run leaves as its results.
    old_data: Vec<TreeEntry>,
    results: Vec<TreeEntry>,
    /// The entries that the run removes for good, and that nothing replaces.
    deletions: Vec<TreeEntry>,
    old_files: FxHashSet<FileId>,
    /// The path of each file that the run leaves, and its role there.
    final_paths: FxHashMap<FileId, (PathBuf, JudgedPathRole)>,
    replacements: FxHashMap<FileId, Vec<ReplacementFile>>,
    /// The git object in which the run stores an old file's content, by that file's path.
    git_objects: FxHashMap<PathBuf, TreeEntry>,
}

/// One crash state, with its entries by file.
struct IndexedTree<'a> {
    tree: &'a DiskTree,
    by_file: FxHashMap<FileId, &'a TreeEntry>,
    /// The stores that still have the content from before the run.
    unchanged_stores: &'a [PathBuf],
}

fn is_log(path: &Path) -> bool {
    outcome::has_log_name(Path::new(&path.to_string_lossy().to_lowercase()))
}

/// Whether one file's name is the other's with a suffix, as `f.gz` is for `f`.
fn have_related_names(one: &Path, other: &Path) -> bool {
    one.file_stem() == other.file_name() || other.file_stem() == one.file_name()
}

/// Whether an entry holds a version, or that version with more bytes after it.
fn holds_version(
    states: &mut RecordedRunStates,
    entry: &TreeEntry,
    version: &TreeEntry,
    may_grow: bool,
) -> Result<bool> {
    let length = version.content.size();
    Ok(states.hold_same_data(entry, version)
        || (may_grow
            && (1..entry.content.size()).contains(&length)
            && states.model.prefix_digest(&entry.content, length)? == version.digest))
}

fn holds_any(states: &mut RecordedRunStates, entry: &TreeEntry, versions: &[FileVersion]) -> Result<bool> {
    if versions.iter().any(|version| states.hold_same_data(entry, &version.entry)) {
        return Ok(true);
    }
    for version in versions.iter().filter(|version| version.may_grow) {
        if holds_version(states, entry, &version.entry, true)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Says how an entry falls short of the content that it should have.
fn describe_difference(
    states: &mut RecordedRunStates,
    entry: Option<&TreeEntry>,
    wanted: &TreeEntry,
) -> Result<String> {
    let Some(entry) = entry else { return Ok("is missing".into()) };
    let (size, wanted_size) = (entry.content.size(), wanted.content.size());
    Ok(if states.kind(entry) != states.kind(wanted) {
        "is another file".into()
    } else if entry.digest == wanted.digest {
        format!("has mode {:o}, not {:o}", entry.mode, wanted.mode)
    } else if states.before.get(&entry.path).is_some_and(|old| old.digest == entry.digest) {
        "still has its old content".into()
    } else if size == 0 {
        "is empty".into()
    } else if size < wanted_size && states.model.prefix_digest(&wanted.content, size)? == entry.digest {
        format!("ends after {size} of {wanted_size} bytes")
    } else if entry.content.extents().any(|extent| extent.source == disk::ExtentSource::Garbage) {
        "holds garbage".into()
    } else if entry.content.extents().next().is_none() {
        "holds only zeros".into()
    } else {
        "has parts that were never written".into()
    })
}

/// Finds the replacements of each file that the run removes or empties. `final_paths` has the files that it leaves.
fn find_replacements(
    states: &RecordedRunStates,
    versions: &WholeFileVersions,
    final_paths: &FxHashMap<FileId, (PathBuf, JudgedPathRole)>,
) -> FxHashMap<FileId, Vec<ReplacementFile>> {
    let old_paths: FxHashMap<_, _> = states.before.entries.iter().map(|old| (old.file, &old.path)).collect();
    let mut replacements = FxHashMap::default();
    for &removed in versions.files.keys().filter(|file| !final_paths.contains_key(file)) {
        let is_named_after_it = |file| {
            let paths = old_paths.get(&removed).zip(final_paths.get(&file));
            paths.is_some_and(|(old_path, (new_path, _))| have_related_names(old_path, new_path))
        };
        let holds_data = |file| {
            final_paths.get(&file).is_none_or(|(path, role)| {
                *role != JudgedPathRole::Ignored && (!is_log(path) || is_named_after_it(file))
            })
        };
        let found = versions.replacements(states.run, removed, holds_data, |file| final_paths.contains_key(&file));
        let has_named_one = found.iter().any(|&(file, _)| is_named_after_it(file));
        let describe = |(file, complete_from)| ReplacementFile {
            file,
            complete_from,
            is_doubtful: has_named_one && !is_named_after_it(file),
        };
        let mut found: Vec<_> = found.into_iter().map(describe).collect();
        found.sort_by_key(|replacement| replacement.is_doubtful);
        replacements.extend((!found.is_empty()).then_some((removed, found)));
    }
    replacements
}

impl PlainFileJudge {
    pub fn new(
        states: &mut RecordedRunStates,
        roles: &ProgramFileRoles,
        comparator: &OutputComparator,
        stores: &CrashedStoreJudge,
    ) -> Result<Self> {
        let versions = WholeFileVersions::find(states)?;
        let role_of = |entry: &TreeEntry| match absolute_path(entry) {
            path if comparator.ignored.matches(&path) || roles.is_cache(&path) => JudgedPathRole::Ignored,
            path if stores.known.covers(&path) => JudgedPathRole::InStore,
            _ => JudgedPathRole::Data,
        };
        let is_data = |entry: &&TreeEntry| role_of(entry) == JudgedPathRole::Data;
        let is_as_before = |entry: &TreeEntry| {
            states
                .before
                .get(&entry.path)
                .is_some_and(|old| states.hold_same_data(old, entry) && old.mode == entry.mode)
        };
        let has_something_to_lose = |entry: &&TreeEntry| match states.kind(entry) {
            FileKind::Directory => false,
            FileKind::Symlink(_) => true,
            FileKind::Regular => {
                let path = absolute_path(entry);
                let real = ComparableFileState::File { mode: entry.mode, content: path.clone() };
                entry.content.size() > 0
                    && !outcome::has_pid_name(&path)
                    && !stores.known.can_restore(&path, &real, false)
            }
        };
        let kept = states.after.entries.iter().filter(|entry| !is_empty_file(states, entry));
        let final_paths: FxHashMap<_, _> =
            kept.map(|entry| (entry.file, (entry.path.clone(), role_of(entry)))).collect();
        let replacements = find_replacements(states, &versions, &final_paths);
        // A file that the run overwrites unread and then renames is what an earlier run has left of a temporary one.
        let is_leftover = |entry: &TreeEntry| {
            let is_discarded = |history: &FileLifeHistory| {
                history.is_emptied_unread() || (outcome::has_temporary_name(&entry.path) && !history.changes.is_empty())
            };
            states.after.get(&entry.path).is_none() && versions.files.get(&entry.file).is_some_and(is_discarded)
        };
        let before = states.before.entries.iter();
        let old_data: Vec<_> = before
            .clone()
            .filter(is_data)
            .filter(has_something_to_lose)
            .filter(|old| !is_leftover(old))
            .cloned()
            .collect();
        let git_object = |old: &TreeEntry| {
            let object = stores.known.loose_object_path(&absolute_path(old))?;
            Some((old.path.clone(), states.after.get(tree_path(&object))?.clone()))
        };
        let is_deleted = |entry: &&TreeEntry| {
            states.after.get(&entry.path).is_none()
                && !final_paths.contains_key(&entry.file)
                && !replacements.contains_key(&entry.file)
                && !outcome::has_temporary_name(&entry.path)
        };
        Ok(Self {
            git_objects: old_data.iter().filter_map(git_object).collect(),
            old_data,
            results: states
                .after
                .entries
                .iter()
                .filter(is_data)
                .filter(|entry| !is_as_before(entry))
                .cloned()
                .collect(),
            deletions: before.clone().filter(is_data).filter(is_deleted).cloned().collect(),
            old_files: before.map(|entry| entry.file).collect(),
            versions,
            final_paths,
            replacements,
        })
    }

    /// Finds the data that a state has lost. `name` shows a path to the user.
    pub fn find_losses(
        &self,
        states: &mut RecordedRunStates,
        tree: &DiskTree,
        unchanged_stores: &[PathBuf],
        name: &dyn Fn(&Path) -> String,
    ) -> Result<Vec<CrashProblem>> {
        let by_file = tree.entries.iter().map(|entry| (entry.file, entry)).collect();
        let state = IndexedTree { tree, by_file, unchanged_stores };
        let mut problems = Vec::new();
        for old in &self.old_data {
            if let Some((harm, how)) = self.judge_old_file(states, &state, old, name)? {
                let description = format!("{} {how}", name(&old.path));
                problems.push(CrashProblem { harm, subject: old.path.clone(), description });
            }
        }
        Ok(problems)
    }

    fn judge_old_file(
        &self,
        states: &mut RecordedRunStates,
        state: &IndexedTree,
        old: &TreeEntry,
        name: &dyn Fn(&Path) -> String,
    ) -> Result<Option<(CrashHarm, String)>> {
        let entry = state.tree.get(&old.path);
        let versions = self.versions.at_old_paths.get(&old.path).map_or(&[][..], Vec::as_slice);
        if let Some(entry) = entry
            && (holds_version(states, entry, old, true)? || holds_any(states, entry, versions)?)
        {
            return Ok(None);
        }
        let is_stored =
            |object: &TreeEntry| state.tree.get(&object.path).is_some_and(|it| states.hold_same_data(it, object));
        if self.git_objects.get(&old.path).is_some_and(is_stored) {
            return Ok(None);
        }
        let has_data = |new: &&TreeEntry| *states.kind(new) != FileKind::Directory && !is_empty_file(states, new);
        let Some(wanted) = states.after.get(&old.path).filter(has_data).cloned() else {
            let Some((harm, lack)) =
                self.find_loss_in_successors(states, state, old, name, &mut FxHashSet::default())?
            else {
                return Ok(None);
            };
            let own_state = if entry.is_some() { "has lost its content" } else { "is gone" };
            return Ok(Some((harm, format!("{own_state}, and {lack}"))));
        };
        let how = describe_difference(states, entry, &wanted)?;
        if let Some(copy) = self.find_elsewhere(states, state, old)? {
            return Ok(Some((
                CrashHarm::Untidy,
                format!("{how}, and its old content is only in {}", name(&copy.path)),
            )));
        }
        // An overwrite in place may be one that the file's format can recover from.
        let is_overwritten = |entry: &TreeEntry| {
            let was_whole =
                entry.file == old.file || versions.iter().any(|version| self.is_changed_after(entry, version));
            was_whole && self.versions.files.get(&entry.file).is_some_and(|history| history.emptyings.is_empty())
        };
        if entry.is_some_and(is_overwritten) {
            return Ok(Some((
                CrashHarm::Partial,
                "is partly overwritten: it has neither its old content nor its new".into(),
            )));
        }
        for version in versions.iter().filter(|version| version.entry.content.size() > 0) {
            let moved = state.by_file.get(&version.entry.file).filter(|moved| moved.path != old.path);
            if let Some(moved) = moved.filter(|moved| states.hold_same_data(moved, &version.entry)) {
                return Ok(Some((
                    CrashHarm::Partial,
                    format!("{how}, and its new content is only in {}", name(&moved.path)),
                )));
            }
        }
        Ok(Some((CrashHarm::Lost, format!("{how}, and its old content is gone"))))
    }

    /// Whether an entry has the file of a version that is overwritten later, and is no shorter than that version.
    fn is_changed_after(&self, entry: &TreeEntry, version: &FileVersion) -> bool {
        version.may_grow && entry.file == version.entry.file && entry.content.size() >= version.entry.content.size()
    }

    /// Finds the content of `wanted` in the same file under any name, or in a file that the run has made.
    fn find_elsewhere<'a>(
        &self,
        states: &mut RecordedRunStates,
        state: &IndexedTree<'a>,
        wanted: &TreeEntry,
    ) -> Result<Option<&'a TreeEntry>> {
        if let Some(&moved) = state.by_file.get(&wanted.file)
            && holds_version(states, moved, wanted, true)?
        {
            return Ok(Some(moved));
        }
        let is_copy =
            |entry: &&TreeEntry| !self.old_files.contains(&entry.file) && states.hold_same_data(entry, wanted);
        Ok(state.tree.entries.iter().find(is_copy))
    }

    /// Says what a state lacks of the files to which the run hands on the data of `old`, whose path it leaves without data.
    fn find_loss_in_successors(
        &self,
        states: &mut RecordedRunStates,
        state: &IndexedTree,
        old: &TreeEntry,
        name: &dyn Fn(&Path) -> String,
        visited: &mut FxHashSet<FileId>,
    ) -> Result<Option<(CrashHarm, String)>> {
        if self.find_elsewhere(states, state, old)?.is_some() {
            return Ok(None);
        }
        self.find_loss_in(
            states,
            state,
            &ReplacementFile { file: old.file, complete_from: 0, is_doubtful: false },
            name,
            visited,
        )
    }

    /// Says what a state lacks of a file that is to hold data, and of the files that replace that one in turn.
    fn find_loss_in(
        &self,
        states: &mut RecordedRunStates,
        state: &IndexedTree,
        &ReplacementFile { file, complete_from, is_doubtful }: &ReplacementFile,
        name: &dyn Fn(&Path) -> String,
        visited: &mut FxHashSet<FileId>,
    ) -> Result<Option<(CrashHarm, String)>> {
        let versions = self.versions.files.get(&file).map_or(&[][..], |history| &history.versions);
        let versions = &versions[versions.partition_point(|version| version.point < complete_from)..];
        let entry = state.by_file.get(&file).copied();
        if !visited.insert(file) || entry.map(|entry| holds_any(states, entry, versions)).transpose()? == Some(true) {
            return Ok(None);
        }
        let harm = if is_doubtful { CrashHarm::Partial } else { CrashHarm::Lost };
        match (self.final_paths.get(&file), versions.last()) {
            (Some((path, JudgedPathRole::InStore)), _) => {
                let store = state.unchanged_stores.iter().find(|store| {
                    path.as_os_str().as_encoded_bytes().starts_with(store.as_os_str().as_encoded_bytes())
                });
                Ok(store.map(|store| (harm, format!("{} still has its old content", name(store)))))
            }
            (Some((path, _)), Some(last)) => {
                Ok(Some((harm, format!("{} {}", name(path), describe_difference(states, entry, &last.entry)?))))
            }
            _ => {
                for replacement in self.replacements.get(&file).into_iter().flatten() {
                    if let Some(lack) = self.find_loss_in(states, state, replacement, name, visited)? {
                        return Ok(Some(lack));
                    }
                }
                Ok(None)
            }
        }
    }

    /// Describes the results of the run that a state lacks, if there are any.
    pub fn find_missing_results(
        &self,
        states: &mut RecordedRunStates,
        tree: &DiskTree,
        name: &dyn Fn(&Path) -> String,
    ) -> Result<Option<String>> {
        let is_missing = |result: &&TreeEntry| {
            tree.get(&result.path)
                .is_none_or(|entry| !states.hold_same_data(entry, result) || entry.mode != result.mode)
        };
        let missing: Vec<_> = self.results.iter().filter(is_missing).collect();
        let undeleted: Vec<_> = self.deletions.iter().filter(|deleted| tree.get(&deleted.path).is_some()).collect();
        let first = match (missing.first(), undeleted.first()) {
            (Some(result), _) => {
                format!("{} {}", name(&result.path), describe_difference(states, tree.get(&result.path), result)?)
            }
            (None, Some(deleted)) => format!("{} is there again", name(&deleted.path)),
            (None, None) => return Ok(None),
        };
        Ok(Some(match missing.len() + undeleted.len() - 1 {
            0 => first,
            others => format!(
                "{first}, and the changes to {} are incomplete",
                humanize::pluralize(others as f64, "other file")
            ),
        }))
    }
}
