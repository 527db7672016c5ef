//! Where each fault's rule is watched, and what has to travel to the controller for those that are watched there.
//!
//! SQL is judged by its words. Where they leave a doubt, the rule stays with the controller, and the data travels.

use super::CONTROLLER;
use crate::faults;
use crate::file::ExperimentVariant;
use crate::file::fault::Fault;
use regex::{Regex, RegexSet};
use results::service::BUILT_IN_SENSORS;
use std::sync::LazyLock;

/// Names and keywords in lower case and unquoted, texts with their quotes, and single signs.
fn tokenize_sql(sql: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)--[^\n]*|/\*.*?(?:\*/|\z)|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|\w+|[^\s;]"#)
            .expect("the pattern is valid")
    });
    let plain = |word: &str| match word.starts_with('\'') {
        true => word.to_owned(),
        false => word.trim_matches(['"', '`', '[', ']']).to_lowercase(),
    };
    let all = WORD.find_iter(sql).map(|found| found.as_str());
    all.filter(|word| !word.starts_with("--") && !word.starts_with("/*")).map(plain).collect()
}

/// Whether no table is read but by the one `FROM`, if there is one.
fn reads_single_table(words: &[String]) -> bool {
    let is_in_table = |pair: &[String]| pair[0] == "in" && pair[1] != "(";
    !words.iter().skip(1).any(|word| word == "select") && !words.windows(2).any(is_in_table)
}

/// The node whose row is all that a query reads, as in `SELECT cpu > 1 FROM nodes WHERE node = 'web-1'`.
fn single_queried_node(sql: &str) -> Option<String> {
    let words = tokenize_sql(sql);
    let start = words.windows(3).position(|three| three == ["from", "nodes", "where"])?;
    let condition = &words[start + 3..];
    let is_conjunction = !condition
        .iter()
        .any(|word| ["or", "not", "between", "case", "(", "group", "order", "union"].contains(&word.as_str()));
    let name = condition.split(|word| word == "and").find_map(|term| match term {
        [column, sign, name] if column == "node" && sign == "=" => name.strip_prefix('\'')?.strip_suffix('\''),
        _ => None,
    });
    name.filter(|_| words[0] == "select" && reads_single_table(&words) && is_conjunction).map(String::from)
}

fn target_condition(fault: &Fault) -> Option<&String> {
    fault.target.as_ref()?.0.condition.as_ref()
}

/// A rule is watched by an agent if all that it reads and strikes is on that machine, and no other rule is tied to it.
pub fn trigger_machine(fault: &Fault, ExperimentVariant { experiment, layout, .. }: &ExperimentVariant) -> usize {
    let is_followed = |name: &String| {
        experiment.faults.iter().flat_map(|it| it.after.iter().chain(&it.on_fault)).any(|it| it == name)
    };
    let is_tied = fault.after.is_some() || fault.on_fault.is_some() || fault.name.as_ref().is_some_and(is_followed);
    let is_row_by_row =
        target_condition(fault).is_none_or(|sql| reads_single_table(&tokenize_sql(&format!("SELECT {sql}"))));
    // Those who steer a run from outside can ask about any of its rules, and lift it.
    if experiment.has_control_api || is_tied || !is_row_by_row || !faults::is_node_local(fault) {
        return CONTROLLER;
    }
    let watched = fault.log_pattern().map(|_| layout.resolve_or_all_nodes(&fault.log_nodes));
    let targets =
        watched.clone().filter(|_| fault.target.is_none()).unwrap_or_else(|| faults::possible_targets(fault, layout));
    let machine_of_query = |sql: &String| {
        let name = single_queried_node(sql);
        layout
            .nodes()
            .iter()
            .find(|host_info| Some(&host_info.name) == name.as_ref())
            .map_or(CONTROLLER, |host_info| host_info.machine)
    };
    let hosts = targets.into_iter().chain(watched.into_iter().flatten());
    let machines =
        hosts.map(|host| layout.hosts[host].machine).chain(fault.when.iter().chain(&fault.until).map(machine_of_query));
    machines.reduce(|one, other| if one == other { one } else { CONTROLLER }).unwrap_or(CONTROLLER)
}

/// What the controller's rules read. All else stays on its machine until the end.
pub struct RecordForwardingFilter {
    pub sensors: Vec<String>,
    pub forwards_all_logs: bool,
    pub log_patterns: RegexSet,
}

impl RecordForwardingFilter {
    pub fn for_variant(variant: &ExperimentVariant) -> anyhow::Result<Self> {
        let experiment = &variant.experiment;
        let rules = experiment.faults.iter().filter(|fault| trigger_machine(fault, variant) == CONTROLLER);
        let queries =
            rules.clone().flat_map(|fault| fault.when.iter().chain(&fault.until).chain(target_condition(fault)));
        let words: Vec<_> =
            queries.flat_map(|sql| tokenize_sql(sql)).map(|word| word.trim_matches('\'').to_lowercase()).collect();
        let has =
            |names: &[&str]| experiment.has_control_api || words.iter().any(|word| names.contains(&word.as_str()));
        let is_all_columns =
            |pair: &[String]| pair[1] == "*" && ["select", "distinct", "all", ",", "."].contains(&pair[0].as_str());
        let reads_all = has(&["samples", "sample", "latest", "natural"]) || words.windows(2).any(is_all_columns);
        let sensors = BUILT_IN_SENSORS.into_iter().chain(experiment.sensor_names());
        let any_line = experiment.has_control_api.then(String::new);
        Ok(Self {
            sensors: sensors.filter(|name| reads_all || has(&[&name.to_lowercase()])).map(String::from).collect(),
            forwards_all_logs: has(&["logs", "log", "events"]),
            log_patterns: RegexSet::new(rules.filter_map(Fault::log_pattern).chain(any_line))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_about_one_node_only_if_no_other_row_can_matter() {
        for sql in
            ["SELECT cpu > 1 FROM nodes WHERE node = 'a-1';", "select 1 from \"Nodes\" where up and NODE='a-1' -- or"]
        {
            assert_eq!(single_queried_node(sql).as_deref(), Some("a-1"), "{sql}");
        }
        for rest in [
            "nodes",
            "nodes WHERE node = 'a-1' OR up",
            "nodes WHERE node != 'a-1'",
            "nodes WHERE NOT node = 'a-1'",
            "nodes WHERE node = 'a-1' || 0",
            "nodes WHERE node = 'a-1' AND cpu > (SELECT avg(cpu) FROM nodes)",
            "nodes WHERE node = 'a-1' AND node IN some_view",
            "nodes, faults WHERE node = 'a-1'",
            "samples WHERE node = 'a-1'",
        ] {
            assert_eq!(single_queried_node(&format!("SELECT count(*) FROM {rest}")), None, "{rest}");
        }
    }
}
