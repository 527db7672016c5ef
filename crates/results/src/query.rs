//! SQL over a results file.

use crate::{ResultsFile, schema};
use anyhow::{Result, anyhow, ensure};
pub use rusqlite::types::Value;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, Statement};
use serde_json::{Map, Value as Json, json};

pub struct QueryResult {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
}

impl QueryResult {
    /// A cell by its column's name; NULL if there is no such cell.
    pub fn cell(&self, row: usize, column: &str) -> &Value {
        let index = self.columns.iter().position(|name| name == column);
        index.and_then(|index| self.rows.get(row)?.get(index)).unwrap_or(&Value::Null)
    }

    pub fn number(&self, row: usize, column: &str) -> Option<f64> {
        match *self.cell(row, column) {
            Value::Integer(number) => Some(number as f64),
            Value::Real(number) => Some(number),
            _ => None,
        }
    }

    pub fn text(&self, row: usize, column: &str) -> Option<&str> {
        if let Value::Text(text) = self.cell(row, column) { Some(text) } else { None }
    }
}

/// An object for each row. A name that several columns have gets `:2`, `:3` and so on, so that none is lost.
pub fn to_json(table: &QueryResult) -> Vec<Map<String, Json>> {
    let name = |(index, name): (usize, &String)| match table.columns[..index]
        .iter()
        .filter(|earlier| *earlier == name)
        .count()
    {
        0 => name.clone(),
        earlier => format!("{name}:{}", earlier + 1),
    };
    let names: Vec<_> = table.columns.iter().enumerate().map(name).collect();
    let cell = |value: &Value| match value {
        Value::Null => Json::Null,
        Value::Integer(number) => json!(number),
        Value::Real(number) => json!(number),
        Value::Text(text) => json!(text),
        Value::Blob(bytes) => json!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
    };
    table.rows.iter().map(|row| names.iter().cloned().zip(row.iter().map(cell)).collect()).collect()
}

/// One row of a [`scan`](ResultsFile::scan). A cell of another type is `None`.
pub struct QueryRow<'a>(&'a rusqlite::Row<'a>);

impl<'a> QueryRow<'a> {
    pub fn text(&self, column: usize) -> Option<&'a str> {
        self.0.get_ref(column).ok()?.as_str().ok()
    }

    pub fn number(&self, column: usize) -> Option<f64> {
        match self.0.get_ref(column).ok()? {
            ValueRef::Integer(number) => Some(number as f64),
            ValueRef::Real(number) => Some(number),
            _ => None,
        }
    }
}

impl ResultsFile {
    /// Hands over the rows of a query one by one, for those that are too many to keep.
    pub fn scan(&self, sql: &str, mut take: impl FnMut(QueryRow)) -> Result<()> {
        let mut statement = self.connection.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            take(QueryRow(row));
        }
        Ok(())
    }

    /// Runs one statement, which may only read.
    pub fn query(&self, sql: &str) -> Result<QueryResult> {
        self.query_limited(sql, usize::MAX)
    }

    /// The same, for so many rows at most.
    pub fn query_limited(&self, sql: &str, max_rows: usize) -> Result<QueryResult> {
        select_limited(&self.connection, sql, max_rows).map_err(|error| self.add_views_hint(error))
    }

    /// The same, handed over some rows at a time. The last part may have none.
    pub fn query_in_batches(&self, sql: &str, mut take: impl FnMut(&QueryResult) -> Result<()>) -> Result<()> {
        const PART: usize = 256;
        let mut statement = prepare(&self.connection, sql).map_err(|error| self.add_views_hint(error))?;
        let (columns, mut rows) = start_query(&mut statement)?;
        let mut part = QueryResult { columns, rows: Vec::new() };
        loop {
            part.rows = rows.by_ref().take(PART).collect::<Result<_>>()?;
            take(&part)?;
            if part.rows.len() < PART {
                return Ok(());
            }
        }
    }

    fn add_views_hint(&self, error: anyhow::Error) -> anyhow::Error {
        if error.to_string().starts_with("no such") {
            anyhow!("{error}; the views are {}", describe_views(&self.connection).unwrap_or_default())
        } else {
            error
        }
    }

    /// Whether a condition holds for every row of `summary`. NULL does not.
    pub fn expectation_holds(&self, condition: &str) -> Result<bool> {
        let table = self.query(&expectation_sql(condition))?;
        Ok(table.rows.iter().all(|row| row[0] == Value::Integer(1)))
    }
}

