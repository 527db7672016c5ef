//! The keys of the `postgres` and `mysql` workloads.

use super::driver::SqlWorkloadDriver;
use super::invariants::InvariantQueries;
use super::user_transactions::{UserTransactionConfig, UserTransactionMix};
use crate::check_keys::WorkloadCheckKind;
use crate::driver::WorkloadDriverContext;
use crate::generator::{DynLoadGenerator, new_generator};
use crate::parameters::WorkloadParameters;
use anyhow::{Result, anyhow};
use clients::sql::{SqlDialect, SqlIsolationLevel};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList, duration_or_millis};
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::rc::Rc;

const DEFAULT_INVARIANT_INTERVAL_MS: u64 = 100;

/// A workload on an SQL server: a consistency check, or transactions of your own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SqlWorkload {
    /// The user to log in as. The default is "postgres", or "root" for mysql.
    user: Option<String>,
    /// The database to use. The default is "postgres", or "test" for mysql.
    database: Option<String>,
    /// The user's password, if the server asks for one.
    password: Option<String>,
    /// The isolation level that transactions ask for, such as "serializable". The default is the server's, except that
    /// the bank check asks for one that keeps its total.
    isolation: Option<String>,
    /// Your own transactions, by name. They take the place of the check's operations.
    #[serde(default)]
    transactions: IndexMap<String, UserTransactionConfig>,
    /// The values that your transactions use as :NAME. They are drawn anew for each transaction.
    #[serde(default)]
    parameters: WorkloadParameters,
    /// Queries that must each return one row that starts with true, during the run and at its end.
    #[serde(default)]
    invariant: StringList,
    /// The mean time between two checks of an invariant during the run. The default is 100ms.
    invariant_every: Option<ConfigDuration>,
}

impl SqlWorkload {
    pub fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        use WorkloadCheckKind::{Append, Bank, Counter, Register, Set};
        if self.transactions.is_empty() {
            &[Set, Register, Append, Bank, Counter]
        } else {
            &[Set, WorkloadCheckKind::None]
        }
    }

    pub fn validate(&self, dialect: SqlDialect, validator: &ExperimentKeyValidator) -> ValidationResult {
        require(
            self.isolation.as_deref().is_none_or(|name| SqlIsolationLevel::parse(name).is_some()),
            "isolation",
            "isolation is \"read uncommitted\", \"read committed\", \"repeatable read\" or \"serializable\"; the level to \
             check goes in consistency",
        )?;
        for (key, is_given) in [("parameters", !self.parameters.is_empty()), ("invariant", !self.invariant.is_empty())]
        {
            require(!is_given || !self.transactions.is_empty(), key, format!("{key} needs transactions of your own"))?;
        }
        let has_use = self.invariant_every.is_none() || !self.invariant.is_empty();
        require(has_use, "invariant_every", "invariant_every needs an invariant")?;
        validator.validate_interval("invariant_every", self.invariant_every)?;
        self.parameters.validate()?;
        InvariantQueries::compile(&self.invariant, dialect)?;
        UserTransactionMix::compile(&self.transactions, &self.parameters, dialect).map(drop)
    }

    pub fn generator(&self, dialect: SqlDialect, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let transactions = UserTransactionMix::compile(&self.transactions, &self.parameters, dialect);
        let interval = duration_or_millis(self.invariant_every, DEFAULT_INVARIANT_INTERVAL_MS);
        let driver = SqlWorkloadDriver::new(
            context,
            dialect,
            dialect.login(&self.user, &self.database, &self.password),
            self.isolation.as_deref().and_then(SqlIsolationLevel::parse),
            transactions.map_err(|error| anyhow!(error.message))?,
            InvariantQueries::compile(&self.invariant, dialect).map_err(|error| anyhow!(error.message))?,
            interval,
        );
        new_generator(driver, context)
    }
}
