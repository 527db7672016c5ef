//! Tells the files that hold a program's data from those that it only keeps for its own use: caches, locks and
//! temporary files.

use crate::outputs::ProgramOutputPaths;
use rustc_hash::FxHashSet;
use sandbox::ComparableFileState;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use tracer::SerializableOsString;

/// The names of directories whose content a program makes again if it is missing.
const CACHE_DIRECTORIES: [&str; 3] = ["__pycache__", "_cacache", "node-compile-cache"];
/// The endings that SQLite adds to a database's name for the files that belong to it.
const SQLITE_SUFFIXES: [&str; 3] = ["-journal", "-wal", "-shm"];
/// The starts of the names of directories that runtimes and test runners leave behind for their own use.
const RUNTIME_DIRECTORY_PREFIXES: [&str; 3] = ["hsperfdata_", "pytest-of-", "v8-compile-cache"];
const TEMPORARY_PREFIXES: [&str; 5] = ["tmp", ".tmp", "temp", ".#", ".nfs"];
const TEMPORARY_SUFFIXES: [&str; 7] = [".tmp", ".temp", ".part", ".swp", "~", "-journal", "-shm"];
const LOCK_SUFFIXES: [&str; 4] = [".lock", ".lck", ".pid", "LOCK"];

/// The files through which the C library finds the names of users and hosts. It carries on without them.
const NAME_SERVICE_FILES: [&str; 5] =
    ["/etc/nsswitch.conf", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/services"];
/// The places of locales and time zones, without which the C library falls back on English and UTC.
const LOCALE_PATHS: [&str; 5] =
    ["/usr/lib/locale", "/usr/share/locale", "/usr/share/zoneinfo", "/etc/localtime", "/etc/locale.alias"];

fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Whether a file or a directory is hidden and calls itself a cache, as `.cache`, `.mypy_cache` and `.eslintcache` do.
fn is_hidden_cache_name(name: &str) -> bool {
    let name = SQLITE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    name.starts_with('.') && name.ends_with("cache")
}

/// Whether a file is the table of readers that LMDB keeps beside a database, and fills anew when it opens that.
fn is_lmdb_lock_table(path: &Path) -> bool {
    let name = file_name(path);
    name == "lock.mdb" || name.strip_suffix("-lock").is_some_and(|database| path.with_file_name(database).is_file())
}

/// Whether a file is named like a lock. Files such as `Cargo.lock` are too, so the name alone proves nothing.
pub fn has_lock_name(path: &Path) -> bool {
    let name = file_name(path);
    name == "lock" || LOCK_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether a file is named like a temporary file or a lock.
pub fn has_temporary_name(path: &Path) -> bool {
    let name = file_name(path);
    has_lock_name(path)
        || TEMPORARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || TEMPORARY_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether a file is named like one that holds a process id, which is worthless once that process has ended.
pub fn has_pid_name(path: &Path) -> bool {
    path.extension() == Some(OsStr::new("pid"))
}

/// Whether a file is named like a log, in which a program may tell of an error.
pub fn has_log_name(path: &Path) -> bool {
    file_name(path) == "log" || path.extension() == Some(OsStr::new("log"))
}

/// What the golden run and the command line show about the purpose of a program's files.
pub struct ProgramFileRoles {
    directory: PathBuf,
    /// The command's arguments as absolute paths. What the user names is data, wherever it lies.
    named: Vec<PathBuf>,
    /// The paths that the golden run created and removed again.
    temporary: FxHashSet<PathBuf>,
    /// The directories that the golden run created only to hold caches.
    cache_parents: FxHashSet<PathBuf>,
    /// Whether caches are all that the golden run puts out, which makes them its data.
    builds_caches: bool,
    uses_name_service: bool,
}

impl ProgramFileRoles {
    /// `modified` lists the paths that the golden run created, changed or removed.
    pub fn new(
        directory: &Path,
        command: &[SerializableOsString],
        golden: &ProgramOutputPaths,
        modified: &[PathBuf],
        uses_name_service: bool,
    ) -> Self {
        let is_temporary = |path: &&PathBuf| !golden.changes.contains_key(*path) && path.symlink_metadata().is_err();
        let mut roles = Self {
            directory: directory.into(),
            named: command.iter().skip(1).map(|word| directory.join(word.path())).collect(),
            temporary: modified.iter().filter(is_temporary).cloned().collect(),
            cache_parents: FxHashSet::default(),
            builds_caches: false,
            uses_name_service,
        };
        let (caches, others): (Vec<_>, Vec<_>) = golden.changes.iter().partition(|(path, _)| roles.is_cache(path));
        let data: Vec<_> = others.into_iter().filter(|(_, change)| !change.after.is_directory()).collect();
        let is_new =
            |path: &Path| golden.changes.get(path).is_some_and(|change| change.before == ComparableFileState::Absent);
        let holds_data: FxHashSet<_> = data.iter().flat_map(|(path, _)| path.ancestors()).collect();
        let parents = caches.iter().flat_map(|(path, _)| path.ancestors());
        roles.cache_parents = parents.filter(|up| is_new(up) && !holds_data.contains(up)).map(Path::to_owned).collect();
        let prints_nothing = golden.stdout.metadata().is_ok_and(|stdout| stdout.len() == 0);
        roles.builds_caches = data.is_empty() && prints_nothing && !caches.is_empty();
        roles
    }

    /// Whether a path is in a cache. The directories that lead to the working directory, or to a path that the user
    /// has named, do not count.
    pub fn is_cache(&self, path: &Path) -> bool {
        let is_cache_directory = |directory: &Path| {
            let name = file_name(directory);
            let has_cache_name = match &*name {
                "telemetry" => directory.ends_with("go/telemetry"),
                name => CACHE_DIRECTORIES.contains(&name) || is_hidden_cache_name(name),
            };
            (has_cache_name || RUNTIME_DIRECTORY_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
                && !self.directory.starts_with(directory)
                && !self.named.iter().any(|named| named.starts_with(directory))
        };
        !self.builds_caches
            && (self.cache_parents.contains(path)
                || is_lmdb_lock_table(path)
                || path.ancestors().any(is_cache_directory))
    }

    /// Whether a file that exists neither before nor after the golden run is known to be a temporary one.
    pub fn is_temporary(&self, path: &Path) -> bool {
        has_temporary_name(path) || path.ancestors().any(|up| self.temporary.contains(up))
    }

    /// Whether a file is one that the C library consults by itself for names, locales or time zones, and can do
    /// without.
    pub fn is_system_lookup(&self, path: &Path) -> bool {
        let is_name_service = self.uses_name_service && NAME_SERVICE_FILES.iter().any(|file| path == Path::new(file));
        (is_name_service || LOCALE_PATHS.iter().any(|start| path.starts_with(start)))
            && !self.named.iter().any(|named| *named != self.directory && path.starts_with(named))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandbox::SandboxFileChange;

    fn roles(directory: &str, command: &[&str], written: &[&str]) -> ProgramFileRoles {
        let created = |path: &&str| {
            let after = ComparableFileState::File { mode: 0o644, content: path.into() };
            (path.into(), SandboxFileChange { before: ComparableFileState::Absent, after })
        };
        let golden = ProgramOutputPaths { stdout: "/dev/null".into(), changes: written.iter().map(created).collect() };
        let command: Vec<_> = command.iter().map(SerializableOsString::new).collect();
        ProgramFileRoles::new(Path::new(directory), &command, &golden, &[], true)
    }

    #[test]
    fn a_cache_is_data_if_it_is_all_that_is_made_or_the_user_works_in_it() {
        let compiled = "/job/__pycache__/a.pyc";
        assert!(roles("/job", &["python3"], &[compiled, "/job/out"]).is_cache(Path::new(compiled)));
        assert!(!roles("/job", &["python3"], &[compiled]).is_cache(Path::new(compiled)));
        let out = "/home/.cache/job/out";
        assert!(!roles("/home/.cache/job", &["save"], &[out, "/other"]).is_cache(Path::new(out)));
        assert!(!roles("/job", &["save", out], &[out, "/other"]).is_cache(Path::new(out)));
    }

    #[test]
    fn a_hidden_file_or_directory_whose_name_ends_in_cache_is_one() {
        let roles = roles("/job", &["build"], &["/job/out"]);
        for cache in ["/home/.cargo/.global-cache", "/home/.cargo/.global-cache-journal", "/job/.mypy_cache/a.json"] {
            assert!(roles.is_cache(Path::new(cache)), "{cache}");
        }
        for data in ["/job/geocache", "/home/.memcache.conf"] {
            assert!(!roles.is_cache(Path::new(data)), "{data}");
        }
    }

    #[test]
    fn a_lock_table_is_a_cache_only_beside_its_database() {
        let roles = roles("/job", &["dump"], &["/job/out"]);
        for (path, is_cache) in [("/job/db/lock.mdb", true), ("/etc/passwd-lock", true), ("/job/package-lock", false)] {
            assert_eq!(roles.is_cache(Path::new(path)), is_cache, "{path}");
        }
    }

    #[test]
    fn a_system_file_that_the_user_names_is_input() {
        let passwd = Path::new("/etc/passwd");
        assert!(roles("/job", &["tar", "cf", "a", "."], &[]).is_system_lookup(passwd));
        assert!(!roles("/job", &["tar", "cf", "a", "/etc"], &[]).is_system_lookup(passwd));
    }
}
