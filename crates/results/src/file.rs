//! Creates, opens and locks a results file, and selects the variant that queries see.

use crate::lock::open_locked;
use crate::migration::{self, CompatibilityViews, ResultsFileKind};
use crate::rows::SqliteTypedQueryExt;
use crate::sqlite::{self, APPLICATION_ID, CURRENT_FORMAT};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use secrets::SecretRedactor;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The name of the only variant of a run that declares no variants.
pub const DEFAULT_VARIANT: &str = "default";

/// How long a connection waits for another process's transaction on the same file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);

/// An open SQLite file with the results of one campaign or service experiment, which may have several variants.
pub struct ResultsFile {
    pub(crate) connection: Connection,
    path: PathBuf,
    kind: ResultsFileKind,
    format: i32,
    compatibility_views: CompatibilityViews,
    /// Replaces the secrets in the records of a service experiment before they are stored.
    pub(crate) redactor: SecretRedactor,
    /// The variant to which rows are added.
    variant: String,
    /// Whether queries see only the rows of the selected variant.
    is_filtered: bool,
    /// The lock that keeps other runs from writing to the file.
    lock: Option<File>,
}

impl ResultsFile {
    /// Creates a file whose first contents `fill` writes, and locks it. The file appears whole or not at all. An
    /// existing file is an error unless `replace` is set.
    pub(crate) fn create_with(
        path: &Path,
        replace: bool,
        fill: impl FnOnce(&Connection) -> Result<()>,
    ) -> Result<Self> {
        let lock =
            create_atomically(path, replace, fill).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { lock: Some(lock), ..Self::open(path)? })
    }

    /// The path of the rollback journal that SQLite keeps beside a results file during a commit.
    pub fn journal_path(path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push("-journal");
        name.into()
    }

    /// Whether a path holds a results file. Only the header is read, so that another program's database is never
    /// locked or rolled back.
    pub fn is_results_file(path: &Path) -> bool {
        const APPLICATION_ID_OFFSET: u64 = 68;
        let mut id = [0; 4];
        File::open(path).and_then(|file| file.read_exact_at(&mut id, APPLICATION_ID_OFFSET)).is_ok()
            && i32::from_be_bytes(id) == APPLICATION_ID
    }

    /// Opens a results file of the current or an earlier format, without changing it. Queries see the current views
    /// and columns, with the rows of all variants.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let foreign = || format!("{name} is not a faultload results file");
        ensure!(fs::metadata(path).with_context(|| format!("cannot open {name}"))?.is_file(), foreign());
        // SQLite falls back to read-only. Write access lets it roll back a commit that a kill cut short.
        // The path is made absolute so that it is never taken for a URI.
        // One thread at a time uses a connection, so SQLite need not take a lock for every value that is read.
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        match connection.pragma_query_value(None, "application_id", |row| row.get(0)) {
            Ok(APPLICATION_ID) => ensure_whole(&connection, path)?,
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt) => bail!(cut_short_error(path)),
            Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
                bail!("cannot read {name}: {error}")
            }
            _ => bail!(foreign()),
        }
        let format = sqlite::read_format(&connection)?;
        ensure!(format >= 1, foreign());
        ensure!(format <= CURRENT_FORMAT, "{name} has format {format}, which needs a newer faultload");
        sqlite::configure(&connection)?;
        let inspect = || -> rusqlite::Result<_> {
            if format == 1 {
                migration::register_functions(&connection)?;
            }
            let kind = if connection.table_exists(None, "service")? {
                ResultsFileKind::Service
            } else {
                ResultsFileKind::Campaign
            };
            let views = CompatibilityViews::for_file(&connection, kind, format)?;
            if !views.is_empty() {
                views.install(&connection, None)?;
            }
            Ok((kind, views))
        };
        let (kind, compatibility_views) = inspect().with_context(|| format!("cannot read {name}"))?;
        Ok(Self {
            connection,
            path: path.into(),
            kind,
            format,
            compatibility_views,
            variant: DEFAULT_VARIANT.into(),
            redactor: SecretRedactor::default(),
            is_filtered: false,
            lock: None,
        })
    }

    /// Keeps any other campaign from writing to the file for as long as this value lives.
    pub fn lock_for_writing(&mut self) -> Result<()> {
        self.lock = Some(open_locked(&self.path).with_context(|| format!("cannot resume {}", self.path.display()))?);
        Ok(())
    }

    /// Closes the database, which must not be open across a fork, and returns the lock that keeps other runs out.
    pub fn into_lock(self) -> Option<File> {
        self.lock
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version of the results format in which the file is stored.
    pub(crate) fn format(&self) -> i32 {
        self.format
    }

    /// Whether the file holds a service experiment, as opposed to a campaign.
    pub fn is_service(&self) -> bool {
        self.kind == ResultsFileKind::Service
    }

    /// Lists the file's variants in the order in which they ran.
    pub fn variants(&self) -> Result<Vec<String>> {
        let table = if self.is_service() { "service" } else { "campaign" };
        self.connection.rows(&format!("SELECT variant FROM {table} ORDER BY rowid"), [])
    }

    /// The name of the selected variant.
    pub fn variant(&self) -> &str {
        &self.variant
    }

    /// Selects a variant: new rows are added to it, and queries see the rows of no other.
    pub fn select_variant(&mut self, variant: &str) -> Result<()> {
        self.compatibility_views.install(&self.connection, Some(variant))?;
        self.variant = variant.into();
        self.is_filtered = true;
        Ok(())
    }

    /// Makes queries see the rows of all variants, as they do in a file that has just been opened.
    pub fn select_all_variants(&mut self) -> Result<()> {
        self.compatibility_views.install(&self.connection, None)?;
        self.is_filtered = false;
        Ok(())
    }

    /// Rewrites a campaign's file in the current format, unless it has all of that format already.
    pub(crate) fn upgrade_campaign(&mut self) -> Result<()> {
        if self.format == CURRENT_FORMAT && self.compatibility_views.is_empty() {
            return Ok(());
        }
        migration::upgrade_campaign(&mut self.connection).with_context(|| self.write_error_message())?;
        self.format = CURRENT_FORMAT;
        self.compatibility_views = CompatibilityViews::default();
        Ok(self.compatibility_views.install(&self.connection, self.is_filtered.then_some(&self.variant))?)
    }

    pub(crate) fn write_error_message(&self) -> String {
        format!("cannot write to {}", self.path.display())
    }
}

