//! Finds the external nodes that an experiment names, and refuses those that must never be a target.

use super::compose::ComposeProject;
use super::compose_containers::ComposeContainers;
use super::config::ExternalNodeDiscoveryContext;
use super::interception::ContainerInterceptor;
use super::journal::{self, ExternalNodeUndoJournal};
use super::manager::{ExternalNodeLocator, ExternalNodeStatus};
use super::process_identity::ProcessIdentity;
use super::subprocess::ExternalNodeShellCommand;
use super::volumes::{ContainerDisk, ReplacedVolumes, writable_named_volume};
use super::watchdog::UndoWatchdog;
use crate::host_resources::CgroupAndFuseHandles;
use crate::processes::{self, NodeProcessScope, ProcStat};
use anyhow::{Context, Result, bail, ensure};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use spec::{NodeGroupConfig, ReadinessProbe};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// The readiness command for a container with a health check. It sleeps before it fails, since asking Docker without a
/// break would take a core from the experiment.
const HEALTH_CHECK_SCRIPT: &str = r#"health=$(docker inspect --format '{{.State.Health.Status}}' "$NODE_CONTAINER")
    [ "$health" = healthy ] || { sleep 0.3; echo "its health is $health"; exit 1; }"#;

/// An external node that has been found and may be a target.
pub struct DiscoveredExternalNode {
    /// The index of the node's host in the layout.
    pub host: usize,
    pub handle: ExternalNodeLocator,
    /// Whether the node is taken down when the run ends, so that it need not be restarted.
    pub is_transient: bool,
    /// The disk that has taken the place of the node's volumes.
    pub disk: Option<ContainerDisk>,
    /// The helper that gives the node its clocks, or serves its `sync` calls.
    pub interceptor: Option<ContainerInterceptor>,
    status: ExternalNodeStatus,
}

impl DiscoveredExternalNode {
    /// Takes a lock that keeps other runs off the node, since each run would take the other's faults for the original
    /// state. Returns `None` if the node is not running.
    pub fn lock(&self, config: &ExternalNodeDiscoveryContext) -> Result<Option<File>> {
        let Some(Ok(lock)) = self.status.pid.map(|pid| File::open(format!("/proc/{pid}"))) else { return Ok(None) };
        let name = &config.layout.hosts[self.host].name;
        ensure!(lock.try_lock().is_ok(), "{name} is a node of another run; wait until that has ended");
        Ok(Some(lock))
    }
}

/// Checks the external nodes as far as that is possible before a Compose project is brought up.
pub fn validate(config: &mut ExternalNodeDiscoveryContext) -> Result<()> {
    if !config.has_external_nodes() {
        return Ok(());
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "{} has nodes that are there already, which needs root; use sudo",
        config.name
    );
    ensure!(
        !journal::has_abandoned()?,
        "an earlier run was killed before it had undone its faults; run: faultload clean"
    );
    discover_all(config, None).map(drop)
}

/// Returns the container of a host that belongs to a Compose service.
fn container_of<'a>(
    config: &ExternalNodeDiscoveryContext,
    containers: &'a ComposeContainers,
    host: usize,
) -> Result<&'a ExternalNodeStatus> {
    let info = &config.layout.hosts[host];
    let group = &config.groups[&info.group];
    let service = group.service.as_ref().with_context(|| format!("{} is no Compose service", info.name))?;
    Ok(&containers.for_service(service, group.count.unwrap_or(1))?[info.number_in_group - 1])
}

/// Starts an interceptor for each container that clock faults or a power loss may hit. Returns them by host.
fn start_interceptors(
    config: &ExternalNodeDiscoveryContext,
    containers: &ComposeContainers,
    disks: &BTreeMap<usize, ContainerDisk>,
    watchdog: Pid,
) -> Result<BTreeMap<usize, ContainerInterceptor>> {
    let mut interceptors = BTreeMap::new();
    for (&host, needs) in &config.needs {
        let loses_power = needs.disk.is_some_and(|features| features.loses_power);
        let disk = disks.get(&host).filter(|_| loses_power).map(|disk| &*disk.volumes.directory);
        if needs.has_clock || disk.is_some() {
            let container = &container_of(config, containers, host)?.name;
            interceptors.insert(host, ContainerInterceptor::start(container, needs.has_clock, disk, watchdog)?);
        }
    }
    Ok(interceptors)
}

