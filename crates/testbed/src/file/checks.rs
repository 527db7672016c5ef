//! Finds the mistakes in an experiment that its types cannot.

use super::source::{Mistake, Source, advice};
use super::types::{Experiment, Group, Sensor};
use super::values::Time;
use crate::layout::{Layout, WORKLOAD};
use regex::Regex;
use results::Rehearsal;
use results::service::BUILT_IN_SENSORS;
use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

const MOST_NODES: usize = 500;
const MOST_FAULTS: usize = 5000;
/// Of sensors, and of measures. SQLite allows a view 2,000.
const MOST_COLUMNS: usize = 500;
/// Nothing is repeated more often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

pub type Verdict = Result<(), Mistake>;

pub(super) fn require(holds: bool, key: &str, message: impl Into<String>) -> Verdict {
    if holds { Ok(()) } else { Err(Mistake { key: key.into(), message: message.into() }) }
}

pub(super) fn at_most(most: usize, table: &str, count: usize) -> Verdict {
    require(count <= most, table, format!("an experiment has at most {most} {table}, and this has {count}; split it"))
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// What has to hold before the hosts can even be laid out.
pub(super) fn outline(experiment: &Experiment, vars: &BTreeMap<String, String>, source: &Source) -> Verdict {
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
    at_most(MOST_FAULTS, "faults", experiment.faults.len())?;
    at_most(MOST_COLUMNS, "sensors", experiment.sensors.len())?;
    at_most(MOST_COLUMNS, "measures", experiment.measures.len())?;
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
        require(total <= MOST_NODES, &key, format!("an experiment has at most {MOST_NODES} nodes"))?;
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
    let mut taken = Rehearsal::of_service(&[], &[]).map(|usual| usual.summary_columns()).unwrap_or_default();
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
        sizes.is_none_or(|sites| (1..=MOST_NODES).contains(&sites)),
        "network/transit_stub",
        format!("transits times stubs must be 1 to {MOST_NODES}"),
    )
}

pub struct Checker<'a> {
    pub(super) source: &'a Source,
    pub experiment: &'a Experiment,
    pub layout: &'a Layout,
    pub variant: &'a str,
    pub(super) rehearsal: Rehearsal,
}

