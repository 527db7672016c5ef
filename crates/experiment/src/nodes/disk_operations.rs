//! Fills the `disk_operations` view from the FUSE disks of this machine's nodes.

use super::{NodeHandle, RunNodeHandles};
use anyhow::Result;
use node::disk::DiskFaultCommand;
use results::service::ServiceEventRecord;

fn nodes_with_disks(nodes: &RunNodeHandles) -> impl Iterator<Item = &NodeHandle> {
    let variant = &nodes.run.variant;
    let has_disk =
        |&node: &usize| faults::node_features(&variant.experiment.faults, &variant.layout, node).disk.is_some();
    variant.layout.local_nodes().filter(has_disk).map(|node| &nodes[node])
}

/// Has the disks count their operations from now on. It is called as the measured time begins.
pub async fn start_counting(nodes: &RunNodeHandles) -> Result<()> {
    for node in nodes_with_disks(nodes) {
        node.agent.disk(DiskFaultCommand::StartCounting).await?;
    }
    Ok(())
}

/// Records what the disks have counted.
pub async fn record_counts(nodes: &RunNodeHandles) -> Result<()> {
    for node in nodes_with_disks(nodes) {
        let counts = node.agent.count_disk_operations().await?.into_iter();
        let records = counts.map(|counted| ServiceEventRecord::DiskOperations { node: node.name.clone(), counted });
        nodes.run.recorder.record_all(records.collect());
    }
    Ok(())
}
