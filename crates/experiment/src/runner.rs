//! Conducts one run on this machine: it starts the nodes, the workload, the sensors and the faults, and ends them in
//! order.

use crate::agent::{ControllerLink, RemoteAgentRunner};
use crate::control::{self, ControlApiListener};
use crate::controller::RemoteAgentPool;
use crate::file::{ExperimentFile, ExperimentVariant};
use crate::injection::{FaultScheduler, ServiceFaultInjector};
use crate::nodes::{NodeHandle, NodeLifecycleState, RunNodeHandles, disk_operations, external, restart_check};
use crate::run::{
    ExperimentRunContext, FiringCounter, NodeProxies, RunNetworkEmulation, ServiceRunPhase, unless_interrupted,
};
use crate::wire::RemoteAgentRequest;
use crate::workload_phases::RunningWorkloads;
use crate::{guard, sensors, workload_impact, workload_phases};
use anyhow::{Context, Error, Result, anyhow};
use futures_util::future::try_join_all;
use linux::netlink::NetlinkSocket;
use node::protocol::NodeAgentConfig;
use node::{NodeAgentClient, NodeAgentConnection, SpawnedNodeAgent};
use results::ResultsFile;
use results::service::{ExperimentRecorderHandle, ServiceEventRecord, ServiceRunMetadata};
use secrets::SecretRedactor;
use spec::layout::CONTROLLER;
use std::io::PipeReader;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::LocalSet;
use tokio::time::{Instant, interval, sleep_until};
use workload::{FinalPhaseRequest, SettlingProgress, WorkloadConfig, WorkloadStepRequest};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The settings of one run of one variant of an experiment.
#[derive(Clone, Copy)]
pub struct ServiceRunConfig<'a> {
    pub file: &'a ExperimentFile,
    pub variant: &'a ExperimentVariant,
    /// The name of the run in the `variant` column of the results.
    pub name: &'a str,
    pub seed: u64,
    pub results_path: &'a Path,
    /// The socket for the control API, if the run is to have one.
    pub control_listener: Option<&'a ControlApiListener>,
}

/// A report of how a run is getting on, for display.
pub enum ServiceRunProgress {
    /// The nodes are starting, and `ready` of all `nodes` are ready.
    Starting { ready: usize, nodes: usize },
    /// The measured time is running. `up` nodes are running, and `ok` of all `operations` have succeeded.
    Measuring { elapsed: Duration, duration: Duration, up: usize, operations: u64, ok: u64 },
    /// The measured time is over, and the faults are being lifted or the service is being checked.
    Finishing,
    /// The service has not settled, for the reason that the clause gives, and has `time_left` to do so.
    Settling { reason: String, time_left: Duration },
    /// A line about something that has happened, such as a fault.
    Announcement(String),
    /// The run is over. This is the last report.
    Done,
}

/// The part that this machine plays in a run.
pub enum DistributedRunRole {
    /// The whole run is on this machine.
    Standalone {
        /// The pipe that tells of Ctrl-C, if the run has external nodes. Any other run is simply killed.
        interrupt_pipe: Option<PipeReader>,
    },
    /// This machine has the workload and the results, and the nodes are on the machines of remote agents.
    Controller(Rc<RemoteAgentPool>),
    /// This machine runs some of the nodes for a controller.
    Agent(Box<ControllerLink>),
}

