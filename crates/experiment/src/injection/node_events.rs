//! Waits for the events on nodes that fire faults: a start or an exit, a new value of a sensor, or a file operation.

use crate::nodes::{NodeHandle, NodeLifecycleState, RunNodeHandles};
use anyhow::Result;
use faults::{DiskOperationTrigger, NodeEventTrigger, NodeLifeEvent, SensorChangeTrigger};
use futures_util::future::select_all;
use node::DiskWatchHandle;
use node::disk::DiskWatchSpec;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::sleep;

/// How often the sensor of an `on_change` is looked up.
const SENSOR_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a file operation is held for its fault to be applied. Some faults use the disk themselves.
const MAX_HOLD_WHILE_APPLYING: Duration = Duration::from_secs(2);

fn watched<'a>(nodes: &'a RunNodeHandles, names: &[String]) -> impl Iterator<Item = &'a NodeHandle> {
    nodes.run.layout().resolve_or_all_nodes(names).into_iter().map(|index| &nodes[index])
}

/// Whether the event lies between two states of a node.
fn has_happened(event: NodeLifeEvent, before: NodeLifecycleState, now: &NodeLifecycleState) -> bool {
    let has_restarted = now.generation != before.generation;
    match event {
        NodeLifeEvent::Start => now.is_running && (has_restarted || !before.is_running),
        NodeLifeEvent::Ready => now.is_ready && (has_restarted || !before.is_ready),
        NodeLifeEvent::Exit => now.ended_at_s != before.ended_at_s,
    }
}

/// Waits for the next start, readiness or exit of a watched node, and returns that node.
pub async fn next_life_event(nodes: &RunNodeHandles, trigger: &NodeEventTrigger) -> usize {
    let wait = async |node: &NodeHandle| {
        let before = node.current_state();
        node.wait_for_state(|now| has_happened(trigger.event, before, now)).await;
        node.index
    };
    select_all(watched(nodes, &trigger.nodes).map(|node| Box::pin(wait(node)))).await.0
}

/// Waits until the sensor has a value other than 0 on a watched node, and had another or none before. Returns that node.
pub async fn next_sensor_change(nodes: &RunNodeHandles, trigger: &SensorChangeTrigger) -> Result<usize> {
    let mut previous: Option<BTreeMap<String, f64>> = None;
    loop {
        let table = nodes.run.recorder.query(&trigger.sql).await?;
        let reading = |row| Some((table.text(row, "node")?.to_owned(), table.number(row, "value")?));
        let values: BTreeMap<_, _> = (0..table.rows.len()).filter_map(reading).collect();
        let has_changed = |node: &&NodeHandle| {
            let value = values.get(&*node.name).filter(|&&value| value != 0.0);
            value.is_some() && previous.as_ref().is_some_and(|previous| previous.get(&*node.name) != value)
        };
        if let Some(node) = watched(nodes, &trigger.nodes).find(has_changed) {
            return Ok(node.index);
        }
        previous = Some(values);
        sleep(SENSOR_POLL_INTERVAL).await;
    }
}

/// Waits until the disk of a watched node holds a matching operation. Returns that node, and the handle whose drop
/// lets the operation go on. `wait` is the delay between the trigger and its fault.
pub async fn next_disk_operation(
    nodes: &RunNodeHandles,
    trigger: &DiskOperationTrigger,
    wait: Duration,
) -> Result<(usize, DiskWatchHandle)> {
    let spec = DiskWatchSpec {
        operation: trigger.operation,
        paths: trigger.paths.to_vec(),
        operations_later: trigger.operations_later,
        max_hold: wait + MAX_HOLD_WHILE_APPLYING,
    };
    let watch = async |node: &NodeHandle| Ok((node.index, node.agent.watch_disk(spec.clone()).matched().await?));
    select_all(watched(nodes, &trigger.nodes).map(|node| Box::pin(watch(node)))).await.0
}
