//! Compares the explored states with a brute-force enumeration, which shares no code with the model. It states each
//! rule as a relation between two atoms, tries every subset of the atoms, and applies each to plain arrays of bytes.

use crate::calls::{EXISTING_FILES, EXISTING_SIZE, Recording, any_call};
use crate::support::{Snapshot, describe, property_config, snapshot};
use faultload_disk::FileSystem::{Btrfs, Ext4, Posix, Xfs};
use faultload_disk::{
    CrashModel, DiskOperation, EntryName, ExploreOptions, ExtentSource, FileId, FileKind, FileSystem, SyncScope,
};
use proptest::prelude::*;
use std::collections::{BTreeMap, BTreeSet};

const SECTOR: usize = 512;
const BLOCK: usize = 4096;
const MAX_ATOMS: usize = 11;

/// A change that is on the disk or not.
#[derive(Clone)]
enum Atom {
    /// Entries change, each from one file to another.
    Names {
        entries: Vec<(EntryName, Option<FileId>, Option<FileId>)>,
        creates: bool,
        replaces: bool,
    },
    Mode(FileId, u32),
    /// Bytes within one sector are written.
    Sector {
        file: FileId,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// A write makes a file longer.
    Grow(FileId, usize),
    Resize {
        file: FileId,
        size: usize,
        shrinks: bool,
    },
}

/// The names, modes and bytes of all files. A file's array may be longer than its size.
#[derive(Clone, Default)]
struct Files {
    entries: BTreeMap<EntryName, FileId>,
    modes: BTreeMap<FileId, u32>,
    sizes: BTreeMap<FileId, usize>,
    bytes: BTreeMap<FileId, Vec<u8>>,
}

impl Files {
    fn size(&self, file: FileId) -> usize {
        self.sizes.get(&file).copied().unwrap_or(0)
    }

    fn apply(&mut self, atom: &Atom) {
        match *atom {
            Atom::Names { ref entries, .. } => {
                for (entry, _, new) in entries {
                    self.entries.remove(entry);
                    self.entries.extend(new.map(|file| (entry.clone(), file)));
                }
            }
            Atom::Mode(file, mode) => self.modes.extend([(file, mode)]),
            Atom::Sector { file, offset, ref bytes } => {
                let array = self.bytes.entry(file).or_default();
                array.resize(array.len().max(offset + bytes.len()), 0);
                array[offset..][..bytes.len()].copy_from_slice(bytes);
            }
            Atom::Grow(file, size) => self.sizes.extend([(file, size)]),
            Atom::Resize { file, size, .. } => {
                self.bytes.entry(file).or_default().truncate(size);
                self.sizes.insert(file, size);
            }
        }
    }

    fn list(&self, recording: &Recording, directory: FileId, prefix: &str, state: &mut Snapshot) {
        for (entry, &file) in self.entries.iter().filter(|(entry, _)| entry.directory == directory) {
            let path = format!("{prefix}{}", entry.name.display());
            let mut bytes = self.bytes.get(&file).cloned().unwrap_or_default();
            bytes.resize(self.size(file), 0);
            let first_mode = if *recording.trace.kind(file) == FileKind::Directory { 0o755 } else { 0o644 };
            self.list(recording, file, &format!("{path}/"), state);
            state.insert(path, (self.modes.get(&file).copied().unwrap_or(first_mode), bytes));
        }
    }
}

/// The atoms of a trace.
struct Reference<'a> {
    recording: &'a Recording,
    initial: Files,
    current: Files,
    atoms: Vec<Atom>,
    /// The index of each atom's operation.
    operations: Vec<usize>,
}

