//! Checks of single keys, which the tables of an experiment file share. A key is given as a path, such as
//! `faults/2/at`.

use crate::layout::{ExperimentHostList, WORKLOAD};
use crate::source::{ConfigKeyValidationError, ExperimentSource};
use crate::table::suggest_name;
use crate::values::ConfigDuration;
use regex::Regex;
use results::SqlValidator;
use std::time::Duration;

/// The shortest interval at which a fault or a sensor may repeat.
const MIN_INTERVAL: Duration = Duration::from_millis(10);

/// The result of checking a part of an experiment file.
pub type ValidationResult = Result<(), ConfigKeyValidationError>;

/// Fails with `message` at `key` unless the condition holds.
pub fn require(holds: bool, key: &str, message: impl Into<String>) -> ValidationResult {
    if holds { Ok(()) } else { Err(ConfigKeyValidationError { key: key.into(), message: message.into() }) }
}

/// Fails if the file has more than `max` entries in `table`.
pub fn require_at_most(max: usize, table: &str, count: usize) -> ValidationResult {
    require(count <= max, table, format!("an experiment has at most {max} {table}, and this has {count}; split it"))
}

/// Checks the keys of one variant of an experiment file against its hosts and its SQL views.
pub struct ExperimentKeyValidator<'a> {
    pub source: &'a ExperimentSource,
    pub layout: &'a ExperimentHostList,
    pub variant: &'a str,
    pub sql_validator: SqlValidator,
}

impl ExperimentKeyValidator<'_> {
    /// Fails unless `given` is one of the `known` names, and then suggests one. `what` says what the names are of.
    pub fn require_one_of<'n>(
        &self,
        key: &str,
        what: &str,
        given: &str,
        known: impl Iterator<Item = &'n str> + Clone,
    ) -> ValidationResult {
        // The suggestion is built only on failure, since it compares `given` with every name.
        if known.clone().any(|name| name == given) {
            return Ok(());
        }
        require(false, key, format!("there is no {what} {given}; {}", suggest_name(given, known)))
    }

    /// Fails unless each name is that of a node, a group or a site, or "workload" where `or_workload` allows that.
    pub fn validate_host_names(&self, key: &str, names: &[String], or_workload: bool) -> ValidationResult {
        let known = || self.layout.names().filter(move |&name| or_workload || name != WORKLOAD);
        names.iter().try_for_each(|name| self.require_one_of(key, "node, group or site", name, known()))
    }

    /// Fails unless each name is that of a site with a host.
    pub fn validate_sites(&self, key: &str, sites: &[String]) -> ValidationResult {
        sites.iter().try_for_each(|site| self.require_one_of(key, "host at a site", site, self.layout.sites()))
    }

    /// Fails if the table at `key` has a key that is not `allowed`, and says that `owner` has no use for it.
    pub fn require_only_keys(&self, key: &str, owner: &str, allowed: &[&str]) -> ValidationResult {
        let other = self.source.keys(key).into_iter().find(|given| !allowed.contains(&given.as_str()));
        let Some(other) = other else { return Ok(()) };
        require(false, &format!("{key}/{other}"), format!("{owner} has no use for {other}; leave it out"))
    }

    /// Whether the file itself gives `key` in the table at the path `table`.
    pub fn has_key(&self, table: &str, key: &str) -> bool {
        self.source.keys(table).iter().any(|given| given == key)
    }

    /// Fails if an interval of repetition is too short.
    pub fn validate_interval(&self, key: &str, time: Option<ConfigDuration>) -> ValidationResult {
        require(time.is_none_or(|time| time.0 >= MIN_INTERVAL), key, format!("this must be at least {MIN_INTERVAL:?}"))
    }

    /// Checks the keys `verify` and `verify_timeout` of a table. An empty command would be a check that cannot fail.
    pub fn validate_verify(&self, table: &str, commands: &[String], limit: Option<ConfigDuration>) -> ValidationResult {
        let has_empty = commands.iter().any(|command| command.trim().is_empty());
        require(!has_empty, &format!("{table}/verify"), "the command is empty")?;
        let key = format!("{table}/verify_timeout");
        require(limit.is_none() || !commands.is_empty(), &key, "verify_timeout needs a verify command in this table")?;
        self.validate_interval(&key, limit)
    }

    pub fn validate_regex(&self, key: &str, pattern: Option<&String>) -> ValidationResult {
        let Some(Err(error)) = pattern.map(|pattern| Regex::new(pattern)) else { return Ok(()) };
        require(false, key, format!("this is no regular expression: {}", input::regex_error_reason(&error)))
    }

    /// Fails unless `path` can stand in the first line of an HTTP request.
    pub fn validate_request_path(&self, key: &str, path: &str) -> ValidationResult {
        let is_valid = path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic());
        require(is_valid, key, "a path starts with /, and has %20 and the like in place of spaces and other letters")
    }

    /// Fails unless the query compiles against the views of the experiment's results.
    pub fn validate_sql(&self, key: &str, sql: &str) -> ValidationResult {
        self.explain_sql_error(key, self.sql_validator.validate_query(sql))
    }

    /// Turns SQLite's error into one at `key`. For an unknown view or column it suggests the nearest name.
    pub fn explain_sql_error(&self, key: &str, tried: anyhow::Result<()>) -> ValidationResult {
        let Err(error) = tried.map_err(|error| error.to_string()) else { return Ok(()) };
        let unknown = error.strip_prefix("no such ").and_then(|rest| rest.split_once(": ")).map(|(_, name)| name);
        let near =
            unknown.and_then(|name| input::did_you_mean(name, self.sql_validator.view_and_column_names().into_iter()));
        require(false, key, format!("in this SQL, {error}{}", near.map(|near| format!("; {near}")).unwrap_or_default()))
    }
}
