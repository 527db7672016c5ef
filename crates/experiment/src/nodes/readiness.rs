//! Finds out when a node that has started is ready, and why it is not.

use super::handle::NodeHandle;
use crate::file::ExperimentVariant;
use anyhow::{Result, bail, ensure};
use node::describe_status;
use node::protocol::NodeAgentJob;
use spec::values::duration_or_millis;
use spec::{NodeGroupConfig, ReadinessProbe, RestartPolicy};
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const PROBE_INTERVAL: Duration = Duration::from_millis(50);
/// How long one try of a probe may take. A command can hang on a server that is half started.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a port and a command get when they are tried once more, to explain why a node is not ready.
const PORT_DIAGNOSIS_TIMEOUT: Duration = Duration::from_millis(200);
const COMMAND_DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a node of this group may take to become ready.
pub fn ready_timeout(group: &NodeGroupConfig) -> Duration {
    duration_or_millis(group.ready.as_ref().and_then(|ready| ready.timeout), 30_000)
}

/// Whether the host is an external node that its manager starts again when it fails.
pub fn is_restarted_by_manager(variant: &ExperimentVariant, host: usize) -> bool {
    variant.layout.hosts[host].external.is_some_and(|traits| traits.restarts_on_failure)
}

/// Probes the node until it is ready.
pub async fn probe_until_ready(variant: &ExperimentVariant, node: &NodeHandle) {
    let Some(ready) = &variant.group_of(node.index).ready else { return };
    node.wait_for_state(|state| ready.log.is_none() || state.has_logged_ready).await;
    let address = variant.layout.hosts[node.index].address;
    let port_probe = ready.port.map(|port| NodeAgentJob::AwaitPort((address, port).into()));
    let command_probe = ready.command.clone().map(NodeAgentJob::Shell);
    for job in port_probe.into_iter().chain(command_probe) {
        while !matches!(timeout(PROBE_TIMEOUT, node.agent.spawn_job(job.clone()).wait()).await, Ok(Ok(_))) {
            sleep(PROBE_INTERVAL).await;
        }
    }
}

/// Waits until a node that has been started is ready. Fails if it ends for good, or takes too long.
pub async fn wait_until_ready(variant: &ExperimentVariant, node: &NodeHandle) -> Result<()> {
    let group = variant.group_of(node.index);
    let Some(ready) = &group.ready else { return Ok(()) };
    let limit = ready_timeout(group);
    let comes_back = group.restart != RestartPolicy::Never || is_restarted_by_manager(variant, node.index);
    let settled = node.wait_for_state(|state| state.is_ready || (!state.is_running && !comes_back));
    if timeout(limit, settled).await.is_err() {
        let reason = diagnose(node, ready, variant.layout.hosts[node.index].address).await;
        let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        bail!(node.message_with_log(&format!("was not ready within {limit:?}{reason}")));
    }
    let state = node.current_state();
    let status = describe_status(state.exit_status);
    ensure!(state.is_ready, node.message_with_log(&format!("ended with {status} before it was ready")));
    Ok(())
}

/// Tries the port and the command of a probe once more, and says what is wrong with the first that fails.
async fn diagnose(node: &NodeHandle, ready: &ReadinessProbe, address: Ipv4Addr) -> Option<String> {
    if let Some(port) = ready.port {
        let is_listening_on = async |address: Ipv4Addr| {
            let job = node.agent.spawn_job(NodeAgentJob::AwaitPort((address, port).into()));
            timeout(PORT_DIAGNOSIS_TIMEOUT, job.wait()).await.is_ok()
        };
        let (on_loopback, on_address) = tokio::join!(is_listening_on(Ipv4Addr::LOCALHOST), is_listening_on(address));
        if on_loopback && !on_address {
            return Some(format!("it listens on port {port} of its loopback only, and has to on $NODE_IP or 0.0.0.0"));
        }
        if !on_address {
            return Some(format!("nothing listens on port {port}"));
        }
    }
    let job = node.agent.spawn_job(NodeAgentJob::Shell(ready.command.clone()?));
    let Ok(Err(error)) = timeout(COMMAND_DIAGNOSIS_TIMEOUT, job.wait()).await else { return None };
    Some(format!("its ready command gives {error}"))
}