impl<'a> Reference<'a> {
    fn new(recording: &'a Recording) -> Self {
        // `Recording::of` numbers the directory and then the files.
        let entry = |directory, name: &str| EntryName { directory: FileId(directory), name: name.into() };
        let entries = [(entry(0, "d"), FileId(1)), (entry(0, "a"), FileId(2)), (entry(1, "b"), FileId(3))].into();
        let mut initial = Files { entries, ..Files::default() };
        for (number, path) in (2..).zip(EXISTING_FILES) {
            initial.sizes.insert(FileId(number), EXISTING_SIZE as usize);
            initial.bytes.insert(FileId(number), vec![path.bytes().last().unwrap(); EXISTING_SIZE as usize]);
        }
        let mut reference =
            Self { recording, current: initial.clone(), initial, atoms: Vec::new(), operations: Vec::new() };
        for (index, operation) in recording.trace.operations().iter().enumerate() {
            let atoms = reference.split(operation);
            atoms.iter().for_each(|atom| reference.current.apply(atom));
            reference.atoms.extend(atoms);
            reference.operations.resize(reference.atoms.len(), index);
        }
        reference
    }

    fn split(&self, operation: &DiskOperation) -> Vec<Atom> {
        let named = |entry: &EntryName| self.current.entries.get(entry).copied();
        let names = |changes: &[(&EntryName, Option<FileId>)]| {
            let entries = changes.iter().map(|&(entry, new)| (entry.clone(), named(entry), new)).collect();
            let replaces = matches!(operation, DiskOperation::Rename { to, .. } if named(to).is_some());
            vec![Atom::Names { entries, creates: matches!(operation, DiskOperation::Create { .. }), replaces }]
        };
        match *operation {
            DiskOperation::Create { file, entry: Some(ref entry) } | DiskOperation::Link { file, ref entry } => {
                names(&[(entry, Some(file))])
            }
            DiskOperation::Remove { ref entry } => names(&[(entry, None)]),
            DiskOperation::Rename { ref from, ref to } => names(&[(to, named(from)), (from, None)]),
            DiskOperation::Exchange { ref first, ref second } => {
                names(&[(first, named(second)), (second, named(first))])
            }
            DiskOperation::SetMode { file, mode } => vec![Atom::Mode(file, mode)],
            DiskOperation::Write { file, offset, data } => {
                self.write(file, offset as usize, &self.recording.spool[data.offset as usize..][..data.length as usize])
            }
            DiskOperation::Truncate { file, size } => self.resize(file, size as usize),
            DiskOperation::Allocate { file, offset, length, keeps_size, zeroes } => {
                let (size, offset, end) = (self.current.size(file), offset as usize, (offset + length) as usize);
                let zeros = vec![0; if zeroes { end.min(size).saturating_sub(offset) } else { 0 }];
                [self.write(file, offset, &zeros), self.resize(file, if keeps_size { size } else { size.max(end) })]
                    .concat()
            }
            DiskOperation::Create { entry: None, .. } | DiskOperation::Sync(_) | DiskOperation::Print => Vec::new(),
        }
    }

    fn write(&self, file: FileId, mut offset: usize, mut rest: &[u8]) -> Vec<Atom> {
        let mut atoms = Vec::new();
        while !rest.is_empty() {
            let bytes = rest.split_off(..rest.len().min(SECTOR - offset % SECTOR)).unwrap().to_vec();
            let end = offset + bytes.len();
            let appends = end > self.current.size(file);
            atoms.push(Atom::Sector { file, offset, bytes });
            atoms.extend((appends && (rest.is_empty() || end.is_multiple_of(BLOCK))).then_some(Atom::Grow(file, end)));
            offset = end;
        }
        atoms
    }

    fn resize(&self, file: FileId, size: usize) -> Vec<Atom> {
        let old = self.current.size(file);
        let resize = (size != old).then_some(Atom::Resize { file, size, shrinks: size < old });
        let zeros = vec![0; old.min(size.next_multiple_of(BLOCK)).saturating_sub(size)];
        resize.into_iter().chain(self.write(file, size, &zeros)).collect()
    }

    /// Returns the file and the block that an atom writes to.
    fn block(&self, atom: usize) -> Option<(FileId, usize)> {
        let Atom::Sector { file, offset, .. } = self.atoms[atom] else { return None };
        Some((file, offset / BLOCK))
    }

