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
        // ERROR rolls the transaction back. After FATAL, PANIC or a broken connection it may have been committed.
        match error.as_db_error().and_then(|error| error.parsed_severity()) {
            Some(Severity::Error) => Ok(Err(error_message(&error))),
            _ => Err(io::Error::other(error_message(&error))),
        }
    }
}
