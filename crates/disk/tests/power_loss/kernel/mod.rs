//! Checks the model against the real ext4, xfs and btrfs of Debian's kernel under QEMU, if `EFFORT` is more than 1.
//! docs/disk-model.md describes the method.

mod programs;
mod recording;

use crate::support::{Snapshot, describe, effort, snapshot};
use faultload_disk::{CrashModel, ExploreOptions, FileSystem};
use programs::Program;
use recording::RecordedRun;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

const FILE_SYSTEMS: [FileSystem; 3] = [FileSystem::Ext4, FileSystem::Xfs, FileSystem::Btrfs];
/// Enough pieces for every write of the programs to tear at each sector.
const MAX_PIECES: usize = 64;
/// The findings of the model that the kernel did not produce. docs/disk-model.md explains them.
const UNPRODUCED_FINDINGS: &[(FileSystem, &str)] = &[
    (FileSystem::Btrfs, "long-file: Torn loss of operation 1 after 1"),
    (FileSystem::Btrfs, "long-file: Torn loss of operation 1 after 2"),
    (FileSystem::Btrfs, "ordered-writes: Torn loss of operation 0 after 0"),
    (FileSystem::Btrfs, "sync-after-rename: Whole loss of operation 0 after 4"),
];

/// The recordings of one kernel. They do not depend on the model, so they are kept for the next run of the test.
struct Recordings {
    guest: PathBuf,
    directory: PathBuf,
}

impl Recordings {
    fn new() -> Self {
        let temporary = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let guest = std::env::var_os("GUEST").map_or(temporary.with_file_name("guest"), PathBuf::from);
        let files = fs::read_dir(guest.join("boot")).expect("there is no kernel in target/guest; run scripts/test");
        let kernel = files.map(|file| file.unwrap().file_name()).max().unwrap();
        Self { guest, directory: temporary.join("power-loss").join(kernel) }
    }

    fn plan(program: &Program) -> String {
        format!("{}\n{}\n{}\n", program.setup, program.command, program.schedules)
    }

    fn name(file_system: FileSystem, program: &Program) -> String {
        let inputs = (Self::plan(program), include_str!("recorder.c"), include_str!("calls.c"));
        format!("{file_system}-{}-{:x}", program.name, BuildHasherDefault::<DefaultHasher>::default().hash_one(inputs))
    }

    fn read(&self, file_system: FileSystem, program: &Program) -> Option<Vec<u8>> {
        fs::read(self.directory.join(Self::name(file_system, program))).ok().filter(|bytes| bytes.ends_with(b"done\n"))
    }

    /// Makes the recordings that are missing, all in one boot.
    fn complete(&self, programs: &[Program]) {
        let root = self.directory.join("root");
        fs::create_dir_all(&root).unwrap();
        let mut is_complete = true;
        for file_system in FILE_SYSTEMS {
            let missing = programs.iter().filter(|program| self.read(file_system, program).is_none());
            let plan: String = missing
                .map(|program| format!("{}\n{}", Self::name(file_system, program), Self::plan(program)))
                .collect();
            is_complete &= plan.is_empty();
            fs::write(root.join(format!("plan.{file_system}")), plan).unwrap();
        }
        if !is_complete {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/power_loss/kernel/boot.sh");
            let status = Command::new(script).arg(&self.guest).current_dir(&self.directory).status().unwrap();
            assert!(status.success(), "the guest failed");
        }
    }
}

/// What the comparison of some programs on one file system came to.
#[derive(Default)]
struct Comparison {
    mounts: usize,
    /// The states that the kernel produced and the model does not allow.
    forbidden: Vec<String>,
    /// The distinct states that the model lists for the small programs, each with whether the kernel produced it.
    states: BTreeMap<String, bool>,
    /// The model's findings on the small programs, each with whether the kernel produced one of its states.
    findings: BTreeMap<String, bool>,
    /// The real programs that the kernel damaged.
    damaged: Vec<&'static str>,
    /// The real programs that only the kernel or only the model damaged.
    disputed: Vec<&'static str>,
}