/// Gives a disk in place of its volumes to each container that disk faults may hit. Returns the disks by host.
fn replace_volumes(
    config: &ExternalNodeDiscoveryContext,
    containers: &ComposeContainers,
    resources: &CgroupAndFuseHandles,
    journal: &ExternalNodeUndoJournal,
) -> Result<BTreeMap<usize, ContainerDisk>> {
    let mut hit = Vec::new();
    for (&host, needs) in &config.needs {
        let Some(features) = needs.disk else { continue };
        hit.push((host, features, container_of(config, containers, host)?));
    }
    // A replica whose volume had moved on would no longer fit a primary whose volume had gone back.
    let mut spared = containers.all().filter(|container| hit.iter().all(|(_, _, other)| other.name != container.name));
    if let Some(volume) = spared.find_map(writable_named_volume).filter(|_| !hit.is_empty()) {
        bail!(
            "the run would change the volume {volume} for good, and leave those with disk faults as they were; mount it \
             with :ro, or give its service a disk fault too, with optional = true and an at that is past the end"
        );
    }
    let mut disks = BTreeMap::new();
    for (host, features, container) in hit {
        let name = &config.layout.hosts[host].name;
        let others: Vec<_> = containers.all().filter(|other| other.name != container.name).collect();
        let fuse = resources.fuse.as_ref().context("/dev/fuse is not open")?;
        let disk = ReplacedVolumes::find(container, &others)
            .and_then(|volumes| volumes.replace(features, fuse, &journal.for_node(name)));
        disks.insert(host, disk.with_context(|| name.clone())?);
    }
    Ok(disks)
}

/// Brings up the experiment's Compose project, if it has one that is not running, and finds all external nodes.
pub fn start_and_discover(
    config: &mut ExternalNodeDiscoveryContext,
    resources: &CgroupAndFuseHandles,
    watchdog: &UndoWatchdog,
) -> Result<Vec<DiscoveredExternalNode>> {
    let journal = &watchdog.journal;
    let project = ComposeProject::new(&config.compose, config.directory, &config.vars);
    let (mut disks, mut interceptors) = (BTreeMap::new(), BTreeMap::new());
    let needs_preparation = config.needs.values().any(|needs| needs.disk.is_some() || needs.has_clock);
    let before_start = needs_preparation.then_some(|containers: &ComposeContainers| {
        disks = replace_volumes(config, containers, resources, journal)?;
        interceptors = start_interceptors(config, containers, &disks, watchdog.pid())?;
        Ok(())
    });
    let containers = project.map(|project| project.attach_or_start(&config.groups, journal, before_start)).transpose();
    let containers = containers.map_err(|error| config.error_at_key("compose", format!("{error:#}")))?;
    let mut found = discover_all(config, containers.as_ref())?;
    for node in &mut found {
        node.disk = disks.remove(&node.host);
        node.interceptor = interceptors.remove(&node.host);
    }
    Ok(found)
}

/// Returns the handle of a group's node, or `None` for a Compose service whose project is not up yet.
fn handle_for(
    config: &ExternalNodeDiscoveryContext,
    group: &NodeGroupConfig,
    index: usize,
    containers: Option<&ComposeContainers>,
) -> Result<Option<ExternalNodeLocator>> {
    if let Some(service) = &group.service {
        let Some(containers) = containers else { return Ok(None) };
        let replicas = containers.for_service(service, group.count.unwrap_or(1))?;
        return Ok(Some(ExternalNodeLocator::Container(replicas[index].name.clone())));
    }
    Ok(Some(match (group.container.get(index), group.unit.get(index), group.pid_file.get(index), group.pid) {
        (Some(name), ..) => ExternalNodeLocator::Container(name.clone()),
        (_, Some(name), ..) => ExternalNodeLocator::Unit(name.clone()),
        (_, _, Some(path), _) => {
            let node_index = ("NODE_INDEX".into(), (index + 1).to_string());
            let start_command = (!group.command.trim().is_empty()).then(|| ExternalNodeShellCommand {
                line: group.command.clone(),
                directory: config.directory.into(),
                variables: config.vars.clone().into_iter().chain([node_index]).collect(),
                user: group.user.clone(),
            });
            ExternalNodeLocator::PidFile { path: config.directory.join(path), start_command }
        }
        (.., pid) => {
            let number = pid.unwrap_or(0);
            let pid = pid.and_then(|pid| i32::try_from(pid).ok()).map(Pid::from_raw);
            ExternalNodeLocator::Process(
                pid.and_then(ProcessIdentity::for_pid).with_context(|| format!("there is no process {number}"))?,
            )
        }
    }))
}

/// Returns the processes of the node whose main process is `pid`. Fails if faults on them would hit the machine's init,
/// the kernel or faultload itself.
pub fn validate_target(handle: &ExternalNodeLocator, pid: Pid) -> Result<NodeProcessScope> {
    let members = handle.processes(pid);
    ensure!(
        !matches!((handle, &members), (ExternalNodeLocator::Container(_), NodeProcessScope::Tree(_))),
        "its processes are not to be found here; run faultload on the machine that Docker's engine runs on"
    );
    let all = if let NodeProcessScope::Cgroup(group) = &members { processes::in_cgroup(group) } else { members.pids() };
    ensure!(!all.contains(&Pid::from_raw(1)), "process 1 is the machine's own, and is never a target");
    ensure!(!all.contains(&Pid::this()), "faultload itself is among its processes, and is never a target");
    ensure!(!ProcStat::for_pid(pid).is_kernel_thread(), "{pid} is a part of the kernel");
    let leader =
        ProcStatus::for_pid(pid).and_then(|status| status.number("Tgid", 10)).map_or(pid.as_raw(), |tgid| tgid as i32);
    ensure!(leader == pid.as_raw(), "{pid} is a thread; name its process, {leader}");
    Ok(members)
}

