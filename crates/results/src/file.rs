//! Makes and opens a results file.

use crate::schema;
use anyhow::{Context, Result, bail, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// That of a run which has no others.
pub const DEFAULT_VARIANT: &str = "default";

pub struct ResultsFile {
    pub(crate) connection: Connection,
    path: PathBuf,
    variant: String,
    /// Held while a campaign adds to the file.
    lock: Option<File>,
}

impl ResultsFile {
    /// The file appears whole or not at all. One that is there already is an error unless `replace` is set.
    pub(crate) fn create_with(
        path: &Path,
        replace: bool,
        fill: impl FnOnce(&Connection) -> Result<()>,
    ) -> Result<Self> {
        let create = || -> Result<File> {
            // Through a link, it is the file that is replaced.
            let path = match path.canonicalize() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(path)?,
                found => found?,
            };
            let directory = path.parent().unwrap_or(&path);
            let draft = tempfile::Builder::new()
                .prefix(".faultload")
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(directory)?;
            let mut connection = Connection::open(draft.path())?;
            // A draft that goes wrong is thrown away whole.
            connection.pragma_update(None, "journal_mode", "MEMORY")?;
            let transaction = connection.transaction()?;
            fill(&transaction)?;
            transaction.commit()?;
            connection.close().map_err(|(_, error)| error)?;
            // SQLite passes over an error in closing, which is where some file systems report a failed write.
            draft.as_file().sync_all()?;
            let lock = open_locked(draft.path())?;
            // In this order, or the journal could be that of a run which has just taken the name.
            let (has_journal, exists) = (Self::journal_path(&path).try_exists()?, path.try_exists()?);
            let _old = if replace && exists { Some(open_locked(&path)?) } else { None };
            if has_journal && (replace || !exists) {
                clear_stale_journal(&path, exists)?;
            }
            if replace { draft.persist(&path) } else { draft.persist_noclobber(&path) }
                .map_err(|failed| failed.error)?;
            sync_directory(directory)?;
            Ok(lock)
        };
        let lock = create().with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { lock: Some(lock), ..Self::open(path)? })
    }

    /// SQLite's own file beside the results, which exists during a commit.
    pub fn journal_path(path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push("-journal");
        name.into()
    }

    /// Whether a file is ours, by its header alone: another program's database is not to be locked or rolled back.
    pub fn is_results_file(path: &Path) -> bool {
        const APPLICATION_AT: u64 = 68;
        let mut mark = [0; 4];
        File::open(path).and_then(|file| file.read_exact_at(&mut mark, APPLICATION_AT)).is_ok()
            && i32::from_be_bytes(mark) == schema::APPLICATION_ID
    }

    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let foreign = || format!("{name} is not a faultload results file");
        ensure!(fs::metadata(path).with_context(|| format!("cannot open {name}"))?.is_file(), foreign());
        // Writable if it can be, so that a commit which a kill cut short gets rolled back. A path is never a URI.
        let connection = Connection::open_with_flags(std::path::absolute(path)?, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(Duration::from_secs(600))?;
        let mark = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        match mark("application_id") {
            Ok(schema::APPLICATION_ID) => {}
            Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
                bail!("cannot read {name}: {error}")
            }
            _ => bail!(foreign()),
        }
        let version = mark("user_version")?;
        ensure!(version == schema::VERSION, "{name} has format {version}, which needs a newer faultload");
        schema::add_functions(&connection)?;
        Ok(Self { connection, path: path.into(), variant: DEFAULT_VARIANT.into(), lock: None })
    }

    /// Keeps any other campaign from writing to the file for as long as this value lives.
    pub fn lock_for_writing(&mut self) -> Result<()> {
        self.lock = Some(open_locked(&self.path).with_context(|| format!("cannot resume {}", self.path.display()))?);
        Ok(())
    }

    /// Closes the database, which must not be open across a fork, but keeps other runs from writing to it.
    pub fn into_lock(self) -> Option<File> {
        self.lock
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_service(&self) -> bool {
        self.connection.table_exists(None, "service").unwrap_or(false)
    }

    /// In the order in which they ran.
    pub fn variants(&self) -> Result<Vec<String>> {
        let table = if self.is_service() { "service" } else { "campaign" };
        let mut statement = self.connection.prepare(&format!("SELECT variant FROM {table} ORDER BY rowid"))?;
        Ok(statement.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// The one that is in focus.
    pub fn variant(&self) -> &str {
        &self.variant
    }

    /// From now on rows are added to this variant, and queries see no other.
    pub fn select_variant(&mut self, variant: &str) -> Result<()> {
        let mut statement = self.connection.prepare("SELECT name FROM main.sqlite_schema WHERE type = 'view'")?;
        let views = statement.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
        for view in views {
            let (view, text) = (view.replace('"', "\"\""), variant.replace('\'', "''"));
            self.connection.execute_batch(&format!(
                r#"DROP VIEW IF EXISTS temp."{view}";
                CREATE TEMP VIEW "{view}" AS SELECT * FROM main."{view}" WHERE variant = '{text}'"#
            ))?;
        }
        self.variant = variant.into();
        Ok(())
    }
}

/// A journal that a killed run left would be played into a new file, but the old one needs it until it is replaced.
fn clear_stale_journal(path: &Path, has_old_file: bool) -> Result<()> {
    if has_old_file {
        match Connection::open(path)?.pragma_query_value(None, "user_version", |_| Ok(())) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::SystemIoFailure) => bail!(error),
            // It has been rolled back, or it is no database.
            _ => {}
        }
    }
    fs::remove_file(ResultsFile::journal_path(path))
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error.into()) })
}

/// Makes a new name outlast a power loss, where the directory can be read and its file system can do that.
fn sync_directory(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        Err(error) if matches!(error.kind(), PermissionDenied | InvalidInput | Unsupported) => Ok(()),
        synced => synced,
    }
}

fn open_locked(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    ensure!(file.try_lock().is_ok(), "another campaign is writing to it; wait for that one, or choose another --out");
    Ok(file)
}