fn cut_short_error(path: &Path) -> anyhow::Error {
    anyhow!("{} was cut short or damaged, so rows may be missing; copy it again, or repeat the run", path.display())
}

/// Fails if a database's file has lost its end. SQLite itself reads the missing part of a last page as zeros.
fn ensure_whole(connection: &Connection, path: &Path) -> Result<()> {
    // The transaction keeps a running campaign from extending the file between the two measurements.
    let transaction = connection.unchecked_transaction()?;
    let pragma = |name| transaction.pragma_query_value(None, name, |row| row.get::<_, u32>(0).map(u64::from));
    let expected_length = pragma("page_count").and_then(|pages| Ok(pages * pragma("page_size")?));
    let expected_length = expected_length.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(fs::metadata(path)?.len() >= expected_length, cut_short_error(path));
    Ok(())
}

/// Fills a temporary database beside `path`, renames it into place, and returns the lock on it.
fn create_atomically(path: &Path, replace: bool, fill: impl FnOnce(&Connection) -> Result<()>) -> Result<File> {
    // If the path is a symbolic link, its target is replaced.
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
    // The draft needs no journal on disk, since it is thrown away whole if anything fails.
    connection.pragma_update(None, "journal_mode", "MEMORY")?;
    let transaction = connection.transaction()?;
    fill(&transaction)?;
    transaction.commit()?;
    connection.close().map_err(|(_, error)| error)?;
    // SQLite ignores an error from close(2), which is where some file systems report a failed write.
    draft.as_file().sync_all()?;
    let lock = open_locked(draft.path())?;
    // The journal is looked for first. In the other order it could belong to a run that has just taken the name.
    let has_journal = ResultsFile::journal_path(&path).try_exists()?;
    let exists = path.try_exists()?;
    let _lock_on_old_file = if replace && exists { Some(open_locked(&path)?) } else { None };
    if has_journal && (replace || !exists) {
        clear_stale_journal(&path, exists)?;
    }
    let persisted = if replace { draft.persist(&path) } else { draft.persist_noclobber(&path) };
    persisted.map_err(|failed| failed.error)?;
    sync_directory(directory)?;
    Ok(lock)
}

/// Removes the journal that a killed run left, which SQLite would otherwise play back into the new file. The old file
/// is rolled back first, so that it stays intact until it is replaced.
fn clear_stale_journal(path: &Path, has_old_file: bool) -> Result<()> {
    if has_old_file {
        match sqlite::read_format(&Connection::open(path)?) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::SystemIoFailure) => bail!(error),
            // Either reading the header has rolled the file back, or it is not a database.
            _ => {}
        }
    }
    match fs::remove_file(ResultsFile::journal_path(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => Ok(removed?),
    }
}

/// Makes a new directory entry survive a power loss, if the directory is readable and its file system supports that.
fn sync_directory(directory: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        Err(error) if matches!(error.kind(), PermissionDenied | InvalidInput | Unsupported) => Ok(()),
        synced => synced,
    }
}
