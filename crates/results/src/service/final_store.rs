//! Writes the records of a run's final phase to the results file, and reads the stored values back.

use super::workloads::WorkloadScope;
use crate::record::final_state::{
    FinalNodeRecord, FinalStateRecord, NodeWorkloadData, StoredWorkloadValue, VerifyCommandRecord,
};
use crate::record::operation_columns::OperationColumns;
use crate::record::service::FinalOperationRecord;
use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, Result, ToSql, params};

impl ToSql for StoredWorkloadValue {
    fn to_sql(&self, target: Assign) -> Result<()> {
        match self {
            Self::Number(number) => number.to_sql(target),
            Self::Text(text) => text.to_sql(target),
        }
    }
}

impl FromSql for StoredWorkloadValue {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        match value {
            ValueRef::Integer(number) => Ok(Self::Number(number)),
            other => String::column_result(other).map(Self::Text),
        }
    }
}

/// Stores the registers that were not empty before the run, each as its key and its value.
pub(super) fn store_initial_registers(
    connection: &Connection,
    scope: WorkloadScope,
    values: &[(i64, i64)],
) -> Result<()> {
    let mut insert = connection.prepare("INSERT INTO initial_register VALUES (?, ?, ?, ?)")?;
    values
        .iter()
        .try_for_each(|(key, value)| insert.execute(params![scope.variant, key, value, scope.workload]).map(drop))
}

/// Stores an operation of the final phase. Its id is negative, so that it differs from those in `operations`.
pub(super) fn store_final_operation(
    connection: &Connection,
    WorkloadScope { variant, workload }: WorkloadScope,
    operation: &FinalOperationRecord,
) -> Result<()> {
    let FinalOperationRecord { sent_s, ended_s, node, outcome, action, data, detail } = operation;
    let OperationColumns { action, key, value, data } = OperationColumns::encode(*action, data);
    let sql = "INSERT INTO final_operation VALUES ((SELECT ifnull(min(id), 0) - 1 FROM final_operation), ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let row = params![sent_s, ended_s, node, outcome.name(), action, key, value, detail, variant, data, workload];
    connection.prepare_cached(sql)?.execute(row).map(drop)
}

/// Stores the final state of the service, with all that was read from each node.
pub(super) fn store_final_state(connection: &Connection, scope: WorkloadScope, state: &FinalStateRecord) -> Result<()> {
    let WorkloadScope { variant, workload } = scope;
    let FinalStateRecord { nodes, replicated, settle_s, write_error, role_error } = state;
    let mut insert_read = connection.prepare("INSERT INTO final_read VALUES (?, ?, ?)")?;
    for FinalNodeRecord { node, status, is_target, may_hold_data, down_s, read_s, data, detail } in nodes {
        connection.execute(
            "INSERT INTO final_node VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![node, <&str>::from(status), is_target, may_hold_data, down_s, read_s, detail, variant, workload],
        )?;
        let node_id = connection.last_insert_rowid();
        let mut store = |key: Option<i64>, value: Option<&StoredWorkloadValue>| {
            insert_read.execute(params![node_id, key, value]).map(drop)
        };
        match data {
            NodeWorkloadData::None => {}
            NodeWorkloadData::Set(members) => members.iter().try_for_each(|member| store(None, Some(member)))?,
            NodeWorkloadData::Registers(registers) => {
                registers.iter().try_for_each(|(key, value)| store(Some(*key), value.as_ref()))?
            }
        }
    }
    connection.execute(
        "INSERT INTO final_state VALUES (?, ?, ?, ?, ?, ?)",
        params![variant, replicated, settle_s, write_error, role_error, workload],
    )?;
    connection.execute("UPDATE service SET was_read = 1 WHERE variant = ?", [variant]).map(drop)
}

pub(super) fn store_verification(connection: &Connection, variant: &str, record: &VerifyCommandRecord) -> Result<()> {
    let VerifyCommandRecord { node, outcome, ending, output } = record;
    let row = params![node, <&str>::from(outcome), ending, output, variant];
    connection.execute("INSERT INTO verification VALUES (?, ?, ?, ?, ?)", row).map(drop)
}
