//! The `mysql` workload: the [SQL workload](crate::sql) on MariaDB or MySQL.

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

/// A workload on MariaDB or MySQL: a consistency check, or transactions of your own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct MysqlWorkload(SqlWorkload);

impl WorkloadKindBehavior for MysqlWorkload {
    fn default_port(&self, _: bool) -> u16 {
        SqlDialect::Mysql.default_port()
    }

    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        self.0.supported_checks()
    }

    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        self.0.validate(SqlDialect::Mysql, validator)
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Mysql)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        self.0.generator(SqlDialect::Mysql, context)
    }
}
