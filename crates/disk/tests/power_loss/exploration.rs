//! Short traces whose crash states are worked out by hand, and long ones that must be sampled.

use crate::calls::Call::*;
use crate::calls::{Call, Recording};
use crate::support::{describe, snapshot};
use faultload_disk::{
    CrashModel, CrashState, DiskOperation, DiskTrace, EntryName, ExploreOptions, FileId, FileKind, Loss, LostOperation,
    SpoolRange, TraceError,
};
use std::collections::{BTreeMap, BTreeSet};

const REPLACE: [Call; 3] = [Create("c"), Write("c", 0, 100, b'X'), Rename("c", "a")];

fn explore(model: &mut CrashModel) -> Vec<CrashState> {
    model.explore(&ExploreOptions::default()).unwrap().states
}

/// Describes what a path holds in a state, as in `X*100`.
fn content(recording: &Recording, model: &mut CrashModel, state: &CrashState, path: &str) -> String {
    let mut files = snapshot(&recording.trace, &recording.spool, &model.tree(state).unwrap());
    files.retain(|other, _| other == path);
    describe(&files).split_once('=').map_or("missing", |(_, content)| content).into()
}

/// Lists what a path can hold once the calls have been made, each with the file systems on which it can.
fn outcomes(calls: &[Call], path: &str) -> String {
    let recording = Recording::of(&[calls, &[Print]].concat());
    let mut model = recording.model();
    let mut outcomes = BTreeMap::new();
    for state in explore(&mut model).iter().filter(|state| state.prints == 1) {
        let systems = outcomes.entry(content(&recording, &mut model, state, path)).or_insert(state.file_systems);
        *systems = systems.union(state.file_systems);
    }
    outcomes.iter().map(|(content, systems)| format!("[{content}] {systems}")).collect::<Vec<_>>().join("; ")
}

#[test]
fn a_replacement_needs_a_sync_to_be_whole_and_one_of_its_directory_to_be_durable() {
    let (new, old) = ("[X*100] ext4, xfs, btrfs, posix", "[a*600] ext4, xfs, btrfs, posix");
    assert_eq!(
        outcomes(&REPLACE, "a"),
        format!("[] xfs, btrfs, posix; [0*100] ext4, posix; [?*100] posix; {new}; {old}")
    );
    let [create, write, rename] = REPLACE;
    assert_eq!(outcomes(&[create, write, Sync("c"), rename], "a"), format!("{new}; {old}"));
    assert_eq!(outcomes(&[create, write, Sync("c"), rename, Sync("")], "a"), new);
}

#[test]
fn only_posix_loses_the_name_of_a_synced_file() {
    let calls = [Create("c"), Write("c", 0, 100, b'X'), Sync("c")];
    assert_eq!(outcomes(&calls, "c"), "[X*100] ext4, xfs, btrfs, posix; [missing] posix");
}

#[test]
fn an_overwrite_tears_at_sectors_except_on_btrfs() {
    assert_eq!(
        outcomes(&[Write("a", 0, 600, b'X')], "a"),
        "[X*512+a*88] ext4, xfs, posix; [X*600] ext4, xfs, btrfs, posix; \
         [a*512+X*88] ext4, xfs, posix; [a*600] ext4, xfs, btrfs, posix"
    );
}

#[test]
fn a_state_is_explained_by_its_simplest_cause_and_can_be_rebuilt_from_json() {
    let recording = Recording::of(&[&REPLACE[..], &[MakeDirectory("e"), Write("d/b", 0, 600, b'Y')]].concat());
    let trace: DiskTrace = serde_json::from_value(serde_json::to_value(&recording.trace).unwrap()).unwrap();
    let mut model = CrashModel::new(&trace, &recording.spool);
    let states: Vec<CrashState> =
        serde_json::from_value(serde_json::to_value(explore(&mut recording.model())).unwrap()).unwrap();
    let mut first_with = |path, wanted: &str| {
        let state = states.iter().find(|state| content(&recording, &mut model, state, path) == wanted).unwrap();
        (state.crash_point, model.losses(state))
    };
    let cause = |index, loss| vec![LostOperation { index, loss, is_cause: true }];
    assert_eq!(first_with("a", ""), (3, cause(1, Loss::Whole)));
    assert_eq!(first_with("a", "0*100"), (3, cause(1, Loss::Data)));
    assert_eq!(first_with("d/b", "b*512+Y*88"), (5, cause(4, Loss::Torn)));

    let has_both = |state: &&CrashState| model.losses(state) == [cause(1, Loss::Data), cause(4, Loss::Torn)].concat();
    let both = states.iter().find(has_both).unwrap();
    let (earlier, mended) = (model.cut_earlier(both, 3), model.without_causes(both, 1..=1));
    assert_eq!([model.losses(&earlier), model.losses(&mended)], [cause(1, Loss::Data), cause(4, Loss::Torn)]);
}

