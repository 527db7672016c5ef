//! Runs an experiment in a sandboxed child process, and waits for it. However that process ends, the run's nodes and
//! faults end with it.

use crate::agent::ControllerLink;
use crate::controller::{DeployedAgents, RemoteAgentPool};
use crate::file::{ExperimentFile, ExperimentVariant};
use crate::requirements;
use crate::run::RunInterrupted;
use crate::runner::{self, DistributedRunRole, ServiceRunConfig, ServiceRunProgress};
use crate::wire::{AgentAssignment, AgentToControllerMessage};
use anyhow::{Result, bail, ensure};
use linux::process::{self, Pid};
use network::EthernetFrameTunnel;
use node::{CgroupAndFuseHandles, ExternalNodesGuard, HostSpawnOptions, SpawnedNodeAgent};
use results::service::ServiceVerdictRules;
use results::{NumberedResultsFiles, ResultsDestination, ResultsFile};
use spec::layout::CONTROLLER;
use std::collections::BTreeMap;
use std::io::{self, PipeWriter, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// How long a run gets after Ctrl-C to fetch the results of its agents, or to leave the network of its external nodes.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_secs(60);
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The longest error message that the run's process passes back. It has to fit into a pipe that nobody reads yet.
const MAX_ERROR_CHARS: usize = 8000;
/// The exit status of the run's process when it has failed.
const FAILURE_STATUS: i32 = 2;
/// The soft limit on open files in the run's process, which has a socket for each host and each pending operation.
const MAX_OPEN_FILES: u64 = 1 << 16;

/// Creates an empty results file for all runs of an experiment. Without `out`, the file is named after the experiment.
pub fn create_results(file: &ExperimentFile, out: Option<&Path>, overwrite: bool) -> Result<ResultsFile> {
    let experiment = &file.variants[0].experiment;
    let create = |path: &Path, replace| {
        ResultsFile::create_for_service(path, &experiment.sensor_names(), &experiment.measure_names(), replace)
    };
    let Some(out) = out else { return NumberedResultsFiles::new(&file.name).create_next(|path| create(path, false)) };
    ensure!(!file.is_same_file(out), "--out: {} is the experiment itself; choose another name", out.display());
    ResultsDestination::validate_path(out, overwrite)?;
    create(out, overwrite)
}

/// Runs one variant, adds it to the results file, and computes its measures. Returns false if the user interrupted it.
/// A variant with `[hosts]` needs its deployed `agents`.
///
/// This forks, so the caller must have only one thread and must not have the results open. `on_progress` is called in
/// the child process.
pub fn run(
    config: ServiceRunConfig,
    agents: Option<DeployedAgents>,
    on_progress: &mut dyn FnMut(ServiceRunProgress),
) -> Result<bool> {
    let mut variant = config.variant.clone();
    variant.experiment.has_control_api = config.control_listener.is_some();
    let (role, interrupt_pipe) = match agents {
        Some(agents) => {
            variant.layout.assign_machines(&agents.placement, CONTROLLER, &agents.delays[CONTROLLER]);
            let (reader, writer) = io::pipe()?;
            let pool = RemoteAgentPool::new(agents, config.file, &variant, config.seed, reader);
            (DistributedRunRole::Controller(Rc::new(pool)), Some(writer))
        }
        None if variant.layout.hosts.iter().any(|host| host.external.is_some()) => {
            let (reader, writer) = io::pipe()?;
            (DistributedRunRole::Standalone { interrupt_pipe: Some(reader) }, Some(writer))
        }
        None => (DistributedRunRole::Standalone { interrupt_pipe: None }, None),
    };
    let outcome = run_supervised(ServiceRunConfig { variant: &variant, ..config }, role, interrupt_pipe, on_progress);
    let measured = compute_measures(config.results_path, config.name, &variant);
    let is_complete = outcome?;
    measured.map(|()| is_complete)
}

/// Adds a run to the results file unless it is there, so that one which failed before its first record is counted.
pub fn register_run(config: ServiceRunConfig) -> Result<()> {
    let is_known = ResultsFile::open(config.results_path)?.variants()?.iter().any(|name| name == config.name);
    if is_known { Ok(()) } else { runner::open_results(config).map(drop) }
}

/// Computes the measures of a run as far as it has come, if it has begun at all.
fn compute_measures(results_path: &Path, run_name: &str, variant: &ExperimentVariant) -> Result<()> {
    let mut results = ResultsFile::open(results_path)?;
    if results.variants()?.iter().any(|name| name == run_name) {
        results.select_variant(run_name)?;
        let mut faults = variant.experiment.faults.iter();
        let requires_faults = faults.any(|fault| !fault.common.optional && !fault.common.corrective);
        results.record_verdict_rules(&ServiceVerdictRules { allowed: &variant.allow, requires_faults })?;
        results.compute_measures()?;
        for (name, sql) in &variant.experiment.measures {
            results.add_measure(name, sql)?;
        }
    }
    Ok(())
}

/// Runs a remote agent's part of an experiment, until the controller closes the socket or is lost. An error is reported
/// to the controller too. This forks, so the caller must have only one thread.
pub fn run_assignment(
    assignment: AgentAssignment,
    socket: &UnixStream,
    tunnel: Arc<dyn EthernetFrameTunnel>,
) -> Result<()> {
    run_as_agent(assignment, socket, tunnel).inspect_err(|error| {
        // The controller may be gone, and the caller gets the error in any case.
        let _ = channel::send(socket, &[AgentToControllerMessage::Failed(format!("{error:#}"))]);
    })
}

fn run_as_agent(assignment: AgentAssignment, socket: &UnixStream, tunnel: Arc<dyn EthernetFrameTunnel>) -> Result<()> {
    let AgentAssignment { variant, seed, has_control_api, machine, placement, delays } = assignment;
    let mut file = ExperimentFile::from_portable(variant)?;
    file.variants[0].experiment.has_control_api = has_control_api;
    file.variants[0].layout.assign_machines(&placement, machine, &delays);
    requirements::check_packages(&file)?;
    let variant = &file.variants[0];
    // The triggers of the agent's own faults query a results file of its own.
    let directory = tempfile::Builder::new().prefix("faultload-agent").tempdir()?;
    let results_path = &directory.path().join("results.db");
    drop(create_results(&file, Some(results_path), false)?);
    let role = DistributedRunRole::Agent(ControllerLink::new(variant, machine, socket.try_clone()?, tunnel)?.into());
    let config =
        ServiceRunConfig { file: &file, variant, name: &variant.name, seed, results_path, control_listener: None };
    run_supervised(config, role, None, &mut |_| {}).map(drop)
}

/// Acquires what the run needs outside the sandbox, forks the run's process, and waits for it. Returns false if the
/// user interrupted it.
fn run_supervised(
    config: ServiceRunConfig,
    role: DistributedRunRole,
    interrupt_pipe: Option<PipeWriter>,
    on_progress: &mut dyn FnMut(ServiceRunProgress),
) -> Result<bool> {
    let file = config.file;
    let mut variant = config.variant.clone();
    let (resources, _cgroup_lease) = requirements::acquire_host_resources(file, &variant)?;
    let interrupted = process::catch_interrupts()?;
    let mut external_nodes = requirements::external_nodes_config(file, &variant);
    let (external_guard, external_hosts) = ExternalNodesGuard::acquire(&mut external_nodes, &resources, |layout| {
        requirements::validate_faults_on_external(file, &variant.experiment.faults, layout)
    })?;
    variant.layout = external_nodes.layout;
    variant.experiment.nodes = external_nodes.groups;
    let config = ServiceRunConfig { variant: &variant, ..config };

    let (error_reader, error_writer) = io::pipe()?;
    process::block_sigchld()?;
    let parent = Pid::this();
    let child = process::fork(move || {
        // If faultload was killed just before this, no signal would come and nothing would end the run.
        if nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).is_err() || Pid::parent() != parent {
            return FAILURE_STATUS;
        }
        sandbox::enter_writable(|environment| {
            let outcome = environment.and_then(|environment| {
                let hosts = spawn_hosts(environment, config, &resources, external_hosts)?;
                runner::run(config, hosts, role, on_progress)
            });
            let Err(error) = outcome else { return 0 };
            if error.is::<RunInterrupted>() {
                return FAILURE_STATUS;
            }
            let message: String =
                config.file.redactor.redact(&format!("{error:#}")).chars().take(MAX_ERROR_CHARS).collect();
            // If the message cannot be written, the exit status still fails the run.
            let _ = (&error_writer).write_all(message.as_bytes());
            FAILURE_STATUS
        })
    })?;
    let status = wait_for_child(child, interrupted, interrupt_pipe.as_ref())?;
    external_guard.finish()?;
    let message = io::read_to_string(error_reader)?;
    if status.success() {
        Ok(true)
    } else if !message.is_empty() {
        bail!(message)
    } else if interrupted.load(Ordering::Relaxed) {
        Ok(false)
    } else {
        bail!("the experiment was killed; is the machine out of memory?")
    }
}

