//! Conducts one run: starts the nodes, the workload, the sensors and the faults, and ends them in order.

mod context;
mod external;
mod log_tail;
mod node_state;
mod proxies;
mod restart_check;

pub use context::{RunContext, RunContextRef, RunPhase};
use node_state::NodeHandle;
pub use node_state::NodeState;
pub use proxies::NodeProxies;

use crate::control::ControlListener;
use crate::file::{ExperimentFile, ExperimentVariant};
use crate::{control, faults, sensors};
use network::NetworkEmulator;
use node::protocol::{NodeAgentConfig, NodeAgentRequest};
use node::{NodeAgentClient, NodeAgentConnection, SpawnedHost};

use crate::remote::{MachineRole, RemoteAgentRequest};
use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use linux::netlink::NetlinkSocket;
use results::ResultsFile;
use results::service::{ExperimentMetadata, ExperimentRecord, ResultsRecorder};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, interval, sleep_until};
use workload::{WorkloadCommand, WorkloadControl};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// One run of one variant.
#[derive(Clone, Copy)]
pub struct RunConfig<'a> {
    pub file: &'a ExperimentFile,
    pub variant: &'a ExperimentVariant,
    /// In the results.
    pub name: &'a str,
    pub seed: u64,
    pub results_path: &'a Path,
    pub control_listener: Option<&'a ControlListener>,
}

/// How a run is getting on.
pub enum RunProgress {
    Starting {
        ready: usize,
        nodes: usize,
    },
    Measuring {
        elapsed: Duration,
        duration: Duration,
        up: usize,
        operations: u64,
        ok: u64,
    },
    /// The time is up, and the data is being read.
    Finishing,
    /// A line about something that has happened.
    Announcement(String),
    /// The last.
    Done,
}

