//! A connection to PostgreSQL, which tells definite errors from those that leave a statement's fate unknown.

use super::{SqlError, SqlErrorKind, SqlLogin, SqlRows};
use crate::endpoint::ServerEndpoint;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::JoinHandle;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, Error, NoTls, SimpleQueryMessage};

/// The message SSLRequest: its length, and a version of the protocol that stands for the wish to start TLS.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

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
fn error_message(error: &Error) -> String {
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

fn classify(error: &Error) -> SqlError {
    // After FATAL, PANIC or a broken connection, the transaction may have been committed.
    let refusal = error.as_db_error().filter(|error| error.parsed_severity() == Some(Severity::Error));
    let kind = match refusal.map(|error| error.code()) {
        Some(&SqlState::UNDEFINED_TABLE) => SqlErrorKind::MissingTable,
        Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => SqlErrorKind::ReadOnly,
        Some(state) if state.code().starts_with("42") => SqlErrorKind::InvalidStatement,
        Some(state) if ["21", "22"].iter().any(|class| state.code().starts_with(class)) => SqlErrorKind::InvalidData,
        Some(state) if is_rolled_back(state.code()) => SqlErrorKind::RolledBack,
        _ => SqlErrorKind::Indeterminate,
    };
    SqlError { kind, message: error_message(error) }
}

impl PostgresSession {
    pub async fn connect(server: ServerEndpoint<'_>, login: &SqlLogin) -> io::Result<Self> {
        let mut stream = server.connect_tcp().await?;
        let Some(tls) = server.tls else { return Self::log_in(stream, login).await };
        stream.write_all(&SSL_REQUEST).await?;
        if stream.read_u8().await? != b'S' {
            return Err(io::Error::other("the server does not offer TLS"));
        }
        Self::log_in(server.handshake(tls, stream).await?, login).await
    }

    async fn log_in(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, login: &SqlLogin) -> io::Result<Self> {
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

    /// Asks whether each column that a statement returns has a numeric type, without running it.
    pub async fn numeric_columns(&self, sql: &str) -> Result<Vec<bool>, SqlError> {
        const NUMERIC_TYPES: [Type; 6] =
            [Type::INT2, Type::INT4, Type::INT8, Type::FLOAT4, Type::FLOAT8, Type::NUMERIC];
        let statement = self.client.prepare(sql).await.map_err(|error| classify(&error))?;
        Ok(statement.columns().iter().map(|column| NUMERIC_TYPES.contains(column.type_())).collect())
    }

    pub async fn query(&self, sql: &str) -> Result<SqlRows, SqlError> {
        let mut result = SqlRows::default();
        for message in self.client.simple_query(sql).await.map_err(|error| classify(&error))? {
            match message {
                SimpleQueryMessage::RowDescription(columns) => {
                    result.columns = columns.iter().map(|column| column.name().into()).collect()
                }
                SimpleQueryMessage::Row(row) => {
                    let cells = (0..row.len()).map(|index| row.try_get(index).map(|cell| cell.map(String::from)));
                    result.rows.push(cells.collect::<Result<_, _>>().map_err(SqlError::indeterminate)?);
                }
                SimpleQueryMessage::CommandComplete(count) => result.changed = count,
                _ => {}
            }
        }
        Ok(result)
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
