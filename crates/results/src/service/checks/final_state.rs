//! Loads what the final phase of a run found of each node.

use crate::record::final_state::{FinalNodeStatus, StoredWorkloadValue};
use crate::rows::SqliteTypedQueryExt;
use crate::service::workloads::WorkloadScope;
use anyhow::Result;
use rusqlite::Connection;
use serde::Deserialize;

/// A row of the `final_node` table. Its fields are those of [`FinalNodeRecord`](crate::service::FinalNodeRecord).
#[derive(Deserialize)]
pub struct StoredFinalNode {
    id: i64,
    pub node: String,
    pub status: FinalNodeStatus,
    pub is_target: bool,
    pub may_hold_data: bool,
    pub down_s: Option<f64>,
    pub read_s: Option<f64>,
    pub detail: Option<String>,
}

impl StoredFinalNode {
    /// Loads what was read from the node: the members of the set, or the contents of the registers in key order.
    pub fn values<T: rusqlite::types::FromSql>(&self, connection: &Connection) -> Result<Vec<T>> {
        let mut select = connection.prepare_cached("SELECT value FROM final_read WHERE node_id = ? ORDER BY rowid")?;
        Ok(select.query_map([self.id], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
    }

    /// Loads the key and the content of each register that was read from the node.
    pub fn registers(&self, connection: &Connection) -> Result<Vec<(i64, Option<StoredWorkloadValue>)>> {
        let keys: Vec<i64> =
            connection.rows("SELECT key FROM final_read WHERE node_id = ? ORDER BY rowid", [self.id])?;
        Ok(keys.into_iter().zip(self.values(connection)?).collect())
    }

    /// A clause that says why the node was not read, such as `db-1 was killed for good`.
    pub fn describe(&self) -> String {
        let predicate = match self.status {
            FinalNodeStatus::Answered => "answered",
            FinalNodeStatus::Unreadable => "could not be read",
            FinalNodeStatus::Unresponsive => "does not answer",
            FinalNodeStatus::Killed => "was killed for good",
            FinalNodeStatus::Crashed => "has crashed",
            FinalNodeStatus::Left => "has left",
        };
        let detail = self.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
        format!("{} {predicate}{detail}", self.node)
    }
}

/// The stored form of a [`FinalStateRecord`](crate::service::FinalStateRecord), without the nodes' data.
#[derive(Deserialize)]
pub struct StoredFinalState {
    #[serde(skip)]
    pub nodes: Vec<StoredFinalNode>,
    pub replicated: Option<bool>,
    pub settle_s: f64,
    pub write_error: Option<String>,
    pub role_error: Option<String>,
}

impl StoredFinalState {
    pub(super) fn load(connection: &Connection, scope: WorkloadScope) -> Result<Option<Self>> {
        let sql = "SELECT * FROM final_state WHERE variant = ?1 AND workload IS ?2";
        let state: Option<Self> = connection.optional_row(sql, scope.parameters())?;
        let nodes = connection
            .rows("SELECT * FROM final_node WHERE variant = ?1 AND workload IS ?2 ORDER BY id", scope.parameters())?;
        Ok(state.map(|state| Self { nodes, ..state }))
    }

    pub fn nodes_with(&self, status: FinalNodeStatus) -> impl Iterator<Item = &StoredFinalNode> + Clone {
        self.nodes.iter().filter(move |node| node.status == status)
    }

    /// Whether the nodes that were read must agree. It takes two, and a file that does not deny that they replicate.
    pub fn has_replicas(&self) -> bool {
        self.replicated != Some(false) && self.nodes_with(FinalNodeStatus::Answered).count() > 1
    }

    /// The detail of a violation for replicas that disagree, given a list of what each of them has.
    pub fn describe_divergence(&self, holdings: &str) -> String {
        format!(
            "After settle = {} s, {holdings}. If these nodes do not replicate, set replicated = false in [workload].",
            self.settle_s
        )
    }
}
