//! Finds the nodes that a file names, and refuses those that must never be a target.

use super::compose::ComposeContainers;
use super::manager::{ExternalNodeHandle, ExternalNodeStatus, ProcessIdentity};
use super::subprocess::ShellCommand;
use crate::external::ExternalNodesConfig;
use crate::processes;
use crate::processes::NodeProcesses;
use anyhow::{Context, Result, bail, ensure};
use linux::process;
use linux::process::Pid;
use linux::status::ProcStatus;
use spec::{NodeGroup, ReadinessProbe};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// It waits before it fails, as to ask Docker without a break would take a core from the experiment.
const HEALTH_CHECK_SCRIPT: &str = r#"health=$(docker inspect --format '{{.State.Health.Status}}' "$NODE_CONTAINER")
    [ "$health" = healthy ] || { sleep 0.3; echo "its health is $health"; exit 1; }"#;

pub struct DiscoveredNode {
    pub host: usize,
    pub handle: ExternalNodeHandle,
    /// It goes with the run, whatever is done to it.
    pub is_transient: bool,
    info: ExternalNodeStatus,
}

impl DiscoveredNode {
    /// Two runs would each take the other's faults for the way things were.
    pub fn lock(&self, config: &ExternalNodesConfig) -> Result<Option<File>> {
        let Some(Ok(lock)) = self.info.pid.map(|pid| File::open(format!("/proc/{pid}"))) else { return Ok(None) };
        let name = &config.layout.hosts[self.host].name;
        ensure!(lock.try_lock().is_ok(), "{name} is a node of another run; wait until that has ended");
        Ok(Some(lock))
    }
}

/// `None` for a service whose project is not up yet.
fn handle_for(
    config: &ExternalNodesConfig,
    group: &NodeGroup,
    index: usize,
    containers: Option<&ComposeContainers>,
) -> Result<Option<ExternalNodeHandle>> {
    if let Some(service) = &group.service {
        let Some(containers) = containers else { return Ok(None) };
        let own = containers.for_service(service, group.count.unwrap_or(1))?;
        return Ok(Some(ExternalNodeHandle::Container(own[index].name.clone())));
    }
    Ok(Some(match (group.container.get(index), group.unit.get(index), group.pid_file.get(index), group.pid) {
        (Some(name), ..) => ExternalNodeHandle::Container(name.clone()),
        (_, Some(name), ..) => ExternalNodeHandle::Unit(name.clone()),
        (_, _, Some(path), _) => {
            let own = [("NODE_INDEX".into(), (index + 1).to_string())];
            let variables = config.vars.clone().into_iter().chain(own).collect();
            let (line, user) = (group.command.clone(), group.user.clone());
            let shell = ShellCommand { line, directory: config.directory.into(), variables, user };
            ExternalNodeHandle::PidFile(
                config.directory.join(path),
                Some(shell).filter(|it| !it.line.trim().is_empty()),
            )
        }
        (.., pid) => {
            let (number, pid) = (pid.unwrap_or(0), pid.and_then(|pid| i32::try_from(pid).ok()).map(Pid::from_raw));
            ExternalNodeHandle::Process(
                pid.and_then(ProcessIdentity::for_pid).with_context(|| format!("there is no process {number}"))?,
            )
        }
    }))
}

/// Gives its processes.
pub fn validate_target(handle: &ExternalNodeHandle, pid: Pid) -> Result<NodeProcesses> {
    const FLAGS: usize = 9;
    const IS_OF_KERNEL: u64 = 0x20_0000;
    let members = handle.processes(pid);
    ensure!(
        !matches!((handle, &members), (ExternalNodeHandle::Container(_), NodeProcesses::Tree(_))),
        "its processes are not to be found here; run faultload on the machine that Docker's engine runs on"
    );
    let all = if let NodeProcesses::Cgroup(group) = &members { processes::in_cgroup(group) } else { members.pids() };
    ensure!(!all.contains(&Pid::from_raw(1)), "process 1 is the machine's own, and is never a target");
    ensure!(!all.contains(&Pid::this()), "faultload itself is among its processes, and is never a target");
    ensure!(processes::stat_fields(pid)(FLAGS) & IS_OF_KERNEL == 0, "{pid} is a part of the kernel");
    let leader =
        ProcStatus::for_pid(pid).and_then(|status| status.number("Tgid", 10)).map_or(pid.as_raw(), |it| it as i32);
    ensure!(leader == pid.as_raw(), "{pid} is a thread; name its process, {leader}");
    Ok(members)
}