/// Carries out a run on hosts that have been spawned, and writes its results.
pub fn run(
    config: ServiceRunConfig,
    hosts: Vec<SpawnedNodeAgent>,
    role: DistributedRunRole,
    on_progress: &mut dyn FnMut(ServiceRunProgress),
) -> Result<()> {
    let ServiceRunConfig { variant, seed, .. } = config;
    let (mut recorder, writer) = ExperimentRecorderHandle::start(open_results(config)?)?;
    let workload_network = variant.layout.workload_host().map(|host| hosts[host].network.try_clone()).transpose()?;
    let proxies = NodeProxies::start(variant, &hosts, seed, &config.file.directory)?;
    let (agents, connections) = hosts.into_iter().map(|host| NodeAgentClient::from_socket(host.socket)).unzip();
    let (firings, tunnel, machine, pool) = match &role {
        DistributedRunRole::Standalone { .. } => (FiringCounter::default(), None, None, None),
        DistributedRunRole::Controller(pool) => {
            let notified = pool.clone();
            let firings = FiringCounter::for_controller(move || notified.notify_first_firing());
            (firings, Some(pool.tunnel.clone()), Some(CONTROLLER), Some(pool.clone()))
        }
        DistributedRunRole::Agent(link) => {
            recorder.observer = Some(Arc::new(link.record_observer()));
            (FiringCounter::for_agent(), Some(link.tunnel.clone()), Some(link.machine), None)
        }
    };
    let is_agent = matches!(role, DistributedRunRole::Agent(_));
    let network = RunNetworkEmulation::start(variant, seed, proxies, tunnel)?;
    let (run, fatal_errors) = ExperimentRunContext::new(variant.clone(), seed, recorder, firings);
    let run = Rc::new(run);
    let (early_exit_sender, early_exits) = mpsc::unbounded_channel();
    let nodes = Rc::new(RunNodeHandles::new(run.clone(), agents, is_agent.then_some(early_exit_sender)));
    let injector = Rc::new(ServiceFaultInjector { nodes: nodes.clone(), network, pool });
    let scheduler = Rc::new(FaultScheduler::new(injector, machine));

    let mut show_progress = || {
        // A remote agent's announcements go to the controller.
        if !is_agent {
            report_progress(&nodes, &config.file.redactor, on_progress);
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The background tasks are dropped with this set, once the results are written.
    let tasks = LocalSet::new();
    let outcome = tasks.block_on(&runtime, async {
        if let Some(listener) = config.control_listener {
            control::start(scheduler.clone(), listener, config.name)?;
        }
        // The recorder's thread ends early only if it has failed, and joining it gives that error.
        let watch_recorder = async {
            let mut ticks = interval(PROGRESS_INTERVAL);
            while !writer.is_finished() {
                ticks.tick().await;
                show_progress();
            }
        };
        let set_up = set_up_hosts(&nodes, connections, &scheduler.injector.network.proxies, &config.file.directory);
        if let DistributedRunRole::Agent(link) = role {
            let agent = Rc::new(RemoteAgentRunner::new(link, scheduler.clone()));
            let work = async {
                set_up.await?;
                agent.run_faults().await
            };
            agent.serve(until_failure(work, fatal_errors, watch_recorder), early_exits).await;
            return Ok(());
        }
        let work = async {
            set_up.await?;
            let Err(error) = run_phases(&scheduler, workload_network, &config.file.directory).await else {
                return Ok(());
            };
            // A client cannot tell why a proxy has refused it.
            match scheduler.injector.network.proxies.tls_failures(run.layout()).await.unwrap_or_default().first() {
                Some(failure) => Err(anyhow!("{error:#}\n{failure}")),
                None => Err(error),
            }
        };
        let work = until_failure(work, fatal_errors, watch_recorder);
        let outcome = match (&scheduler.injector.pool, &role) {
            (Some(pool), _) => pool.serve(&nodes, work).await,
            (None, DistributedRunRole::Standalone { interrupt_pipe: Some(pipe) }) => {
                unless_interrupted(pipe, work).await
            }
            (None, _) => work.await,
        };
        // What happens while the routes change is no part of the run.
        run.recorder.close();
        external::leave_network(&run, &nodes, &scheduler.injector.network).await;
        outcome
    });
    show_progress();
    on_progress(ServiceRunProgress::Done);
    run.recorder.close();
    writer.join().map_err(|_| anyhow!("the recorder has failed"))?.and(outcome)
}

/// Runs `work` until it ends, a background task fails, or `watch_recorder` returns.
async fn until_failure(
    work: impl Future<Output = Result<()>>,
    mut fatal_errors: mpsc::UnboundedReceiver<Error>,
    watch_recorder: impl Future<Output = ()>,
) -> Result<()> {
    tokio::select! {
        biased;
        Some(error) = fatal_errors.recv() => Err(error),
        outcome = work => outcome,
        () = watch_recorder => Ok(()),
    }
}

/// Opens the results file, and adds the description of this run to it.
pub fn open_results(
    ServiceRunConfig { file, variant, name, seed, results_path, .. }: ServiceRunConfig,
) -> Result<ResultsFile> {
    let mut results = ResultsFile::open(results_path)?;
    results.set_redactor(file.redactor.clone());
    let nodes = variant.layout.nodes().iter();
    let workloads = || variant.experiment.workloads();
    results.add_service(&ServiceRunMetadata {
        variant: name,
        name: &file.name,
        seed,
        experiment: file.text(),
        vars: serde_json::to_string(&variant.vars)?,
        duration_s: variant.duration().as_secs_f64(),
        check: workloads().find(|workload| workload.name().is_none()).and_then(WorkloadConfig::consistency_check),
        nodes: nodes.map(|node| (&*node.name, &*node.group, node.site.as_deref(), node.address.to_string())).collect(),
    })?;
    for (name, workload) in workloads().filter_map(|workload| Some((workload.name()?, workload))) {
        results.add_named_workload(name, workload.kind_name(), workload.consistency_check())?;
    }
    Ok(results)
}

/// Passes on the announcements and the current progress. It also records how much time has been measured, so that the
/// results of a run that is killed are usable.
fn report_progress(nodes: &RunNodeHandles, redactor: &SecretRedactor, on_progress: &mut dyn FnMut(ServiceRunProgress)) {
    let run = &nodes.run;
    for line in run.take_announcements() {
        on_progress(ServiceRunProgress::Announcement(redactor.redact(&line).into()));
    }
    let count = |test: fn(NodeLifecycleState) -> bool| nodes.iter().filter(|node| test(node.current_state())).count();
    on_progress(match run.clock.phase() {
        ServiceRunPhase::Starting => {
            let nodes = run.layout().nodes().iter().filter(|node| !node.is_spare).count();
            ServiceRunProgress::Starting { ready: count(|state| state.is_ready), nodes }
        }
        ServiceRunPhase::Measuring => {
            let duration = run.variant.duration();
            let (operations, ok) = run.workload.counts();
            let elapsed = Duration::from_secs_f64(run.clock.measured_s()).min(duration);
            run.recorder.record(ServiceEventRecord::MeasuredSeconds(elapsed.as_secs_f64()));
            ServiceRunProgress::Measuring { elapsed, duration, up: count(|state| state.is_running), operations, ok }
        }
        ServiceRunPhase::Draining | ServiceRunPhase::Recovering => match run.workload.settling() {
            Some(SettlingProgress { reason, deadline }) => {
                ServiceRunProgress::Settling { reason, time_left: deadline.saturating_duration_since(Instant::now()) }
            }
            None => ServiceRunProgress::Finishing,
        },
    });
}

/// Builds the first message to a host's node agent: its identity, its environment and the features that it needs.
fn node_agent_config(
    run: &ExperimentRunContext,
    index: usize,
    proxies: &NodeProxies,
    experiment_directory: &Path,
) -> NodeAgentConfig {
    let ExperimentVariant { layout, experiment, vars, .. } = &run.variant;
    let host = &layout.hosts[index];
    let built_in_vars = [
        ("NODE", host.name.clone()),
        ("NODE_GROUP", host.group.clone()),
        ("NODE_INDEX", host.number_in_group.to_string()),
        ("NODE_IP", host.address.to_string()),
        ("NODE_DIR", node::node_directory(&host.name).display().to_string()),
        ("EXPERIMENT_DIR", experiment_directory.display().to_string()),
        ("FAULTLOAD_SEED", guard::seed_for_host(run, index).to_string()),
    ];
    // The files of an external node are its own, so the authority cannot be handed to it.
    let mut variables = if host.external.is_none() { proxies.trust_variables() } else { Vec::new() };
    variables.extend(vars.clone().into_iter().chain(built_in_vars.map(|(name, value)| (name.into(), value))));
    let features = faults::node_features(&experiment.faults, layout, index);
    NodeAgentConfig {
        name: host.name.clone(),
        index,
        addresses: layout.hosts.iter().map(|host| host.address).collect(),
        dns_names: if features.dns { layout.names_and_addresses() } else { Vec::new() },
        // A name in that file would never be asked of the DNS server.
        hosts_file: layout.hosts_file(features.dns.then_some(index)),
        trust_bundle: proxies.trust_bundle.clone(),
        variables,
        features,
        user: experiment.nodes.get(&host.group).and_then(|group| group.user.clone()),
    }
}

/// Connects to the node agents on this machine, has them set up their hosts, and begins to watch the logs.
async fn set_up_hosts(
    nodes: &Rc<RunNodeHandles>,
    connections: Vec<NodeAgentConnection>,
    proxies: &NodeProxies,
    experiment_directory: &Path,
) -> Result<()> {
    let run = &nodes.run;
    let local_hosts = || nodes.iter().filter(|node| run.layout().is_local(node.index));
    for (index, connection) in connections.into_iter().enumerate().filter(|(index, _)| run.layout().is_local(*index)) {
        let nodes = nodes.clone();
        run.spawn(async move {
            connection.serve(|event| nodes.handle_event(index, event)).await.context(nodes[index].name.clone())
        });
    }
    let set_up = async |node: &NodeHandle| {
        let outcome = node.agent.set_up(node_agent_config(run, node.index, proxies, experiment_directory)).await;
        outcome.with_context(|| format!("cannot set up the host of {}", node.name))
    };
    try_join_all(local_hosts().map(&set_up)).await?;
    let netlink = NetlinkSocket::open()?;
    for node in local_hosts() {
        netlink.sync_carrier(network::switch_port(node.index))?;
    }
    if !run.variant.experiment.is_network_emulated() {
        netlink.sync_carrier(network::BRIDGE_INDEX)?;
    }
    sensors::watch_logs(nodes)?;
    guard::record_requested_faults(nodes);
    Ok(())
}

/// Takes the run through its phases on the controller, or on the only machine, once the hosts are set up.
async fn run_phases(scheduler: &FaultScheduler, workload_network: Option<OwnedFd>, directory: &Path) -> Result<()> {
    let ServiceFaultInjector { nodes, network, pool } = &*scheduler.injector;
    let run = &nodes.run;
    let pool = pool.as_deref();
    let tell_agents = async |request: fn() -> RemoteAgentRequest| match pool {
        Some(pool) => pool.request_all(request).await,
        None => Ok(()),
    };
    let enter_phase = |phase| {
        if let Some(pool) = pool {
            pool.enter_phase(phase);
        }
        run.clock.enter_phase(phase);
    };

    if let Some(pool) = pool {
        pool.sync_clocks(run).await?;
    }
    start_all_nodes(nodes, pool).await?;
    external::wait_for_managed_nodes(run, nodes).await?;
    external::sync_disks(run, nodes).await?;
    external::note_shared_networks(run);
    workload_phases::run_before_workload(nodes, pool).await?;
    let workloads = RunningWorkloads::start(nodes, workload_network, directory, &network.proxies)?;
    workloads.execute(WorkloadStepRequest::Prepare).await?;
    nodes.run_before_run_commands().await?;
    tell_agents(|| RemoteAgentRequest::RunBeforeRunCommands).await?;
    if workload_phases::may_have_initial_data(&run.variant) {
        workloads.execute(WorkloadStepRequest::ReadInitialData).await?;
    }
    sensors::start(nodes).await?;
    tell_agents(|| RemoteAgentRequest::StartSensors).await?;
    disk_operations::start_counting(nodes).await?;

    let start = match pool {
        Some(pool) => pool.start_measurement(run).await?,
        None => Instant::now(),
    };
    run.set_measurement_start(start);
    enter_phase(ServiceRunPhase::Measuring);
    let duration = run.variant.duration();
    let end_measurement = async {
        sleep_until(start + duration).await;
        run.recorder.record(ServiceEventRecord::MeasuredSeconds(duration.as_secs_f64()));
        enter_phase(ServiceRunPhase::Draining);
        Ok(())
    };
    let measure = async {
        tokio::try_join!(end_measurement, workloads.execute(WorkloadStepRequest::Run { origin: start, duration }))?;
        enter_phase(ServiceRunPhase::Recovering);
        Ok(())
    };
    tokio::try_join!(measure, scheduler.run_all())?;

    restart_check::wait_for_restarts(run, nodes).await;
    tell_agents(|| RemoteAgentRequest::Finish).await?;
    let request =
        FinalPhaseRequest { origin: start, duration, nodes: workload_phases::node_end_states(scheduler).await? };
    workloads.execute(WorkloadStepRequest::RunFinalPhase(request)).await?;
    disk_operations::record_counts(nodes).await?;
    workload_phases::run_verify(nodes, pool).await?;
    workload_impact::check(run).await?;
    nodes.record_notes();
    network.note_overflow(&run.recorder);
    for failure in network.proxies.tls_failures(run.layout()).await? {
        run.recorder.note(failure);
    }
    run.recorder.record(ServiceEventRecord::Finished);
    Ok(())
}

/// Starts every node that is not spare, on whichever machine, once the nodes that it comes `after` are ready. It
/// returns when all are ready.
async fn start_all_nodes(nodes: &Rc<RunNodeHandles>, pool: Option<&RemoteAgentPool>) -> Result<()> {
    let variant = &nodes.run.variant;
    let layout = &variant.layout;
    let starts_now = |node: &usize| !layout.hosts[*node].is_spare;
    let start = async |node: usize| {
        for awaited in layout.resolve(&variant.group_of(node).after).into_iter().filter(starts_now) {
            nodes[awaited].wait_for_state(|state| state.is_ready || state.has_completed()).await;
        }
        match pool.and_then(|pool| pool.agent_of(node, layout)) {
            Some(agent) => agent.request(RemoteAgentRequest::StartNode(node)).await,
            None => nodes.start_and_wait(node).await,
        }
    };
    try_join_all((0..variant.node_count()).filter(starts_now).map(&start)).await.map(drop)
}
