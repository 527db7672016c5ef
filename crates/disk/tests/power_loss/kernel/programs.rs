//! The programs that are run on the real file systems.

use crate::support::Snapshot;

/// A program with the files that it starts from.
pub struct Program {
    pub name: &'static str,
    /// A shell command that makes the files.
    pub setup: &'static str,
    pub command: String,
    /// What the kernel is made to do between the program's calls, in each run. recorder.c explains the letters.
    pub schedules: String,
    /// For a real program, the test for the loss that users would call a finding. It is given the state before the
    /// program, the state after it, and the state to judge. A small program has none, and every state counts.
    pub is_damaged: Option<fn(&Snapshot, &Snapshot, &Snapshot) -> bool>,
}

/// Two files, `a` and `b`, of 1,024 bytes each.
const TWO_FILES: &str = "calls create a write 0 1024 A create b write 0 1024 B";

/// The schedules under which every small program runs.
const SCHEDULES: &str = ".. .c .f sc wc rr1";

/// The small programs: a name, the arguments of calls.c, and further schedules that lead to its rarer states.
const SMALL_PROGRAMS: &[(&str, &str, &str)] = &[
    ("overwrite", "open a write 0 1024 X", ""),
    ("two-overwrites", "open a write 0 100 X open b write 0 100 Y mkdir done", "w. w./.c ../bc/.. ../b./.c"),
    ("ordered-writes", "open a write 1000 100 X fdatasync open b write 0 100 Y", ""),
    ("append", "open a write 1024 100 X write 1124 100 Y mkdir done", "w./.c"),
    (
        "long-file",
        "create c write 0 6000 X mkdir done",
        "hc tc Hc ../hc/sc ../h./sc ../../hc ../../tc ../../Hc ../../sc",
    ),
    ("truncate-and-write", "create a write 0 100 X close", ""),
    ("shorten", "open a truncate 600 mkdir done", ""),
    ("replace", "create new write 0 3000 X close rename new a", ""),
    ("replace-and-sync-directory", "create new write 0 100 X close rename new a open-directory . fsync", ""),
    ("careful-replace", "create new write 0 100 X fsync close rename new a open-directory . fsync", ""),
    ("copy-and-delete", "create c write 0 100 X close unlink a", "../../sc"),
    ("names", "mkdir d rename a d/a link b c symlink b e exchange c d/a unlink b", ""),
    ("sync-of-new-file", "rename a c mkdir d create d/new write 0 100 X fsync", ""),
    ("sync-of-other-directory", "mkdir d open-directory d fsync rename a c fsync", ""),
    ("sync-after-rename", "mkdir d open a rename a c chmod 0600 write 0 100 X fdatasync fsync", ".c/.. .c/.c/.."),
    ("rename-after-sync", "create new write 0 100 X fsync mkdir d rename new c", ""),
    (
        "link-after-sync",
        "create new write 0 100 X fsync link new c unlink new open b fsync rename b a",
        "../../.c/../../../.f",
    ),
    (
        "link-before-synced-rename",
        "create new write 0 100 X fsync link new c open b write 0 100 Y fsync rename b a",
        "../../.c/../../../.f",
    ),
    (
        "link-elsewhere-before-synced-rename",
        "mkdir d create d/new write 0 100 X fsync link d/new d/c open b write 0 100 Y fsync rename b a",
        "../../../.c/../../../.f",
    ),
    (
        "unlink-after-rename",
        "open-directory . fsync create new write 0 100 X fsync rename new a unlink b",
        "../../../../../.f ../../../.c/../.f ../.c/../../../.f",
    ),
    ("unlink-after-unsynced-rename", "mkdir d open-directory . fsync rename a c unlink b", "../../../.f ../.c/../.f"),
    ("unlink-after-creation", "mkdir d open-directory . fsync create c unlink b", "../../../.f"),
    ("punch-hole", "mkdir d open a punch 100 200 rmdir d", "w."),
    ("preallocate", "create c fallocate 8192 write 0 1024 X mkdir done", ""),
    ("synchronous-write", "open-dsync a write 0 100 X open b write 1024 100 Y syncfs", ""),
];

const GIT_SETUP: &str = "git config --global user.name a; git config --global user.email a@example.com; \
    git config --global maintenance.auto false; git init -q -b main --template= .; \
    echo 1 > f; git add f; git commit -q -m first; echo 2 > f; git add f";

fn bytes<'a>(state: &'a Snapshot, path: &str) -> Option<&'a Vec<u8>> {
    state.get(path).map(|(_, bytes)| bytes)
}

/// Whether neither `f` nor its compressed copy is whole.
fn lacks_both_copies(before: &Snapshot, after: &Snapshot, state: &Snapshot) -> bool {
    let mut copies = after.keys().filter(|path| path.starts_with("f."));
    bytes(state, "f") != bytes(before, "f") && copies.all(|path| bytes(state, path) != bytes(after, path))
}

fn is_neither_old_nor_new(before: &Snapshot, after: &Snapshot, state: &Snapshot) -> bool {
    ![before, after].iter().any(|whole| bytes(whole, "f") == bytes(state, "f"))
}

/// Whether the branch has left the old commit, while it or one of the objects is not whole.
fn has_broken_branch(before: &Snapshot, after: &Snapshot, state: &Snapshot) -> bool {
    const BRANCH: &str = ".git/refs/heads/main";
    let mut needed = after.keys().filter(|path| path.starts_with(".git/objects/") || *path == BRANCH);
    bytes(state, BRANCH) != bytes(before, BRANCH) && needed.any(|path| bytes(state, path) != bytes(after, path))
}

pub fn all() -> Vec<Program> {
    let real = |name, setup, command: &str, is_damaged: fn(&Snapshot, &Snapshot, &Snapshot) -> bool| Program {
        name,
        setup,
        command: command.into(),
        schedules: ".. .c sc rr1".into(),
        is_damaged: Some(is_damaged),
    };
    let small = |&(name, calls, more_schedules)| Program {
        name,
        setup: TWO_FILES,
        command: format!("calls {calls}"),
        schedules: format!("{SCHEDULES} {more_schedules}").trim().into(),
        is_damaged: None,
    };
    let real_programs = [
        real("gzip", "seq 999 > f", "gzip f", lacks_both_copies),
        real("gzip-synchronous", "seq 999 > f", "gzip --synchronous f", lacks_both_copies),
        real("sed", "seq 999 > f", "sed -i s/1/2/ f", is_neither_old_nor_new),
        real("zstd", "seq 999 > f", "zstd -q --single-thread --no-asyncio --rm f", lacks_both_copies),
        real("xz", "seq 999 > f", "xz -0 f", lacks_both_copies),
        real("bzip2", "seq 999 > f", "bzip2 f", lacks_both_copies),
        real("patch", "seq 999 > f; seq 2 999 | diff -u f - > p || true", "patch -s f p", is_neither_old_nor_new),
        real("git", GIT_SETUP, "git commit -q -m second", has_broken_branch),
    ];
    SMALL_PROGRAMS.iter().map(small).chain(real_programs).collect()
}
