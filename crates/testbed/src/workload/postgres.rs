//! `postgres`: a set or registers, in tables that the workload makes. Each operation is one transaction.

use super::{Driver, Reply, Setting};
use anyhow::{Result, anyhow};
use results::service::Action;
use std::io;
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

const TABLES: &str = "CREATE TABLE IF NOT EXISTS faultload_set (value bigint);
    CREATE TABLE IF NOT EXISTS faultload_register (key bigint PRIMARY KEY, value bigint)";

pub struct Postgres(pub Setting);

/// With the task that carries its messages, which would otherwise wait for an answer that nobody wants any more.
pub struct Session(Client, JoinHandle<()>);

impl Drop for Session {
    fn drop(&mut self) {
        self.1.abort();
    }
}

fn describe(error: &tokio_postgres::Error) -> String {
    error.as_db_error().map_or(error.to_string(), |error| error.message().into())
}

/// After a plain error the transaction is rolled back. After a worse one it may have been committed.
fn refusal(error: &tokio_postgres::Error) -> io::Result<String> {
    let is_plain = error.as_db_error().and_then(|error| error.parsed_severity()) == Some(Severity::Error);
    if is_plain { Ok(describe(error)) } else { Err(io::Error::other(describe(error))) }
}

impl Session {
    async fn rows(&self, sql: &str) -> Result<Vec<Vec<String>>, tokio_postgres::Error> {
        let cells = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|index| row.get(index).unwrap_or_default().into()).collect())
            }
            _ => None,
        };
        Ok(self.0.simple_query(sql).await?.into_iter().filter_map(cells).collect())
    }

    pub async fn query(&self, sql: &str) -> io::Result<super::mysql::Answer> {
        self.rows(sql).await.map(Ok).or_else(|error| refusal(&error).map(Err))
    }
}

impl Driver for Postgres {
    type Connection = Session;
    /// A server allows 100 by default.
    const CONNECTIONS: usize = 32;

    async fn connect(&self, node: usize) -> io::Result<Session> {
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
        Ok(Session(client, tokio::task::spawn_local(async { drop(connection.await) })))
    }

    fn is_usable(session: &Session) -> bool {
        !session.0.is_closed()
    }

    async fn prepare(&self, session: &mut Session, _: usize) -> Result<Option<String>> {
        let made = match session.rows(TABLES).await {
            // A standby gets them from its primary.
            Err(error) if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
                session.rows("TABLE faultload_register").await
            }
            made => made,
        };
        made.map(|_| None).map_err(|error| anyhow!(describe(&error)))
    }

    async fn perform(&self, session: &mut Session, _: usize, action: Action) -> io::Result<Reply> {
        let sql = match action {
            Action::Add(value) => format!("INSERT INTO faultload_set VALUES ({value})"),
            Action::Write { key, value } => {
                format!(
                    "INSERT INTO faultload_register VALUES ({key}, {value}) ON CONFLICT (key) DO UPDATE SET value = {value}"
                )
            }
            Action::Read { key, .. } => format!("SELECT value FROM faultload_register WHERE key = {key}"),
            Action::Request(_) | Action::Named { .. } => "SELECT 1".into(),
        };
        Ok(match session.query(&sql).await? {
            Ok(rows) if matches!(action, Action::Read { .. }) => {
                Reply::of_register(rows.concat().first().map(String::as_str))
            }
            Ok(_) => Reply::Done,
            Err(why) => Reply::Refused(why),
        })
    }

    async fn members(&self, session: &mut Session) -> Result<Vec<i64>> {
        let rows = session.rows("TABLE faultload_set").await.map_err(|error| anyhow!(describe(&error)))?;
        Ok(rows.iter().flatten().filter_map(|value| value.parse().ok()).collect())
    }
}
