//! A connection to MariaDB or MySQL, which tells definite errors from those that leave a statement's fate unknown.

use super::sql::{SqlLogin, SqlQueryResult};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error, OptsBuilder, Row, Value};
use std::io;
use std::net::SocketAddr;

const ER_SERVER_SHUTDOWN: u16 = 1053;
const ER_ERROR_DURING_COMMIT: u16 = 1180;
const ER_QUERY_INTERRUPTED: u16 = 1317;
const ER_CONNECTION_KILLED: u16 = 1927;
/// The server's errors after which a statement may still have taken effect.
const INDETERMINATE_ERRORS: [u16; 4] =
    [ER_SERVER_SHUTDOWN, ER_ERROR_DURING_COMMIT, ER_QUERY_INTERRUPTED, ER_CONNECTION_KILLED];

/// An open connection to a MariaDB or MySQL server.
pub struct MysqlSession(Conn);

fn into_io_error(error: Error) -> io::Error {
    match error {
        Error::Server(error) => io::Error::other(error.message),
        Error::Io(mysql_async::IoError::Io(error)) => error,
        other => io::Error::other(other),
    }
}

fn cells_as_text(row: Row) -> Vec<String> {
    // In the text protocol, every value but NULL comes as bytes.
    let as_text = |value| match value {
        Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        _ => String::new(),
    };
    row.unwrap().into_iter().map(as_text).collect()
}

impl MysqlSession {
    pub async fn connect(address: SocketAddr, login: &SqlLogin) -> io::Result<Self> {
        let options = OptsBuilder::default()
            .ip_or_hostname(address.ip().to_string())
            .tcp_port(address.port())
            // A Unix socket would bypass the emulated network and its faults.
            .prefer_socket(false)
            .user(Some(&login.user))
            .db_name(Some(&login.database))
            .pass(login.password.as_ref());
        Conn::new(options).await.map(Self).map_err(into_io_error)
    }

    /// Whether the server still has this connection. The library gives no access to its socket, so this is a ping.
    pub async fn is_open(&mut self) -> bool {
        self.0.ping().await.is_ok()
    }

    /// Runs one statement. The outer error means that its fate is unknown, and that the connection must be dropped.
    pub async fn query(&mut self, sql: &str) -> io::Result<SqlQueryResult> {
        match self.0.query::<Row, _>(sql).await {
            Ok(rows) => Ok(Ok(rows.into_iter().map(cells_as_text).collect())),
            Err(Error::Server(error)) if !INDETERMINATE_ERRORS.contains(&error.code) => Ok(Err(error.message)),
            Err(error) => Err(into_io_error(error)),
        }
    }
}