impl Comparison {
    /// Looks for each state of a run among those that the model allows at that moment.
    fn check_allowed(&mut self, file_system: FileSystem, program: &Program, run: &RecordedRun) {
        let mut model = CrashModel::with_max_pieces(&run.trace, &run.spool, MAX_PIECES);
        let end = run.trace.operations().len();
        let last = snapshot(&run.trace, &run.spool, &model.tree_after(end).unwrap());
        assert!(last == run.states.last().unwrap().1, "the trace of {} misses a call", program.name);
        self.mounts += run.states.len();
        for (returned, state) in BTreeSet::from_iter(&run.states) {
            let mut is_allowed_at = |crash_point| {
                let is_equal = |tree: &faultload_disk::DiskTree| {
                    tree.entries.len() == state.len() && snapshot(&run.trace, &run.spool, tree) == *state
                };
                model.find_state(file_system, crash_point, is_equal).unwrap().is_some()
            };
            // The next operation may have been under way.
            if !(*returned..=end.min(returned + 1)).any(&mut is_allowed_at) {
                self.forbidden.push(format!("{} {} after {returned}: {}", program.name, run.schedule, describe(state)));
            }
        }
    }

    /// Looks for the model's states and findings among those of the kernel.
    fn check_produced(&mut self, file_system: FileSystem, program: &Program, runs: &[RecordedRun]) {
        let RecordedRun { trace, spool, .. } = &runs[0];
        let mut model = CrashModel::new(trace, spool);
        let options = ExploreOptions { file_systems: [file_system].into_iter().collect(), ..ExploreOptions::default() };
        let exploration = model.explore(&options).unwrap();
        let listed: Vec<Snapshot> =
            exploration.states.iter().map(|state| snapshot(trace, spool, &model.tree(state).unwrap())).collect();
        let Some(is_damaged) = program.is_damaged else {
            assert!(exploration.coverage.is_exhaustive);
            let produced: BTreeSet<_> = runs.iter().flat_map(|run| &run.states).map(|(_, state)| state).collect();
            for (state, files) in exploration.states.iter().zip(&listed) {
                let is_produced = produced.contains(files);
                self.states.insert(format!("{}: {}", program.name, describe(files)), is_produced);
                if let [cause] = Vec::from_iter(model.losses(state).into_iter().filter(|lost| lost.is_cause))[..] {
                    let (name, last) = (program.name, state.crash_point - 1);
                    let finding = format!("{name}: {:?} loss of operation {} after {last}", cause.loss, cause.index);
                    *self.findings.entry(finding).or_default() |= is_produced;
                }
            }
            return;
        };
        let is_damaged_in =
            |run: &RecordedRun, state| is_damaged(&run.states[0].1, &run.states.last().unwrap().1, state);
        let by_kernel = runs.iter().any(|run| run.states.iter().any(|(_, state)| is_damaged_in(run, state)));
        self.damaged.extend(by_kernel.then_some(program.name));
        if by_kernel != listed.iter().any(|state| is_damaged_in(&runs[0], state)) {
            self.disputed.push(program.name);
        }
    }
}

/// Prints how many of the model's states or findings the kernel produced, and returns the others.
fn print_produced<'a>(what: &str, items: &'a BTreeMap<String, bool>) -> Vec<&'a String> {
    let missing: Vec<_> = items.keys().filter(|&item| !items[item]).collect();
    println!("  the kernel produced {} of {} {what}", items.len() - missing.len(), items.len());
    missing.iter().for_each(|item| println!("    not produced: {item}"));
    missing
}

#[test]
fn the_model_agrees_with_real_file_systems() {
    if effort() <= 1 {
        // The test harness captures only what the print macros write.
        return writeln!(std::io::stderr(), "the check against real file systems runs only with EFFORT=2").unwrap();
    }
    let (recordings, mut programs) = (Recordings::new(), programs::all());
    if let Ok(names) = std::env::var("PROGRAMS") {
        programs.retain(|program| names.split(',').any(|name| name == program.name));
    }
    recordings.complete(&programs);
    let mut agrees = true;
    for file_system in FILE_SYSTEMS {
        let mut comparison = Comparison::default();
        for program in &programs {
            let runs = recording::parse(&recordings.read(file_system, program).expect("the recorder failed"));
            runs.iter().for_each(|run| comparison.check_allowed(file_system, program, run));
            comparison.check_produced(file_system, program, &runs);
        }
        let Comparison { mounts, forbidden, states, findings, damaged, disputed } = comparison;
        println!("{file_system}: {mounts} mounts, {} states not allowed, damaged {damaged:?}", forbidden.len());
        forbidden.iter().for_each(|state| println!("    not allowed: {state}"));
        disputed.iter().for_each(|name| println!("    the model and the kernel disagree about {name}"));
        print_produced("states", &states);
        let missing = print_produced("findings", &findings);
        let is_known = |finding: &&String| UNPRODUCED_FINDINGS.contains(&(file_system, finding));
        agrees &= forbidden.is_empty() && disputed.is_empty() && missing.iter().all(is_known);
    }
    assert!(agrees);
}
