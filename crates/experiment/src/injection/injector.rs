//! Carries out the steps of faults: on this machine through the primitives of [`ServiceFaultPrimitives`], and on other
//! machines through their agents.

use crate::controller::RemoteAgentPool;
use crate::nodes::RunNodeHandles;
use crate::run::{ExperimentRunContext, RunNetworkEmulation, ServiceRunPhase};
use crate::wire::{ApplyOrUndo, RemoteAgentRequest};
use anyhow::{Context, Result};
use async_trait::async_trait;
use faults::{
    FaultApplier, FaultApplyOrUndoScope, HostFaultContext, HostFaultFiringId, NodeStatus, PlannedHostFault,
    ServiceFaultPrimitives, ServiceFaultSpec,
};
use network::{LinkConditions, LinkFaultRule};
use node::NodeAgentClient;
use proxy::ProxyEngineHandle;
use results::service::ExperimentRecorderHandle;
use spec::layout::ExperimentHostList;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;
use workload::WorkloadControl;

/// Gives faults access to a run's nodes and network, wherever they are.
pub struct ServiceFaultInjector {
    pub nodes: Rc<RunNodeHandles>,
    pub network: RunNetworkEmulation,
    /// The remote agents, if this machine is the controller of a run across several.
    pub pool: Option<Rc<RemoteAgentPool>>,
}

/// One hit of a fault on a host, from before its apply until after its undo.
pub struct ActiveHostFault {
    pub context: HostFaultContext,
    pub effect: Box<dyn FaultApplier>,
    plan: PlannedHostFault,
}

impl ServiceFaultInjector {
    pub fn run(&self) -> &Rc<ExperimentRunContext> {
        &self.nodes.run
    }

    /// Builds the effect of a planned hit, and remembers the state of its node. Nothing is applied yet.
    pub fn prepare(
        self: &Rc<Self>,
        fault: &ServiceFaultSpec,
        id: HostFaultFiringId,
        plan: PlannedHostFault,
    ) -> Result<ActiveHostFault> {
        let effect = fault.kind.effect(&plan)?;
        Ok(ActiveHostFault { context: HostFaultContext::new(self.clone(), plan.host, id), effect, plan })
    }

    /// Applies or undoes a hit, and returns the evidence. A step on a remote node is sent to that node's agent, which
    /// builds the same effect from the fault and the plan.
    pub async fn execute(
        &self,
        fault: &ServiceFaultSpec,
        hit: &mut ActiveHostFault,
        step: ApplyOrUndo,
    ) -> Result<String> {
        let scope = match step {
            ApplyOrUndo::Apply => hit.effect.scope(),
            ApplyOrUndo::Undo => hit.effect.undo_plan().context("it cannot be taken back")?.scope,
        };
        let HostFaultContext { host, id, .. } = hit.context;
        if scope != FaultApplyOrUndoScope::Service
            && let Some(agent) = self.pool.as_ref().and_then(|pool| pool.agent_of(host, self.layout()))
        {
            self.anticipate_remote_state(host, scope);
            let request =
                RemoteAgentRequest::ExecuteStep { id, fault: fault.clone().into(), hit: hit.plan.clone(), step };
            return agent.request(request).await;
        }
        let changes_lifecycle = !matches!(scope, FaultApplyOrUndoScope::Node | FaultApplyOrUndoScope::Service);
        let _lifecycle = if changes_lifecycle { Some(self.nodes[host].lifecycle_lock.lock().await) } else { None };
        match step {
            ApplyOrUndo::Apply => hit.effect.apply(&hit.context).await,
            ApplyOrUndo::Undo => hit.effect.undo(&hit.context).await,
        }
    }

    /// Updates the mirrored state of a remote node ahead of a step. The agent's own report would come too late for
    /// other faults that choose their targets just now.
    fn anticipate_remote_state(&self, host: usize, scope: FaultApplyOrUndoScope) {
        match scope {
            FaultApplyOrUndoScope::EndsNode => self.nodes.mark_terminating(host, false),
            FaultApplyOrUndoScope::RemovesNode => {
                self.workload().set_member(host, false);
                self.nodes.mark_terminating(host, false);
            }
            FaultApplyOrUndoScope::StartsNode => self.nodes[host].state.send_modify(|state| state.is_member = true),
            FaultApplyOrUndoScope::Node | FaultApplyOrUndoScope::Service => {}
        }
    }