    fn frees(&self, atom: usize, (file, block): (FileId, usize)) -> bool {
        matches!(self.atoms[atom], Atom::Resize { file: other, size, shrinks: true } if other == file && size <= block * BLOCK)
    }

    /// Returns the first write to an atom's block since the block was last free, or `None` if the block is older.
    fn allocation(&self, atom: usize) -> Option<usize> {
        let block = self.block(atom)?;
        let freed = (0..atom).rfind(|&earlier| self.frees(earlier, block));
        let is_older = freed.is_none() && block.1 * BLOCK < self.initial.size(block.0);
        (freed.unwrap_or(0)..=atom).find(|&write| !is_older && self.block(write) == Some(block))
    }

    fn resized_file(&self, atom: usize) -> Option<FileId> {
        match self.atoms[atom] {
            Atom::Grow(file, _) | Atom::Resize { file, .. } => Some(file),
            _ => None,
        }
    }

    /// Returns the files that an atom gives a name or takes one from.
    fn named_files(&self, atom: usize) -> Vec<FileId> {
        let Atom::Names { entries, .. } = &self.atoms[atom] else { return Vec::new() };
        entries.iter().flat_map(|&(_, old, new)| [old, new]).flatten().collect()
    }

    /// Returns the syncs among the first operations, with their indices.
    fn syncs(&self, operations: usize) -> impl Iterator<Item = (usize, SyncScope)> {
        self.recording.trace.operations()[..operations].iter().enumerate().filter_map(|(index, operation)| {
            if let DiskOperation::Sync(scope) = *operation { Some((index, scope)) } else { None }
        })
    }

    /// Whether one of the first so many operations is a sync that is asked to save the atom.
    fn is_synced(&self, system: FileSystem, atom: usize, operations: usize) -> bool {
        self.syncs(operations).filter(|&(index, _)| index > self.operations[atom]).any(|(_, scope)| {
            let (synced, is_full, block) = match scope {
                SyncScope::Everything => return true,
                SyncScope::Writeback(_) => return false,
                SyncScope::File(file) => (file, true, None),
                SyncScope::Data(file) => (file, false, None),
                SyncScope::Range { file, offset, .. } => (file, false, Some(offset as usize / BLOCK)),
            };
            let saves_inode = is_full || system == Xfs || system == Btrfs;
            let is_directory = *self.recording.trace.kind(synced) == FileKind::Directory;
            (system == Ext4 && is_directory && self.is_journaled(system, atom))
                || match self.atoms[atom] {
                    Atom::Names { ref entries, creates, .. } => {
                        entries.iter().any(|(entry, ..)| entry.directory == synced)
                            || (system != Posix && (saves_inode || creates) && self.named_files(atom).contains(&synced))
                    }
                    Atom::Mode(file, _) => file == synced && saves_inode,
                    Atom::Sector { file, offset, .. } => {
                        file == synced && block.is_none_or(|block| block == offset / BLOCK)
                    }
                    Atom::Grow(file, _) | Atom::Resize { file, .. } => file == synced,
                }
        })
    }

    fn is_journaled(&self, system: FileSystem, atom: usize) -> bool {
        let is_saved = |write| self.is_synced(system, write, self.operations[atom]);
        match self.atoms[atom] {
            Atom::Sector { .. } => false,
            Atom::Grow(..) => system == Ext4 && self.allocation(atom - 1).is_none_or(is_saved),
            _ => system != Posix,
        }
    }

    /// Whether an atom changes a file's bytes, size, mode or names, or a directory's entries.
    fn changes(&self, atom: usize, file: FileId) -> bool {
        match self.atoms[atom] {
            Atom::Names { ref entries, .. } => {
                entries.iter().any(|(entry, ..)| entry.directory == file) || self.named_files(atom).contains(&file)
            }
            Atom::Mode(changed, _) | Atom::Sector { file: changed, .. } => changed == file,
            _ => self.resized_file(atom) == Some(file),
        }
    }

