//! A connection to an SQL server of either dialect, and the transactions on it.

use super::mysql::MysqlSession;
use super::postgres::PostgresSession;
use super::{SqlDialect, SqlError, SqlErrorKind, SqlIsolationLevel, SqlLogin, SqlRows};
use crate::endpoint::ServerEndpoint;
use std::io;

enum SqlProtocolSession {
    Postgres(PostgresSession),
    Mysql(MysqlSession),
}

/// An open connection to PostgreSQL, MariaDB or MySQL.
pub struct SqlSession {
    protocol: SqlProtocolSession,
    /// The level of this session's transactions, or `None` for the server's default.
    isolation: Option<SqlIsolationLevel>,
    /// Whether an error has left the connection in an unknown state, so that it must be dropped.
    is_broken: bool,
}

impl SqlSession {
    pub async fn connect(
        dialect: SqlDialect,
        server: ServerEndpoint<'_>,
        login: &SqlLogin,
        isolation: Option<SqlIsolationLevel>,
    ) -> io::Result<Self> {
        let protocol = match dialect {
            SqlDialect::Postgres => SqlProtocolSession::Postgres(PostgresSession::connect(server, login).await?),
            SqlDialect::Mysql => {
                let mut session = MysqlSession::connect(server, login).await?;
                // MySQL cannot name the level in the statement that starts a transaction.
                if let Some(level) = isolation {
                    let sql = format!("SET SESSION TRANSACTION ISOLATION LEVEL {}", level.name());
                    session.query(&sql).await.map_err(io::Error::other)?;
                }
                SqlProtocolSession::Mysql(session)
            }
        };
        Ok(Self { protocol, isolation, is_broken: false })
    }

    /// Whether the connection can be used again.
    pub async fn is_usable(&mut self) -> bool {
        match &mut self.protocol {
            _ if self.is_broken => false,
            SqlProtocolSession::Postgres(session) => session.is_open(),
            SqlProtocolSession::Mysql(session) => session.is_open().await,
        }
    }

    /// Runs one statement. Outside a transaction, the server commits it.
    pub async fn query(&mut self, sql: &str) -> Result<SqlRows, SqlError> {
        let result = match &mut self.protocol {
            SqlProtocolSession::Postgres(session) => session.query(sql).await,
            SqlProtocolSession::Mysql(session) => session.query(sql).await,
        };
        self.is_broken |= result.as_ref().is_err_and(|error| error.kind == SqlErrorKind::Indeterminate);
        result
    }

    /// Runs one statement as a transaction of its own, at the session's isolation level.
    pub async fn query_isolated(&mut self, sql: &str) -> Result<SqlRows, SqlError> {
        if self.isolation.is_none() || matches!(self.protocol, SqlProtocolSession::Mysql(_)) {
            return self.query(sql).await;
        }
        let mut transaction = self.transaction();
        let rows = transaction.query(sql).await?;
        transaction.commit().await.map(|()| rows)
    }

    /// Opens a transaction, which starts with its first statement.
    pub fn transaction(&mut self) -> SqlTransaction<'_> {
        SqlTransaction { session: self, is_open: false }
    }
}

/// A transaction at its session's isolation level. After an error it is over, and must not be used again.
pub struct SqlTransaction<'a> {
    session: &'a mut SqlSession,
    is_open: bool,
}

impl SqlTransaction<'_> {
    /// Runs a statement. No error is indeterminate, since COMMIT is then never sent.
    pub async fn query(&mut self, sql: &str) -> Result<SqlRows, SqlError> {
        let result = if std::mem::replace(&mut self.is_open, true) {
            self.session.query(sql).await
        } else {
            self.begin_with(sql).await
        };
        let Err(mut error) = result else { return result };
        self.roll_back().await;
        if error.kind == SqlErrorKind::Indeterminate {
            error.kind = SqlErrorKind::RolledBack;
        }
        Err(error)
    }

    /// Tells whether each column in `result`, which the statement `sql` has just returned, has a numeric type.
    pub async fn numeric_columns(&mut self, sql: &str, result: &SqlRows) -> Result<Vec<bool>, SqlError> {
        match &self.session.protocol {
            SqlProtocolSession::Postgres(session) => {
                // The transaction is never committed after this error.
                session.numeric_columns(sql).await.map_err(|error| SqlError { kind: SqlErrorKind::RolledBack, ..error })
            }
            SqlProtocolSession::Mysql(_) => Ok(result.is_numeric.clone().unwrap_or_default()),
        }
    }

    async fn begin_with(&mut self, sql: &str) -> Result<SqlRows, SqlError> {
        let session = &mut *self.session;
        match (&session.protocol, session.isolation) {
            // One message for both saves a round trip. A setting of the session would not get through a pooler.
            (SqlProtocolSession::Postgres(_), Some(level)) => {
                session.query(&format!("BEGIN ISOLATION LEVEL {}; {sql}", level.name())).await
            }
            (SqlProtocolSession::Postgres(_), None) => session.query(&format!("BEGIN; {sql}")).await,
            (SqlProtocolSession::Mysql(_), _) => {
                session.query("START TRANSACTION").await?;
                session.query(sql).await
            }
        }
    }

    pub async fn commit(mut self) -> Result<(), SqlError> {
        let result = self.session.query("COMMIT").await;
        // PostgreSQL ends a transaction whose commit fails, and MySQL may leave it open.
        self.is_open = result.is_err() && matches!(self.session.protocol, SqlProtocolSession::Mysql(_));
        self.roll_back().await;
        result.map(drop)
    }

    /// Ends the transaction without its changes. If the server cannot be told, it does so when the connection closes.
    pub async fn roll_back(&mut self) {
        if self.is_open && !self.session.is_broken {
            self.is_open = self.session.query("ROLLBACK").await.is_err();
        }
    }
}

impl Drop for SqlTransaction<'_> {
    /// The next user of the connection must not continue, and so commit, a transaction that is still open.
    fn drop(&mut self) {
        self.session.is_broken |= self.is_open;
    }
}
