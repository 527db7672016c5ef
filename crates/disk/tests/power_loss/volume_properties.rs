//! Makes random calls on the live file system of services, and compares it with the model of a trace.

use crate::calls::{Call, EXISTING_FILES, EXISTING_SIZE, Recording, any_call};
use crate::support::{OWNER, Snapshot, describe, new_file_system, property_config, snapshot};
use faultload_disk::{CrashModel, FileSystem, LostNames, PowerLossMemoryFileSystem, PowerLossOptions, ROOT_INODE};
use libc::{RENAME_EXCHANGE, S_IFDIR, S_IFMT, S_IFREG};
use proptest::prelude::*;
use rng::SeededRng;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

/// The live file system, and the trace of the same calls.
struct Pair {
    volume: PowerLossMemoryFileSystem,
    recording: Recording,
}

impl Pair {
    /// Makes those of the calls that both sides model, and that succeed.
    fn after(calls: Vec<Call>) -> Self {
        let mut pair = Self { volume: new_file_system(), recording: Recording::of(&[]) };
        pair.apply(Call::MakeDirectory("d"));
        for path in EXISTING_FILES {
            pair.apply(Call::Create(path));
            pair.apply(Call::Write(path, 0, EXISTING_SIZE, path.bytes().last().unwrap()));
        }
        pair.apply(Call::SyncEverything);
        for call in calls {
            if !matches!(call, Call::SetMode(..) | Call::Allocate { .. } | Call::SyncRange(..))
                && pair.recording.make(call)
            {
                pair.apply(call);
            }
        }
        pair
    }

    fn inode(&mut self, path: &Path) -> u64 {
        path.iter().fold(ROOT_INODE, |directory, name| self.volume.lookup(directory, name).unwrap())
    }

    fn entry(&mut self, path: &'static str) -> (u64, &'static OsStr) {
        (self.inode(Path::new(path).parent().unwrap()), Path::new(path).file_name().unwrap())
    }

    fn apply(&mut self, call: Call) {
        let result = match call {
            Call::Create(path) | Call::MakeDirectory(path) => {
                let (directory, name) = self.entry(path);
                let mode = if let Call::Create(_) = call { S_IFREG | 0o644 } else { S_IFDIR | 0o755 };
                self.volume.create(directory, name, mode, OWNER, &[]).map(drop)
            }
            Call::Link(from, to) => {
                let (file, (directory, name)) = (self.inode(from.as_ref()), self.entry(to));
                self.volume.link(directory, name, file)
            }
            Call::Remove(path) => {
                let (directory, name) = self.entry(path);
                self.volume.remove(directory, name)
            }
            Call::Rename(from, to) | Call::Exchange(from, to) => {
                let (from, to) = (self.entry(from), self.entry(to));
                self.volume.rename(from, to, if let Call::Exchange(..) = call { RENAME_EXCHANGE } else { 0 })
            }
            Call::Write(path, offset, length, byte) => {
                let file = self.inode(path.as_ref());
                self.volume.write(file, offset, &vec![byte; length as usize])
            }
            Call::Truncate(path, size) => {
                let file = self.inode(path.as_ref());
                self.volume.resize(file, size)
            }
            Call::Sync(path) | Call::SyncData(path) => {
                let file = self.inode(path.as_ref());
                self.volume.sync(file, matches!(call, Call::SyncData(_)))
            }
            Call::SyncEverything => {
                self.reachable().into_iter().try_for_each(|(_, inode)| self.volume.sync(inode, false))
            }
            Call::SetMode(..) | Call::Allocate { .. } | Call::SyncRange(..) | Call::Print => Ok(()),
        };
        result.unwrap();
    }

    /// Lists each path with its inode, beginning with the root.
    fn reachable(&self) -> Vec<(String, u64)> {
        let mut found = vec![(String::new(), ROOT_INODE)];
        let mut next = 0;
        while let Some((path, inode)) = found.get(next).cloned() {
            let join = |(name, &child)| (Path::new(&path).join(name).display().to_string(), child);
            found.extend(self.volume.inodes[&inode].entries.iter().map(join));
            next += 1;
        }
        found
    }