    /// Whether an atom that no sync has saved needs all the journaled atoms before it.
    fn follows_journal(&self, system: FileSystem, atom: usize) -> bool {
        let was_synced = |file| {
            let first_change = (0..atom).find(|&earlier| self.changes(earlier, file));
            self.syncs(self.operations[atom]).any(|(index, scope)| {
                first_change.is_some_and(|change| self.operations[change] < index)
                    && matches!(scope, SyncScope::File(other) | SyncScope::Data(other) | SyncScope::Range { file: other, .. } if other == file)
            })
        };
        match &self.atoms[atom] {
            Atom::Sector { .. } => system == Btrfs || self.allocation(atom) == Some(atom),
            Atom::Names { entries, .. } if system == Btrfs => {
                let emptied = entries.iter().filter_map(|(entry, old, _)| old.map(|_| entry.directory));
                !emptied.chain(self.named_files(atom)).any(was_synced)
            }
            _ => true,
        }
    }

    /// Whether `atom` cannot be on the disk without `other`, apart from the order of the journal.
    fn needs(&self, system: FileSystem, atom: usize, other: usize) -> bool {
        let (is_real, is_same_call) = (system != Posix, self.operations[atom] == self.operations[other]);
        let is_same_block = self.block(atom).is_some() && self.block(atom) == self.block(other);
        let is_new_block =
            || self.allocation(atom).is_some_and(|write| self.operations[write] == self.operations[atom]);
        if is_real && is_same_call && is_same_block && (system == Btrfs || is_new_block()) {
            return true;
        }
        other < atom
            && match (&self.atoms[atom], &self.atoms[other]) {
                (Atom::Names { entries, .. }, Atom::Names { entries: earlier, creates, .. }) => {
                    let files = self.named_files(other);
                    let shares_directory = entries
                        .iter()
                        .any(|(entry, ..)| earlier.iter().any(|(name, ..)| name.directory == entry.directory));
                    let deletes =
                        entries.iter().any(|(_, old, _)| old.is_some() && entries.iter().all(|(.., new)| new != old));
                    entries.iter().any(|(entry, ..)| earlier.iter().any(|(name, ..)| name == entry))
                        || (system == Btrfs && shares_directory && deletes)
                        || (is_real && self.named_files(atom).iter().any(|file| files.contains(file)))
                        || (is_real && *creates && entries.iter().any(|(entry, ..)| files.contains(&entry.directory)))
                }
                (Atom::Names { entries, replaces: true, .. }, _) => {
                    system == Ext4 && self.resized_file(other) == entries[0].2
                }
                (Atom::Mode(file, _), Atom::Mode(earlier, _)) => file == earlier,
                (Atom::Sector { offset, .. }, Atom::Sector { offset: earlier, .. }) => {
                    let allocates = is_real && self.allocation(atom) == Some(other);
                    is_same_block && (system == Btrfs || offset / SECTOR == earlier / SECTOR || allocates)
                }
                (Atom::Sector { .. }, _) => self.frees(other, self.block(atom).unwrap()),
                (Atom::Grow(..), Atom::Sector { .. }) => {
                    self.block(other) == self.block(atom - 1)
                        && (system == Xfs || (system == Btrfs && self.has_one_unsynced_block(atom)))
                }
                (Atom::Grow(..), Atom::Grow(..)) if system == Xfs => false,
                (_, Atom::Grow(..)) if system == Btrfs => false,
                _ => self.resized_file(atom).is_some() && self.resized_file(atom) == self.resized_file(other),
            }
    }

    /// Whether the writes to a file since its last truncation, up to the end of an append, left only one block unsynced.
    fn has_one_unsynced_block(&self, growth: usize) -> bool {
        let (last, call) = (self.block(growth - 1).unwrap(), self.operations[growth]);
        let shrunk = (0..growth).rfind(|&earlier| self.frees(earlier, (last.0, usize::MAX / BLOCK))).unwrap_or(0);
        let writes = (shrunk..self.atoms.len())
            .filter(|&write| self.operations[write] <= call && !self.is_synced(Btrfs, write, call));
        writes.filter_map(|write| self.block(write)).all(|block| block.0 != last.0 || block == last)
    }

