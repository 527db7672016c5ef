//! A connection to PostgreSQL, which tells definite errors from those that leave a statement's fate unknown.

use super::sql::{SqlLogin, SqlQueryResult};
use std::io;
use std::net::SocketAddr;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_postgres::error::Severity;
use tokio_postgres::{Client, Config, Error, NoTls, SimpleQueryMessage};

pub const DEFAULT_PORT: u16 = 5432;
/// The default user and the default database.
pub const DEFAULT_NAME: &str = "postgres";

/// An open connection to a PostgreSQL server. Dropping it closes the socket at once, even during a query.
pub struct PostgresSession {
    client: Client,
    /// The task that reads and writes the socket.
    connection_task: JoinHandle<()>,
}

impl Drop for PostgresSession {
    fn drop(&mut self) {
        self.connection_task.abort();
    }
}

/// The server's own message for an error, or the library's if the error did not come from the server.
pub fn error_message(error: &Error) -> String {
    error.as_db_error().map_or(error.to_string(), |error| error.message().into())
}

/// Whether an ERROR with this SQLSTATE means that the statement has been rolled back.
///
/// The classes below are raised while a statement is checked or executed, and so before its commit. All else leaves the
/// outcome open: connection exceptions (08), `statement_completion_unknown` (40003), cancellations and shutdowns (57),
/// system and internal errors (58, XX), and codes that PostgreSQL does not define. Poolers and distributed servers that
/// speak this protocol report an ambiguous commit in those ways.
fn is_rolled_back(sql_state: &str) -> bool {
    #[rustfmt::skip]
    const CLASSES: &[&str] = &[
        "0A", "20", "21", "22", "23", "24", "25", "26", "27", "28", "2B", "2D", "34", "3B", "3D", "3F", "40", "42", "44",
        "53", "54", "55", "P0",
    ];
    sql_state != "40003" && CLASSES.iter().any(|class| sql_state.starts_with(class))
}

impl PostgresSession {
    pub async fn connect(address: SocketAddr, login: &SqlLogin) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut config = Config::new();
        config.user(&login.user).dbname(&login.database);
        if let Some(password) = &login.password {
            config.password(password);
        }
        let (client, connection) =
            config.connect_raw(stream, NoTls).await.map_err(|error| io::Error::other(error_message(&error)))?;
        // When the connection fails, so does the client's query.
        let connection_task = tokio::task::spawn_local(async { drop(connection.await) });
        Ok(Self { client, connection_task })
    }

    pub fn is_open(&self) -> bool {
        !self.client.is_closed()
    }

    /// Runs statements and returns their rows, with NULL as an empty string.
    pub async fn rows(&self, sql: &str) -> Result<Vec<Vec<String>>, Error> {
        let cells = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).unwrap_or_default().into()).collect())
            }
            _ => None,
        };
        Ok(self.client.simple_query(sql).await?.into_iter().filter_map(cells).collect())
    }

    /// Runs one statement. The outer error means that its fate is unknown, and that the connection must be dropped.
    pub async fn query(&self, sql: &str) -> io::Result<SqlQueryResult> {
        let error = match self.rows(sql).await {
            Ok(rows) => return Ok(Ok(rows)),
            Err(error) => error,
        };
        // After FATAL, PANIC or a broken connection, the transaction may have been committed.
        match error.as_db_error().map(|error| (error.parsed_severity(), error.code().code())) {
            Some((Some(Severity::Error), sql_state)) if is_rolled_back(sql_state) => Ok(Err(error_message(&error))),
            _ => Err(io::Error::other(error_message(&error))),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_errors_from_before_the_commit_are_definite() {
        for sql_state in ["40001", "40P01", "23505", "25006", "53100", "42P01", "55P03"] {
            assert!(super::is_rolled_back(sql_state), "{sql_state}");
        }
        for sql_state in ["40003", "08007", "08006", "08P01", "57P01", "57P02", "57014", "58030", "XX000", "ZZ999", ""]
        {
            assert!(!super::is_rolled_back(sql_state), "{sql_state}");
        }
    }
}