fn discover(
    handle: ExternalNodeHandle,
    is_service: bool,
    taken: &mut Vec<Pid>,
) -> Result<(ExternalNodeHandle, ExternalNodeStatus)> {
    // A manager takes a moment to notice an end.
    let info = handle.poll_until(Duration::from_secs(2), |it| it.pid.is_none() || it.process().is_some())?;
    let handle = match handle {
        ExternalNodeHandle::Container(_) => ExternalNodeHandle::Container(info.name.clone()),
        ExternalNodeHandle::Unit(_) => ExternalNodeHandle::Unit(info.name.clone()),
        other => other,
    };
    ensure!(info.details["State"]["Paused"] != true, "it is paused; run: docker unpause {:.12}", info.name);
    match (info.pid, &handle) {
        // One that has done its work, such as a migration.
        (None, _) if is_service && info.exit_status == Some(0) => {}
        // Many a service fails until its database is up, and counts on its restart policy.
        (None, ExternalNodeHandle::Container(_)) if info.is_transitioning => {}
        (None, ExternalNodeHandle::PidFile(file, _)) => {
            bail!("{} does not name a running process that wrote it", file.display())
        }
        (None, _) => {
            bail!(
                "it is not running{}",
                info.exit_status.map(|it| format!(", and ended with {it}")).unwrap_or_default()
            )
        }
        (Some(pid), _) => {
            let was_alive = info.process();
            let all = match validate_target(&handle, pid) {
                Err(_) if was_alive.is_some_and(|process| process.exits_soon()) => {
                    return discover(handle, is_service, taken);
                }
                vetted => vetted?.pids(),
            };
            ensure!(!all.iter().any(|pid| taken.contains(pid)), "another node has the same processes");
            taken.extend(all);
        }
    }
    Ok((handle, info))
}

fn is_in_other_pid_namespace(pid: Pid) -> bool {
    let numbers = |pid: Pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    numbers(pid).is_some_and(|own| Some(own) != numbers(Pid::this()))
}

/// Fills in what the variant could not know, and fails for a fault that this rules out.
pub fn discover_all(
    config: &mut ExternalNodesConfig,
    containers: Option<&ComposeContainers>,
) -> Result<Vec<DiscoveredNode>> {
    let network_of = |pid: Pid| Some(process::open_network_namespace(pid).ok()?.metadata().ok()?.ino());
    let mut networks: Vec<_> = [Pid::this(), Pid::from_raw(1)].into_iter().filter_map(network_of).collect();
    let (mut found, mut taken) = (Vec::new(), Vec::new());
    for host in 0..config.layout.nodes().len() {
        let place = config.layout.hosts[host].clone();
        let (Some(mut nature), group) = (place.external, &config.groups[&place.group]) else { continue };
        let is_service = group.service.is_some();
        let key = if is_service { "compose".into() } else { format!("nodes/{}", place.group) };
        let looked_up = handle_for(config, group, place.number_in_group - 1, containers)
            .and_then(|handle| handle.map(|handle| discover(handle, is_service, &mut taken)).transpose());
        let blame = |error| config.error_at_key(&key, format!("{}: {error:#}", place.name));
        let Some((handle, info)) = looked_up.map_err(blame)? else { continue };
        let (settings, network) = (&info.details["HostConfig"], info.pid.and_then(network_of));
        (nature.restarts_on_failure, nature.is_in_container) =
            (info.auto_restarts, !handle.is_managed() && info.pid.is_some_and(is_in_other_pid_namespace));
        nature.is_auto_removed = settings["AutoRemove"] == true;
        nature.shares_network = network.is_some_and(|own| networks.contains(&own))
            || settings["NetworkMode"].as_str().is_some_and(|mode| mode == "host" || mode.starts_with("container:"));
        networks.extend(network.filter(|_| !nature.shares_network));
        config.layout.hosts[host].external = Some(nature);
        if info.details["State"]["Health"].is_object() && (info.pid.is_some() || info.is_transitioning) {
            let timeout = Some(spec::values::ConfigDuration(Duration::from_secs(180)));
            let by_health =
                ReadinessProbe { command: Some(HEALTH_CHECK_SCRIPT.into()), port: None, log: None, timeout };
            config.groups[&place.group].ready.get_or_insert(by_health);
        }
        let is_transient = is_service && containers.is_some_and(|it| it.are_transient);
        found.push(DiscoveredNode { host, handle, is_transient, info });
    }
    Ok(found)
}
