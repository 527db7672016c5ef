//! One connection type over the SQL servers, which tells definite errors from those that leave a statement's fate
//! unknown.

mod dialect;
mod mysql;
mod postgres;
mod script;
mod session;

pub use dialect::{SqlDialect, SqlIsolationLevel};
pub use script::{SqlStatementPart, SqlStatementTemplate};
pub use session::{SqlSession, SqlTransaction};

/// The user, database and password with which a workload logs in to an SQL server.
#[derive(Clone)]
pub struct SqlLogin {
    pub user: String,
    pub database: String,
    pub password: Option<String>,
}

/// What a statement returned.
#[derive(Debug, Default, PartialEq)]
pub struct SqlRows {
    /// The names of the columns. They may be missing if there is no row.
    pub columns: Vec<String>,
    /// Whether each column has a numeric type, if the server says so with the rows. PostgreSQL's client does not.
    pub is_numeric: Option<Vec<bool>>,
    /// The cells of each row as text, with NULL as `None`.
    pub rows: Vec<Vec<Option<String>>>,
    /// The number of rows that an INSERT, UPDATE or DELETE has changed.
    pub changed: u64,
}

impl SqlRows {
    /// The first cell of the first row, unless there is none or it is NULL.
    pub fn first_cell(&self) -> Option<&str> {
        self.rows.first()?.first()?.as_deref()
    }

    /// The first cell of each row, with NULL as an empty string.
    pub fn into_first_column(self) -> Vec<String> {
        self.rows.into_iter().filter_map(|row| row.into_iter().next()).map(Option::unwrap_or_default).collect()
    }
}

/// Why a statement or a transaction did not succeed.
#[derive(Debug, PartialEq)]
pub struct SqlError {
    pub kind: SqlErrorKind,
    /// The server's own message, or the library's if the error did not come from the server.
    pub message: String,
}

/// What an error of an SQL server says about the statement. Only an indeterminate one may have taken effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SqlErrorKind {
    Indeterminate,
    /// The statement can never succeed, because of its syntax or of a name in it.
    InvalidStatement,
    MissingTable,
    /// The statement cannot be evaluated on the data that it found, as in a division by zero.
    InvalidData,
    /// The server takes no writes, as a standby does not.
    ReadOnly,
    /// The statement was refused or rolled back for another reason, such as a conflict.
    RolledBack,
}

impl SqlError {
    fn indeterminate(message: impl ToString) -> Self {
        Self { kind: SqlErrorKind::Indeterminate, message: message.to_string() }
    }
}

impl std::fmt::Display for SqlError {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.message.fmt(output)
    }
}

impl std::error::Error for SqlError {}
