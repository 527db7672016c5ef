//! What every SQLite connection of this crate needs: the file's header marks, added SQL functions, and quoting.

use rusqlite::config::DbConfig;
use rusqlite::functions::FunctionFlags;
use rusqlite::{Connection, Result};

/// The `application_id` that marks a database as a faultload results file. It spells "FLTL".
pub const APPLICATION_ID: i32 = 0x464c_544c;
/// The version of the results format that this crate writes, kept in `user_version`.
pub const CURRENT_FORMAT: i32 = 2;

/// Prepares a new connection for the views and for users' queries.
pub fn configure(connection: &Connection) -> Result<()> {
    // Otherwise SQLite takes a mistyped "column" in double quotes for a string.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    // The bundled SQLite is built without the mathematical functions that other clients have.
    let flags = FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    connection.create_scalar_function("sqrt", 1, flags, |call| Ok(call.get::<Option<f64>>(0)?.map(f64::sqrt)))
}

pub fn open_in_memory() -> Result<Connection> {
    let connection = Connection::open_in_memory()?;
    configure(&connection)?;
    Ok(connection)
}

/// Marks a database as a results file of the current format.
pub fn write_header(connection: &Connection) -> Result<()> {
    connection
        .execute_batch(&format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {CURRENT_FORMAT};"))
}

/// Reads the version of the results format from a database's header.
pub fn read_format(connection: &Connection) -> Result<i32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Lists the views that are stored in a database, leaving out the connection's temporary ones.
pub fn stored_views(connection: &Connection) -> Result<Vec<String>> {
    let mut statement = connection.prepare("SELECT name FROM main.sqlite_schema WHERE type = 'view'")?;
    statement.query_map([], |row| row.get(0))?.collect()
}

/// Lists the columns of a stored table or view. The list is empty if there is no such table or view.
pub fn stored_columns(connection: &Connection, name: &str) -> Result<Vec<String>> {
    let mut statement = connection.prepare_cached("SELECT name FROM pragma_table_info(?, 'main')")?;
    statement.query_map([name], |row| row.get(0))?.collect()
}

/// Quotes the name of a table, view or column for use in SQL.
pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes text as an SQL string literal, for statements such as `CREATE VIEW` that take no parameters.
pub fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
