//! A connection to MariaDB or MySQL, which tells definite errors from those that leave a statement's fate unknown.

use super::{SqlError, SqlErrorKind, SqlLogin, SqlRows};
use crate::endpoint::ServerEndpoint;
use crate::stream::malformed_response;
use futures_util::FutureExt;
use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, Error, OptsBuilder, Row, SslOpts, Value};
use std::io;
use std::panic::AssertUnwindSafe;
use tls::{TlsClient, TlsHandshakeRefusal};

/// Classifies an error of MariaDB or MySQL. After one that is not listed, such as an error during the commit, a
/// shutdown, a kill or an error of the storage engine, the statement may have taken effect.
fn error_kind(code: u16) -> SqlErrorKind {
    match code {
        1044 // ER_DBACCESS_DENIED_ERROR
        | 1046 // ER_NO_DB_ERROR
        | 1049 // ER_BAD_DB_ERROR
        | 1052 // ER_NON_UNIQ_ERROR
        | 1054 // ER_BAD_FIELD_ERROR
        | 1064 // ER_PARSE_ERROR
        | 1136 // ER_WRONG_VALUE_COUNT_ON_ROW
        | 1142 // ER_TABLEACCESS_DENIED_ERROR
        | 1305 // ER_SP_DOES_NOT_EXIST
        => SqlErrorKind::InvalidStatement,
        1146 => SqlErrorKind::MissingTable, // ER_NO_SUCH_TABLE
        1242 // ER_SUBQUERY_NO_1_ROW
        | 1365 // ER_DIVISION_BY_ZERO
        | 1690 // ER_DATA_OUT_OF_RANGE
        => SqlErrorKind::InvalidData,
        1036 // ER_OPEN_AS_READONLY
        | 1290 // ER_OPTION_PREVENTS_STATEMENT
        | 1792 // ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION
        | 1836 // ER_READ_ONLY_MODE
        => SqlErrorKind::ReadOnly,
        1020 // ER_CHECKREAD, a conflict under innodb_snapshot_isolation
        | 1048 // ER_BAD_NULL_ERROR
        | 1050 // ER_TABLE_EXISTS_ERROR
        | 1062 // ER_DUP_ENTRY
        | 1114 // ER_RECORD_FILE_FULL
        | 1205 // ER_LOCK_WAIT_TIMEOUT
        | 1213 // ER_LOCK_DEADLOCK
        | 1264 // ER_WARN_DATA_OUT_OF_RANGE
        | 1406 // ER_DATA_TOO_LONG
        | 1451 // ER_ROW_IS_REFERENCED_2
        | 1452 // ER_NO_REFERENCED_ROW_2
        => SqlErrorKind::RolledBack,
        _ => SqlErrorKind::Indeterminate,
    }
}

/// The size of the largest packet that is sent or accepted, which is MariaDB's default limit.
const MAX_PACKET_BYTES: usize = 16 << 20;
/// How long MariaDB keeps an idle connection by default. Only the library's own pools would act on it.
const SERVER_IDLE_TIMEOUT_SECONDS: usize = 28_800;

/// An open connection to a MariaDB or MySQL server.
pub struct MysqlSession(Conn);

fn into_io_error(error: Error) -> io::Error {
    if let Some(explained) = TlsHandshakeRefusal::explain(&error) {
        return explained;
    }
    match error {
        Error::Server(error) => io::Error::other(error.message),
        Error::Io(mysql_async::IoError::Io(error)) => error,
        other => io::Error::other(other),
    }
}

/// Awaits a call of the library, and turns a panic into an error, after which the connection must be dropped. The
/// library panics on some malformed replies, such as an empty row, and a faulted server can send anything.
async fn catch_panic<T>(call: impl Future<Output = T>) -> io::Result<T> {
    AssertUnwindSafe(call).catch_unwind().await.map_err(|_| malformed_response("MySQL's"))
}

fn cells_as_text(row: Row) -> Vec<Option<String>> {
    // In the text protocol, every value but NULL comes as bytes.
    let as_text = |value| match value {
        Value::Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        _ => None,
    };
    row.unwrap().into_iter().map(as_text).collect()
}

/// Translates the TLS settings for the library, which takes no ready-made configuration.
fn tls_options(tls: &TlsClient, host: &str) -> SslOpts {
    let authorities = tls.authorities.iter().flatten().map(|certificate| certificate.to_vec().into());
    SslOpts::default()
        .with_root_certs(authorities.collect())
        .with_disable_built_in_roots(tls.authorities.is_some())
        .with_danger_accept_invalid_certs(tls.authorities.is_none())
        .with_danger_tls_hostname_override(Some(tls.server_name.as_deref().unwrap_or(host).to_owned()))
        .with_client_identity(tls.identity.clone().map(|[chain, key]| ClientIdentity::new(chain.into(), key.into())))
}

