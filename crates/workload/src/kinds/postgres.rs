//! The `postgres` workload: the [SQL workload](crate::sql) on PostgreSQL.

use crate::check_keys::WorkloadCheckKind;
use crate::driver::WorkloadDriverContext;
use crate::generator::DynLoadGenerator;
use crate::kind::WorkloadKindBehavior;
use crate::sql::SqlWorkload;
use anyhow::Result;
use clients::sql::SqlDialect;
use proxy::ProxyProtocol;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::{ExperimentKeyValidator, ValidationResult};
use std::rc::Rc;

/// A workload on PostgreSQL: a consistency check, or transactions of your own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct PostgresWorkload(SqlWorkload);

impl WorkloadKindBehavior for PostgresWorkload {
    fn default_port(&self, _: bool) -> u16 {
        SqlDialect::Postgres.default_port()
    }

    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        self.0.supported_checks()
    }

    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        self.0.validate(SqlDialect::Postgres, validator)
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Postgres)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        self.0.generator(SqlDialect::Postgres, context)
    }
}
