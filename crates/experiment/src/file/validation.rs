//! Finds the mistakes in an experiment that its types cannot rule out.

use super::config::{ExperimentConfig, SensorConfig};
use super::hosts::{self, RemoteHostsConfig};
use faults::{FaultValidationContext, ServiceFaultValidator};
use results::SqlValidator;
use results::service::{BUILT_IN_SENSORS, SafetyMeasure};
use spec::layout::{ExperimentHostList, WORKLOAD};
use spec::{
    ConfigKeyValidationError, ExperimentKeyValidator, ExperimentSource, NodeGroupConfig, ValidationResult, require,
    require_at_most,
};
use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use workload::WorkloadConfig;

const MAX_NODES: usize = 500;
const MAX_FAULTS: usize = 5000;
/// The most sensors, and the most measures. SQLite allows a view 2,000 columns.
const MAX_COLUMNS: usize = 500;
/// The longest name of a group. With a node's number, it has to fit into a host name.
const MAX_GROUP_NAME_BYTES: usize = 55;
/// The top-level keys that a campaign's file may have besides its own table.
const CAMPAIGN_KEYS: [&str; 5] = ["name", "seed", "expect", "vars", "variants"];
/// The columns of the `nodes` view that are not sensors.
const NODE_COLUMNS: [&str; 5] = ["node", "node_group", "site", "address", "variant"];

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// Checks what has to hold before the hosts can be laid out and the SQL views built.
pub(super) fn validate_structure(
    experiment: &ExperimentConfig,
    vars: &BTreeMap<String, String>,
    source: &ExperimentSource,
) -> ValidationResult {
    for (name, value) in vars {
        let message = format!("{name} cannot be a variable; use letters, digits and _");
        require(is_identifier(name) && !value.contains('\0'), &format!("vars/{name}"), message)?;
    }
    if let Some(table) = experiment.campaign_table() {
        for key in source.keys("") {
            let is_allowed = key == table || CAMPAIGN_KEYS.contains(&key.as_str());
            require(is_allowed, &key, format!("{key} is for a service, and this file has a [{table}]"))?;
        }
        return Ok(());
    }
    let message = "there is nothing to run; add [nodes.NAME] with a command, compose = \"FILE\", or [program]";
    require(!experiment.nodes.is_empty(), "", message)?;
    let message = "give the measured time at the top, as in duration = \"20s\"";
    require(!experiment.duration().is_zero(), "duration", message)?;
    require_at_most(MAX_FAULTS, "faults", experiment.faults.len())?;
    require_at_most(MAX_COLUMNS, "sensors", experiment.sensors.len())?;
    require_at_most(MAX_COLUMNS, "measures", experiment.measures.len())?;
    validate_group_names_and_sizes(experiment)?;
    validate_column_names(experiment)?;
    if let Some(topology) = experiment.network.as_ref().and_then(|network| network.transit_stub.as_ref()) {
        let sites = topology.transits.saturating_mul(topology.stubs);
        let message = format!("transits times stubs must be 1 to {MAX_NODES}");
        require((1..=MAX_NODES).contains(&sites), "network/transit_stub", message)?;
    }
    Ok(())
}

fn validate_group_names_and_sizes(experiment: &ExperimentConfig) -> ValidationResult {
    let mut total = 0usize;
    for (name, group) in &experiment.nodes {
        let is_host_name = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter))
            && name.len() <= MAX_GROUP_NAME_BYTES;
        let message =
            format!("{name} cannot name nodes; use a short name of letters, digits, - and _, other than {WORKLOAD}");
        require(is_host_name && name != WORKLOAD && name != "localhost", &format!("nodes/{name}"), message)?;
        let key = format!("nodes/{name}/count");
        let size = group.count.unwrap_or(1).saturating_add(group.spare);
        total = total.saturating_add(size);
        require(size > 0, &key, "a group needs at least one node")?;
        require(total <= MAX_NODES, &key, format!("an experiment has at most {MAX_NODES} nodes"))?;
    }
    Ok(())
}

