//! The queries and the errors of the `tpcc` workload, on either of its database servers.

use anyhow::anyhow;
use clients::sql::{SqlDialect, SqlErrorKind, SqlSession};
use std::io;

/// An open connection to PostgreSQL or to MariaDB.
pub struct SqlConnection {
    pub session: SqlSession,
    pub dialect: SqlDialect,
}

/// The reason why a TPC-C transaction did not commit.
pub enum TpccTransactionError {
    /// The connection failed, so the transaction's fate is unknown.
    Connection(io::Error),
    /// The server refused a statement; holds its message.
    Rejected(String),
    /// The database lacks data that it must have; holds a description.
    Wrong(String),
}

impl TpccTransactionError {
    /// The error for a row that must exist in `table` and does not.
    pub fn missing_row(table: &str) -> Self {
        Self::Wrong(format!("a row of {table} is missing"))
    }
}

impl From<TpccTransactionError> for anyhow::Error {
    fn from(failure: TpccTransactionError) -> Self {
        match failure {
            TpccTransactionError::Connection(error) => error.into(),
            TpccTransactionError::Rejected(message) | TpccTransactionError::Wrong(message) => anyhow!(message),
        }
    }
}

impl SqlConnection {
    /// Runs a query, and returns the first cell of each row as text.
    pub async fn query_column(&mut self, sql: &str) -> Result<Vec<String>, TpccTransactionError> {
        match self.session.query(sql).await {
            Ok(rows) => Ok(rows.into_first_column()),
            Err(error) if error.kind == SqlErrorKind::Indeterminate => {
                Err(TpccTransactionError::Connection(io::Error::other(error)))
            }
            Err(error) => Err(TpccTransactionError::Rejected(error.message)),
        }
    }

    pub async fn execute(&mut self, sql: &str) -> Result<(), TpccTransactionError> {
        self.query_column(sql).await.map(drop)
    }

    /// Runs a query, and returns the first cell of each row as a number. NULL, as from a sum of no rows, counts as no
    /// row.
    pub async fn query_numbers(&mut self, sql: &str) -> Result<Vec<i64>, TpccTransactionError> {
        let parse =
            |cell: String| cell.parse().map_err(|_| TpccTransactionError::Wrong(format!("{cell:?} is not a number")));
        self.query_column(sql).await?.into_iter().filter(|cell| !cell.is_empty()).map(parse).collect()
    }

    /// Runs a query that must find a row, and returns its first cell as a number.
    pub async fn query_number(&mut self, sql: &str) -> Result<i64, TpccTransactionError> {
        let table = || sql.split(" FROM ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or_default();
        self.query_numbers(sql).await?.pop().ok_or_else(|| TpccTransactionError::missing_row(table()))
    }
}
