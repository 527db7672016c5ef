//! `tpcc`: order entry, derived from TPC-C, on PostgreSQL or MariaDB. It is an open loop, and no audited result.

mod consistency;
mod population;
mod transactions;

use super::postgres::{PostgresDriver, PostgresSession};
use super::stream::BufferedTcpStream;
use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig, mysql};
use crate::TpccDatabase;
use anyhow::{Context, Result, anyhow};
use population::TpccScale;
use results::service::OperationAction;
use rng::SeededRng;
use std::io;
use std::time::Duration;
use transactions::{TpccTransaction, TpccTransactionKind};

const RNG_STREAM: u64 = 1 << 58;

pub struct TpccDriver {
    server: PostgresDriver,
    size: TpccScale,
    /// One target loads the data, and the others may share it.
    loading: tokio::sync::Mutex<()>,
}

pub enum SqlConnection {
    Postgres(PostgresSession),
    Mariadb(BufferedTcpStream),
}

/// Why a transaction did not go through.
enum TransactionError {
    Connection(io::Error),
    Rejected(String),
    /// The data is not as it has to be.
    Wrong(String),
}

impl From<TransactionError> for anyhow::Error {
    fn from(failure: TransactionError) -> Self {
        match failure {
            TransactionError::Connection(error) => error.into(),
            TransactionError::Rejected(why) | TransactionError::Wrong(why) => anyhow!(why),
        }
    }
}

impl SqlConnection {
    async fn query_rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>, TransactionError> {
        let answer = match self {
            Self::Postgres(session) => session.query(sql).await,
            Self::Mariadb(stream) => mysql::query(stream, sql).await,
        };
        answer.map_err(TransactionError::Connection)?.map_err(TransactionError::Rejected)
    }

    async fn execute(&mut self, sql: &str) -> Result<(), TransactionError> {
        self.query_rows(sql).await.map(drop)
    }

    /// The first cell of each row.
    async fn query_numbers(&mut self, sql: &str) -> Result<Vec<i64>, TransactionError> {
        Ok(self.query_rows(sql).await?.iter().filter_map(|row| row.first()?.parse().ok()).collect())
    }

    /// Of a query whose row has to be there.
    async fn query_number(&mut self, sql: &str) -> Result<i64, TransactionError> {
        let table = || sql.split(" FROM ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or_default();
        self.query_numbers(sql)
            .await?
            .pop()
            .ok_or_else(|| TransactionError::Wrong(format!("a row of {} is missing", table())))
    }
}

impl TpccDriver {
    pub fn new(config: WorkloadDriverConfig) -> Self {
        let size =
            TpccScale::new(config.workload.warehouses.unwrap_or(1), config.workload.scale.map_or(1.0, |share| share.0));
        Self { server: PostgresDriver(config), size, loading: Default::default() }
    }

    fn transaction(&self, number: u64) -> TpccTransaction {
        TpccTransaction::new(self.size, SeededRng::new(self.server.0.seed, RNG_STREAM + number), number as i64)
    }
}

impl WorkloadDriver for TpccDriver {
    type Connection = SqlConnection;
    /// As many as a warehouse has terminals.
    const DEFAULT_CONNECTIONS: usize = 10;
    const SETUP_TIMEOUT: Duration = Duration::from_secs(3600);

    async fn connect(&self, node: usize) -> io::Result<SqlConnection> {
        let config @ WorkloadDriverConfig { workload, .. } = &self.server.0;
        if workload.system != Some(TpccDatabase::Mariadb) {
            return self.server.connect(node).await.map(SqlConnection::Postgres);
        }
        let (user, database) =
            (workload.user.as_deref().unwrap_or("root"), workload.database.as_deref().unwrap_or("test"));
        let mut stream = mysql::connect(config.address(node), user, database).await?;
        // As on PostgreSQL.
        mysql::query(&mut stream, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            .await?
            .map_err(io::Error::other)?;
        Ok(SqlConnection::Mariadb(stream))
    }

    fn is_usable(sql: &SqlConnection) -> bool {
        match sql {
            SqlConnection::Postgres(session) => PostgresDriver::is_usable(session),
            SqlConnection::Mariadb(stream) => stream.is_usable(),
        }
    }

    async fn prepare(&self, sql: &mut SqlConnection, _: usize) -> Result<Option<String>> {
        let _turn = self.loading.lock().await;
        if sql.execute("SELECT count(*) FROM acknowledged").await.is_err() {
            population::load(sql, self.size, SeededRng::new(self.server.0.seed, RNG_STREAM - 1)).await?;
        }
        Ok(None)
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        let TpccTransaction { kind, .. } = self.transaction(number);
        let commits = matches!(
            kind,
            TpccTransactionKind::NewOrder | TpccTransactionKind::Payment | TpccTransactionKind::Delivery
        );
        Some(OperationAction::Custom { name: kind.name(), number, mark: commits.then_some(number as i64) })
    }

    async fn perform(&self, sql: &mut SqlConnection, _: usize, action: OperationAction) -> io::Result<OperationResult> {
        let OperationAction::Custom { number, mark, .. } = action else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let reply = match self.transaction(number).execute(sql, mark).await {
            Ok(()) => return Ok(OperationResult::Success),
            Err(TransactionError::Connection(error)) => return Err(error),
            Err(TransactionError::Rejected(why)) => OperationResult::Rejected(why),
            Err(TransactionError::Wrong(how)) => OperationResult::Wrong(how),
        };
        sql.execute("ROLLBACK").await.map(|()| reply).map_err(|failure| io::Error::other(anyhow::Error::from(failure)))
    }

    async fn read_set(&self, sql: &mut SqlConnection) -> Result<Vec<i64>> {
        Ok(sql.query_numbers("SELECT number FROM acknowledged").await?)
    }

    async fn violations(&self, sql: &mut SqlConnection) -> Result<Option<Vec<(String, u64)>>> {
        let mut found = Vec::new();
        for (rule, query) in consistency::all(self.size) {
            let count = sql.query_number(&query).await.map_err(anyhow::Error::from).with_context(|| rule.clone())?;
            found.push((rule, count as u64));
        }
        Ok(Some(found))
    }
}