/// Checks that each sensor can be a new column of the `nodes` view, and each measure one of `summary`.
fn validate_column_names(experiment: &ExperimentConfig) -> ValidationResult {
    let mut columns: Vec<_> = BUILT_IN_SENSORS.into_iter().chain(NODE_COLUMNS).map(String::from).collect();
    for name in experiment.sensors.keys() {
        let key = format!("sensors/{name}");
        require(is_identifier(name), &key, format!("{name} cannot name a column; use letters, digits and _"))?;
        let message = format!("the nodes view has a column {name} already; choose another name");
        require(!columns.contains(&name.to_lowercase()), &key, message)?;
        columns.push(name.to_lowercase());
    }
    // If the views cannot be built, the next step of validation reports that.
    let mut columns = SqlValidator::for_service(&[], &[]).map(|views| views.summary_columns()).unwrap_or_default();
    for name in experiment.measures.keys() {
        let message = format!("{name} cannot name a new column of summary; use other letters, digits and _");
        require(is_identifier(name) && !columns.contains(&name.to_lowercase()), &format!("measures/{name}"), message)?;
        columns.push(name.to_lowercase());
    }
    Ok(())
}

/// Checks the SQL conditions in the list at `key`.
pub(super) fn validate_expectations(
    keys: &ExperimentKeyValidator,
    key: &str,
    conditions: &[String],
) -> ValidationResult {
    for (index, condition) in conditions.iter().enumerate() {
        keys.explain_sql_error(&format!("{key}/{index}"), keys.sql_validator.validate_expectation(condition))?;
    }
    Ok(())
}

/// Checks a workload's own `expect`, and returns its conditions as conditions on the `summary` view.
pub(super) fn read_workload_expectations(
    workload: &WorkloadConfig,
    keys: &ExperimentKeyValidator,
) -> Result<Vec<String>, ConfigKeyValidationError> {
    let (key, conditions) = (format!("{}/expect", workload.table_path()), &workload.common_keys().expect);
    validate_expectations(keys, &key, conditions)?;
    let Some(name) = workload.name() else { return Ok(conditions.to_vec()) };
    let on_own_row = |condition: &String| {
        let line_end = if condition.contains("--") { "\n" } else { " " };
        format!("(SELECT {}{line_end}FROM workloads WHERE workload = '{name}')", condition.trim_end_matches([';', ' ']))
    };
    let conditions: Vec<_> = conditions.iter().map(on_own_row).collect();
    // Without a row of `summary` around it, a column that only that view has is an error.
    conditions.iter().try_for_each(|condition| keys.validate_sql(&key, &format!("SELECT {condition}")))?;
    Ok(conditions)
}

/// Checks the `allow` lists of the file and of the variant, and returns the measures in the one that applies.
pub(super) fn read_allowed_measures(
    experiment: &ExperimentConfig,
    keys: &ExperimentKeyValidator,
) -> Result<Vec<SafetyMeasure>, ConfigKeyValidationError> {
    let read = |key: &str, names: &[String]| {
        let known = SafetyMeasure::ALL.into_iter().map(SafetyMeasure::name);
        for (index, name) in names.iter().enumerate() {
            let key = format!("{key}/{index}");
            require(
                experiment.campaign_table().is_none(),
                &key,
                "allow is for a service, and this file has a campaign",
            )?;
            keys.require_one_of(&key, "safety measure", name, known.clone())?;
        }
        Ok(SafetyMeasure::ALL.into_iter().filter(|measure| names.iter().any(|name| name == measure.name())).collect())
    };
    let of_file = read("allow", &experiment.allow)?;
    match experiment.variants.get(keys.variant).and_then(|variant| variant.allow.as_ref()) {
        Some(names) => read(&format!("variants/{}/allow", keys.variant), names),
        None => Ok(of_file),
    }
}