#[test]
fn a_kill_leaves_each_distinct_prefix() {
    let recording =
        Recording::of(&[Write("a", 0, 600, b'a'), Truncate("a", 0), Sync("a"), Write("a", 0, 9, b'X'), Print]);
    let mut model = recording.model();
    let exploration = model.explore_kills(100, 0).unwrap();
    let states =
        exploration.states.iter().map(|state| (state.crash_point, content(&recording, &mut model, state, "a")));
    assert_eq!(
        Vec::from_iter(states),
        [(0, "a*600"), (2, ""), (4, "X*9"), (5, "X*9")].map(|(point, text)| (point, text.into()))
    );
    assert!(exploration.coverage.is_exhaustive);
}

#[test]
fn digests_depend_only_on_the_bytes() {
    let recording = Recording::of(&[
        Create("c"),
        Write("c", 0, 70_001, b'X'),
        Write("c", 70_001, 20, 0),
        Truncate("a", 0),
        Write("a", 33_333, 36_668, b'X'),
        Write("a", 0, 33_333, b'X'),
        Truncate("a", 70_021),
        Write("a", 65_536, 1, b'Y'),
    ]);
    let mut model = recording.model();
    let [shorter, equal, changed] = [2, 7, 8].map(|point| model.tree_after(point).unwrap());
    let [a, c] = ["a", "c"].map(|path| equal.get(path.as_ref()).unwrap());
    assert_eq!(a.digest, c.digest);
    assert_ne!(changed.get("a".as_ref()).unwrap().digest, c.digest);
    assert_eq!(model.prefix_digest(&a.content, 70_001).unwrap(), shorter.get("c".as_ref()).unwrap().digest);
}

#[test]
fn a_long_trace_is_sampled_repeatably_and_its_one_rename_is_still_tried() {
    let appends = |from: u64, to| (from..to).map(|index| Write("d/b", 600 + 10 * index, 10, b'A' + (index % 26) as u8));
    let calls: Vec<_> = appends(0, 500).chain(REPLACE).chain(appends(500, 1000)).collect();
    let recording = Recording::of(&calls);
    let options = ExploreOptions { max_states: 100, ..ExploreOptions::default() };
    let mut model = recording.model();
    let exploration = model.explore(&options).unwrap();
    let coverage = exploration.coverage;
    assert_eq!((exploration.states.len(), coverage.crash_points, coverage.is_exhaustive), (100, 1004, false));
    assert!(coverage.fraction() > 0.0 && coverage.fraction() < 0.01, "{coverage:?}");
    assert_eq!(model.explore(&options).unwrap().states, exploration.states);
    assert_ne!(model.explore(&ExploreOptions { seed: 1, ..options }).unwrap().states, exploration.states);

    // Going back gives the same files as going forward.
    let forward: Vec<_> =
        exploration.states.iter().map(|state| model.tree(state).unwrap().entries.pop().unwrap().digest).collect();
    let backward =
        exploration.states.iter().rev().map(|state| model.tree(state).unwrap().entries.pop().unwrap().digest);
    assert!(backward.eq(forward.into_iter().rev()));
    let contents: BTreeSet<_> =
        exploration.states.iter().map(|state| content(&recording, &mut model, state, "a")).collect();
    assert!(contents.contains(""), "{contents:?}");
}

#[test]
fn an_operation_that_does_not_fit_is_refused() {
    let mut trace = DiskTrace::new();
    let file = trace.new_file(FileKind::Regular, 0o644);
    let [entry, below_file] = [FileId::ROOT, file].map(|directory| EntryName { directory, name: "f".into() });
    let write = |file, offset| DiskOperation::Write { file, offset, data: SpoolRange { offset: 0, length: 1 } };
    assert_eq!(trace.push(DiskOperation::Remove { entry: entry.clone() }), Err(TraceError::MissingEntry(entry)));
    assert_eq!(trace.push(DiskOperation::Link { file, entry: below_file }), Err(TraceError::NotADirectory(file)));
    assert_eq!(trace.push(write(FileId::ROOT, 0)), Err(TraceError::NotARegularFile(FileId::ROOT)));
    assert_eq!(trace.push(write(FileId(9), 0)), Err(TraceError::UnknownFile(FileId(9))));
    assert_eq!(trace.push(write(file, u64::MAX)), Err(TraceError::TooLarge(file)));
    assert!(trace.operations().is_empty());
}
