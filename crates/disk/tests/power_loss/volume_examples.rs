//! Short sequences of calls on the live file system, whose state after a power loss is worked out by hand.

use crate::support::{OWNER, new_file_system};
use faultload_disk::{
    BLOCK_SIZE, LostNames, PowerLossMemoryFileSystem, PowerLossOptions, PowerLossReport, ROOT_INODE as ROOT,
    SECTOR_SIZE,
};
use libc::{EEXIST, EINVAL, ENAMETOOLONG, ENOENT, ENOTEMPTY, RENAME_EXCHANGE, RENAME_NOREPLACE, S_IFDIR, S_IFREG};
use rng::SeededRng;
use std::collections::BTreeSet;
use std::path::Path;

/// A file system with shorthand for the tests.
struct Disk(PowerLossMemoryFileSystem);

impl Disk {
    fn new() -> Self {
        Self(new_file_system())
    }

    fn create(&mut self, directory: u64, name: &str, text: &str) -> u64 {
        let file = self.0.create(directory, name.as_ref(), S_IFREG, OWNER, &[]).unwrap();
        self.write(file, 0, text);
        file
    }

    /// Creates a file, and syncs both it and its directory.
    fn create_durably(&mut self, directory: u64, name: &str, text: &str) -> u64 {
        let file = self.create(directory, name, text);
        self.sync(&[file, directory]);
        file
    }

    fn make_durable_directory(&mut self, parent: u64, name: &str) -> u64 {
        let directory = self.0.create(parent, name.as_ref(), S_IFDIR, OWNER, &[]).unwrap();
        self.sync(&[parent]);
        directory
    }

    fn write(&mut self, file: u64, offset: u64, text: &str) {
        self.0.write(file, offset, text.as_bytes()).unwrap();
    }

    fn resize(&mut self, file: u64, size: u64) {
        self.0.resize(file, size).unwrap();
    }

    fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<(), i32> {
        self.0.rename((from.0, from.1.as_ref()), (to.0, to.1.as_ref()), flags)
    }

    fn sync(&mut self, inodes: &[u64]) {
        for &inode in inodes {
            self.0.sync(inode, false).unwrap();
        }
    }

    fn lose_power(&mut self, lost_names: LostNames) -> PowerLossReport {
        self.0.lose_power(PowerLossOptions { lost_names, torn_writes: None })
    }

    fn tear(&mut self, seed: u64) {
        self.0
            .lose_power(PowerLossOptions { torn_writes: Some(SeededRng::new(seed, 0)), ..PowerLossOptions::default() });
    }

    fn read(&mut self, path: &str) -> Option<String> {
        let file = Path::new(path).iter().try_fold(ROOT, |directory, name| self.0.lookup(directory, name)).ok()?;
        Some(String::from_utf8(self.0.inode(file).unwrap().content.read(0, usize::MAX)).unwrap())
    }
}

#[test]
fn synced_data_survives_and_the_report_is_empty() {
    let mut disk = Disk::new();
    disk.create_durably(ROOT, "log", "kept");
    assert_eq!(disk.lose_power(LostNames::Posix).to_string(), "dropped 0 unsynced bytes in 0 files");
    assert_eq!(disk.read("log").unwrap(), "kept");
}

#[test]
fn unsynced_overwrites_and_appends_are_lost_and_counted() {
    let mut disk = Disk::new();
    let directory = disk.make_durable_directory(ROOT, "wal");
    let log = disk.create_durably(directory, "log", "aaaa");
    disk.write(log, 2, "abbb");
    disk.create(ROOT, "new", "x");
    // In the log, one byte changed and two were appended.
    assert_eq!(disk.lose_power(LostNames::None).to_string(), "dropped 4 unsynced bytes in 2 files, most in wal/log");
    assert_eq!(disk.read("wal/log").unwrap(), "aaaa");
    assert_eq!(disk.read("new").unwrap(), "");
}

#[test]
fn syncing_a_new_file_saves_its_name_and_all_earlier_ones_on_ext4_but_not_under_posix() {
    for (lost_names, evidence, expected) in [(LostNames::Ext4, 1, Some("data")), (LostNames::Posix, 3, None)] {
        let mut disk = Disk::new();
        disk.create(ROOT, "earlier", "");
        let file = disk.create(ROOT, "file", "data");
        disk.create(ROOT, "later", "");
        disk.sync(&[file]);
        assert_eq!(disk.lose_power(lost_names).reverted_entries, evidence);
        assert_eq!(disk.read("file").as_deref(), expected);
        assert_eq!((disk.read("earlier").is_some(), disk.read("later")), (expected.is_some(), None));
    }
}

