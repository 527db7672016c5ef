//! Reads what recorder.c wrote about one program on one file system.

use crate::support::Snapshot;
use faultload_disk::{DiskOperation, DiskTrace, EntryName, FileId, FileKind, SpoolRange, SyncScope};
use std::collections::HashMap;
use std::path::Path;

/// One run of a program, and the states that the kernel recovered from cuts of its block writes.
#[derive(Clone, Default)]
pub struct RecordedRun {
    pub schedule: String,
    pub trace: DiskTrace,
    pub spool: Vec<u8>,
    /// The states in order, each with the most operations that can have returned while the disk held it.
    pub states: Vec<(usize, Snapshot)>,
    files_by_inode: HashMap<u64, FileId>,
}

/// A line of a recording, as its words, with the bytes that follow it.
struct Record<'a> {
    words: Vec<&'a str>,
    bytes: &'a [u8],
}

impl<'a> Record<'a> {
    fn take(input: &mut &'a [u8]) -> Self {
        let end = input.iter().position(|&byte| byte == b'\n').expect("the recording is cut short");
        let words: Vec<_> = str::from_utf8(&input[..end]).unwrap().split(' ').collect();
        let length = if matches!(words[0], "file" | "create" | "write") { words[3].parse().unwrap() } else { 0 };
        let bytes;
        (bytes, *input) = input[end + 1..].split_at(length);
        Self { words, bytes }
    }

    fn take_tree(input: &mut &'a [u8]) -> Vec<Self> {
        std::iter::repeat_with(|| Self::take(input)).take_while(|record| record.words[0] != "end").collect()
    }

    fn number(&self, index: usize) -> u64 {
        self.words[index].parse().unwrap()
    }
}

impl RecordedRun {
    fn spool(&mut self, bytes: &[u8]) -> SpoolRange {
        self.spool.extend(bytes);
        SpoolRange { offset: (self.spool.len() - bytes.len()) as u64, length: bytes.len() as u64 }
    }

    fn entry(&self, path: &str) -> EntryName {
        let mut names = Path::new(path).iter().skip(1);
        let first = EntryName { directory: FileId::ROOT, name: names.next().unwrap().into() };
        names
            .fold(first, |parent, name| EntryName { directory: self.trace.lookup(&parent).unwrap(), name: name.into() })
    }

    /// Adds the inode of a `file` or `create` record.
    fn new_file(&mut self, record: &Record) -> FileId {
        let mode = record.number(2) as u32;
        let kind = match mode & libc::S_IFMT {
            libc::S_IFDIR => FileKind::Directory,
            libc::S_IFLNK => FileKind::Symlink(str::from_utf8(record.bytes).unwrap().into()),
            _ => FileKind::Regular,
        };
        let file = self.trace.new_file(kind, mode & !libc::S_IFMT);
        self.files_by_inode.insert(record.number(1), file);
        file
    }

    fn operation(&mut self, record: &Record) -> DiskOperation {
        let file = |run: &Self| run.files_by_inode[&record.number(1)];
        let (words, number) = (&record.words, |index| record.number(index));
        match words[0] {
            "create" => DiskOperation::Create { file: self.new_file(record), entry: Some(self.entry(words[4])) },
            "link" => DiskOperation::Link { file: file(self), entry: self.entry(words[2]) },
            "remove" => DiskOperation::Remove { entry: self.entry(words[1]) },
            "rename" => DiskOperation::Rename { from: self.entry(words[1]), to: self.entry(words[2]) },
            "exchange" => DiskOperation::Exchange { first: self.entry(words[1]), second: self.entry(words[2]) },
            "chmod" => DiskOperation::SetMode { file: file(self), mode: number(2) as u32 & !libc::S_IFMT },
            "write" => DiskOperation::Write { file: file(self), offset: number(2), data: self.spool(record.bytes) },
            "truncate" => DiskOperation::Truncate { file: file(self), size: number(2) },
            "allocate" => {
                let punches = number(2) != 0;
                let (offset, length) = (number(3), number(4));
                DiskOperation::Allocate { file: file(self), offset, length, keeps_size: punches, zeroes: punches }
            }
            "fsync" => DiskOperation::Sync(SyncScope::File(file(self))),
            "fdatasync" => DiskOperation::Sync(SyncScope::Data(file(self))),
            "sync-range" => {
                DiskOperation::Sync(SyncScope::Range { file: file(self), offset: number(2), length: number(3) })
            }
            "syncfs" => DiskOperation::Sync(SyncScope::Everything),
            other => panic!("unknown record {other}"),
        }
    }
}

pub fn parse(mut input: &[u8]) -> Vec<RecordedRun> {
    assert_eq!(Record::take(&mut input).words, ["initial"]);
    let mut initial = RecordedRun::default();
    let tree = Record::take_tree(&mut input);
    initial.files_by_inode.insert(tree[0].number(1), FileId::ROOT);
    for record in &tree[1..] {
        let (file, content) = (initial.new_file(record), initial.spool(record.bytes));
        initial.trace.set_existing_content(file, content);
        initial.trace.add_existing(initial.entry(record.words[4]), file);
    }
    let mut runs: Vec<RecordedRun> = Vec::new();
    loop {
        let record = Record::take(&mut input);
        match (record.words[0], runs.last_mut()) {
            ("done", _) => return runs,
            ("run", _) => runs.push(RecordedRun { schedule: record.words[1].into(), ..initial.clone() }),
            ("state", Some(run)) => {
                let describe = |file: &Record| {
                    (file.words[4]["./".len()..].into(), (file.number(2) as u32 & !libc::S_IFMT, file.bytes.into()))
                };
                let state = Record::take_tree(&mut input)[1..].iter().map(describe).collect();
                run.states.push((record.number(1) as usize, state));
            }
            (_, run) => {
                let run = run.expect("an operation precedes the first run");
                let operation = run.operation(&record);
                run.trace.push(operation).unwrap();
            }
        }
    }
}
