//! Groups of nodes that are there already: Compose services, containers, units and processes.

use super::ExperimentVariant;
use super::types::ExperimentConfig;
use node::external::ComposeProject;
use spec::{ExperimentSource, NodeGroup, ValidationError, ValidationResult, require, suggest_name};
use std::collections::BTreeMap;
use std::path::Path;

const SELECTOR_KEYS: [&str; 4] = ["container", "unit", "pid", "pid_file"];
const COMMON_KEYS: [&str; 4] = ["ready", "before_run", "site", "user"];

impl ExperimentVariant {
    pub(crate) fn is_managed(&self, host: usize) -> bool {
        self.experiment.nodes.get(&self.layout.hosts[host].group).is_some_and(NodeGroup::is_managed)
    }
}

/// Makes a group of each Compose service, and counts the nodes of the others that are there already.
pub fn add_external_groups(
    experiment: &mut ExperimentConfig,
    directory: &Path,
    vars: &BTreeMap<String, String>,
    source: &ExperimentSource,
) -> ValidationResult {
    let project =
        ComposeProject::new(&experiment.compose, directory, vars).filter(|_| experiment.campaign_table().is_none());
    let services = project.map(|project| project.services()).transpose();
    let services =
        services.map_err(|error| ValidationError { key: "compose".into(), message: format!("{error:#}") })?;
    for service in services.iter().flatten() {
        let group = experiment.nodes.entry(service.group.clone()).or_default();
        require(group.service.is_none(), "compose", format!("two services would both be called {}", service.group))?;
        group.service = Some(service.name.clone());
        group.count.get_or_insert(service.count);
    }
    for (name, group) in &mut experiment.nodes {
        let (table, is_in_file) = (format!("nodes/{name}"), source.keys("nodes").contains(name));
        let keys = if is_in_file { source.keys(&table) } else { Vec::new() };
        let selector = SELECTOR_KEYS.into_iter().find(|selector| keys.iter().any(|key| key == selector));
        let (owner, own): (_, &[&str]) = match (&group.service, selector, &services) {
            (Some(_), ..) => ("a Compose service".into(), &["count"]),
            (None, Some(selector @ "pid_file"), _) => (format!("a group with {selector}"), &[selector, "command"]),
            (None, Some(selector), _) => (format!("a group with {selector}"), &[selector]),
            (None, None, Some(services)) if group.command.is_empty() => {
                let known = services.iter().map(|service| service.group.as_str());
                return require(false, &table, format!("there is no service {name}; {}", suggest_name(name, known)));
            }
            (None, None, _) => continue,
        };
        if let Some(key) = keys.iter().find(|key| !COMMON_KEYS.iter().chain(own).any(|allowed| allowed == key)) {
            require(false, &format!("{table}/{key}"), format!("{owner} has no use for {key}; leave it out"))?;
        }
        let Some(selector) = selector else { continue };
        let (key, names) = (format!("{table}/{selector}"), [&*group.container, &group.unit, &group.pid_file].concat());
        require(
            group.is_external() && names.iter().all(|it| !it.is_empty()),
            &key,
            format!("{selector} names nothing"),
        )?;
        require(group.pid != Some(1), &key, "process 1 is the machine's own, and is never a target")?;
        group.count = Some(names.len().max(1));
    }
    Ok(())
}