    /// Adds a rule to this machine's switch, or with `None` removes it. Returns how many frames its paths have carried.
    pub fn set_local_link_rule(&self, id: HostFaultFiringId, rule: Option<LinkFaultRule>) -> Result<u64> {
        Ok(self.network.switch()?.set_rule((id.firing, id.index), rule))
    }
}

#[async_trait(?Send)]
impl ServiceFaultPrimitives for ServiceFaultInjector {
    fn layout(&self) -> &ExperimentHostList {
        self.run().layout()
    }

    fn recorder(&self) -> &ExperimentRecorderHandle {
        &self.run().recorder
    }

    fn workload(&self) -> &WorkloadControl {
        &self.run().workload
    }

    fn workload_port(&self) -> Option<u16> {
        self.run().variant.experiment.workload_port()
    }

    fn node_status(&self, host: usize) -> NodeStatus {
        self.nodes[host].current_state().status()
    }

    fn node_agent(&self, host: usize) -> &NodeAgentClient {
        &self.nodes[host].agent
    }

    fn external_addresses(&self, host: usize) -> Vec<IpAddr> {
        self.nodes[host].addresses.borrow().iter().map(|network| network.addr()).collect()
    }

    fn proxies(&self, host: usize) -> Result<&ProxyEngineHandle> {
        self.network.proxies.engine(host)
    }

    fn link_conditions(&self, path: (usize, usize)) -> Result<LinkConditions> {
        Ok(self.network.switch()?.conditions(path))
    }

    async fn set_link_rule(&self, id: HostFaultFiringId, rule: &LinkFaultRule, is_active: bool) -> Result<u64> {
        let mut frames = self.set_local_link_rule(id, is_active.then(|| rule.clone()))?;
        if let Some(pool) = &self.pool {
            frames += pool.set_link_rule(self.layout(), id, rule, is_active).await?;
        }
        Ok(frames)
    }

    async fn start_node(&self, host: usize, may_fail: bool) -> Result<String> {
        if let Some(agent) = self.pool.as_ref().and_then(|pool| pool.agent_of(host, self.layout())) {
            self.anticipate_remote_state(host, FaultApplyOrUndoScope::StartsNode);
            return agent.request(RemoteAgentRequest::StartNodeForFault { host, may_fail }).await;
        }
        let node = &self.nodes[host];
        let _starting = node.start_lock.lock().await;
        // Another fault may have been quicker.
        if node.current_state().is_running {
            return Ok(String::new());
        }
        node.state.send_modify(|state| state.may_fail_to_start = may_fail);
        self.nodes.start(host).await?;
        Ok("started".into())
    }

    async fn terminate_node(&self, host: usize, grace: Option<Duration>, may_restart: bool) -> Result<String> {
        self.nodes.terminate(host, grace, may_restart).await
    }

    async fn decommission_node(&self, host: usize) -> Result<()> {
        self.nodes.decommission(host).await
    }

    async fn signal_node(&self, host: usize, signal: i32) -> Result<String> {
        self.nodes[host].signal(signal).await
    }

    fn adjust_pause_count(&self, host: usize, change: i32) -> u32 {
        let node = &self.nodes[host];
        node.state.send_modify(|state| state.pause_count = state.pause_count.saturating_add_signed(change));
        node.current_state().pause_count
    }

    async fn wait_for_exit(&self, host: usize, generation: u64) {
        self.nodes[host].wait_for_exit(generation).await
    }

    async fn wait_for_restart(&self, host: usize, generation: u64) {
        self.nodes[host].wait_for_state(|state| state.is_running && state.generation != generation).await
    }

    async fn wait_for_end_of_run(&self) {
        self.run().clock.wait_for_phase(ServiceRunPhase::Recovering).await
    }
}