/// Inspects one node, and returns its canonical handle and its state. `taken` collects the processes of all nodes, so
/// that no two share any.
fn discover(
    handle: ExternalNodeLocator,
    is_service: bool,
    taken: &mut Vec<Pid>,
) -> Result<(ExternalNodeLocator, ExternalNodeStatus)> {
    // A manager takes a moment to notice that a node has exited.
    let status =
        handle.poll_until(Duration::from_secs(2), |status| status.pid.is_none() || status.process().is_some())?;
    let handle = match handle {
        ExternalNodeLocator::Container(_) => ExternalNodeLocator::Container(status.name.clone()),
        ExternalNodeLocator::Unit(_) => ExternalNodeLocator::Unit(status.name.clone()),
        other => other,
    };
    ensure!(status.details["State"]["Paused"] != true, "it is paused; run: docker unpause {:.12}", status.name);
    match (status.pid, &handle) {
        // The service has finished its work, as a database migration does.
        (None, _) if is_service && status.exit_status == Some(0) => {}
        // Many services fail until their database is up, and count on their restart policy.
        (None, ExternalNodeLocator::Container(_)) if status.is_transitioning => {}
        (None, ExternalNodeLocator::PidFile { path: file, .. }) => {
            bail!("{} does not name a running process that wrote it", file.display())
        }
        (None, _) => {
            bail!(
                "it is not running{}",
                status.exit_status.map(|code| format!(", and ended with {code}")).unwrap_or_default()
            )
        }
        (Some(pid), _) => {
            let was_alive = status.process();
            let all = match validate_target(&handle, pid) {
                Err(_) if was_alive.is_some_and(|process| process.exits_soon()) => {
                    return discover(handle, is_service, taken);
                }
                validated => validated?.pids(),
            };
            ensure!(!all.iter().any(|pid| taken.contains(pid)), "another node has the same processes");
            taken.extend(all);
        }
    }
    Ok((handle, status))
}

fn is_in_other_pid_namespace(pid: Pid) -> bool {
    let pid_namespace = |pid: Pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    pid_namespace(pid).is_some_and(|theirs| Some(theirs) != pid_namespace(Pid::this()))
}

/// Finds every external node, and records in the layout what only its manager knows, such as its restart policy. A
/// container's health check becomes its readiness probe, unless it has one.
fn discover_all(
    config: &mut ExternalNodeDiscoveryContext,
    containers: Option<&ComposeContainers>,
) -> Result<Vec<DiscoveredExternalNode>> {
    let network_of = |pid: Pid| Some(process::open_network_namespace(pid).ok()?.metadata().ok()?.ino());
    let mut networks: Vec<_> = [Pid::this(), Pid::from_raw(1)].into_iter().filter_map(network_of).collect();
    let mut found = Vec::new();
    let mut taken = Vec::new();
    for host in 0..config.layout.nodes().len() {
        let host_info = config.layout.hosts[host].clone();
        let (Some(mut traits), group) = (host_info.external, &config.groups[&host_info.group]) else { continue };
        let is_service = group.service.is_some();
        let key = if is_service { "compose".into() } else { format!("nodes/{}", host_info.group) };
        let looked_up = handle_for(config, group, host_info.number_in_group - 1, containers)
            .and_then(|handle| handle.map(|handle| discover(handle, is_service, &mut taken)).transpose());
        let locate = |error| config.error_at_key(&key, format!("{}: {error:#}", host_info.name));
        let Some((handle, status)) = looked_up.map_err(locate)? else { continue };
        let settings = &status.details["HostConfig"];
        let network = status.pid.and_then(network_of);
        traits.restarts_on_failure = status.auto_restarts;
        traits.is_in_container = !handle.is_managed() && status.pid.is_some_and(is_in_other_pid_namespace);
        traits.is_auto_removed = settings["AutoRemove"] == true;
        traits.shares_network = network.is_some_and(|inode| networks.contains(&inode))
            || settings["NetworkMode"].as_str().is_some_and(|mode| mode == "host" || mode.starts_with("container:"));
        networks.extend(network.filter(|_| !traits.shares_network));
        config.layout.hosts[host].external = Some(traits);
        if status.details["State"]["Health"].is_object() && (status.pid.is_some() || status.is_transitioning) {
            let timeout = Some(spec::values::ConfigDuration(Duration::from_secs(180)));
            let by_health =
                ReadinessProbe { command: Some(HEALTH_CHECK_SCRIPT.into()), port: None, log: None, timeout };
            config.groups[&host_info.group].ready.get_or_insert(by_health);
        }
        let is_transient = is_service && containers.is_some_and(|containers| containers.are_transient);
        found.push(DiscoveredExternalNode { host, handle, is_transient, disk: None, interceptor: None, status });
    }
    Ok(found)
}