impl MysqlSession {
    pub async fn connect(server: ServerEndpoint<'_>, login: &SqlLogin) -> io::Result<Self> {
        let options = OptsBuilder::default()
            .ip_or_hostname(server.address.ip().to_string())
            .tcp_port(server.address.port())
            .ssl_opts(server.tls.map(|tls| tls_options(tls, server.host)))
            // A Unix socket would bypass the emulated network and its faults.
            .prefer_socket(false)
            // Unless it is given both of these, the library spends a round trip on asking the server for them.
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .wait_timeout(Some(SERVER_IDLE_TIMEOUT_SECONDS))
            .user(Some(&login.user))
            .db_name(Some(&login.database))
            .pass(login.password.as_ref());
        catch_panic(Conn::new(options)).await?.map(Self).map_err(into_io_error)
    }

    /// Whether the server still has this connection. The library gives no access to its socket, so this is a ping.
    pub async fn is_open(&mut self) -> bool {
        matches!(catch_panic(self.0.ping()).await, Ok(Ok(())))
    }

    pub async fn query(&mut self, sql: &str) -> Result<SqlRows, SqlError> {
        let call = async {
            let mut result = self.0.query_iter(sql).await?;
            let columns = result.columns_ref().iter().map(|column| column.name_str().into()).collect();
            let is_numeric =
                Some(result.columns_ref().iter().map(|column| column.column_type().is_numeric_type()).collect());
            let changed = result.affected_rows();
            let rows = result.map(cells_as_text).await?;
            // A procedure may return more results, and its error comes last.
            result.drop_result().await.map(|()| SqlRows { columns, is_numeric, rows, changed })
        };
        catch_panic(call).await.map_err(SqlError::indeterminate)?.map_err(|error| match error {
            Error::Server(error) => SqlError { kind: error_kind(error.code), message: error.message },
            other => SqlError::indeterminate(into_io_error(other)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::{Shutdown, TcpListener};

    /// Frames packets, with sequence numbers from `first_number` on.
    fn packets(first_number: u8, bodies: &[&[u8]]) -> Vec<u8> {
        let frame = |(number, body): (u8, &&[u8])| [&[body.len() as u8, 0, 0, number], *body].concat();
        (first_number..).zip(bodies).flat_map(frame).collect()
    }

    /// A server's greeting, its acceptance of the login, and its answers to a query, a failing statement and a ping.
    fn healthy_replies() -> [Vec<u8>; 5] {
        const GREETING: &[u8] = b"\x0a10.11.6\0\x01\0\0\x0012345678\0\x09\xa2\x21\x02\0\x08\0\x15\0\0\0\0\0\0\0\0\0\0\
                                  123456789012\0mysql_native_password\0";
        const OK: &[u8] = b"\0\0\0\x02\0\0\0";
        const COLUMN: &[u8] = b"\x03def\0\0\0\x01n\0\x0c\x3f\0\x0b\0\0\0\x03\0\0\0\0\0";
        const EOF: &[u8] = b"\xfe\0\0\x02\0";
        [
            packets(0, &[GREETING]),
            packets(2, &[OK]),
            packets(1, &[b"\x01", COLUMN, EOF, b"\x0242", b"\xfb", EOF]),
            packets(1, &[b"\xff\xbd\x04#40001Deadlock"]),
            packets(1, &[OK]),
        ]
    }

    /// Logs in, runs two statements and pings, against a server that sends all of `replies` and then closes.
    async fn converse(replies: &[u8]) -> io::Result<([Result<SqlRows, SqlError>; 2], bool)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let replies = replies.to_vec();
        std::thread::spawn(move || {
            let (mut client, _) = listener.accept()?;
            client.write_all(&replies)?;
            client.shutdown(Shutdown::Write)?;
            client.read_to_end(&mut Vec::new())
        });
        let login = SqlLogin { user: "root".into(), database: "test".into(), password: None };
        let mut session = MysqlSession::connect(ServerEndpoint::plain(address), &login).await?;
        let results = [session.query("SELECT n FROM t").await, session.query("COMMIT").await];
        Ok((results, session.is_open().await))
    }

    #[tokio::test]
    async fn rows_and_definite_errors_are_read() {
        let (results, is_open) = converse(&healthy_replies().concat()).await.unwrap();
        let rows = SqlRows {
            columns: vec!["n".into()],
            is_numeric: Some(vec![true]),
            rows: vec![vec![Some("42".into())], vec![None]],
            changed: 0,
        };
        assert_eq!(results, [Ok(rows), Err(SqlError { kind: SqlErrorKind::RolledBack, message: "Deadlock".into() })]);
        assert!(is_open);
    }

    #[tokio::test]
    async fn an_error_that_is_no_known_refusal_leaves_the_outcome_open() {
        let mut replies = healthy_replies();
        replies[3] = packets(1, &[b"\xff\x06\x04#HY000Got error 5 from storage engine"]);
        let ([_, commit], _) = converse(&replies.concat()).await.unwrap();
        assert_eq!(commit, Err(SqlError::indeterminate("Got error 5 from storage engine")));
    }

    #[tokio::test]
    async fn a_flipped_bit_in_a_reply_is_at_worst_an_error() {
        let healthy = healthy_replies().concat();
        let mut errors = 0;
        for bit in 0..8 * healthy.len() {
            let mut corrupt = healthy.clone();
            corrupt[bit / 8] ^= 1 << (bit % 8);
            errors += usize::from(converse(&corrupt).await.is_err());
        }
        assert!(errors > 0);
    }
}