    /// Returns the live files, after checking the counts of their links and blocks.
    fn files(&self) -> Snapshot {
        let (reachable, inodes) = (self.reachable(), &self.volume.inodes);
        let numbers: BTreeSet<_> = reachable.iter().map(|(_, number)| number).collect();
        for &number in &numbers {
            assert_eq!(inodes[number].links as usize, reachable.iter().filter(|(_, other)| other == number).count());
        }
        assert_eq!(
            self.volume.used_blocks,
            numbers.iter().map(|&number| inodes[number].content.blocks().len() as u64).sum::<u64>()
        );
        let describe = |(path, number): &(String, u64)| {
            (path.clone(), (inodes[number].mode & !S_IFMT, inodes[number].content.read(0, usize::MAX)))
        };
        reachable[1..].iter().map(describe).collect()
    }

    fn count_reachable_inodes(&self) -> usize {
        BTreeSet::from_iter(self.reachable().into_iter().map(|(_, inode)| inode)).len()
    }

    /// Gives `is_wanted` the states that the model allows after the last call, and returns whether it wanted one.
    fn any_allowed_state(&self, file_system: FileSystem, mut is_wanted: impl FnMut(Snapshot) -> bool) -> bool {
        let Recording { trace, spool } = &self.recording;
        let mut model = CrashModel::with_max_pieces(trace, spool, 16);
        let found =
            model.find_state(file_system, trace.operations().len(), |tree| is_wanted(snapshot(trace, spool, tree)));
        found.unwrap().is_some()
    }
}

fn calls(most: usize) -> impl Strategy<Value = Vec<Call>> {
    prop::collection::vec(any_call(), 1..most)
}

proptest! {
    #![proptest_config(property_config(200))]

    #[test]
    fn by_default_a_power_loss_leaves_the_least_that_ext4_allows(calls in calls(12)) {
        let mut pair = Pair::after(calls);
        pair.volume.lose_power(PowerLossOptions::default());
        // The search ends with the state that lacks every unsynced step.
        let mut least = Snapshot::new();
        pair.any_allowed_state(FileSystem::Ext4, |state| {
            least = state;
            false
        });
        prop_assert_eq!(describe(&pair.files()), describe(&least));
        prop_assert_eq!(pair.volume.inodes.len(), pair.count_reachable_inodes());
    }

    #[test]
    fn every_power_loss_leaves_a_durable_state_that_the_model_allows(
        calls in calls(10),
        seed: Option<u64>,
        lost_names in prop::sample::select(&[LostNames::Ext4, LostNames::Ext4, LostNames::Posix, LostNames::None][..]),
    ) {
        let mut pair = Pair::after(calls);
        pair.volume.lose_power(PowerLossOptions { torn_writes: seed.map(|seed| SeededRng::new(seed, 0)), lost_names });
        let files = pair.files();
        let file_system = if lost_names == LostNames::Ext4 { FileSystem::Ext4 } else { FileSystem::Posix };
        prop_assert!(pair.any_allowed_state(file_system, |state| state == files), "{}", describe(&files));
        let report = pair.volume.lose_power(PowerLossOptions { torn_writes: None, lost_names: LostNames::Posix });
        prop_assert!(report == Default::default() && pair.files() == files);
    }

    #[test]
    fn syncing_everything_saves_everything(calls in calls(70), seed: u64) {
        let mut pair = Pair::after(calls);
        prop_assert!(pair.files() == pair.recording.current());
        pair.apply(Call::SyncEverything);
        let torn_writes = Some(SeededRng::new(seed, 0));
        let report = pair.volume.lose_power(PowerLossOptions { torn_writes, lost_names: LostNames::Posix });
        prop_assert!(report == Default::default() && pair.files() == pair.recording.current());
        prop_assert_eq!(pair.volume.inodes.len(), pair.count_reachable_inodes());
    }
}
