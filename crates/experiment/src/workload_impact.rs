//! Checks `must_affect_workload`. Faults that the workload never feels would let any service pass.

use crate::run::ExperimentRunContext;
use anyhow::Result;
use faults::format_hosts;

/// Finds the nodes on which a fault has affected the workload. An operation is troubled if it fails, or takes 50 ms
/// more than twice the mean from before any fault. A fault has affected the workload if the share of troubled
/// operations while it lasted was a tenth above the share before any fault. One that is over at once gets a second.
const AFFECTING_NODES_SQL: &str = "
WITH calm AS MATERIALIZED (
    SELECT outcome, latency_ms FROM operations WHERE start_s < (SELECT min(start_s) FROM faults WHERE applied)
), slow AS MATERIALIZED (
    SELECT 2 * ifnull(avg(latency_ms), 0) + 50 AS slow_ms FROM calm WHERE outcome = 'ok'
), usual AS MATERIALIZED (
    SELECT ifnull(avg(outcome != 'ok' OR latency_ms > slow_ms), 0) AS share FROM calm, slow
)
SELECT DISTINCT node FROM faults AS fault, usual WHERE applied AND NOT corrective AND share + 0.1 < (
    SELECT avg(outcome != 'ok' OR latency_ms > slow_ms) FROM operations AS operation, slow
    WHERE operation.start_s BETWEEN fault.start_s AND max(ifnull(fault.end_s, 1e18), fault.start_s + 1)
)";

/// Makes the run inconclusive unless a fault on one of the nodes in `must_affect_workload` has affected the workload.
pub async fn check(run: &ExperimentRunContext) -> Result<()> {
    let (experiment, layout) = (&run.variant.experiment, run.layout());
    let hosts = layout.resolve(&experiment.must_affect_workload);
    if hosts.is_empty() {
        return Ok(());
    }
    let affecting = run.recorder.query(AFFECTING_NODES_SQL).await?;
    let is_listed = |node: &str| hosts.iter().any(|&host| layout.hosts[host].name == node);
    if (0..affecting.rows.len()).filter_map(|row| affecting.text(row, "node")).any(is_listed) {
        return Ok(());
    }
    let advice = if experiment.has_workload() {
        "Change target, port or path in [workload] to a request that succeeds and needs them"
    } else {
        "Add a [workload] whose requests need them"
    };
    run.recorder.note_inconclusive(format!(
        "No fault on {} affected the workload, so the run shows nothing about those nodes. {advice}, or remove \
        must_affect_workload if their faults are meant to go unnoticed.",
        format_hosts(&hosts, layout)
    ));
    Ok(())
}
