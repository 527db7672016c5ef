//! Finds the mistakes in an experiment that its types cannot.

use super::types::{ExperimentConfig, SensorConfig};
use results::SqlValidator;
use results::service::BUILT_IN_SENSORS;
use spec::layout::WORKLOAD;
use spec::{ExperimentSource, KeyValidator, NodeGroup, ValidationResult, require, require_at_most};
use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;

const MAX_NODES: usize = 500;
const MAX_FAULTS: usize = 5000;
/// Of sensors, and of measures. SQLite allows a view 2,000.
const MAX_COLUMNS: usize = 500;

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// What has to hold before the hosts can even be laid out.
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
        let is_for_service =
            |key: &String| !["name", "seed", "expect", "vars", "variants", table].contains(&key.as_str());
        let other = source.keys("").into_iter().find(is_for_service);
        return other.map_or(Ok(()), |key| {
            require(false, &key, format!("{key} is for a service, and this file has a [{table}]"))
        });
    }
    require(
        !experiment.nodes.is_empty(),
        "",
        "there is nothing to run; add [nodes.NAME] with a command, compose = \"FILE\", or [program]",
    )?;
    require(
        experiment.duration.is_some_and(|time| !time.0.is_zero()),
        "duration",
        "give the measured time at the top, as in duration = \"20s\"",
    )?;
    require_at_most(MAX_FAULTS, "faults", experiment.faults.len())?;
    require_at_most(MAX_COLUMNS, "sensors", experiment.sensors.len())?;
    require_at_most(MAX_COLUMNS, "measures", experiment.measures.len())?;
    let mut total = 0usize;
    for (name, group) in &experiment.nodes {
        let is_host_name = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        let is_valid = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(is_host_name)
            && name.len() < 56;
        let message =
            format!("{name} cannot name nodes; use a short name of letters, digits, - and _, other than {WORKLOAD}");
        require(is_valid && name != WORKLOAD && name != "localhost", &format!("nodes/{name}"), message)?;
        let (key, size) = (format!("nodes/{name}/count"), group.count.unwrap_or(1).saturating_add(group.spare));
        total = total.saturating_add(size);
        require(size > 0, &key, "a group needs at least one node")?;
        require(total <= MAX_NODES, &key, format!("an experiment has at most {MAX_NODES} nodes"))?;
    }
    let mut columns: Vec<_> = BUILT_IN_SENSORS
        .iter()
        .chain(&["node", "node_group", "site", "address", "variant"])
        .map(|&name| name.to_owned())
        .collect();
    for name in experiment.sensors.keys() {
        let key = format!("sensors/{name}");
        require(is_identifier(name), &key, format!("{name} cannot name a column; use letters, digits and _"))?;
        require(
            !columns.contains(&name.to_lowercase()),
            &key,
            format!("the nodes view has a column {name} already; choose another name"),
        )?;
        columns.push(name.to_lowercase());
    }
    let mut taken = SqlValidator::for_service(&[], &[]).map(|usual| usual.summary_columns()).unwrap_or_default();
    for name in experiment.measures.keys() {
        let message = format!("{name} cannot name a new column of summary; use other letters, digits and _");
        require(is_identifier(name) && !taken.contains(&name.to_lowercase()), &format!("measures/{name}"), message)?;
        taken.push(name.to_lowercase());
    }
    let sizes = experiment
        .network
        .as_ref()
        .and_then(|network| network.transit_stub.as_ref())
        .map(|it| it.transits.saturating_mul(it.stubs));
    require(
        sizes.is_none_or(|sites| (1..=MAX_NODES).contains(&sites)),
        "network/transit_stub",
        format!("transits times stubs must be 1 to {MAX_NODES}"),
    )
}

/// A [`KeyValidator`] that can also look at the other tables of the experiment.
pub struct Validator<'a> {
    pub keys: KeyValidator<'a>,
    pub experiment: &'a ExperimentConfig,
}

impl<'a> std::ops::Deref for Validator<'a> {
    type Target = KeyValidator<'a>;

    fn deref(&self) -> &Self::Target {
        &self.keys
    }
}