/// Checks the tables of an experiment against each other, its hosts and its SQL views.
pub(super) fn validate_tables(experiment: &ExperimentConfig, keys: &ExperimentKeyValidator) -> ValidationResult {
    keys.validate_interval("sample_every", experiment.sample_every)?;
    for (name, group) in &experiment.nodes {
        validate_group(experiment, keys, name, group)?;
    }
    for (name, sensor) in &experiment.sensors {
        validate_sensor(keys, &format!("sensors/{name}"), sensor)?;
    }
    validate_network(experiment, keys)?;
    let machines = experiment.hosts.as_ref().map(RemoteHostsConfig::names).unwrap_or_default();
    for (name, group) in &experiment.nodes {
        hosts::validate_placement(keys, name, group, &machines)?;
    }
    if let Some(hosts) = &experiment.hosts {
        hosts.validate(keys)?;
    }
    keys.validate_host_names("must_affect_workload", &experiment.must_affect_workload, false)?;
    if let Some(benchmark) = &experiment.benchmark {
        keys.validate_host_names("benchmark/target", &benchmark.target, false)?;
    }
    if let Some(search) = &experiment.search {
        search.validate(experiment, keys)?;
    }
    for (name, sql) in &experiment.measures {
        keys.validate_sql(&format!("measures/{name}"), sql)?;
    }
    for device in experiment.devices.iter() {
        require(is_device_file(device), "devices", format!("{device} is no device in /dev"))?;
    }
    let faults = fault_validator(experiment, keys);
    faults.validate_faultload()?;
    WorkloadConfig::validate_all(&Vec::from_iter(experiment.workloads()), keys)?;
    (0..experiment.faults.len()).try_for_each(|index| faults.validate_fault(index))
}

/// Builds the validator for the faults of an experiment.
pub(super) fn fault_validator<'a>(
    experiment: &'a ExperimentConfig,
    keys: &'a ExperimentKeyValidator<'a>,
) -> ServiceFaultValidator<'a> {
    let benchmark = experiment.benchmark.as_ref().filter(|benchmark| !benchmark.internal);
    ServiceFaultValidator::new(FaultValidationContext {
        keys,
        faults: &experiment.faults,
        faultload: experiment.faultload.as_ref(),
        duration: experiment.duration(),
        variant_names: experiment.variants.keys().map(String::as_str).collect(),
        sensors: experiment.sensor_names(),
        has_remote_hosts: experiment.hosts.is_some(),
        network: experiment.network.as_ref(),
        devices: &experiment.devices,
        benchmark_targets: benchmark.map(|benchmark| keys.layout.resolve(&benchmark.target)).unwrap_or_default(),
        workload_port: experiment.workload_port(),
        proxied_ports: experiment.proxied_ports(keys.layout),
    })
}

fn is_device_file(path: &str) -> bool {
    let is_device = |file: std::fs::Metadata| file.file_type().is_char_device() || file.file_type().is_block_device();
    path.starts_with("/dev/") && !path.contains("..") && std::fs::metadata(path).is_ok_and(is_device)
}

fn validate_group(
    experiment: &ExperimentConfig,
    keys: &ExperimentKeyValidator,
    name: &str,
    group: &NodeGroupConfig,
) -> ValidationResult {
    let layout = keys.layout;
    let table = format!("nodes/{name}");
    let path = |key: &str| format!("{table}/{key}");
    let is_taken = layout.nodes().iter().any(|node| node.name == name) || layout.sites().any(|site| site == name);
    require(!is_taken, &table, format!("{name} is also the name of a node or a site; choose another"))?;
    if !group.is_external() {
        let message = "this table needs the key command, or one of container, unit, pid and pid_file";
        require(keys.has_key(&table, "command"), &table, message)?;
        require(!group.command.trim().is_empty(), &path("command"), "the command is empty")?;
    }
    keys.validate_verify(&table, &group.verify, group.verify_timeout)?;
    keys.validate_host_names(&path("after"), &group.after, false)?;
    require(!waits_for_itself(experiment, layout, name), &path("after"), format!("{name} would wait for itself"))?;
    for awaited in group.after.iter() {
        let starts = layout.resolve(std::slice::from_ref(awaited)).iter().any(|&node| !layout.hosts[node].is_spare);
        require(starts, &path("after"), "a spare node does not start, and cannot be waited for")?;
    }
    if let Some(ready) = &group.ready {
        let has_probe = ready.port.is_some() || ready.command.is_some() || ready.log.is_some();
        require(has_probe, &path("ready"), "ready needs a port, a command or a log pattern")?;
        keys.validate_regex(&path("ready/log"), ready.log.as_ref())?;
    }
    if let Some(user) = &group.user {
        let exists = matches!(nix::unistd::User::from_name(user), Ok(Some(_)));
        require(exists, &path("user"), format!("this machine has no user {user}"))?;
    }
    Ok(())
}

