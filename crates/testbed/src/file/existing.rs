//! Groups of nodes that are there already: Compose services, containers, units and processes.

use super::Variant;
use super::checks::{Verdict, require};
use super::source::{Mistake, Source, advice};
use super::types::{Experiment, Group};
use crate::host::existing::Project;
use crate::layout::Nature;
use std::collections::BTreeMap;
use std::path::Path;

const WAYS: [&str; 4] = ["container", "unit", "pid", "pid_file"];
const COMMON_KEYS: [&str; 4] = ["ready", "before_run", "site", "user"];

impl Group {
    pub(crate) fn is_existing(&self) -> bool {
        self.is_managed() || self.pid.is_some() || !self.pid_file.is_empty()
    }

    /// By Docker or by systemd.
    fn is_managed(&self) -> bool {
        self.service.is_some() || !self.container.is_empty() || !self.unit.is_empty()
    }

    /// As far as the file tells.
    pub(crate) fn nature(&self) -> Option<Nature> {
        let stays_down = !self.is_managed() && self.command.trim().is_empty();
        self.is_existing().then_some(Nature { stays_down, ..Nature::default() })
    }
}

impl Variant {
    pub(crate) fn is_managed(&self, host: usize) -> bool {
        self.experiment.nodes.get(&self.layout.hosts[host].group).is_some_and(Group::is_managed)
    }
}

/// Makes a group of each Compose service, and counts the nodes of the others that are there already.
pub fn add_groups(
    experiment: &mut Experiment,
    directory: &Path,
    vars: &BTreeMap<String, String>,
    source: &Source,
) -> Verdict {
    let project = Project::of(&experiment.compose, directory, vars).filter(|_| experiment.campaign_table().is_none());
    let services = project.map(|project| project.services()).transpose();
    let services = services.map_err(|error| Mistake { key: "compose".into(), message: format!("{error:#}") })?;
    for service in services.iter().flatten() {
        let group = experiment.nodes.entry(service.group.clone()).or_default();
        require(group.service.is_none(), "compose", format!("two services would both be called {}", service.group))?;
        group.service = Some(service.name.clone());
        group.count.get_or_insert(service.count);
    }
    for (name, group) in &mut experiment.nodes {
        let (table, is_in_file) = (format!("nodes/{name}"), source.keys("nodes").contains(name));
        let keys = if is_in_file { source.keys(&table) } else { Vec::new() };
        let way = WAYS.into_iter().find(|way| keys.iter().any(|key| key == way));
        let (whose, own): (_, &[&str]) = match (&group.service, way, &services) {
            (Some(_), ..) => ("a Compose service".into(), &["count"]),
            (None, Some(way @ "pid_file"), _) => (format!("a group with {way}"), &[way, "command"]),
            (None, Some(way), _) => (format!("a group with {way}"), &[way]),
            (None, None, Some(services)) if group.command.is_empty() => {
                let known = services.iter().map(|service| service.group.as_str());
                return require(false, &table, format!("there is no service {name}; {}", advice(name, known)));
            }
            (None, None, _) => continue,
        };
        if let Some(key) = keys.iter().find(|key| !COMMON_KEYS.iter().chain(own).any(|allowed| allowed == key)) {
            require(false, &format!("{table}/{key}"), format!("{whose} has no use for {key}; leave it out"))?;
        }
        let Some(way) = way else { continue };
        let (key, names) = (format!("{table}/{way}"), [&*group.container, &group.unit, &group.pid_file].concat());
        require(group.is_existing() && names.iter().all(|it| !it.is_empty()), &key, format!("{way} names nothing"))?;
        require(group.pid != Some(1), &key, "process 1 is the machine's own, and is never a target")?;
        group.count = Some(names.len().max(1));
    }
    Ok(())
}