/// Empty results, on which the mistakes in SQL show before anything runs.
pub struct SqlValidator(Connection);

impl SqlValidator {
    pub fn for_campaign() -> Result<Self> {
        let connection = schema::open_in_memory()?;
        schema::create(&connection)?;
        Ok(Self(connection))
    }

    pub fn for_service(sensors: &[&str], measures: &[&str]) -> Result<Self> {
        let connection = schema::open_in_memory()?;
        crate::service::create_tables(&connection, sensors, measures)?;
        Ok(Self(connection))
    }

    /// Does not run it, as it may never end.
    pub fn validate_query(&self, sql: &str) -> Result<()> {
        prepare(&self.0, sql).map(drop)
    }

    pub fn validate_expectation(&self, condition: &str) -> Result<()> {
        self.validate_query(&expectation_sql(condition))
    }

    pub fn summary_columns(&self) -> Vec<String> {
        select(&self.0, "SELECT * FROM summary").map(|table| table.columns).unwrap_or_default()
    }

    /// Each with its columns.
    pub(crate) fn views(&self) -> Result<Vec<(String, Vec<String>)>> {
        let names = select(&self.0, "SELECT name FROM sqlite_schema WHERE type = 'view'")?;
        let view = |name: &str| Ok((name.into(), select(&self.0, &format!("SELECT * FROM {name}"))?.columns));
        (0..names.rows.len()).filter_map(|row| names.text(row, "name")).map(view).collect()
    }

    /// Those of the views and of their columns.
    pub fn view_and_column_names(&self) -> Vec<String> {
        let sql = "SELECT DISTINCT iif(key, v.name, c.name) FROM sqlite_schema AS v, pragma_table_info(v.name) AS c,
            (SELECT 0 AS key UNION SELECT 1) WHERE v.type = 'view'";
        let name = |mut row: Vec<Value>| if let Some(Value::Text(name)) = row.pop() { Some(name) } else { None };
        select(&self.0, sql).map_or(Vec::new(), |table| table.rows.into_iter().filter_map(name).collect())
    }
}

/// The line break ends a comment in the condition.
fn expectation_sql(condition: &str) -> String {
    format!("SELECT ({}\n) IS TRUE FROM summary", condition.trim_end_matches([';', ' ']))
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
    let statement = connection.prepare(sql).map_err(to_user_error)?;
    ensure!(
        statement.readonly() && statement.column_count() > 0,
        "a query must be a SELECT; results are never changed"
    );
    ensure!(statement.parameter_count() == 0, "a query takes no parameters; write their values in it");
    Ok(statement)
}

fn select(connection: &Connection, sql: &str) -> Result<QueryResult> {
    select_limited(connection, sql, usize::MAX)
}

fn select_limited(connection: &Connection, sql: &str, max_rows: usize) -> Result<QueryResult> {
    let mut statement = prepare(connection, sql)?;
    let (columns, rows) = start_query(&mut statement)?;
    Ok(QueryResult { rows: rows.take(max_rows).collect::<Result<_>>()?, columns })
}

/// Its columns and its rows.
fn start_query(statement: &mut Statement) -> Result<(Vec<String>, impl Iterator<Item = Result<Vec<Value>>>)> {
    let (columns, count) = (statement.column_names().map(String::from).collect(), statement.column_count());
    let rows =
        statement.query_map([], move |row| (0..count).map(|index| row.get(index)).collect()).map_err(to_user_error)?;
    Ok((columns, rows.map(|row| row.map_err(to_user_error))))
}

fn describe_views(connection: &Connection) -> rusqlite::Result<String> {
    let sql = "SELECT group_concat(view, ', ') FROM (
        SELECT v.name || '(' || (SELECT group_concat(name, ', ') FROM pragma_table_info(v.name)
            WHERE name NOT LIKE '%_low' AND name NOT LIKE '%_high') || ')' AS view
        FROM main.sqlite_schema AS v WHERE type = 'view' ORDER BY name DESC)";
    connection.query_row(sql, [], |row| row.get(0))
}
