//! Reads and compares the content of SQLite databases, as the next program that opens them would find it.

use super::condition::{DataStoreAssessment, DataStoreCondition};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};
use rustc_hash::FxHashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const HEADER: [u8; 16] = *b"SQLite format 3\0";
/// The endings that SQLite adds to a database's name for its rollback journal, its write-ahead log and that log's index.
const COMPANION_SUFFIXES: [&str; 3] = ["-journal", "-wal", "-shm"];

/// Returns the database that a journal or a log belongs to. Any other path is returned as it is.
pub fn database_of(path: &Path) -> &Path {
    let name = path.as_os_str().as_bytes();
    let stem = COMPANION_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    stem.map_or(path, |stem| Path::new(OsStr::from_bytes(stem)))
}

/// Lists a database and the files that SQLite may keep beside it.
pub fn database_files(database: &Path) -> Vec<PathBuf> {
    let with_suffix = |suffix: &str| OsString::from_iter([database.as_os_str(), suffix.as_ref()]).into();
    [""].into_iter().chain(COMPANION_SUFFIXES).map(with_suffix).collect()
}

/// Whether a path holds a regular file that begins as an SQLite database does.
pub fn is_database(path: &Path) -> bool {
    let mut start = [0; HEADER.len()];
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        && File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
        && start == HEADER
}

/// The schema and rows of an SQLite database, regardless of their order and of where they are stored.
#[derive(Debug, Default, PartialEq)]
pub struct SqliteDatabaseContent {
    /// How often each row occurs, by a hash of its table's name and its values.
    rows: FxHashMap<u64, u64>,
    /// The first complaint of SQLite's integrity check. A sound database has one if it needs its program's own
    /// collations or functions.
    complaint: Option<String>,
}