#[test]
fn a_rename_without_a_sync_of_the_data_leaves_zeros() {
    let mut disk = Disk::new();
    disk.create_durably(ROOT, "config", "old");
    disk.create(ROOT, "temporary", "new");
    disk.rename((ROOT, "temporary"), (ROOT, "config"), 0).unwrap();
    disk.sync(&[ROOT]);
    disk.lose_power(LostNames::Ext4);
    assert_eq!(disk.read("config").unwrap(), "\0\0\0");
}

#[test]
fn the_sync_of_another_file_saves_a_truncation_and_so_leaves_an_empty_file() {
    let mut disk = Disk::new();
    let file = disk.create_durably(ROOT, "config", "old");
    disk.resize(file, 0);
    disk.write(file, 0, "new");
    let other = disk.create(ROOT, "other", "");
    disk.sync(&[other]);
    disk.lose_power(LostNames::Ext4);
    assert_eq!(disk.read("config").unwrap(), "");
}

#[test]
fn a_failed_sync_loses_its_blocks_unless_they_are_written_again() {
    let block = |letter: &str| letter.repeat(BLOCK_SIZE as usize);
    let mut disk = Disk::new();
    let file = disk.create_durably(ROOT, "file", &block("oo"));
    disk.write(file, 0, &block("nnn"));
    disk.0.fail_sync(file).unwrap();
    disk.write(file, BLOCK_SIZE, "n");
    disk.sync(&[file]);
    assert!(disk.read("file").unwrap() == block("nnn"));
    assert_eq!(disk.lose_power(LostNames::Ext4).lost_bytes, 2 * BLOCK_SIZE);
    assert!(disk.read("file").unwrap() == block("o") + &block("n") + &block("\0"));
}

#[test]
fn deleted_files_are_freed_although_nothing_is_synced() {
    let mut disk = Disk::new();
    for _ in 0..50_000 {
        disk.create(ROOT, "file", "");
        disk.0.remove(ROOT, "file".as_ref()).unwrap();
    }
    assert!(disk.0.inodes.len() < 33_000);
    disk.sync(&[ROOT]);
    assert_eq!(disk.0.inodes.len(), 1);
}

#[test]
fn an_atomic_replacement_is_old_until_its_directory_is_synced() {
    for (syncs_directory, expected) in [(false, "old"), (true, "new")] {
        let mut disk = Disk::new();
        disk.create_durably(ROOT, "config", "old");
        let temporary = disk.create(ROOT, "temporary", "new");
        disk.sync(&[temporary]);
        disk.rename((ROOT, "temporary"), (ROOT, "config"), 0).unwrap();
        if syncs_directory {
            disk.sync(&[ROOT]);
        }
        disk.lose_power(LostNames::Posix);
        assert_eq!(disk.read("config").unwrap(), expected);
        assert_eq!(disk.read("temporary"), None);
    }
}

#[test]
fn a_move_is_saved_whole_by_a_sync_of_either_directory() {
    for syncs_source in [true, false] {
        let mut disk = Disk::new();
        let [target, moved] = ["target", "moved"].map(|name| disk.make_durable_directory(ROOT, name));
        disk.create_durably(moved, "file", "data");
        disk.rename((ROOT, "moved"), (target, "moved"), 0).unwrap();
        disk.sync(&[if syncs_source { ROOT } else { target }]);
        disk.lose_power(LostNames::Posix);
        assert_eq!([disk.read("moved/file"), disk.read("target/moved/file")], [None, Some("data".into())]);
    }
}

#[test]
fn an_unsynced_deletion_is_undone_unless_names_are_kept() {
    for lost_names in [LostNames::None, LostNames::Ext4, LostNames::Posix] {
        let mut disk = Disk::new();
        disk.create_durably(ROOT, "file", "data");
        disk.0.remove(ROOT, "file".as_ref()).unwrap();
        disk.lose_power(lost_names);
        assert_eq!(disk.read("file").as_deref(), (lost_names != LostNames::None).then_some("data"));
    }
}

