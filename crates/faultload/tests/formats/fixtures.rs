//! Gives each test its own copies of the kept results files.

use crate::support::TestEnvironment;
use std::fs;
use std::path::{Path, PathBuf};

pub const CAMPAIGNS: [&str; 7] =
    ["bits.db", "calls.db", "timed.db", "unfinished.db", "shard-1.db", "shard-2.db", "machine.db"];
pub const SERVICES: [&str; 2] = ["service-variants.db", "service-register.db"];

fn original(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/format-1").join(name)
}

/// Makes an environment whose working directory has a copy of every format-1 file.
pub fn with_old_files() -> TestEnvironment {
    let env = TestEnvironment::new();
    for name in CAMPAIGNS.into_iter().chain(SERVICES) {
        env.write(name, fs::read(original(name)).unwrap());
    }
    env
}

/// Asserts that every copy still has the bytes of its original.
#[track_caller]
pub fn assert_unchanged(env: &TestEnvironment) {
    for name in CAMPAIGNS.into_iter().chain(SERVICES) {
        assert!(fs::read(env.path(name)).unwrap() == fs::read(original(name)).unwrap(), "{name} has changed");
    }
}

/// Reads a file's format from its header, where SQLite keeps `user_version`.
pub fn stored_format(env: &TestEnvironment, name: &str) -> u32 {
    const USER_VERSION: std::ops::Range<usize> = 60..64;
    u32::from_be_bytes(fs::read(env.path(name)).unwrap()[USER_VERSION].try_into().unwrap())
}

/// Runs a query with `faultload query`, and returns its rows as CSV lines without the header.
#[track_caller]
pub fn csv_rows(env: &TestEnvironment, file: &str, sql: &str) -> Vec<String> {
    let output = env.run(&format!("faultload query {file} --format csv \"{sql}\"")).assert_success();
    output.stdout.lines().skip(1).map(String::from).collect()
}
