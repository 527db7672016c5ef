//! Finds the nodes that a file names, and refuses those that must never be a target.

use super::compose::Containers;
use super::manager::{Handle, Life, Sight};
use super::tools::Shell;
use crate::faults;
use crate::file::types::{Group, Ready};
use crate::file::{ExperimentFile, Variant};
use crate::host::processes::{self, Members};
use anyhow::{Context, Result, bail, ensure};
use linux::process::{self, Pid};
use linux::status::Status;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// It waits before it fails, as to ask Docker without a break would take a core from the experiment.
const IS_HEALTHY: &str = r#"health=$(docker inspect --format '{{.State.Health.Status}}' "$NODE_CONTAINER")
    [ "$health" = healthy ] || { sleep 0.3; echo "its health is $health"; exit 1; }"#;

pub struct Found {
    pub host: usize,
    pub handle: Handle,
    /// It goes with the run, whatever is done to it.
    pub is_transient: bool,
    sight: Sight,
}

impl Found {
    /// Two runs would each take the other's faults for the way things were.
    pub fn claim(&self, variant: &Variant) -> Result<Option<File>> {
        let Some(Ok(lock)) = self.sight.pid.map(|pid| File::open(format!("/proc/{pid}"))) else { return Ok(None) };
        let name = &variant.layout.hosts[self.host].name;
        ensure!(lock.try_lock().is_ok(), "{name} is a node of another run; wait until that has ended");
        Ok(Some(lock))
    }
}

/// `None` for a service whose project is not up yet.
fn handle_of(
    file: &ExperimentFile,
    variant: &Variant,
    group: &Group,
    index: usize,
    containers: Option<&Containers>,
) -> Result<Option<Handle>> {
    if let Some(service) = &group.service {
        let Some(containers) = containers else { return Ok(None) };
        let own = containers.of_service(service, group.count.unwrap_or(1))?;
        return Ok(Some(Handle::Container(own[index].name.clone())));
    }
    Ok(Some(match (group.container.get(index), group.unit.get(index), group.pid_file.get(index), group.pid) {
        (Some(name), ..) => Handle::Container(name.clone()),
        (_, Some(name), ..) => Handle::Unit(name.clone()),
        (_, _, Some(path), _) => {
            let own = [("NODE_INDEX".into(), (index + 1).to_string())];
            let variables = variant.vars.clone().into_iter().chain(own).collect();
            let (line, user) = (group.command.clone(), group.user.clone());
            let shell = Shell { line, directory: file.directory.clone(), variables, user };
            Handle::PidFile(file.directory.join(path), Some(shell).filter(|it| !it.line.trim().is_empty()))
        }
        (.., pid) => {
            let (number, pid) = (pid.unwrap_or(0), pid.and_then(|pid| i32::try_from(pid).ok()).map(Pid::from_raw));
            Handle::Process(pid.and_then(Life::of).with_context(|| format!("there is no process {number}"))?)
        }
    }))
}

/// Gives its processes.
pub fn vet(handle: &Handle, pid: Pid) -> Result<Members> {
    const FLAGS: usize = 9;
    const IS_OF_KERNEL: u64 = 0x20_0000;
    let members = handle.members(pid);
    ensure!(
        !matches!((handle, &members), (Handle::Container(_), Members::From(_))),
        "its processes are not to be found here; run faultload on the machine that Docker's engine runs on"
    );
    let all = if let Members::In(group) = &members { processes::in_group(group) } else { members.all() };
    ensure!(!all.contains(&Pid::from_raw(1)), "process 1 is the machine's own, and is never a target");
    ensure!(!all.contains(&Pid::this()), "faultload itself is among its processes, and is never a target");
    ensure!(processes::statistics(pid)(FLAGS) & IS_OF_KERNEL == 0, "{pid} is a part of the kernel");
    let leader = Status::of(pid).and_then(|status| status.number("Tgid", 10)).map_or(pid.as_raw(), |it| it as i32);
    ensure!(leader == pid.as_raw(), "{pid} is a thread; name its process, {leader}");
    Ok(members)
}

