//! What the clients of SQL servers have in common.

/// The rows of a statement, with NULL as an empty string, or the message of an error that rolled the statement back.
pub type SqlQueryResult = Result<Vec<Vec<String>>, String>;

/// The user, database and password with which a workload logs in to an SQL server.
#[derive(Clone)]
pub struct SqlLogin {
    pub user: String,
    pub database: String,
    pub password: Option<String>,
}