#[test]
fn hard_links_share_their_data_and_its_syncs() {
    let mut disk = Disk::new();
    let file = disk.create(ROOT, "first", "data");
    disk.0.link(ROOT, "second".as_ref(), file).unwrap();
    disk.sync(&[file, ROOT]);
    disk.write(file, 0, "lost");
    assert_eq!(disk.lose_power(LostNames::Posix).damaged_files, 1);
    disk.0.remove(ROOT, "first".as_ref()).unwrap();
    assert_eq!(disk.read("second").unwrap(), "data");
}

#[test]
fn a_truncation_lasts_only_once_it_is_synced() {
    for (is_synced, expected) in [(false, "abcdef"), (true, "ab\0\0")] {
        let mut disk = Disk::new();
        let file = disk.create_durably(ROOT, "file", "abcdef");
        disk.resize(file, 2);
        disk.resize(file, 4);
        if is_synced {
            disk.sync(&[file]);
        }
        disk.lose_power(LostNames::None);
        assert_eq!(disk.read("file").unwrap(), expected);
    }
}

#[test]
fn tearing_reaches_every_mix_of_old_and_new_sectors_and_repeats_for_a_seed() {
    let sectors = |letters: &str| letters.chars().map(|it| it.to_string().repeat(SECTOR_SIZE)).collect::<String>();
    let after_tearing = |seed| {
        let mut disk = Disk::new();
        let file = disk.create_durably(ROOT, "file", &sectors("oo"));
        disk.write(file, 0, &sectors("nnn"));
        disk.tear(seed);
        disk.read("file").unwrap()
    };
    let possible = ["oo", "on", "no", "nn"].iter().flat_map(|old| ["", "n", "\0"].map(|tail| format!("{old}{tail}")));
    let possible: BTreeSet<_> = possible.map(|letters| sectors(&letters)).collect();
    assert!((0..300).map(after_tearing).collect::<BTreeSet<_>>() == possible);
    assert!((0..20).all(|seed| after_tearing(seed) == after_tearing(seed)));
}

#[test]
fn a_deleted_file_takes_space_while_it_is_open() {
    let mut disk = Disk::new();
    let file = disk.create(ROOT, "file", "");
    disk.write(file, 10 * BLOCK_SIZE - 1, "ab");
    disk.0.adjust_references(file, 1);
    disk.0.adjust_handles(file, 1).unwrap();
    disk.0.remove(ROOT, "file".as_ref()).unwrap();
    assert_eq!(disk.0.used_bytes(), 2 * BLOCK_SIZE);
    disk.0.adjust_handles(file, -1).unwrap();
    assert_eq!(disk.0.used_bytes(), 0);
    disk.0.adjust_references(file, -1);
    disk.sync(&[ROOT]);
    assert!(disk.0.inode(file).is_err());
}

#[test]
fn calls_that_posix_forbids_fail_with_its_errors() {
    let mut disk = Disk::new();
    let [full, _] = ["full", "empty"].map(|name| disk.make_durable_directory(ROOT, name));
    disk.create(full, "file", "data");
    assert_eq!(disk.0.create(ROOT, "full".as_ref(), S_IFREG, OWNER, &[]), Err(EEXIST));
    assert_eq!(disk.0.create(ROOT, "x".repeat(256).as_ref(), S_IFREG, OWNER, &[]), Err(ENAMETOOLONG));
    assert_eq!(disk.0.remove(ROOT, "full".as_ref()), Err(ENOTEMPTY));
    assert_eq!(disk.rename((ROOT, "missing"), (ROOT, "other"), 0), Err(ENOENT));
    assert_eq!(disk.rename((ROOT, "empty"), (ROOT, "full"), 0), Err(ENOTEMPTY));
    assert_eq!(disk.rename((ROOT, "full"), (ROOT, "empty"), RENAME_NOREPLACE), Err(EEXIST));
    assert_eq!(disk.rename((ROOT, "full"), (ROOT, "other"), libc::RENAME_WHITEOUT), Err(EINVAL));
    assert_eq!(disk.rename((ROOT, "empty"), (ROOT, "full"), RENAME_EXCHANGE), Ok(()));
    assert_eq!(disk.read("empty/file").unwrap(), "data");
}
