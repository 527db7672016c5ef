//! Builds traces, by hand and from random calls.

use crate::support::{Snapshot, snapshot};
use faultload_disk::{CrashModel, DiskOperation, DiskTrace, EntryName, FileId, FileKind, SpoolRange, SyncScope};
use proptest::prelude::*;
use proptest::sample::select;
use std::path::Path;

/// A call that names its files by their paths.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Create(&'static str),
    MakeDirectory(&'static str),
    Link(&'static str, &'static str),
    Remove(&'static str),
    Rename(&'static str, &'static str),
    Exchange(&'static str, &'static str),
    SetMode(&'static str, u32),
    /// A path, an offset, a length, and the byte that is repeated.
    Write(&'static str, u64, u64, u8),
    Truncate(&'static str, u64),
    Allocate {
        path: &'static str,
        offset: u64,
        length: u64,
        keeps_size: bool,
        zeroes: bool,
    },
    Sync(&'static str),
    SyncData(&'static str),
    /// A path and an offset, at which one byte is synced.
    SyncRange(&'static str, u64),
    SyncEverything,
    Print,
}

/// The files from before every trace. Each has 600 bytes that repeat the last letter of its path. `d` is a directory.
pub const EXISTING_FILES: [&str; 2] = ["a", "d/b"];
pub const EXISTING_SIZE: u64 = 600;

/// Returns a random call. Its offsets are close to the boundaries of sectors and blocks.
pub fn any_call() -> impl Strategy<Value = Call> {
    let file = || select(&["a", "a", "c", "d/b"][..]);
    let name = || select(&["a", "c", "d", "d/b", "e", "e/a"][..]);
    let synced = || select(&["", "a", "c", "d", "d/b"][..]);
    let offset = || select(&[0, 0, 300, 512, 600, 600, 4000, 4096][..]);
    let length = || select(&[1, 100, 400][..]);
    prop_oneof![
        4 => name().prop_map(Call::Create),
        3 => Just(Call::Create("c")),
        1 => Just(Call::MakeDirectory("e")),
        2 => (file(), name()).prop_map(|(from, to)| Call::Link(from, to)),
        2 => name().prop_map(Call::Remove),
        3 => (name(), name()).prop_map(|(from, to)| Call::Rename(from, to)),
        3 => (file(), file()).prop_map(|(from, to)| Call::Rename(from, to)),
        1 => (name(), name()).prop_map(|(from, to)| Call::Exchange(from, to)),
        1 => (file(), select(&[0o600, 0o400][..])).prop_map(|(path, mode)| Call::SetMode(path, mode)),
        12 => (file(), offset(), length(), b'X'..=b'Z').prop_map(|(path, at, length, byte)| Call::Write(path, at, length, byte)),
        3 => (file(), offset()).prop_map(|(path, size)| Call::Truncate(path, size)),
        1 => (file(), offset(), length(), any::<[bool; 2]>()).prop_map(|(path, offset, length, [keeps_size, zeroes])| {
            Call::Allocate { path, offset, length, keeps_size, zeroes }
        }),
        4 => synced().prop_map(Call::Sync),
        2 => synced().prop_map(Call::SyncData),
        1 => (file(), offset()).prop_map(|(path, offset)| Call::SyncRange(path, offset)),
        1 => prop_oneof![Just(Call::SyncEverything), Just(Call::Print)],
    ]
}

/// A trace with its spool.
pub struct Recording {
    pub trace: DiskTrace,
    pub spool: Vec<u8>,
}

impl Recording {
    /// Makes the existing files, and then the calls, all of which must succeed.
    pub fn of(calls: &[Call]) -> Self {
        let mut recording = Self { trace: DiskTrace::new(), spool: Vec::new() };
        let directory = recording.trace.new_file(FileKind::Directory, 0o755);
        recording.trace.add_existing(recording.entry("d").unwrap(), directory);
        for path in EXISTING_FILES {
            let file = recording.trace.new_file(FileKind::Regular, 0o644);
            let content = recording.spool(EXISTING_SIZE, path.bytes().last().unwrap());
            recording.trace.set_existing_content(file, content);
            recording.trace.add_existing(recording.entry(path).unwrap(), file);
        }
        for &call in calls {
            assert!(recording.make(call), "{call:?} fails");
        }
        recording
    }

    pub fn model(&self) -> CrashModel<'_> {
        CrashModel::new(&self.trace, &self.spool)
    }

    /// Returns the files as the calls have left them.
    pub fn current(&self) -> Snapshot {
        snapshot(&self.trace, &self.spool, &self.model().tree_after(self.trace.operations().len()).unwrap())
    }

    fn spool(&mut self, length: u64, byte: u8) -> SpoolRange {
        let offset = self.spool.len() as u64;
        self.spool.resize((offset + length) as usize, byte);
        SpoolRange { offset, length }
    }

    fn entry(&self, path: &str) -> Option<EntryName> {
        let path = Path::new(path);
        Some(EntryName { directory: self.file(path.parent()?.to_str()?)?, name: path.file_name()?.into() })
    }

    fn file(&self, path: &str) -> Option<FileId> {
        if path.is_empty() { Some(FileId::ROOT) } else { self.trace.lookup(&self.entry(path)?) }
    }

    fn is_directory(&self, path: &str) -> bool {
        self.file(path).is_some_and(|file| *self.trace.kind(file) == FileKind::Directory)
    }

    /// Makes a call, unless Linux would refuse it or it would do nothing. Returns whether it was made.
    pub fn make(&mut self, call: Call) -> bool {
        self.operation(call).is_some_and(|operation| self.trace.push(operation).is_ok())
    }

    fn operation(&mut self, call: Call) -> Option<DiskOperation> {
        let is_nested = |first: &str, second: &str| first.starts_with(second) || second.starts_with(first);
        let has_entries = |path| self.current().keys().any(|other| other.starts_with(&format!("{path}/")));
        Some(match call {
            Call::Create(path) => DiskOperation::Create {
                entry: Some(self.entry(path)?),
                file: self.trace.new_file(FileKind::Regular, 0o644),
            },
            Call::MakeDirectory(path) => DiskOperation::Create {
                entry: Some(self.entry(path)?),
                file: self.trace.new_file(FileKind::Directory, 0o755),
            },
            Call::Link(from, _) if self.is_directory(from) => return None,
            Call::Link(from, to) => DiskOperation::Link { file: self.file(from)?, entry: self.entry(to)? },
            Call::Remove(path) if has_entries(path) => return None,
            Call::Remove(path) => DiskOperation::Remove { entry: self.entry(path)? },
            Call::Rename(from, to) | Call::Exchange(from, to)
                if is_nested(from, to) || self.file(from) == self.file(to) =>
            {
                return None;
            }
            Call::Rename(from, to) if self.file(to).is_some() && (self.is_directory(from) || self.is_directory(to)) => {
                return None;
            }
            Call::Rename(from, to) => DiskOperation::Rename { from: self.entry(from)?, to: self.entry(to)? },
            Call::Exchange(first, second) => {
                DiskOperation::Exchange { first: self.entry(first)?, second: self.entry(second)? }
            }
            Call::SetMode(path, mode) => DiskOperation::SetMode { file: self.file(path)?, mode },
            Call::Write(path, offset, length, byte) => {
                DiskOperation::Write { file: self.file(path)?, offset, data: self.spool(length, byte) }
            }
            Call::Truncate(path, size) => DiskOperation::Truncate { file: self.file(path)?, size },
            Call::Allocate { path, offset, length, keeps_size, zeroes } => {
                DiskOperation::Allocate { file: self.file(path)?, offset, length, keeps_size, zeroes }
            }
            Call::Sync(path) => DiskOperation::Sync(SyncScope::File(self.file(path)?)),
            Call::SyncData(path) => DiskOperation::Sync(SyncScope::Data(self.file(path)?)),
            Call::SyncRange(path, offset) => {
                DiskOperation::Sync(SyncScope::Range { file: self.file(path)?, offset, length: 1 })
            }
            Call::SyncEverything => DiskOperation::Sync(SyncScope::Everything),
            Call::Print => DiskOperation::Print,
        })
    }
}