/// Whether following the `after` keys from a group leads back to it.
fn waits_for_itself(experiment: &ExperimentConfig, layout: &ExperimentHostList, group: &str) -> bool {
    let mut reached = vec![group];
    for _ in 0..experiment.nodes.len() {
        let awaited = reached.iter().flat_map(|group| layout.resolve(&experiment.nodes[*group].after));
        reached = awaited.map(|node| layout.hosts[node].group.as_str()).filter(|&group| group != WORKLOAD).collect();
        reached.sort();
        reached.dedup();
        if reached.contains(&group) {
            return true;
        }
    }
    false
}

fn validate_sensor(keys: &ExperimentKeyValidator, table: &str, sensor: &SensorConfig) -> ValidationResult {
    let path = |key: &str| format!("{table}/{key}");
    let (owner, own_keys): (_, &[&str]) = match (&sensor.command, sensor.port, &sensor.log) {
        (Some(_), None, None) => ("a sensor with a command", &["command", "pattern", "every", "timeout"]),
        (None, Some(_), None) if sensor.metric.is_some() => {
            ("a sensor with a metric", &["port", "path", "metric", "every", "timeout"])
        }
        (None, Some(_), None) => ("a sensor with a port", &["port", "path", "pattern", "every", "timeout"]),
        (None, None, Some(_)) => ("a sensor of the log", &["log"]),
        _ => {
            let message = "a sensor needs just one of command, port and log".into();
            return Err(ConfigKeyValidationError { key: table.into(), message });
        }
    };
    keys.require_only_keys(table, owner, &[own_keys, &["nodes"]].concat())?;
    keys.validate_host_names(&path("nodes"), &sensor.nodes, false)?;
    keys.validate_interval(&path("every"), sensor.every)?;
    keys.validate_interval(&path("timeout"), sensor.timeout)?;
    keys.validate_request_path(&path("path"), sensor.path.as_deref().unwrap_or("/"))?;
    keys.validate_regex(&path("pattern"), sensor.pattern.as_ref())?;
    keys.validate_regex(&path("log"), sensor.log.as_ref())
}

fn validate_network(experiment: &ExperimentConfig, keys: &ExperimentKeyValidator) -> ValidationResult {
    let Some(network) = &experiment.network else { return Ok(()) };
    for (from, delays) in &network.latency {
        let sites: Vec<_> = delays.keys().chain([from]).cloned().collect();
        keys.validate_sites(&format!("network/latency/{from}"), &sites)?;
    }
    for (index, link) in network.links.iter().enumerate() {
        keys.validate_host_names(&format!("network/links/{index}/from"), &link.from, true)?;
        keys.validate_host_names(&format!("network/links/{index}/to"), &link.to, true)?;
    }
    let Some(stubs) = network.transit_stub.as_ref().map(network::stub_names) else { return Ok(()) };
    for (name, group) in &experiment.nodes {
        for site in group.site.iter() {
            keys.require_one_of(&format!("nodes/{name}/site"), "stub", site, stubs.iter().map(String::as_str))?;
        }
    }
    Ok(())
}