impl Validator<'_> {
    pub(super) fn validate_all(&self, expect_key: &str, expect: &[String]) -> ValidationResult {
        for (index, condition) in expect.iter().enumerate() {
            self.explain_sql_error(
                &format!("{expect_key}/{index}"),
                self.sql_validator.validate_expectation(condition),
            )?;
        }
        self.validate_interval("sample_every", self.experiment.sample_every)?;
        self.experiment.nodes.iter().try_for_each(|(name, group)| self.validate_group(name, group))?;
        self.experiment
            .sensors
            .iter()
            .try_for_each(|(name, sensor)| self.validate_sensor(&format!("sensors/{name}"), sensor))?;
        self.validate_network()?;
        super::hosts::validate(self)?;
        self.experiment
            .benchmark
            .iter()
            .try_for_each(|it| self.validate_host_names("benchmark/target", &it.target, false))?;
        self.experiment
            .measures
            .iter()
            .try_for_each(|(name, sql)| self.validate_sql(&format!("measures/{name}"), sql))?;
        for device in self.experiment.devices.iter() {
            let is_device = std::fs::metadata(device)
                .is_ok_and(|it| it.file_type().is_char_device() || it.file_type().is_block_device());
            require(
                is_device && device.starts_with("/dev/") && !device.contains(".."),
                "devices",
                format!("{device} is no device in /dev"),
            )?;
        }
        crate::faults::check_faultload(self)?;
        self.experiment.workload.iter().try_for_each(|workload| workload.validate(self))?;
        (0..self.experiment.faults.len()).try_for_each(|index| crate::faults::validate(self, index))
    }

    fn validate_group(&self, name: &str, group: &NodeGroup) -> ValidationResult {
        let key = |rest: &str| format!("nodes/{name}/{rest}");
        let is_taken =
            self.layout.nodes().iter().any(|node| node.name == name) || self.layout.sites().any(|site| site == name);
        require(!is_taken, &key(""), format!("{name} is also the name of a node or a site; choose another"))?;
        let message = "this table needs the key command, or one of container, unit, pid and pid_file";
        require(group.is_external() || self.has_key(&format!("nodes/{name}"), "command"), &key(""), message)?;
        require(group.is_external() || !group.command.trim().is_empty(), &key("command"), "the command is empty")?;
        self.validate_host_names(&key("after"), &group.after, false)?;
        require(
            !self.depends_on(name, name, self.experiment.nodes.len()),
            &key("after"),
            format!("{name} would wait for itself"),
        )?;
        let has_started = |other: &String| {
            self.layout.resolve(std::slice::from_ref(other)).iter().any(|&node| !self.layout.hosts[node].is_spare)
        };
        require(
            group.after.iter().all(has_started),
            &key("after"),
            "a spare node does not start, and cannot be waited for",
        )?;
        if let Some(ready) = &group.ready {
            let is_given = ready.port.is_some() || ready.command.is_some() || ready.log.is_some();
            require(is_given, &key("ready"), "ready needs a port, a command or a log pattern")?;
            self.validate_regex(&key("ready/log"), ready.log.as_ref())?;
        }
        let unknown = group.user.as_ref().filter(|user| !matches!(nix::unistd::User::from_name(user), Ok(Some(_))));
        unknown.map_or(Ok(()), |user| require(false, &key("user"), format!("this machine has no user {user}")))
    }

    fn depends_on(&self, group: &str, wanted: &str, depth: usize) -> bool {
        let mut reached = vec![group];
        for _ in 0..depth {
            let after = reached.iter().flat_map(|group| self.layout.resolve(&self.experiment.nodes[*group].after));
            reached =
                after.map(|node| self.layout.hosts[node].group.as_str()).filter(|&group| group != WORKLOAD).collect();
            reached.sort();
            reached.dedup();
            if reached.contains(&wanted) {
                return true;
            }
        }
        false
    }

    fn validate_sensor(&self, table: &str, sensor: &SensorConfig) -> ValidationResult {
        let key = |rest: &str| format!("{table}/{rest}");
        let (owner, own): (_, &[&str]) = match (&sensor.command, sensor.port, &sensor.log) {
            (Some(_), None, None) => ("a sensor with a command", &["command", "pattern", "every", "timeout"]),
            (None, Some(_), None) if sensor.metric.is_some() => {
                ("a sensor with a metric", &["port", "path", "metric", "every", "timeout"])
            }
            (None, Some(_), None) => ("a sensor with a port", &["port", "path", "pattern", "every", "timeout"]),
            (None, None, Some(_)) => ("a sensor of the log", &["log"]),
            _ => return require(false, table, "a sensor needs just one of command, port and log"),
        };
        self.require_only_keys(table, owner, &[own, &["nodes"]].concat())?;
        self.validate_host_names(&key("nodes"), &sensor.nodes, false)?;
        self.validate_interval(&key("every"), sensor.every)?;
        self.validate_interval(&key("timeout"), sensor.timeout)?;
        self.validate_request_path(&key("path"), sensor.path.as_deref().unwrap_or("/"))?;
        self.validate_regex(&key("pattern"), sensor.pattern.as_ref())?;
        self.validate_regex(&key("log"), sensor.log.as_ref())
    }

    fn validate_network(&self) -> ValidationResult {
        let Some(network) = &self.experiment.network else { return Ok(()) };
        for (from, row) in &network.latency {
            self.validate_sites(
                &format!("network/latency/{from}"),
                &row.keys().chain([from]).cloned().collect::<Vec<_>>(),
            )?;
        }
        for (index, link) in network.links.iter().enumerate() {
            self.validate_host_names(&format!("network/links/{index}/from"), &link.from, true)?;
            self.validate_host_names(&format!("network/links/{index}/to"), &link.to, true)?;
        }
        let Some(sites) = network.transit_stub.as_ref().map(network::stub_names) else { return Ok(()) };
        for (name, group) in &self.experiment.nodes {
            group.site.iter().try_for_each(|site| {
                self.require_one_of(&format!("nodes/{name}/site"), "stub", site, sites.iter().map(String::as_str))
            })?;
        }
        Ok(())
    }
}
