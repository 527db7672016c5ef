//! Finds out which consistency level an SQL server documents for the isolation level of the workload's transactions.

use anyhow::{Context, Result};
use clients::sql::{SqlDialect, SqlIsolationLevel, SqlSession};
use results::service::ConsistencyLevel;

/// The weakest isolation level at which the bank check's total holds. PostgreSQL's standbys refuse a stronger one.
pub fn level_for_bank(dialect: SqlDialect) -> SqlIsolationLevel {
    match dialect {
        SqlDialect::Postgres => SqlIsolationLevel::RepeatableRead,
        SqlDialect::Mysql => SqlIsolationLevel::Serializable,
    }
}

/// Asks the server for the level of this session's transactions, and returns what its manual promises for that.
pub async fn documented_consistency(session: &mut SqlSession, dialect: SqlDialect) -> Result<ConsistencyLevel> {
    let (name, has_snapshot_isolation) = match dialect {
        SqlDialect::Postgres => {
            let rows = session.query_isolated("SHOW transaction_isolation").await?;
            (rows.first_cell().map(String::from), true)
        }
        SqlDialect::Mysql => {
            // MySQL 8 has only the first of these, and MariaDB before 11.1 only the other two.
            let sql = "SHOW SESSION VARIABLES \
                WHERE Variable_name IN ('transaction_isolation', 'tx_isolation', 'innodb_snapshot_isolation')";
            let rows = session.query(sql).await?.rows;
            let value_of =
                |name| rows.iter().find(|row| row.first() == Some(&Some(String::from(name))))?.get(1)?.clone();
            let name = value_of("transaction_isolation").or_else(|| value_of("tx_isolation"));
            (name, value_of("innodb_snapshot_isolation").as_deref() == Some("ON"))
        }
    };
    let level = name.as_deref().and_then(SqlIsolationLevel::parse);
    Ok(match level.context("the server does not say what its isolation level is; give consistency")? {
        // PostgreSQL never shows uncommitted data.
        SqlIsolationLevel::ReadUncommitted if dialect == SqlDialect::Mysql => ConsistencyLevel::ReadUncommitted,
        SqlIsolationLevel::ReadUncommitted | SqlIsolationLevel::ReadCommitted => ConsistencyLevel::ReadCommitted,
        SqlIsolationLevel::RepeatableRead if has_snapshot_isolation => ConsistencyLevel::SnapshotIsolation,
        SqlIsolationLevel::RepeatableRead => ConsistencyLevel::RepeatableRead,
        SqlIsolationLevel::Serializable => ConsistencyLevel::Serializable,
    })
}
