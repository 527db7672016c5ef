//! The `postgres` workload: a set or registers, in tables that it creates. Each operation is one transaction.

use crate::clients::postgres::{DEFAULT_NAME, DEFAULT_PORT, PostgresSession, error_message};
use crate::clients::sql::SqlLogin;
use crate::driver::{
    WorkloadCheckKind, WorkloadDriverContext, WorkloadOperationFamily, WorkloadOperationResult, WorkloadProtocolDriver,
    validate_store_keys,
};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Result, anyhow};
use proxy::ProxyProtocol;
use results::service::OperationAction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::{ExperimentKeyValidator, ValidationResult};
use std::io;
use std::rc::Rc;
use tokio_postgres::error::SqlState;

const CREATE_TABLES: &str = "CREATE TABLE IF NOT EXISTS faultload_set (value bigint);
    CREATE TABLE IF NOT EXISTS faultload_register (key bigint PRIMARY KEY, value bigint)";

/// A workload that keeps a set or registers in PostgreSQL.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PostgresWorkload {
    /// The consistency check that the operations are made for. The default is "set".
    check: Option<WorkloadCheckKind>,
    /// How many registers the register check uses. The default is 4.
    keys: Option<u32>,
    /// The user to log in as. The default is "postgres".
    user: Option<String>,
    /// The database to use. The default is "postgres".
    database: Option<String>,
    /// The user's password, if the server asks for one.
    password: Option<String>,
}

impl WorkloadKindBehavior for PostgresWorkload {
    fn default_port(&self) -> u16 {
        DEFAULT_PORT
    }

    fn operation_mix(&self) -> WorkloadOperationFamily {
        WorkloadOperationFamily::from_keys(self.check, self.keys)
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        validate_store_keys(self.check, self.keys)
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Postgres)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let login = SqlLogin {
            user: self.user.as_deref().unwrap_or(DEFAULT_NAME).into(),
            database: self.database.as_deref().unwrap_or(DEFAULT_NAME).into(),
            password: self.password.clone(),
        };
        new_generator(PostgresDriver { context: context.clone(), login }, context)
    }
}

/// Performs the operations of the `postgres` workload as SQL statements.
struct PostgresDriver {
    context: WorkloadDriverContext,
    login: SqlLogin,
}

impl WorkloadProtocolDriver for PostgresDriver {
    type Connection = PostgresSession;
    /// This stays well under the 100 connections that PostgreSQL allows by default.
    const DEFAULT_CONNECTIONS: usize = 32;

    async fn connect(&self, node: usize) -> io::Result<PostgresSession> {
        PostgresSession::connect(self.context.address(node), &self.login).await
    }

    async fn is_usable(session: &mut PostgresSession) -> bool {
        session.is_open()
    }

    async fn prepare(&self, session: &mut PostgresSession, _: usize) -> Result<Option<String>> {
        let created = match session.rows(CREATE_TABLES).await {
            // A standby gets the tables from its primary, and is prepared once they have arrived.
            Err(error) if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
                session.rows("TABLE faultload_register").await
            }
            created => created,
        };
        created.map_err(|error| anyhow!(error_message(&error)))?;
        Ok(None)
    }

    async fn perform(
        &self,
        session: &mut PostgresSession,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let sql = match action {
            OperationAction::Add(value) => format!("INSERT INTO faultload_set VALUES ({value})"),
            OperationAction::Write { key, value } => format!(
                "INSERT INTO faultload_register VALUES ({key}, {value}) ON CONFLICT (key) DO UPDATE SET value = {value}"
            ),
            OperationAction::Read { key, .. } => format!("SELECT value FROM faultload_register WHERE key = {key}"),
            _ => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        };
        Ok(match session.query(&sql).await? {
            Ok(rows) if matches!(action, OperationAction::Read { .. }) => {
                WorkloadOperationResult::from_register(rows.iter().flatten().next().map(String::as_str))
            }
            Ok(_) => WorkloadOperationResult::Success,
            Err(message) => WorkloadOperationResult::Rejected(message),
        })
    }

    async fn read_set(&self, session: &mut PostgresSession) -> Result<Vec<String>> {
        let rows = session.rows("TABLE faultload_set").await.map_err(|error| anyhow!(error_message(&error)))?;
        Ok(rows.into_iter().flatten().collect())
    }
}