fn find(handle: Handle, is_service: bool, taken: &mut Vec<Pid>) -> Result<(Handle, Sight)> {
    // A manager takes a moment to notice an end.
    let sight = handle.look_until(Duration::from_secs(2), |it| it.pid.is_none() || it.life().is_some())?;
    let handle = match handle {
        Handle::Container(_) => Handle::Container(sight.name.clone()),
        Handle::Unit(_) => Handle::Unit(sight.name.clone()),
        other => other,
    };
    ensure!(sight.details["State"]["Paused"] != true, "it is paused; run: docker unpause {:.12}", sight.name);
    match (sight.pid, &handle) {
        // One that has done its work, such as a migration.
        (None, _) if is_service && sight.status == Some(0) => {}
        // Many a service fails until its database is up, and counts on its restart policy.
        (None, Handle::Container(_)) if sight.is_in_transit => {}
        (None, Handle::PidFile(file, _)) => bail!("{} does not name a running process that wrote it", file.display()),
        (None, _) => {
            bail!("it is not running{}", sight.status.map(|it| format!(", and ended with {it}")).unwrap_or_default())
        }
        (Some(pid), _) => {
            let was_alive = sight.life();
            let all = match vet(&handle, pid) {
                Err(_) if was_alive.is_some_and(|life| life.ends_soon()) => return find(handle, is_service, taken),
                vetted => vetted?.all(),
            };
            ensure!(!all.iter().any(|pid| taken.contains(pid)), "another node has the same processes");
            taken.extend(all);
        }
    }
    Ok((handle, sight))
}

fn is_contained(pid: Pid) -> bool {
    let numbers = |pid: Pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    numbers(pid).is_some_and(|own| Some(own) != numbers(Pid::this()))
}

/// Fills in what the variant could not know, and fails for a fault that this rules out.
pub fn find_all(file: &ExperimentFile, variant: &mut Variant, containers: Option<&Containers>) -> Result<Vec<Found>> {
    let network_of = |pid: Pid| Some(process::network_of(pid).ok()?.metadata().ok()?.ino());
    let mut networks: Vec<_> = [Pid::this(), Pid::from_raw(1)].into_iter().filter_map(network_of).collect();
    let (mut found, mut taken) = (Vec::new(), Vec::new());
    for host in 0..variant.layout.nodes().len() {
        let place = variant.layout.hosts[host].clone();
        let (Some(mut nature), group) = (place.existing, &variant.experiment.nodes[&place.group]) else { continue };
        let is_service = group.service.is_some();
        let key = if is_service { "compose".into() } else { format!("nodes/{}", place.group) };
        let looked_up = handle_of(file, variant, group, place.number - 1, containers)
            .and_then(|handle| handle.map(|handle| find(handle, is_service, &mut taken)).transpose());
        let blame = |error| file.mistake(&key, format!("{}: {error:#}", place.name));
        let Some((handle, sight)) = looked_up.map_err(blame)? else { continue };
        let (settings, network) = (&sight.details["HostConfig"], sight.pid.and_then(network_of));
        (nature.restarts, nature.is_contained) =
            (sight.restarts, !handle.is_managed() && sight.pid.is_some_and(is_contained));
        nature.vanishes = settings["AutoRemove"] == true;
        nature.shares_network = network.is_some_and(|own| networks.contains(&own))
            || settings["NetworkMode"].as_str().is_some_and(|mode| mode == "host" || mode.starts_with("container:"));
        networks.extend(network.filter(|_| !nature.shares_network));
        variant.layout.hosts[host].existing = Some(nature);
        if sight.details["State"]["Health"].is_object() && (sight.pid.is_some() || sight.is_in_transit) {
            let timeout = Some(crate::file::values::Time(Duration::from_secs(180)));
            let by_health = Ready { command: Some(IS_HEALTHY.into()), port: None, log: None, timeout };
            variant.experiment.nodes[&place.group].ready.get_or_insert(by_health);
        }
        let is_transient = is_service && containers.is_some_and(|it| it.are_transient);
        found.push(Found { host, handle, is_transient, sight });
    }
    for (index, fault) in variant.experiment.faults.iter().enumerate() {
        if let Some(why) = faults::objection_on_existing(fault, &variant.layout) {
            return Err(file.mistake(&format!("faults/{}", fault.position.unwrap_or(index)), why));
        }
    }
    Ok(found)
}