/// Waits for the run's process, and terminates it if the user interrupts. A process that can be told so through
/// `interrupt_pipe` first gets some time to end by itself.
fn wait_for_child(child: Pid, interrupted: &AtomicBool, interrupt_pipe: Option<&PipeWriter>) -> Result<ExitStatus> {
    let mut deadline = None;
    loop {
        if interrupted.load(Ordering::Relaxed) {
            let deadline = *deadline.get_or_insert_with(|| {
                let was_told = interrupt_pipe.is_some_and(|mut pipe| pipe.write_all(b"!").is_ok());
                Instant::now() + if was_told { INTERRUPT_GRACE_PERIOD } else { Duration::ZERO }
            });
            if deadline <= Instant::now() {
                process::send_signal(child, libc::SIGTERM)?;
            }
        }
        if let Some(status) = process::wait_timeout(child, INTERRUPT_POLL_INTERVAL)? {
            return Ok(status);
        }
    }
}

/// Spawns the hosts of this machine, inside the sandbox.
fn spawn_hosts(
    environment: sandbox::SandboxHostContext,
    config: ServiceRunConfig,
    resources: &CgroupAndFuseHandles,
    external_hosts: BTreeMap<usize, SpawnedNodeAgent>,
) -> Result<Vec<SpawnedNodeAgent>> {
    linux::privileges::set_soft_limit(Pid::from_raw(0), libc::RLIMIT_NOFILE, MAX_OPEN_FILES)?;
    let experiment = &config.variant.experiment;
    let options = HostSpawnOptions {
        layout: &config.variant.layout,
        directory: &config.file.directory,
        devices: &experiment.devices,
        is_network_emulated: experiment.is_network_emulated(),
        needs_segmentation: experiment.needs_segmentation(),
    };
    node::spawn_hosts(environment, resources, &options, external_hosts)
}
