//! Runs SQL on a results file: users' queries and expectations, and the typed queries of reports.

use crate::file::ResultsFile;
use crate::rows::{SqlRowReader, SqliteTypedQueryExt};
use crate::{condition, json, schema, sqlite};
use anyhow::{Result, anyhow, ensure};
pub use rusqlite::types::Value;
use rusqlite::{Connection, Error, Statement};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use std::fmt;

/// The error for a query that names a table, column or function which does not exist.
#[derive(Debug)]
pub struct UnknownSqlNameError {
    /// SQLite's own message, such as `no such column: x`.
    pub message: String,
    /// The file's views with their columns, as a hint.
    pub views: String,
}

impl fmt::Display for UnknownSqlNameError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}; the views are {}", self.message, self.views)
    }
}

impl std::error::Error for UnknownSqlNameError {}

/// The columns and rows that a query returned, for SQL whose columns are not known beforehand.
pub struct QueryResult {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
}

impl QueryResult {
    /// Looks up a cell by its row and its column's name. A cell that does not exist reads as NULL.
    pub fn cell(&self, row: usize, column: &str) -> &Value {
        let index = self.columns.iter().position(|name| name == column);
        index.and_then(|index| self.rows.get(row)?.get(index)).unwrap_or(&Value::Null)
    }

    /// Reads a cell as a number, if it holds an integer or a real.
    pub fn number(&self, row: usize, column: &str) -> Option<f64> {
        match *self.cell(row, column) {
            Value::Integer(number) => Some(number as f64),
            Value::Real(number) => Some(number),
            _ => None,
        }
    }

    /// Reads a cell as text, if it holds text.
    pub fn text(&self, row: usize, column: &str) -> Option<&str> {
        if let Value::Text(text) = self.cell(row, column) { Some(text) } else { None }
    }
}

/// Converts each row of a query's result to a JSON object. A repeated column name gets `:2`, `:3` and so on appended,
/// so that no column is lost.
pub fn to_json(table: &QueryResult) -> Vec<Map<String, Json>> {
    let names = json::unique_names(&table.columns);
    table.rows.iter().map(|row| names.iter().cloned().zip(row.iter().map(json::from_value)).collect()).collect()
}

/// A query's result is serialised as the objects that [`to_json`] gives, without building them in memory first.
impl serde::Serialize for QueryResult {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = json::unique_names(&self.columns);
        serializer.collect_seq(self.rows.iter().map(|values| json::RowAsJsonObject { names: &names, values }))
    }
}

impl ResultsFile {
    /// Reads every row of a query into a struct, tuple or single value. A missing or mistyped column is an error.
    pub fn rows<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        self.connection.rows(sql, [])
    }

    /// Reads the first row of a query into a struct, tuple or single value. A query without rows is an error.
    pub fn row<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        self.connection.row(sql, [])
    }

    /// Reads the first row of a query into a struct, tuple or single value, or returns `None` if it has no rows.
    pub fn optional_row<T: DeserializeOwned>(&self, sql: &str) -> Result<Option<T>> {
        self.connection.optional_row(sql, [])
    }

    /// Passes the rows of a query to `visit` one at a time, for results that are too large to keep in memory.
    pub fn for_each_row(&self, sql: &str, visit: impl FnMut(SqlRowReader) -> Result<()>) -> Result<()> {
        self.connection.for_each_row(sql, [], visit)
    }

    /// Runs one SQL statement, which must be read-only, and returns all of its rows.
    pub fn query(&self, sql: &str) -> Result<QueryResult> {
        self.query_limited(sql, usize::MAX)
    }

    /// Runs one read-only SQL statement, and returns at most `max_rows` of its rows.
    pub fn query_limited(&self, sql: &str, max_rows: usize) -> Result<QueryResult> {
        select_limited(&self.connection, sql, max_rows).map_err(|error| self.add_views_hint(error))
    }

    /// Runs one read-only SQL statement, and passes its rows to `visit` in batches. The last batch may be empty.
    pub fn query_in_batches(&self, sql: &str, mut visit: impl FnMut(&QueryResult) -> Result<()>) -> Result<()> {
        const BATCH_ROWS: usize = 256;
        let mut statement = prepare(&self.connection, sql).map_err(|error| self.add_views_hint(error))?;
        condition::validate_comparisons(&self.connection, sql)?;
        let (columns, mut rows) = start_query(&mut statement)?;
        let mut batch = QueryResult { columns, rows: Vec::new() };
        loop {
            batch.rows = rows.by_ref().take(BATCH_ROWS).collect::<Result<_>>()?;
            visit(&batch)?;
            if batch.rows.len() < BATCH_ROWS {
                return Ok(());
            }
        }
    }

    /// Lists the views in an error about an unknown table or column. SQLite has no error code for those.
    fn add_views_hint(&self, error: anyhow::Error) -> anyhow::Error {
        if !error.to_string().starts_with("no such") {
            return error;
        }
        match describe_views(&self.connection) {
            Ok(views) => UnknownSqlNameError { message: error.to_string(), views }.into(),
            // The user's own mistake matters more than the failure to give a hint.
            Err(_) => error,
        }
    }

    /// Whether an SQL condition is true for every row of `summary`. A condition that is NULL does not hold.
    pub fn expectation_holds(&self, condition: &str) -> Result<bool> {
        let table = self.query(&expectation_sql(condition))?;
        Ok(table.rows.iter().all(|row| row[0] == Value::Integer(1)))
    }
}

