//! The process under which one run of an experiment lives. When it ends, however that happens, so does all the rest.

use crate::file::{ExperimentFile, ExperimentVariant};
use crate::remote::{
    AgentAssignment, AgentPool, AgentReport, CONTROLLER, DeployedAgents, FrameTunnel, MachineRole, RemoteAgent,
};
use crate::runner::{RunConfig, RunProgress};
use crate::{faults, requirements, runner};
use anyhow::{Result, anyhow, bail, ensure};
use linux::process;
use linux::process::Pid;
use node::external::ExternalNodesGuard;
use node::{HostResources, SpawnedHost, disk, external};
use results::{ResultsFile, ResultsFileSeries};
use sandbox::cgroup;
use sandbox::cgroup::{Cgroup, CgroupLease};
use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// After Ctrl-C, for fetching what the agents have.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// What the variant's faults need of this machine. The error names the first fault that cannot be had.
fn acquire_host_resources(
    file: &ExperimentFile,
    variant: &ExperimentVariant,
) -> Result<(HostResources, Option<CgroupLease>)> {
    let all = &variant.experiment.faults;
    let blame = |index: usize, error: anyhow::Error| {
        file.error_at_key(
            &format!("faults/{}", all[index].position.unwrap_or(index)),
            format!("this {} fault cannot be had here: {error:#}", all[index].kind.name()),
        )
    };
    let reach = |fault| {
        faults::possible_targets(fault, &variant.layout).into_iter().filter(|&host| variant.layout.is_local(host))
    };
    let fuse = all.iter().position(|fault| faults::disk_features_for(fault).is_some() && reach(fault).next().is_some());
    let fuse = fuse.map(|index| disk::open_fuse().map_err(|error| blame(index, error))).transpose()?;
    // A container or a unit has a group of its own.
    let hits_others = |fault| reach(fault).any(|host| !variant.is_managed(host));
    let lease = all.iter().position(|fault| faults::cgroup_controller_for(fault).is_some() && hits_others(fault));
    let lease = lease
        .map(|index| CgroupLease::acquire(&required_controllers([variant])).map_err(|error| blame(index, error)))
        .transpose()?;
    let cgroup = lease.as_ref().map(|lease| Cgroup::open(&lease.dirs)).transpose()?;
    Ok((HostResources { cgroup, fuse }, lease))
}

fn required_controllers<'a>(
    variants: impl IntoIterator<Item = &'a ExperimentVariant>,
) -> Vec<cgroup::CgroupController> {
    let faults = variants.into_iter().flat_map(|variant| &variant.experiment.faults);
    Vec::from_iter(faults.filter_map(faults::cgroup_controller_for).collect::<std::collections::BTreeSet<_>>())
}

/// Fails if a fault needs more than this machine gives. It may start the tool again, in a scope that gives more.
pub fn check_host_requirements(file: &ExperimentFile) -> Result<()> {
    // Each agent checks its own machine.
    if file.variants[0].hosts().is_some() {
        return Ok(());
    }
    check_packages(file)?;
    for variant in &file.variants {
        let mut external_nodes = requirements::external_nodes_config(file, variant);
        external::validate(&mut external_nodes)?;
        requirements::validate_faults_on_external(file, &variant.experiment, &external_nodes.layout)?;
    }
    cgroup::reexec_in_systemd_scope(&required_controllers(&file.variants));
    file.variants.iter().try_for_each(|variant| acquire_host_resources(file, variant).map(drop))
}

fn check_packages(file: &ExperimentFile) -> Result<()> {
    let missing = file.missing_packages().join(" ");
    ensure!(
        missing.is_empty(),
        "{} needs programs that are not there; install them with: sudo apt install {missing}",
        file.name
    );
    Ok(())
}

/// An empty results file for all the runs of an experiment.
pub fn create_results(file: &ExperimentFile, out: Option<&Path>, overwrite: bool) -> Result<ResultsFile> {
    let create = |path: &Path, replace| {
        let experiment = &file.variants[0].experiment;
        ResultsFile::create_for_service(path, &experiment.sensor_names(), &experiment.measure_names(), replace)
    };
    let Some(out) = out else { return ResultsFileSeries::new(&file.name).create_next(|path| create(path, false)) };
    ensure!(!file.is_same_file(out), "--out: {} is the experiment itself; choose another name", out.display());
    results::ResultsDestination::validate_path(out, overwrite).and_then(|()| create(out, overwrite))
}

/// Adds the run to the script's results, and measures it. Returns false if the user interrupted it. A variant with
/// `[hosts]` needs its `fleet`.
///
/// The caller must have one thread, and must not have the results open. `show` is called in another process.
pub fn run(
    config: RunConfig,
    agents: Option<DeployedAgents>,
    on_progress: &mut dyn FnMut(RunProgress),
) -> Result<bool> {
    let RunConfig { name, results_path: out, .. } = config;
    let (mut variant, (interruption, interrupt)) = (config.variant.clone(), io::pipe()?);
    variant.experiment.has_control_api = config.control_listener.is_some();
    agents
        .iter()
        .for_each(|agents| variant.layout.assign_machines(&agents.placement, CONTROLLER, &agents.delays[CONTROLLER]));
    let config = RunConfig { variant: &variant, ..config };
    let role = agents.map_or(MachineRole::Standalone, |agents| {
        MachineRole::Controller(AgentPool::new(agents, config, interruption))
    });
    let ended = run_supervised(config, role, Some(interrupt).filter(|_| variant.hosts().is_some()), on_progress);
    let measured = compute_measures(out, name, &variant);
    ended.and_then(|ended| measured.map(|()| ended))
}

