//! Groups of external nodes, which exist without the experiment: Compose services, containers, units and processes.

use super::config::ExperimentConfig;
use node::external::ComposeProject;
use spec::{ConfigKeyValidationError, ExperimentSource, NodeGroupConfig, ValidationResult, require, suggest_name};
use std::collections::BTreeMap;
use std::path::Path;

/// The keys that make a group external, by naming what its nodes are.
const SELECTOR_KEYS: [&str; 4] = ["container", "unit", "pid", "pid_file"];
/// The keys that every external group may have.
const COMMON_KEYS: [&str; 7] = ["ready", "before_workload", "before_run", "verify", "verify_timeout", "site", "user"];

/// Makes a group of each Compose service, and checks the keys and counts the nodes of every external group.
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
        services.map_err(|error| ConfigKeyValidationError { key: "compose".into(), message: format!("{error:#}") })?;
    for service in services.iter().flatten() {
        let group = experiment.nodes.entry(service.group.clone()).or_default();
        require(group.service.is_none(), "compose", format!("two services would both be called {}", service.group))?;
        group.service = Some(service.name.clone());
        group.count.get_or_insert(service.count);
    }
    for (name, group) in &mut experiment.nodes {
        let table = format!("nodes/{name}");
        let keys = source.keys(&table);
        let selector = SELECTOR_KEYS.into_iter().find(|selector| keys.iter().any(|key| key == selector));
        let (owner, own_keys): (_, &[&str]) = match (&group.service, selector, &services) {
            (Some(_), ..) => ("a Compose service".into(), &["count"]),
            (None, Some(selector @ "pid_file"), _) => (format!("a group with {selector}"), &[selector, "command"]),
            (None, Some(selector), _) => (format!("a group with {selector}"), &[selector]),
            (None, None, Some(services)) if group.command.is_empty() => {
                let suggestion = suggest_name(name, services.iter().map(|service| service.group.as_str()));
                return Err(ConfigKeyValidationError {
                    key: table,
                    message: format!("there is no service {name}; {suggestion}"),
                });
            }
            (None, None, _) => continue,
        };
        for key in &keys {
            let is_allowed = COMMON_KEYS.iter().chain(own_keys).any(|allowed| allowed == key);
            require(is_allowed, &format!("{table}/{key}"), format!("{owner} has no use for {key}; leave it out"))?;
        }
        if let Some(selector) = selector {
            group.count = Some(count_selected_nodes(group, &table, selector)?);
        }
    }
    Ok(())
}

/// Checks the value of a group's `selector` key, and counts the nodes that it names.
fn count_selected_nodes(
    group: &NodeGroupConfig,
    table: &str,
    selector: &str,
) -> Result<usize, ConfigKeyValidationError> {
    let key = format!("{table}/{selector}");
    let names = [&*group.container, &group.unit, &group.pid_file].concat();
    let names_something = group.is_external() && names.iter().all(|name| !name.is_empty());
    require(names_something, &key, format!("{selector} names nothing"))?;
    require(group.pid != Some(1), &key, "process 1 is the machine's own, and is never a target")?;
    Ok(names.len().max(1))
}
