//! The `tpcc` workload: order entry derived from TPC-C, on PostgreSQL or MariaDB. It runs as an open loop, so its
//! figures are not comparable with audited TPC-C results.

mod connection;
mod consistency;
mod population;
mod transactions;

use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Context, Result};
use clients::sql::{SqlDialect, SqlIsolationLevel, SqlLogin, SqlSession};
use connection::{SqlConnection, TpccTransactionError};
use indexmap::IndexMap;
use population::TpccScale;
use results::service::{OperationAction, SafetyMeasure, SafetyViolation};
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::Fraction;
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;
use transactions::TpccTransaction;

/// The first of the random streams of the transactions, one for each. The stream before it fills the tables.
const RNG_STREAM: u64 = 1 << 58;

/// A workload of order-entry transactions, derived from TPC-C.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct TpccWorkload {
    /// The database server. The default is "postgres".
    #[serde(default)]
    system: TpccDatabaseKind,
    /// The number of warehouses, which sets the size of the database. The default is 1.
    warehouses: Option<u32>,
    /// The fraction of TPC-C's customers, orders and items that is loaded. The default is 100%.
    scale: Option<Fraction>,
    /// The user to log in as. The default is "postgres", or "root" on MariaDB.
    user: Option<String>,
    /// The database to use. The default is "postgres", or "test" on MariaDB.
    database: Option<String>,
    /// The user's password, if the server asks for one.
    password: Option<String>,
}

/// The database server on which the `tpcc` workload runs.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TpccDatabaseKind {
    #[default]
    Postgres,
    Mariadb,
}

impl TpccWorkload {
    fn dialect(&self) -> SqlDialect {
        match self.system {
            TpccDatabaseKind::Postgres => SqlDialect::Postgres,
            TpccDatabaseKind::Mariadb => SqlDialect::Mysql,
        }
    }
}

impl WorkloadKindBehavior for TpccWorkload {
    fn default_port(&self, _: bool) -> u16 {
        self.dialect().default_port()
    }

    /// Each transaction that commits a change also adds its number to a set, which reveals lost commits.
    fn fixed_operation_mix(&self) -> Option<WorkloadOperationFamily> {
        Some(WorkloadOperationFamily::SetAdditions)
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        require(
            self.warehouses.is_none_or(|count| (1..=1000).contains(&count)),
            "warehouses",
            "warehouses is from 1 to 1000",
        )?;
        require(self.scale.is_none_or(|scale| scale.0 >= 0.01), "scale", "scale is from 1% up")
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let driver = TpccDriver {
            context: context.clone(),
            dialect: self.dialect(),
            login: self.dialect().login(&self.user, &self.database, &self.password),
            broken_rows: RefCell::default(),
            size: TpccScale::new(self.warehouses.unwrap_or(1), self.scale.map_or(1.0, |scale| scale.0)),
            loading: tokio::sync::Mutex::default(),
        };
        new_generator(driver, context)
    }
}

/// Loads the database of the `tpcc` workload, runs its transactions, and checks its consistency afterwards.
struct TpccDriver {
    context: WorkloadDriverContext,
    dialect: SqlDialect,
    login: SqlLogin,
    /// The most rows that break a consistency condition on any one node, by condition.
    broken_rows: RefCell<IndexMap<String, u64>>,
    size: TpccScale,
    /// Held while a target is prepared. Targets may share one database, which must be loaded only once.
    loading: tokio::sync::Mutex<()>,
}

impl TpccDriver {
    fn transaction(&self, number: u64) -> TpccTransaction {
        TpccTransaction::new(self.size, SeededRng::new(self.context.seed, RNG_STREAM + number), number as i64)
    }
}

impl WorkloadProtocolDriver for TpccDriver {
    type Connection = SqlConnection;
    /// TPC-C gives each warehouse ten terminals.
    const DEFAULT_CONNECTIONS: usize = 10;
    const SETUP_TIMEOUT: Duration = Duration::from_secs(3600);

    async fn connect(&self, node: usize) -> io::Result<SqlConnection> {
        // This is PostgreSQL's default level, so both servers run the same transactions.
        let isolation = (self.dialect == SqlDialect::Mysql).then_some(SqlIsolationLevel::ReadCommitted);
        let session = SqlSession::connect(self.dialect, self.context.server(node), &self.login, isolation).await?;
        Ok(SqlConnection { session, dialect: self.dialect })
    }

    async fn is_usable(sql: &mut SqlConnection) -> bool {
        sql.session.is_usable().await
    }

    async fn prepare(&self, sql: &mut SqlConnection, _: usize) -> Result<Option<String>> {
        let _loading = self.loading.lock().await;
        let is_loaded = sql.execute("SELECT count(*) FROM acknowledged").await.is_ok();
        if !is_loaded {
            population::load(sql, self.size, SeededRng::new(self.context.seed, RNG_STREAM - 1)).await?;
        }
        Ok(None)
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        let kind = self.transaction(number).kind;
        Some(OperationAction::Custom { name: kind.name(), number, mark: kind.changes_data().then_some(number as i64) })
    }

    async fn perform(
        &self,
        sql: &mut SqlConnection,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Custom { number, mark, .. } = action else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let result = match self.transaction(number).execute(sql, mark).await {
            Ok(()) => return Ok(WorkloadOperationResult::Success),
            Err(TpccTransactionError::Connection(error)) => return Err(error),
            Err(TpccTransactionError::Rejected(message)) => WorkloadOperationResult::Rejected(message),
            Err(TpccTransactionError::Wrong(description)) => WorkloadOperationResult::Wrong(description),
        };
        sql.execute("ROLLBACK").await.map_err(|failure| io::Error::other(anyhow::Error::from(failure)))?;
        Ok(result)
    }

    async fn read_set(&self, sql: &mut SqlConnection) -> Result<Vec<String>> {
        Ok(sql.query_column("SELECT number FROM acknowledged").await?)
    }

    fn has_invariants(&self) -> bool {
        true
    }

    async fn check_invariants(&self, sql: &mut SqlConnection, _: usize) -> Result<()> {
        for (rule, query) in consistency::conditions(self.size) {
            let count = sql.query_number(&query).await.map_err(anyhow::Error::from).with_context(|| rule.clone())?;
            let mut broken_rows = self.broken_rows.borrow_mut();
            let most = broken_rows.entry(rule).or_default();
            *most = (count as u64).max(*most);
        }
        Ok(())
    }

    fn invariant_violations(&self, _: Instant) -> SafetyViolation {
        let broken_rows = self.broken_rows.borrow();
        let broken = broken_rows.iter().filter(|(_, rows)| **rows > 0);
        SafetyViolation {
            sample: broken.map(|(rule, rows)| format!("{rule} ({rows})")).collect(),
            ..SafetyViolation::new(SafetyMeasure::Violations, broken_rows.values().sum())
        }
    }
}
