//! What the tests share.

use faultload_disk::{DiskTrace, DiskTree, FileKind, FileOwner, PowerLossMemoryFileSystem, Spool, TreeEntry};
use proptest::test_runner::{Config, RngSeed};
use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

pub const OWNER: FileOwner = FileOwner { user: 1000, group: 1000 };

pub fn new_file_system() -> PowerLossMemoryFileSystem {
    PowerLossMemoryFileSystem::new(OWNER, true, || UNIX_EPOCH)
}

/// The mode and the bytes of every path in a state. The bytes of a symbolic link are its target.
pub type Snapshot = BTreeMap<String, (u32, Vec<u8>)>;

pub fn snapshot(trace: &DiskTrace, spool: &dyn Spool, tree: &DiskTree) -> Snapshot {
    let bytes = |entry: &TreeEntry| match trace.kind(entry.file) {
        FileKind::Symlink(target) => target.to_str().unwrap().into(),
        _ => entry.content.to_vec(spool).unwrap(),
    };
    tree.entries.iter().map(|entry| (entry.path.to_str().unwrap().into(), (entry.mode, bytes(entry)))).collect()
}

/// Writes a state briefly, as in `a=X*100+0*20 d=`. It gives only the length of a file with many runs of equal bytes.
pub fn describe(state: &Snapshot) -> String {
    let describe_run = |run: &[u8]| format!("{}*{}", if run[0] == 0 { '0' } else { char::from(run[0]) }, run.len());
    let describe_file = |(path, (mode, bytes)): (&String, &(u32, Vec<u8>))| {
        let runs: Vec<_> = bytes.chunk_by(u8::eq).map(describe_run).collect();
        let content = if runs.len() > 8 { format!("?*{}", bytes.len()) } else { runs.join("+") };
        let mode = if [0o644, 0o755].contains(mode) { String::new() } else { format!("({mode:o})") };
        format!("{path}{mode}={content}")
    };
    state.iter().map(describe_file).collect::<Vec<_>>().join(" ")
}

/// Returns how many times the usual number of tries the tests are to make.
pub fn effort() -> u32 {
    std::env::var("EFFORT").map_or(1, |effort| effort.parse().expect("EFFORT is a number"))
}

pub fn property_config(cases: u32) -> Config {
    Config { cases: cases * effort(), rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