    /// Returns every state of a file system, each with the number of prints before it.
    fn states(&self, system: FileSystem) -> BTreeSet<(usize, Snapshot)> {
        let atoms = || 0..self.atoms.len();
        let mask = |is_member: &dyn Fn(usize) -> bool| {
            atoms().filter(|&atom| is_member(atom)).map(|atom| 1 << atom).sum::<u32>()
        };
        let needs: Vec<_> = atoms().map(|atom| mask(&|other| self.needs(system, atom, other))).collect();
        let journal = |atom| {
            mask(&|other| other < atom && self.follows_journal(system, atom) && self.is_journaled(system, other))
        };
        let journals: Vec<_> = atoms().map(journal).collect();

        let operations = self.recording.trace.operations();
        let mut subsets = BTreeSet::new();
        for point in 0..=operations.len() {
            let mut synced = mask(&|atom| self.is_synced(system, atom, point));
            for _ in atoms() {
                synced = atoms().filter(|atom| synced >> atom & 1 == 1).fold(synced, |all, atom| all | needs[atom]);
            }
            let fits = |subset: u32, atom: usize| {
                let is_in_sync_log = system == Btrfs && synced >> atom & 1 == 1;
                subset >> atom & 1 == 0
                    || (needs[atom] | if is_in_sync_log { 0 } else { journals[atom] }) & !subset == 0
            };
            let prints = operations[..point].iter().filter(|&operation| *operation == DiskOperation::Print).count();
            let all = 0..=mask(&|atom| self.operations[atom] < point);
            let possible = all.filter(|&subset| subset & synced == synced && atoms().all(|atom| fits(subset, atom)));
            subsets.extend(possible.map(|subset| (prints, subset)));
        }
        let apply = |(prints, subset): (usize, u32)| {
            let (mut files, mut state) = (self.initial.clone(), Snapshot::new());
            atoms().filter(|atom| subset >> atom & 1 == 1).for_each(|atom| files.apply(&self.atoms[atom]));
            files.list(self.recording, FileId::ROOT, "", &mut state);
            (prints, state)
        };
        subsets.into_iter().map(apply).collect()
    }
}

proptest! {
    #![proptest_config(property_config(200))]

    #[test]
    fn the_explored_states_are_those_of_a_brute_force_enumeration(calls in prop::collection::vec(any_call(), 1..14)) {
        let mut recording = Recording::of(&[]);
        for call in calls {
            let before = recording.trace.clone();
            if recording.make(call) && Reference::new(&recording).atoms.len() > MAX_ATOMS {
                recording.trace = before;
            }
        }
        let mut model = CrashModel::with_max_pieces(&recording.trace, &recording.spool, 16);
        let exploration = model.explore(&ExploreOptions { max_states: 1 << 20, ..ExploreOptions::default() }).unwrap();
        prop_assert!(exploration.coverage.is_exhaustive && exploration.coverage.fraction() == 1.0);

        let mut explored = BTreeMap::new();
        for state in &exploration.states {
            let tree = model.tree(state).unwrap();
            let mut extents = tree.entries.iter().flat_map(|entry| entry.content.extents());
            if extents.any(|extent| extent.source == ExtentSource::Garbage) {
                prop_assert!(!state.file_systems.has_real());
                continue;
            }
            let files = snapshot(&recording.trace, &recording.spool, &tree);
            prop_assert!(explored.insert((state.prints, files), state.file_systems).is_none(), "a state is listed twice");
        }
        let reference = Reference::new(&recording);
        for system in FileSystem::ALL {
            let expected = reference.states(system);
            let actual: BTreeSet<_> = explored.keys().filter(|state| explored[*state].contains(system)).cloned().collect();
            let lacking = |all: &BTreeSet<(usize, Snapshot)>, some| Vec::from_iter(all.difference(some).map(|state| describe(&state.1)));
            prop_assert!(actual == expected, "{system} lacks {:?} and adds {:?}", lacking(&expected, &actual), lacking(&actual, &expected));
        }
    }
}