impl Checker<'_> {
    pub(super) fn all(&self, expect_key: &str, expect: &[String]) -> Verdict {
        for (index, condition) in expect.iter().enumerate() {
            self.explain_sql(&format!("{expect_key}/{index}"), self.rehearsal.expect(condition))?;
        }
        self.interval("sample_every", self.experiment.sample_every)?;
        self.experiment.nodes.iter().try_for_each(|(name, group)| self.group(name, group))?;
        self.experiment
            .sensors
            .iter()
            .try_for_each(|(name, sensor)| self.sensor(&format!("sensors/{name}"), sensor))?;
        self.network()?;
        super::hosts::check(self)?;
        self.experiment.benchmark.iter().try_for_each(|it| self.names("benchmark/target", &it.target, false))?;
        self.experiment.measures.iter().try_for_each(|(name, sql)| self.sql(&format!("measures/{name}"), sql))?;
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
        self.experiment.workload.iter().try_for_each(|workload| crate::workload::check(self, workload))?;
        (0..self.experiment.faults.len()).try_for_each(|index| crate::faults::check(self, index))
    }

    pub fn require(&self, holds: bool, key: &str, message: impl Into<String>) -> Verdict {
        require(holds, key, message)
    }

    pub fn one_of<'n>(
        &self,
        key: &str,
        what: &str,
        given: &str,
        known: impl Iterator<Item = &'n str> + Clone,
    ) -> Verdict {
        // The advice takes a comparison with every name.
        if known.clone().any(|name| name == given) {
            return Ok(());
        }
        require(false, key, format!("there is no {what} {given}; {}", advice(given, known)))
    }

    /// Of nodes, groups and sites.
    pub fn names(&self, key: &str, names: &[String], or_workload: bool) -> Verdict {
        let known = || self.layout.names().filter(move |&name| or_workload || name != WORKLOAD);
        names.iter().try_for_each(|name| self.one_of(key, "node, group or site", name, known()))
    }

    pub fn sites(&self, key: &str, sites: &[String]) -> Verdict {
        sites.iter().try_for_each(|site| self.one_of(key, "host at a site", site, self.layout.sites()))
    }

    /// The table at `key` may have no keys but these.
    pub fn only_keys(&self, key: &str, whose: &str, allowed: &[&str]) -> Verdict {
        let other = self.source.keys(key).into_iter().find(|given| !allowed.contains(&given.as_str()));
        other.map_or(Ok(()), |other| {
            require(false, &format!("{key}/{other}"), format!("{whose} has no use for {other}; leave it out"))
        })
    }

    pub fn has_key(&self, table: &str, key: &str) -> bool {
        self.source.keys(table).iter().any(|given| given == key)
    }

    pub fn interval(&self, key: &str, time: Option<Time>) -> Verdict {
        require(
            time.is_none_or(|time| time.0 >= SHORTEST_INTERVAL),
            key,
            format!("this must be at least {SHORTEST_INTERVAL:?}"),
        )
    }

    pub fn pattern(&self, key: &str, pattern: Option<&String>) -> Verdict {
        let Some(Err(error)) = pattern.map(|pattern| Regex::new(pattern)) else { return Ok(()) };
        require(false, key, format!("this is no regular expression: {}", input::pattern_mistake(&error)))
    }

    /// The path of an HTTP request.
    pub fn request_path(&self, key: &str, path: &str) -> Verdict {
        let is_valid = path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic());
        require(is_valid, key, "a path starts with /, and has %20 and the like in place of spaces and other letters")
    }

    pub fn sql(&self, key: &str, sql: &str) -> Verdict {
        self.explain_sql(key, self.rehearsal.query(sql))
    }

    fn explain_sql(&self, key: &str, tried: anyhow::Result<()>) -> Verdict {
        let Err(error) = tried.map_err(|error| error.to_string()) else { return Ok(()) };
        let unknown = error.strip_prefix("no such ").and_then(|rest| rest.split_once(": ")).map(|(_, name)| name);
        let near = unknown.and_then(|name| input::suggest(name, self.rehearsal.names().into_iter()));
        require(false, key, format!("in this SQL, {error}{}", near.map(|near| format!("; {near}")).unwrap_or_default()))
    }

    fn group(&self, name: &str, group: &Group) -> Verdict {
        let key = |rest: &str| format!("nodes/{name}/{rest}");
        let is_taken =
            self.layout.nodes().iter().any(|node| node.name == name) || self.layout.sites().any(|site| site == name);
        require(!is_taken, &key(""), format!("{name} is also the name of a node or a site; choose another"))?;
        let message = "this table needs the key command, or one of container, unit, pid and pid_file";
        require(group.is_existing() || self.has_key(&format!("nodes/{name}"), "command"), &key(""), message)?;
        require(group.is_existing() || !group.command.trim().is_empty(), &key("command"), "the command is empty")?;
        self.names(&key("after"), &group.after, false)?;
        require(
            !self.waits_for(name, name, self.experiment.nodes.len()),
            &key("after"),
            format!("{name} would wait for itself"),
        )?;
        let has_started = |other: &String| {
            self.layout.named(std::slice::from_ref(other)).iter().any(|&node| !self.layout.hosts[node].is_spare)
        };
        require(
            group.after.iter().all(has_started),
            &key("after"),
            "a spare node does not start, and cannot be waited for",
        )?;
        if let Some(ready) = &group.ready {
            let is_given = ready.port.is_some() || ready.command.is_some() || ready.log.is_some();
            require(is_given, &key("ready"), "ready needs a port, a command or a log pattern")?;
            self.pattern(&key("ready/log"), ready.log.as_ref())?;
        }
        let unknown = group.user.as_ref().filter(|user| !matches!(nix::unistd::User::from_name(user), Ok(Some(_))));
        unknown.map_or(Ok(()), |user| require(false, &key("user"), format!("this machine has no user {user}")))
    }

    fn waits_for(&self, group: &str, wanted: &str, depth: usize) -> bool {
        let mut reached = vec![group];
        for _ in 0..depth {
            let after = reached.iter().flat_map(|group| self.layout.named(&self.experiment.nodes[*group].after));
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

    fn sensor(&self, table: &str, sensor: &Sensor) -> Verdict {
        let key = |rest: &str| format!("{table}/{rest}");
        let (whose, own): (_, &[&str]) = match (&sensor.command, sensor.port, &sensor.log) {
            (Some(_), None, None) => ("a sensor with a command", &["command", "pattern", "every", "timeout"]),
            (None, Some(_), None) if sensor.metric.is_some() => {
                ("a sensor with a metric", &["port", "path", "metric", "every", "timeout"])
            }
            (None, Some(_), None) => ("a sensor with a port", &["port", "path", "pattern", "every", "timeout"]),
            (None, None, Some(_)) => ("a sensor of the log", &["log"]),
            _ => return require(false, table, "a sensor needs just one of command, port and log"),
        };
        self.only_keys(table, whose, &[own, &["nodes"]].concat())?;
        self.names(&key("nodes"), &sensor.nodes, false)?;
        self.interval(&key("every"), sensor.every)?;
        self.interval(&key("timeout"), sensor.timeout)?;
        self.request_path(&key("path"), sensor.path.as_deref().unwrap_or("/"))?;
        self.pattern(&key("pattern"), sensor.pattern.as_ref())?;
        self.pattern(&key("log"), sensor.log.as_ref())
    }

    fn network(&self) -> Verdict {
        let Some(network) = &self.experiment.network else { return Ok(()) };
        for (from, row) in &network.latency {
            self.sites(&format!("network/latency/{from}"), &row.keys().chain([from]).cloned().collect::<Vec<_>>())?;
        }
        for (index, link) in network.links.iter().enumerate() {
            self.names(&format!("network/links/{index}/from"), &link.from, true)?;
            self.names(&format!("network/links/{index}/to"), &link.to, true)?;
        }
        let Some(sites) = network.transit_stub.as_ref().map(crate::network::stub_names) else { return Ok(()) };
        for (name, group) in &self.experiment.nodes {
            group.site.iter().try_for_each(|site| {
                self.one_of(&format!("nodes/{name}/site"), "stub", site, sites.iter().map(String::as_str))
            })?;
        }
        Ok(())
    }
}