/// Checks a user's SQL against an empty in-memory results file, so that mistakes show before anything runs.
pub struct SqlValidator(Connection);

impl SqlValidator {
    /// Makes a validator for SQL on a campaign's views.
    pub fn for_campaign() -> Result<Self> {
        let connection = sqlite::open_in_memory()?;
        schema::campaign::create(&connection)?;
        Ok(Self(connection))
    }

    /// Makes a validator for SQL on a service experiment's views, with the user's own sensors and measures.
    pub fn for_service(sensors: &[&str], measures: &[&str]) -> Result<Self> {
        let connection = sqlite::open_in_memory()?;
        schema::service::create(&connection, sensors, measures)?;
        Ok(Self(connection))
    }

    /// Checks that a query compiles, only reads, and compares no number with a text. The query is not run, since it
    /// might never end.
    pub fn validate_query(&self, sql: &str) -> Result<()> {
        prepare(&self.0, sql)?;
        condition::validate_comparisons(&self.0, sql)
    }

    /// Checks that a condition compiles as an expression on the `summary` view, and that a run could fail it.
    pub fn validate_expectation(&self, condition: &str) -> Result<()> {
        self.validate_query(&expectation_sql(condition))?;
        condition::ensure_can_fail(&self.0, condition.trim_end_matches([';', ' ']))
    }

    /// Lists the columns of the `summary` view.
    pub fn summary_columns(&self) -> Vec<String> {
        // A name that is no identifier fails when the validator is made, so the view can always be read.
        sqlite::stored_columns(&self.0, "summary").unwrap_or_default()
    }

    /// Lists the names of all views and of their columns, from which corrections of a typo are suggested.
    pub fn view_and_column_names(&self) -> Vec<String> {
        let sql = "SELECT DISTINCT iif(key, v.name, c.name) FROM sqlite_schema AS v, pragma_table_info(v.name) AS c,
            (SELECT 0 AS key UNION SELECT 1) WHERE v.type = 'view'";
        // Without the names, an error merely lacks its suggestion.
        self.0.rows(sql, []).unwrap_or_default()
    }
}

/// Wraps a user's condition for use in a larger expression. The line break ends any `--` comment in it.
pub(crate) fn parenthesized(condition: &str) -> String {
    format!("({}\n)", condition.trim_end_matches([';', ' ']))
}

/// Builds the query that evaluates an expectation.
fn expectation_sql(condition: &str) -> String {
    format!("SELECT {} IS TRUE FROM summary", parenthesized(condition))
}

fn to_user_error(error: Error) -> anyhow::Error {
    match error {
        Error::SqlInputError { msg, .. } | Error::SqliteFailure(_, Some(msg)) => anyhow!(msg),
        Error::MultipleStatement => anyhow!("give one SQL statement at a time"),
        other => anyhow!(other),
    }
}

fn prepare<'a>(connection: &'a Connection, sql: &str) -> Result<Statement<'a>> {
    ensure!(!sql.trim().is_empty(), "the query is empty; try: SELECT * FROM summary");
    let statement = connection.prepare(&condition::expand_percentages(sql)).map_err(to_user_error)?;
    ensure!(
        statement.readonly() && statement.column_count() > 0,
        "a query must be a SELECT; results are never changed"
    );
    ensure!(statement.parameter_count() == 0, "a query takes no parameters; write their values in it");
    Ok(statement)
}

fn select_limited(connection: &Connection, sql: &str, max_rows: usize) -> Result<QueryResult> {
    let mut statement = prepare(connection, sql)?;
    let (columns, rows) = start_query(&mut statement)?;
    Ok(QueryResult { rows: rows.take(max_rows).collect::<Result<_>>()?, columns })
}

/// Starts a prepared query, and returns the names of its columns and an iterator over its rows.
fn start_query(statement: &mut Statement) -> Result<(Vec<String>, impl Iterator<Item = Result<Vec<Value>>>)> {
    let columns = statement.column_names().map(String::from).collect();
    let count = statement.column_count();
    let rows =
        statement.query_map([], move |row| (0..count).map(|index| row.get(index)).collect()).map_err(to_user_error)?;
    Ok((columns, rows.map(|row| row.map_err(to_user_error))))
}

/// Lists each view with its columns, leaving out the many ends of confidence intervals.
fn describe_views(connection: &Connection) -> rusqlite::Result<String> {
    let sql = "SELECT group_concat(view, ', ') FROM (
        SELECT v.name || '(' || (SELECT group_concat(name, ', ') FROM pragma_table_info(v.name)
            WHERE name NOT LIKE '%_low' AND name NOT LIKE '%_high') || ')' AS view
        FROM (SELECT name, type FROM main.sqlite_schema UNION SELECT name, type FROM temp.sqlite_schema) AS v
        WHERE type = 'view' ORDER BY name DESC)";
    connection.query_row(sql, [], |row| row.get(0))
}
