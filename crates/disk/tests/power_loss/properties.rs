//! Random sequences of calls, made both on the model and on the naive reference.

use crate::reference::{ReferenceFileSystem, ReferenceInode};
use crate::support::{OWNER, new_file_system};
use faultload_disk::{PowerLossMemoryFileSystem, PowerLossOptions, ROOT_INODE, SECTOR_SIZE};
use libc::{RENAME_EXCHANGE, S_IFDIR, S_IFREG};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use rng::SeededRng;
use std::collections::BTreeSet;

/// A name in one of the directories that exist when the call is made.
type Entry = (Index, &'static str);

/// One call. An `Index` picks among the inodes of the right type that exist when it is made.
#[derive(Clone, Debug)]
enum Call {
    Create { at: Entry, is_directory: bool },
    Link { file: Index, at: Entry },
    Remove(Entry),
    Rename { from: Entry, to: Entry, exchanges: bool },
    Write { file: Index, offset: usize, length: usize, byte: u8 },
    Resize { file: Index, size: usize },
    Sync(Index),
    LosePower { drops_entries: bool },
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let entry = || (any::<Index>(), select(&["a", "b", "c"][..]));
    let call = prop_oneof![
        6 => (entry(), prop::bool::weighted(0.3)).prop_map(|(at, is_directory)| Call::Create { at, is_directory }),
        2 => (any::<Index>(), entry()).prop_map(|(file, at)| Call::Link { file, at }),
        2 => entry().prop_map(Call::Remove),
        5 => (entry(), entry(), any::<bool>()).prop_map(|(from, to, exchanges)| Call::Rename { from, to, exchanges }),
        6 => (any::<Index>(), 0..9000usize, 1..6000usize, 1..=255u8)
            .prop_map(|(file, offset, length, byte)| Call::Write { file, offset, length, byte }),
        2 => (any::<Index>(), 0..9000usize).prop_map(|(file, size)| Call::Resize { file, size }),
        7 => any::<Index>().prop_map(Call::Sync),
        1 => any::<bool>().prop_map(|drops_entries| Call::LosePower { drops_entries }),
    ];
    prop::collection::vec(call, 1..70)
}

/// The model and the reference, kept in step.
struct Pair {
    model: PowerLossMemoryFileSystem,
    reference: ReferenceFileSystem,
}

impl Pair {
    /// Makes the calls, and compares the two file systems after each.
    fn after(calls: Vec<Call>) -> Self {
        let mut pair = Self { model: new_file_system(), reference: ReferenceFileSystem::new(ROOT_INODE) };
        for call in calls {
            if pair.apply(call).is_some() {
                pair.assert_equal();
            }
        }
        pair
    }

    fn pick(&self, index: Index, is_directory: bool) -> Option<u64> {
        let mut candidates = self.reference.reachable();
        candidates.retain(|number| self.reference.inodes[number].is_directory == is_directory);
        (!candidates.is_empty()).then(|| *index.get(&candidates))
    }

    /// Returns the entry's directory and name, and the inode that it names, if any.
    fn resolve(&mut self, (index, name): Entry) -> (u64, &'static str, Option<u64>) {
        let directory = self.pick(index, true).unwrap();
        (directory, name, self.reference.current(directory).entries.get(name).copied())
    }

    /// Makes one call on both sides. Returns `None` if the call does not fit the present state.
    fn apply(&mut self, call: Call) -> Option<()> {
        match call {
            Call::Create { at, is_directory } => {
                let (directory, name, None) = self.resolve(at) else { return None };
                let mode = if is_directory { S_IFDIR } else { S_IFREG };
                let number = self.model.create(directory, name.as_ref(), mode, OWNER).unwrap();
                let inode = ReferenceInode { is_directory, ..Default::default() };
                assert!(self.reference.inodes.insert(number, inode).is_none(), "an inode number was reused");
                self.reference.current(directory).entries.insert(name, number);
            }
            Call::Link { file, at } => {
                let (directory, name, None) = self.resolve(at) else { return None };
                let file = self.pick(file, false)?;
                self.model.set_entry(directory, name.as_ref(), Some(file)).unwrap();
                self.reference.current(directory).entries.insert(name, file);
            }
            Call::Remove(entry) => {
                let (directory, name, target) = self.resolve(entry);
                let is_empty = self.reference.current(target?).entries.is_empty();
                assert_eq!(self.model.remove(directory, name.as_ref()).is_ok(), is_empty);
                if is_empty {
                    self.reference.current(directory).entries.remove(name);
                }
            }
            Call::Rename { from, to, exchanges } => self.rename(from, to, exchanges)?,
            Call::Write { file, offset, length, byte } => {
                let file = self.pick(file, false)?;
                self.model.update_content(file, |content| content.write(offset as u64, &vec![byte; length])).unwrap();
                let bytes = &mut self.reference.current(file).bytes;
                bytes.resize(bytes.len().max(offset + length), 0);
                bytes[offset..offset + length].fill(byte);
                // A read that starts inside a block, and may go past the end.
                let expected = &bytes[offset / 2..bytes.len().min(offset / 2 + 2 * length)];
                assert!(self.model.inodes[&file].content.read(offset as u64 / 2, 2 * length) == expected);
            }
            Call::Resize { file, size } => {
                let file = self.pick(file, false)?;
                self.model.update_content(file, |content| content.resize(size as u64)).unwrap();
                self.reference.current(file).bytes.resize(size, 0);
            }
            Call::Sync(index) => {
                let number = *index.get(&self.reference.reachable());
                self.model.sync(number).unwrap();
                self.reference.sync(number);
            }
            Call::LosePower { drops_entries } => {
                self.model.lose_power(PowerLossOptions { drops_entries, torn_writes: None });
                self.reference.lose_power(drops_entries);
            }
        }
        Some(())
    }

    fn rename(&mut self, from: Entry, to: Entry, exchanges: bool) -> Option<()> {
        let (from_directory, from_name, moved) = self.resolve(from);
        let (to_directory, to_name, replaced) = self.resolve(to);
        let moved = moved.filter(|&moved| Some(moved) != replaced)?;
        let swapped = replaced.filter(|_| exchanges);
        // A directory that changes its parent can survive under either one, which an example covers.
        let is_directory = |number: u64| self.reference.inodes[&number].is_directory;
        if from_directory != to_directory && (is_directory(moved) || replaced.is_some_and(is_directory)) {
            return None;
        }
        let is_allowed = exchanges || replaced.is_none_or(|number| self.reference.current(number).entries.is_empty());
        let flags = if swapped.is_some() { RENAME_EXCHANGE } else { 0 };
        let result = self.model.rename((from_directory, from_name.as_ref()), (to_directory, to_name.as_ref()), flags);
        assert_eq!(result.is_ok(), is_allowed);
        if is_allowed {
            self.reference.current(to_directory).entries.insert(to_name, moved);
            let source = &mut self.reference.current(from_directory).entries;
            source.remove(from_name);
            source.extend(swapped.map(|number| (from_name, number)));
        }
        Some(())
    }

    fn assert_equal(&self) {
        let reachable = self.reference.reachable();
        let mut used_blocks = 0;
        for number in BTreeSet::from_iter(&reachable) {
            let (actual, expected) = (&self.model.inodes[number], &self.reference.inodes[number].current);
            let entries = actual.entries.iter().map(|(name, child)| (name.to_str().unwrap(), *child));
            assert_eq!(Vec::from_iter(entries), Vec::from_iter(expected.entries.clone()));
            assert!(actual.content.read(0, usize::MAX) == expected.bytes, "inode {number} has other bytes");
            assert_eq!(actual.links as usize, reachable.iter().filter(|other| *other == number).count());
            used_blocks += actual.content.blocks().len() as u64;
        }
        assert_eq!(self.model.used_blocks, used_blocks);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_power_loss_leaves_exactly_what_was_synced(mut calls in calls(), drops_entries: bool) {
        calls.push(Call::LosePower { drops_entries });
        let pair = Pair::after(calls);
        prop_assert_eq!(pair.model.inodes.len(), BTreeSet::from_iter(pair.reference.reachable()).len());
    }

    #[test]
    fn syncing_everything_saves_everything_and_frees_the_rest(calls in calls(), seed: u64) {
        let mut pair = Pair::after(calls);
        let reachable = BTreeSet::from_iter(pair.reference.reachable());
        for &number in &reachable {
            pair.model.sync(number).unwrap();
        }
        prop_assert_eq!(pair.model.inodes.len(), reachable.len());
        let torn_writes = Some(SeededRng::new(seed, 0));
        let report = pair.model.lose_power(PowerLossOptions { torn_writes, drops_entries: true });
        prop_assert_eq!((report.lost_bytes, report.reverted_entries), (0, Some(0)));
        pair.assert_equal();
    }

    #[test]
    fn each_sector_and_size_of_a_torn_file_is_old_or_new_and_then_durable(calls in calls(), seed: u64) {
        let mut pair = Pair::after(calls);
        pair.model.lose_power(PowerLossOptions { torn_writes: Some(SeededRng::new(seed, 0)), drops_entries: false });
        for number in BTreeSet::from_iter(pair.reference.reachable()) {
            let torn = pair.model.inodes[&number].content.read(0, usize::MAX);
            let inode = &pair.reference.inodes[&number];
            let [mut old, mut new] = [&inode.synced, &inode.current].map(|version| version.bytes.clone());
            prop_assert!([old.len(), new.len()].contains(&torn.len()));
            old.resize(torn.len(), 0);
            new.resize(torn.len(), 0);
            let mut sectors = torn.chunks(SECTOR_SIZE).zip(old.chunks(SECTOR_SIZE).zip(new.chunks(SECTOR_SIZE)));
            prop_assert!(sectors.all(|(torn, (old, new))| torn == old || torn == new));
            pair.reference.current(number).bytes = torn;
        }
        prop_assert_eq!(pair.model.lose_power(PowerLossOptions { drops_entries: true, torn_writes: None }).lost_bytes, 0);
        pair.assert_equal();
    }
}