/// As far as the run has come, if it has begun.
fn compute_measures(out: &Path, name: &str, variant: &ExperimentVariant) -> Result<()> {
    let mut results = ResultsFile::open(out)?;
    if results.variants()?.iter().any(|known| known == name) {
        results.select_variant(name).and_then(|()| results.compute_measures())?;
        variant.experiment.measures.iter().try_for_each(|(name, sql)| results.add_measure(name, sql))?;
    }
    Ok(())
}

/// An agent's share of a run, until the controller closes the `line` or is lost. The caller must have one thread.
pub fn run_assignment(
    assignment: AgentAssignment,
    mut socket: &UnixStream,
    tunnel: Arc<dyn FrameTunnel>,
) -> Result<()> {
    let run_agent = || {
        let mut file = ExperimentFile::from_assignment(&assignment)?;
        file.variants[0].experiment.has_control_api = assignment.has_control_api;
        file.variants[0].layout.assign_machines(&assignment.placement, assignment.machine, &assignment.delays);
        check_packages(&file)?;
        // Its own rules read their samples there.
        let directory = tempfile::Builder::new().prefix("faultload-agent").tempdir()?;
        let (out, variant) = (&directory.path().join("results.db"), &file.variants[0]);
        drop(create_results(&file, Some(out), false)?);
        let role = MachineRole::Agent(RemoteAgent::new(variant, socket.try_clone()?, tunnel)?.into());
        let config = RunConfig {
            file: &file,
            variant,
            name: &assignment.variant,
            seed: assignment.seed,
            results_path: out,
            control_listener: None,
        };
        run_supervised(config, role, None, &mut |_| {}).map(drop)
    };
    run_agent().inspect_err(|error| {
        let _ = writeln!(socket, "{}", serde_json::json!([AgentReport::Failed(format!("{error:#}"))]));
    })
}

/// Returns false if the user interrupted it. With a pipe to `interrupt` it by, it is given time to end by itself.
fn run_supervised(
    config: RunConfig,
    role: MachineRole,
    interrupt: Option<io::PipeWriter>,
    on_progress: &mut dyn FnMut(RunProgress),
) -> Result<bool> {
    let (file, mut variant) = (config.file, config.variant.clone());
    let (resources, _lease) = acquire_host_resources(file, &variant)?;
    let interrupted = process::catch_interrupts()?;
    let mut external_nodes = requirements::external_nodes_config(file, &variant);
    let (custody, external_hosts) = ExternalNodesGuard::acquire(&mut external_nodes, &resources, |layout| {
        requirements::validate_faults_on_external(file, &variant.experiment, layout)
    })?;
    variant.layout = external_nodes.layout;
    variant.experiment.nodes = external_nodes.groups;
    let (variant, (error_reader, error_writer)) = (&variant, io::pipe()?);
    process::block_sigchld()?;
    let parent = Pid::this();
    let child = process::fork(move || {
        // Should the tool have been killed just now, nothing would end the run.
        if nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).is_err() || Pid::parent() != parent {
            return 2;
        }
        sandbox::enter_writable(|machine| {
            let config = RunConfig { variant, ..config };
            let Err(error) = machine
                .and_then(|machine| run_in_sandbox(machine, resources, external_hosts, (config, role), on_progress))
            else {
                return 0;
            };
            // What a pipe can hold without a reader.
            let _ = (&error_writer).write_all(format!("{error:#}").chars().take(8000).collect::<String>().as_bytes());
            2
        })
    })?;
    let mut deadline = None;
    let status = loop {
        if interrupted.load(Ordering::Relaxed) {
            let is_asked = || interrupt.as_ref().is_some_and(|mut pipe| pipe.write_all(b"!").is_ok());
            if *deadline.get_or_insert_with(|| Instant::now() + INTERRUPT_GRACE_PERIOD * u32::from(is_asked()))
                <= Instant::now()
            {
                process::send_signal(child, libc::SIGTERM)?;
            }
        }
        if let Some(status) = process::wait_timeout(child, Duration::from_millis(100))? {
            break status;
        }
    };
    custody.finish()?;
    match io::read_to_string(error_reader)? {
        _ if status.success() => Ok(true),
        reason if !reason.is_empty() => Err(anyhow!(reason)),
        _ if interrupted.load(Ordering::Relaxed) => Ok(false),
        _ => bail!("the experiment was killed; is the machine out of memory?"),
    }
}

fn run_in_sandbox(
    machine: sandbox::HostEnvironment,
    resources: HostResources,
    external_hosts: BTreeMap<usize, SpawnedHost>,
    (config, role): (RunConfig, MachineRole),
    on_progress: &mut dyn FnMut(RunProgress),
) -> Result<()> {
    // A socket for each host, and one for each operation under way.
    linux::privileges::set_soft_limit(Pid::from_raw(0), libc::RLIMIT_NOFILE, 1 << 16)?;
    let experiment = &config.variant.experiment;
    let options = node::SpawnOptions {
        layout: &config.variant.layout,
        directory: &config.file.directory,
        devices: &experiment.devices,
        is_network_emulated: requirements::is_emulated(experiment),
        needs_segmentation: requirements::needs_segmentation(experiment),
    };
    let hosts = node::spawn_hosts(machine, &resources, &options, external_hosts)?;
    runner::run(config, hosts, role, on_progress)
}
