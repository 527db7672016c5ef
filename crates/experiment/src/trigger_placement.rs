//! Decides which machine watches each fault's trigger, and which records have to travel to the controller for the
//! triggers that are watched there.
//!
//! SQL is judged by its tokens alone. Where they leave a doubt, the trigger stays with the controller, and the data
//! travels.

use crate::file::ExperimentVariant;
use faults::ServiceFaultSpec;
use regex::{Regex, RegexSet};
use results::service::BUILT_IN_SENSORS;
use spec::layout::CONTROLLER;
use std::sync::LazyLock;

/// Splits SQL into tokens, without its comments. Names and keywords are unquoted and in lower case, string literals
/// keep their quotes, and every other character is a token of its own.
fn tokenize_sql(sql: &str) -> Vec<String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)--[^\n]*|/\*.*?(?:\*/|\z)|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|\w+|[^\s;]"#)
            .expect("the pattern is valid")
    });
    let normalise = |token: &str| {
        if token.starts_with('\'') { token.to_owned() } else { token.trim_matches(['"', '`', '[', ']']).to_lowercase() }
    };
    let tokens = TOKEN.find_iter(sql).map(|found| found.as_str());
    tokens.filter(|token| !token.starts_with("--") && !token.starts_with("/*")).map(normalise).collect()
}

/// Whether a query may read one of these views, whose names are in lower case.
pub fn may_read_view(sql: &str, views: &[&str]) -> bool {
    // SQLite also takes a string for the name of a table.
    let names_view = |pair: &[String]| {
        let may_be_table = !pair[1].starts_with('\'') || ["from", "join", "in"].contains(&pair[0].as_str());
        may_be_table && views.contains(&pair[1].trim_matches('\'').to_lowercase().as_str())
    };
    let tokens = tokenize_sql(sql);
    // `log(x)` is the logarithm.
    let is_call = |index: usize| tokens.get(index + 2).is_some_and(|next| next == "(");
    tokens.windows(2).enumerate().any(|(index, pair)| names_view(pair) && !is_call(index))
}

/// Whether a query reads no table but through its one `FROM`: it has no subquery, and no `IN table`.
fn reads_single_table(tokens: &[String]) -> bool {
    let is_in_table = |pair: &[String]| pair[0] == "in" && pair[1] != "(";
    !tokens.iter().skip(1).any(|token| token == "select") && !tokens.windows(2).any(is_in_table)
}

/// The node whose row is all that a query reads, as in `SELECT cpu > 1 FROM nodes WHERE node = 'web-1'`.
fn single_queried_node(sql: &str) -> Option<String> {
    /// The tokens that can make a condition more than a plain conjunction.
    const COMPLEX: [&str; 8] = ["or", "not", "between", "case", "(", "group", "order", "union"];
    let tokens = tokenize_sql(sql);
    let from = tokens.windows(3).position(|three| three == ["from", "nodes", "where"])?;
    let condition = &tokens[from + 3..];
    let is_conjunction = !condition.iter().any(|token| COMPLEX.contains(&token.as_str()));
    if tokens[0] != "select" || !reads_single_table(&tokens) || !is_conjunction {
        return None;
    }
    let name = condition.split(|token| token == "and").find_map(|term| match term {
        [column, operator, name] if column == "node" && operator == "=" => name.strip_prefix('\'')?.strip_suffix('\''),
        _ => None,
    });
    name.map(String::from)
}

/// The `where` of a fault's target.
fn target_condition(fault: &ServiceFaultSpec) -> Option<&String> {
    fault.selector()?.condition.as_ref()
}

/// The machine that watches a fault's trigger and fires it. That is a remote agent's if all that the fault reads and
/// hits is on that machine, and no other fault is tied to it. Otherwise it is the controller.
pub fn trigger_machine(fault: &ServiceFaultSpec, variant: &ExperimentVariant) -> usize {
    let ExperimentVariant { experiment, layout, .. } = variant;
    let schedule = &fault.schedule;
    let is_awaited = |name: &str| {
        experiment.faults.iter().flat_map(|other| other.schedule.awaited_faults()).any(|other| other == name)
    };
    let is_tied = schedule.awaited_faults().next().is_some() || fault.name().is_some_and(is_awaited);
    let target_reads_other_rows =
        target_condition(fault).is_some_and(|sql| !reads_single_table(&tokenize_sql(&format!("SELECT {sql}"))));
    // Clients of the control API can ask about any fault of the run.
    if experiment.has_control_api || is_tied || target_reads_other_rows || !fault.kind.requirements().is_node_local() {
        return CONTROLLER;
    }
    let mut hosts =
        schedule.trigger.watched_nodes().map(|names| layout.resolve_or_all_nodes(names)).unwrap_or_default();
    // Without a target, a fault that a log line fires hits one of the watched nodes.
    if fault.selector().is_some() || schedule.trigger.watched_nodes().is_none() {
        hosts.extend(fault.possible_targets(layout));
    }
    let machine_of_query = |sql: &String| {
        let name = single_queried_node(sql);
        layout.nodes().iter().find(|node| Some(&node.name) == name.as_ref()).map_or(CONTROLLER, |node| node.machine)
    };
    let machines = hosts.iter().map(|&host| layout.hosts[host].machine).chain(schedule.queries().map(machine_of_query));
    machines.reduce(|one, other| if one == other { one } else { CONTROLLER }).unwrap_or(CONTROLLER)
}

/// Says which of a remote agent's records the controller's triggers read, so that they are sent at once.
pub struct AgentImmediateSendFilter {
    /// The names of the sensors whose samples are sent at once.
    pub sensors: Vec<String>,
    /// Whether a query reads the logs, so that every line is sent at once.
    pub forwards_all_logs: bool,
    /// The patterns of the log lines that fire faults on the controller.
    pub log_patterns: RegexSet,
}

impl AgentImmediateSendFilter {
    pub fn for_variant(variant: &ExperimentVariant) -> anyhow::Result<Self> {
        let experiment = &variant.experiment;
        let faults: Vec<_> =
            experiment.faults.iter().filter(|fault| trigger_machine(fault, variant) == CONTROLLER).collect();
        let queries = faults.iter().flat_map(|fault| fault.schedule.queries().chain(target_condition(fault)));
        let tokens: Vec<_> =
            queries.flat_map(|sql| tokenize_sql(sql)).map(|token| token.trim_matches('\'').to_lowercase()).collect();
        // A client of the control API may read anything.
        let may_read =
            |names: &[&str]| experiment.has_control_api || tokens.iter().any(|token| names.contains(&token.as_str()));
        let selects_all_columns =
            |pair: &[String]| pair[1] == "*" && ["select", "distinct", "all", ",", "."].contains(&pair[0].as_str());
        let reads_all_sensors =
            may_read(&["samples", "sample", "latest", "natural"]) || tokens.windows(2).any(selects_all_columns);
        let sensors = BUILT_IN_SENSORS.into_iter().chain(experiment.sensor_names());
        let sensors = sensors.filter(|name| reads_all_sensors || may_read(&[&name.to_lowercase()]));
        let mut log_patterns: Vec<_> = faults.iter().filter_map(|fault| fault.schedule.trigger.log_pattern()).collect();
        if experiment.has_control_api {
            // The empty pattern matches every line.
            log_patterns.push(String::new());
        }
        Ok(Self {
            sensors: sensors.map(String::from).collect(),
            forwards_all_logs: may_read(&["logs", "log", "events"]),
            log_patterns: RegexSet::new(log_patterns)?,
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
