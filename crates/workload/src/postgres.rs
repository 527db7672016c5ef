//! `postgres`: a set or registers, in tables that the workload makes. Each operation is one transaction.

use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig};
use anyhow::{Result, anyhow};
use results::service::OperationAction;
use std::io;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

const CREATE_TABLES: &str = "CREATE TABLE IF NOT EXISTS faultload_set (value bigint);
    CREATE TABLE IF NOT EXISTS faultload_register (key bigint PRIMARY KEY, value bigint)";

pub struct PostgresDriver(pub WorkloadDriverConfig);

/// With the task that carries its messages, which would otherwise wait for an answer that nobody wants any more.
pub struct PostgresSession(Client, JoinHandle<()>);

impl Drop for PostgresSession {
    fn drop(&mut self) {
        self.1.abort();
    }
}

fn describe(error: &tokio_postgres::Error) -> String {
    error.as_db_error().map_or(error.to_string(), |error| error.message().into())
}

/// After a plain error the transaction is rolled back. After a worse one it may have been committed.
fn classify_error(error: &tokio_postgres::Error) -> io::Result<String> {
    let is_plain = error.as_db_error().and_then(|error| error.parsed_severity()) == Some(Severity::Error);
    if is_plain { Ok(describe(error)) } else { Err(io::Error::other(describe(error))) }
}

impl PostgresSession {
    async fn rows(&self, sql: &str) -> Result<Vec<Vec<String>>, tokio_postgres::Error> {
        let cells = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).unwrap_or_default().into()).collect())
            }
            _ => None,
        };
        Ok(self.0.simple_query(sql).await?.into_iter().filter_map(cells).collect())
    }

    pub async fn query(&self, sql: &str) -> io::Result<super::mysql::SqlQueryResult> {
        self.rows(sql).await.map(Ok).or_else(|error| classify_error(&error).map(Err))
    }
}

impl WorkloadDriver for PostgresDriver {
    type Connection = PostgresSession;
    /// A server allows 100 by default.
    const DEFAULT_CONNECTIONS: usize = 32;

    async fn connect(&self, node: usize) -> io::Result<PostgresSession> {
        let (workload, mut config, stream) =
            (&self.0.workload, Config::new(), TcpStream::connect(self.0.address(node)).await?);
        stream.set_nodelay(true)?;
        config
            .user(workload.user.as_deref().unwrap_or("postgres"))
            .dbname(workload.database.as_deref().unwrap_or("postgres"));
        if let Some(password) = &workload.password {
            config.password(password);
        }
        let (client, connection) =
            config.connect_raw(stream, NoTls).await.map_err(|error| io::Error::other(describe(&error)))?;
        Ok(PostgresSession(client, tokio::task::spawn_local(async { drop(connection.await) })))
    }

    fn is_usable(session: &PostgresSession) -> bool {
        !session.0.is_closed()
    }

    async fn prepare(&self, session: &mut PostgresSession, _: usize) -> Result<Option<String>> {
        let made = match session.rows(CREATE_TABLES).await {
            // A standby gets them from its primary.
            Err(error) if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
                session.rows("TABLE faultload_register").await
            }
            made => made,
        };
        made.map(|_| None).map_err(|error| anyhow!(describe(&error)))
    }

    async fn perform(
        &self,
        session: &mut PostgresSession,
        _: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let sql = match action {
            OperationAction::Add(value) => format!("INSERT INTO faultload_set VALUES ({value})"),
            OperationAction::Write { key, value } => {
                format!(
                    "INSERT INTO faultload_register VALUES ({key}, {value}) ON CONFLICT (key) DO UPDATE SET value = {value}"
                )
            }
            OperationAction::Read { key, .. } => format!("SELECT value FROM faultload_register WHERE key = {key}"),
            OperationAction::Request(_) | OperationAction::Custom { .. } => "SELECT 1".into(),
        };
        Ok(match session.query(&sql).await? {
            Ok(rows) if matches!(action, OperationAction::Read { .. }) => {
                OperationResult::from_register(rows.concat().first().map(String::as_str))
            }
            Ok(_) => OperationResult::Success,
            Err(why) => OperationResult::Rejected(why),
        })
    }

    async fn read_set(&self, session: &mut PostgresSession) -> Result<Vec<i64>> {
        let rows = session.rows("TABLE faultload_set").await.map_err(|error| anyhow!(describe(&error)))?;
        Ok(rows.iter().flatten().filter_map(|value| value.parse().ok()).collect())
    }
}
