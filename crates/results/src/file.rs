//! Makes, opens and adds to a results file.

use crate::{Campaign, Injection, schema};
use anyhow::{Context, Result, bail, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, params};
use std::fs::{self, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct ResultsFile {
    pub(crate) connection: Connection,
    path: PathBuf,
    /// Held while a campaign adds to the file.
    lock: Option<File>,
}

impl ResultsFile {
    /// The file appears whole or not at all. One that is there already is an error unless `replace` is set.
    pub fn create(path: &Path, campaign: &Campaign, replace: bool) -> Result<Self> {
        let create = || -> Result<File> {
            // Through a link, it is the file that is replaced.
            let path = &path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let draft = tempfile::Builder::new()
                .prefix(".faultload")
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(path.parent().unwrap_or(path))?;
            fill(Connection::open(draft.path())?, campaign)?;
            let lock = locked(draft.path())?;
            let _old = if replace && path.exists() { Some(locked(path)?) } else { None };
            if replace || !path.exists() {
                // A journal that a killed campaign left would be played into the new file.
                let _ = fs::remove_file(Self::journal_of(path));
            }
            if replace { draft.persist(path) } else { draft.persist_noclobber(path) }.map_err(|failed| failed.error)?;
            Ok(lock)
        };
        let lock = create().with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { lock: Some(lock), ..Self::open(path)? })
    }

    /// SQLite's own file beside the results, which exists during a commit.
    pub fn journal_of(path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push("-journal");
        name.into()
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
            Ok(schema::APPLICATION) => {}
            Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
                bail!("cannot read {name}: {error}")
            }
            _ => bail!(foreign()),
        }
        let version = mark("user_version")?;
        ensure!(version == schema::VERSION, "{name} has format {version}, which needs a newer faultload");
        schema::add_functions(&connection)?;
        Ok(Self { connection, path: path.into(), lock: None })
    }

    /// Keeps any other campaign from writing to the file for as long as this value lives.
    pub fn claim(&mut self) -> Result<()> {
        self.lock = Some(locked(&self.path).with_context(|| format!("cannot resume {}", self.path.display()))?);
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn recipe(&self) -> Result<String> {
        Ok(self.connection.query_row("SELECT recipe FROM recipe", [], |row| row.get(0))?)
    }

    /// The ids from 1 to `planned` that have no row yet, in order.
    pub fn missing(&self, planned: u64) -> Result<Vec<Range<u64>>> {
        let (mut statement, mut gaps, mut next) =
            (self.connection.prepare("SELECT id FROM injection ORDER BY id")?, Vec::new(), 1);
        for id in statement.query_map([], |row| row.get::<_, i64>(0))?.chain([Ok(planned as i64 + 1)]) {
            let id = id? as u64;
            gaps.extend((next < id).then_some(next..id));
            next = id + 1;
        }
        Ok(gaps)
    }

    /// Commits `rows`, which took `spent` since the last commit.
    pub fn add(&mut self, rows: &[Injection], spent: Duration) -> Result<()> {
        let mut add = || {
            let transaction = self.connection.transaction()?;
            rows.iter().try_for_each(|row| insert(&transaction, row))?;
            transaction.execute("UPDATE campaign SET seconds = seconds + ?", [spent.as_secs_f64()])?;
            transaction.commit()
        };
        add().with_context(|| format!("cannot write to {}", self.path.display()))
    }
}

fn locked(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    ensure!(file.try_lock().is_ok(), "another campaign is writing to it; wait for that one, or choose another --out");
    Ok(file)
}

fn fill(mut connection: Connection, campaign: &Campaign) -> rusqlite::Result<()> {
    let Campaign { command, seed, planned, instructions, shortcuts, repeatable, notes, recipe } = campaign;
    let transaction = connection.transaction()?;
    schema::create(&transaction)?;
    transaction.execute(
        "INSERT INTO campaign (command, seed, planned, instructions, shortcuts, repeatable, notes, tool_version)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        params![
            command,
            seed.to_string(),
            *planned as i64,
            instructions.map(|count| count as i64),
            shortcuts,
            repeatable,
            notes,
            env!("CARGO_PKG_VERSION")
        ],
    )?;
    transaction.execute("INSERT INTO recipe (recipe) VALUES (?)", [recipe])?;
    transaction.commit()
}

fn insert(connection: &Connection, row: &Injection) -> rusqlite::Result<()> {
    let signed = |number: Option<u64>| number.map(|number| number as i64);
    let mut statement = connection.prepare_cached(
        "INSERT INTO injection (id, model, fault, instruction, object, address, function, file, line,
            outcome, leaked, damaged, latency, ending, stderr, route, kind, odc, call, path, backtrace, difference, no_effect)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?;
    statement.insert(params![
        row.id as i64,
        row.model,
        row.fault,
        signed(row.instruction),
        row.object,
        row.address.map(|address| format!("{address:#x}")),
        row.function,
        row.file,
        row.line,
        row.outcome.name(),
        row.leaked,
        row.damaged,
        signed(row.latency),
        row.ending,
        row.stderr,
        row.route.name(),
        row.kind,
        row.odc,
        row.call,
        row.path,
        row.backtrace,
        row.difference,
        row.no_effect,
    ])?;
    Ok(())
}