impl SqliteDatabaseContent {
    /// Reads a database after SQLite has recovered it, which may change the file and its journal. A missing file reads
    /// as an empty database.
    pub fn read(path: &Path) -> rusqlite::Result<Self> {
        let mut content = Self::default();
        match path.symlink_metadata() {
            Err(_) => return Ok(content),
            Ok(metadata) if !metadata.is_file() => return Err(rusqlite::Error::InvalidPath(path.into())),
            Ok(_) => {}
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        content.add_rows(&connection, "SELECT type, name, sql FROM sqlite_schema")?;
        content.add_rows(&connection, "SELECT * FROM pragma_user_version WHERE user_version != 0")?;
        content.add_rows(&connection, "SELECT * FROM pragma_application_id WHERE application_id != 0")?;
        // A virtual table has no root page, and keeps its data in ordinary tables. The planner's statistics are no data.
        let sql =
            "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0 AND name NOT GLOB 'sqlite_stat*'";
        let tables: Vec<String> =
            connection.prepare(sql)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        for table in tables {
            content.add_rows(&connection, &format!("SELECT * FROM \"{}\" NOT INDEXED", table.replace('"', "\"\"")))?;
        }
        let verdict = connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0));
        content.complaint = Some(verdict.unwrap_or_else(|error| error.to_string())).filter(|verdict| verdict != "ok");
        Ok(content)
    }

    fn add_rows(&mut self, connection: &Connection, sql: &str) -> rusqlite::Result<()> {
        let mut statement = connection.prepare(sql)?;
        let columns = statement.column_count();
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let mut hasher = blake3::Hasher::new();
            let mut add = |kind: u8, bytes: &[u8]| {
                hasher.update(&[kind]).update(&bytes.len().to_le_bytes()).update(bytes);
            };
            add(b'q', sql.as_bytes());
            for column in 0..columns {
                match row.get_ref(column)? {
                    ValueRef::Null => add(b'n', &[]),
                    ValueRef::Integer(number) => add(b'i', &number.to_le_bytes()),
                    ValueRef::Real(number) => add(b'r', &number.to_le_bytes()),
                    ValueRef::Text(bytes) => add(b't', bytes),
                    ValueRef::Blob(bytes) => add(b'b', bytes),
                }
            }
            let mut hash = [0; 8];
            hasher.finalize_xof().fill(&mut hash);
            *self.rows.entry(u64::from_le_bytes(hash)).or_default() += 1;
        }
        Ok(())
    }

    /// Returns a number that only the same rows give, unless the integrity check has a complaint of its own here.
    pub fn fingerprint(&self, old: &Self, new: &Self) -> Option<u64> {
        let is_sound = self.complaint.is_none() || [&old.complaint, &new.complaint].contains(&&self.complaint);
        is_sound.then(|| self.rows.iter().fold(0, |sum: u64, (row, &count)| sum.wrapping_add(row.wrapping_mul(count))))
    }

    /// Counts the rows of `other` that this database lacks.
    fn rows_lacking_from(&self, other: &Self) -> u64 {
        other.rows.iter().map(|(row, &count)| count.saturating_sub(self.rows.get(row).copied().unwrap_or(0))).sum()
    }

    /// Compares the content after a faulted run with the content before and after the golden run.
    pub fn assess(&self, old: &Self, new: &Self) -> DataStoreAssessment {
        if self == new {
            return DataStoreAssessment::EXPECTED;
        }
        if self == old {
            return DataStoreAssessment::new(DataStoreCondition::Recoverable, "still has its old content");
        }
        if let Some(complaint) = &self.complaint
            && ![&old.complaint, &new.complaint].contains(&&self.complaint)
        {
            let complaint = complaint.lines().next_back().unwrap_or_default();
            return DataStoreAssessment::new(DataStoreCondition::Destroyed, format!("is corrupt: {complaint}"));
        }
        let (lacking, extra) = (self.rows_lacking_from(new), new.rows_lacking_from(self));
        let has_lost_rows = lacking > 0 && self.rows_lacking_from(old) > 0;
        DataStoreAssessment::new(
            if has_lost_rows { DataStoreCondition::Destroyed } else { DataStoreCondition::Incomplete },
            format!(
                "has neither its old content nor its new: {lacking} of the new rows missing, and {extra} others there"
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DataStoreCondition::*;
    use std::fs;

    const ACCOUNTS: &str = "CREATE TABLE t (name, money); INSERT INTO t VALUES ('a', 10), ('b', 10);";

    fn after(sql: &str) -> SqliteDatabaseContent {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        Connection::open(&path).unwrap().execute_batch(&format!("{ACCOUNTS} {sql}")).unwrap();
        assert!(is_database(&path));
        SqliteDatabaseContent::read(&path).unwrap()
    }

    #[test]
    fn half_a_transfer_loses_data_and_half_an_import_does_not() {
        let condition = |actual, new| after(actual).assess(&after(""), &after(new)).condition;
        let debit = "UPDATE t SET money = 5 WHERE name = 'a';";
        let transfer = "UPDATE t SET money = iif(name = 'a', 5, 15);";
        assert_eq!(condition("", transfer), Recoverable);
        assert_eq!(condition(debit, transfer), Destroyed);
        assert_eq!(condition("DELETE FROM t; INSERT INTO t VALUES ('b', 15), ('a', 5); VACUUM;", transfer), Expected);
        assert_eq!(condition("INSERT INTO t VALUES (1, 1);", "INSERT INTO t VALUES (1, 1), (1, 1);"), Incomplete);
        assert_eq!(condition("UPDATE t SET money = '10';", ""), Destroyed);
    }

    #[test]
    fn a_half_written_database_is_rolled_back_only_with_its_journal() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let connection = Connection::open(path("db")).unwrap();
        connection.execute_batch(&format!("{ACCOUNTS} BEGIN; UPDATE t SET money = 0;")).unwrap();
        connection.cache_flush().unwrap();
        for (from, to) in [("db", "kept"), ("db-journal", "kept-journal"), ("db", "alone")] {
            fs::copy(path(from), path(to)).unwrap();
        }
        assert_eq!(database_of(&path("kept-journal")), path("kept"));
        assert_eq!(SqliteDatabaseContent::read(&path("kept")).unwrap(), after(""));
        assert_ne!(SqliteDatabaseContent::read(&path("alone")).unwrap(), after(""));
    }
}