pub fn run(
    config: RunConfig,
    hosts: Vec<SpawnedHost>,
    role: MachineRole,
    on_progress: &mut dyn FnMut(RunProgress),
) -> Result<()> {
    let (mut recorder, writer) = ResultsRecorder::start(open_results(config)?)?;
    if let MachineRole::Agent(agent) = &role {
        recorder.observer = Some(Arc::new(agent.record_observer()));
    }
    let (layout, (failures, mut failed)) = (&config.variant.layout, mpsc::unbounded_channel());
    let workload_network = layout.workload_host().map(|index| hosts[index].network.try_clone()).transpose()?;
    let proxies = NodeProxies::start(config.variant, &hosts, config.seed)?;
    let (hosts, lines): (Vec<_>, Vec<_>) =
        hosts.into_iter().map(|spawned| NodeAgentClient::from_socket(spawned.socket)).unzip();
    let is_emulated = crate::requirements::is_emulated(&config.variant.experiment);
    let context: RunContextRef = Box::leak(Box::new(RunContext {
        variant: config.variant.clone(),
        seed: config.seed,
        nodes: layout.hosts.iter().zip(hosts).map(|(host_info, host)| NodeHandle::new(&host_info.name, host)).collect(),
        recorder,
        emulator: is_emulated
            .then(|| {
                NetworkEmulator::start(
                    config.variant.experiment.network.as_ref(),
                    &config.variant.layout,
                    config.seed,
                    role.tunnel(),
                )
            })
            .transpose()?,
        role,
        proxies,
        faults: faults::FaultRegistry::new(&config.variant.experiment.faults),
        workload_control: Arc::new(WorkloadControl::new(
            config.variant.experiment.workload.as_ref(),
            &config.variant.layout,
        )),
        phase: watch::Sender::new(RunPhase::Starting),
        firing_count: Default::default(),
        applied_faults: tokio::sync::broadcast::Sender::new(4096),
        announcements: Default::default(),
        started_at: Instant::now(),
        measurement_start: Instant::now().into(),
        log_watchers: Default::default(),
        fatal_errors: failures,
    }));
    // Its tasks are left as they are when it ends, since the process does too.
    let tasks = Box::leak(Box::new(tokio::task::LocalSet::new()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = tasks.block_on(&runtime, async {
        config
            .control_listener
            .map(|control_listener| control::start(context, control_listener, config.name))
            .transpose()?;
        let mut ticks = interval(PROGRESS_INTERVAL);
        let watch = async {
            while !writer.is_finished() {
                ticks.tick().await;
                report_progress(context, on_progress);
            }
        };
        let conduct = async {
            tokio::select! {
                biased;
                Some(error) = failed.recv() => Err(error),
                result = run_phases(context, lines, &config.file.directory, workload_network) => result,
                () = watch => Ok(()),
            }
        };
        match &context.role {
            MachineRole::Standalone => conduct.await,
            MachineRole::Controller(pool) => pool.serve(context, conduct).await,
            MachineRole::Agent(agent) => {
                agent.serve(context, conduct).await;
                Ok(())
            }
        }
    });
    report_progress(context, on_progress);
    on_progress(RunProgress::Done);
    context.recorder.close();
    writer.join().map_err(|_| anyhow!("the recorder has failed"))?.and(ended)
}

fn open_results(RunConfig { file, variant, name, seed, results_path: out, .. }: RunConfig) -> Result<ResultsFile> {
    let (experiment, mut results) = (&variant.experiment, ResultsFile::open(out)?);
    let nodes = variant.layout.nodes().iter();
    results.add_service(&ExperimentMetadata {
        variant: name,
        name: &file.name,
        seed,
        experiment: file.text(),
        vars: serde_json::to_string(&variant.vars)?,
        duration_s: variant.duration().as_secs_f64(),
        check: experiment.workload.as_ref().and_then(workload::Workload::consistency_check),
        nodes: nodes.map(|node| (&*node.name, &*node.group, node.site.as_deref(), node.address.to_string())).collect(),
    })?;
    Ok(results)
}

fn report_progress(context: &RunContext, on_progress: &mut dyn FnMut(RunProgress)) {
    // An agent's news goes to the controller.
    if matches!(context.role, MachineRole::Agent(_)) {
        return;
    }
    context.announcements.take().into_iter().for_each(|line| on_progress(RunProgress::Announcement(line)));
    let count = |is: fn(NodeState) -> bool| context.nodes.iter().filter(|node| is(node.current_state())).count();
    on_progress(match *context.phase.borrow() {
        RunPhase::Starting => {
            let nodes = context.variant.layout.nodes().iter().filter(|node| !node.is_spare).count();
            RunProgress::Starting { ready: count(|state| state.is_ready), nodes }
        }
        RunPhase::Measuring => {
            let (duration, (operations, ok)) = (context.variant.duration(), context.workload_control.counts());
            let elapsed = Duration::from_secs_f64(context.measured_s()).min(duration);
            context.recorder.record(ExperimentRecord::MeasuredSeconds(elapsed.as_secs_f64()));
            RunProgress::Measuring { elapsed, duration, up: count(|state| state.is_running), operations, ok }
        }
        RunPhase::Draining | RunPhase::Recovering => RunProgress::Finishing,
    });
}

fn node_identity(context: &RunContext, index: usize, directory: &Path) -> NodeAgentConfig {
    let ExperimentVariant { layout, experiment, vars, .. } = &context.variant;
    let host_info = &layout.hosts[index];
    let own = [
        ("NODE", host_info.name.clone()),
        ("NODE_GROUP", host_info.group.clone()),
        ("NODE_INDEX", host_info.number_in_group.to_string()),
        ("NODE_IP", host_info.address.to_string()),
        ("NODE_DIR", node::node_directory(&host_info.name).display().to_string()),
        ("EXPERIMENT_DIR", directory.display().to_string()),
        ("FAULTLOAD_SEED", crate::guard::seed_for_host(context, index).to_string()),
    ];
    NodeAgentConfig {
        name: host_info.name.clone(),
        index,
        addresses: layout.hosts.iter().map(|host| host.address).collect(),
        hosts_file: layout.hosts_file(),
        variables: vars.clone().into_iter().chain(own.map(|(name, value)| (name.into(), value))).collect(),
        features: faults::node_features(&experiment.faults, layout, index),
        user: experiment.nodes.get(&host_info.group).and_then(|group| group.user.clone()),
    }
}

async fn set_up_hosts(context: RunContextRef, lines: Vec<NodeAgentConnection>, directory: &Path) -> Result<()> {
    let is_here = |index: &usize| context.variant.layout.is_local(*index);
    for (index, line) in lines.into_iter().enumerate().filter(|(index, _)| is_here(index)) {
        let name = &*context.nodes[index].name;
        context.spawn(async move { line.serve(|event| context.handle_node_event(index, event)).await.context(name) });
    }
    let set_up = |(index, node): (usize, &'static NodeHandle)| async move {
        let request = NodeAgentRequest::SetUp(node_identity(context, index, directory).into());
        node.host.request(request).await.with_context(|| format!("cannot set up the host of {}", node.name))
    };
    try_join_all(context.nodes.iter().enumerate().filter(|(index, _)| is_here(index)).map(set_up)).await?;
    let netlink = NetlinkSocket::open()?;
    let bridge = context.emulator.is_none().then_some(network::BRIDGE_INDEX);
    (0..context.nodes.len())
        .filter(is_here)
        .map(network::switch_port)
        .chain(bridge)
        .try_for_each(|port| netlink.sync_carrier(port))
}

async fn run_phases(
    context: RunContextRef,
    lines: Vec<NodeAgentConnection>,
    directory: &Path,
    workload_network: Option<OwnedFd>,
) -> Result<()> {
    set_up_hosts(context, lines, directory).await?;
    sensors::watch_logs(context)?;
    crate::guard::record_requested_faults(context);
    let pool = match &context.role {
        MachineRole::Agent(agent) => return agent.run_faults(context).await,
        role => role.agent_pool(),
    };
    let tell_agents = async |call: fn() -> RemoteAgentRequest| match pool {
        Some(pool) => pool.request_all(call).await,
        None => Ok(()),
    };
    if let Some(pool) = pool {
        pool.sync_clocks(context).await?;
    }
    context.start_all_nodes().await?;
    context.wait_for_managed_nodes().await?;
    context.note_shared_networks();
    let clients = workload_network.map(|network| start_workload(context, network)).transpose()?;
    let tell = async |order| match &clients {
        Some(clients) => clients.execute(order).await,
        None => Ok(()),
    };
    tell(WorkloadCommand::Prepare).await?;
    context.run_before_run_commands().await?;
    tell_agents(|| RemoteAgentRequest::RunBeforeRunCommands).await?;
    sensors::start(context).await?;
    tell_agents(|| RemoteAgentRequest::StartSensors).await?;

    context.set_measurement_start(if let Some(pool) = pool {
        pool.start_measurement(context).await?
    } else {
        Instant::now()
    });
    context.enter_phase(RunPhase::Measuring);
    let duration = context.variant.duration();
    let conduct = async {
        let time_up = async {
            sleep_until(context.instant_at(duration)).await;
            context.recorder.record(ExperimentRecord::MeasuredSeconds(duration.as_secs_f64()));
            context.enter_phase(RunPhase::Draining);
            Ok(())
        };
        tokio::try_join!(time_up, tell(WorkloadCommand::Run { origin: context.instant_at(Duration::ZERO), duration }))?;
        context.enter_phase(RunPhase::Recovering);
        Ok(())
    };
    tokio::try_join!(conduct, faults::run_all(context))?;

    context.wait_for_restarts().await;
    tell_agents(|| RemoteAgentRequest::Finish).await?;
    tell(WorkloadCommand::ReadFinalState {
        running: context.nodes.iter().map(|node| node.current_state().is_running).collect(),
    })
    .await?;
    context.record_final_notes();
    context.recorder.record(ExperimentRecord::Finished);
    Ok(())
}

fn start_workload(context: &RunContext, network: OwnedFd) -> Result<workload::WorkloadHandle> {
    let layout = context.variant.layout.clone();
    let (workload, host) =
        context.variant.experiment.workload.clone().zip(layout.workload_host()).context("there is no workload")?;
    let config = workload::WorkloadDriverConfig {
        workload,
        layout,
        host: context.nodes[host].host.clone(),
        seed: context.seed,
        control: context.workload_control.clone(),
        recorder: context.recorder.clone(),
    };
    workload::WorkloadHandle::start(config, network)
}
