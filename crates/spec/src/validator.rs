//! Checks of single keys that the tables of an experiment file have in common.

use crate::layout::{HostLayout, WORKLOAD};
use crate::source::{ExperimentSource, ValidationError};
use crate::table::suggest_name;
use crate::values::ConfigDuration;
use regex::Regex;
use results::SqlValidator;
use std::time::Duration;

/// Nothing is repeated more often.
const MIN_INTERVAL: Duration = Duration::from_millis(10);

pub type ValidationResult = Result<(), ValidationError>;

pub fn require(holds: bool, key: &str, message: impl Into<String>) -> ValidationResult {
    if holds { Ok(()) } else { Err(ValidationError { key: key.into(), message: message.into() }) }
}

pub fn require_at_most(max: usize, table: &str, count: usize) -> ValidationResult {
    require(count <= max, table, format!("an experiment has at most {max} {table}, and this has {count}; split it"))
}

/// Checks the keys of one variant of an experiment file against its hosts and its SQL views.
pub struct KeyValidator<'a> {
    pub source: &'a ExperimentSource,
    pub layout: &'a HostLayout,
    pub variant: &'a str,
    pub sql_validator: SqlValidator,
}

impl KeyValidator<'_> {
    pub fn require(&self, holds: bool, key: &str, message: impl Into<String>) -> ValidationResult {
        require(holds, key, message)
    }

    pub fn require_one_of<'n>(
        &self,
        key: &str,
        what: &str,
        given: &str,
        known: impl Iterator<Item = &'n str> + Clone,
    ) -> ValidationResult {
        // The advice takes a comparison with every name.
        if known.clone().any(|name| name == given) {
            return Ok(());
        }
        require(false, key, format!("there is no {what} {given}; {}", suggest_name(given, known)))
    }

    /// Of nodes, groups and sites.
    pub fn validate_host_names(&self, key: &str, names: &[String], or_workload: bool) -> ValidationResult {
        let known = || self.layout.names().filter(move |&name| or_workload || name != WORKLOAD);
        names.iter().try_for_each(|name| self.require_one_of(key, "node, group or site", name, known()))
    }

    pub fn validate_sites(&self, key: &str, sites: &[String]) -> ValidationResult {
        sites.iter().try_for_each(|site| self.require_one_of(key, "host at a site", site, self.layout.sites()))
    }

    /// The table at `key` may have no keys but these.
    pub fn require_only_keys(&self, key: &str, owner: &str, allowed: &[&str]) -> ValidationResult {
        let other = self.source.keys(key).into_iter().find(|given| !allowed.contains(&given.as_str()));
        other.map_or(Ok(()), |other| {
            require(false, &format!("{key}/{other}"), format!("{owner} has no use for {other}; leave it out"))
        })
    }

    pub fn has_key(&self, table: &str, key: &str) -> bool {
        self.source.keys(table).iter().any(|given| given == key)
    }

    pub fn validate_interval(&self, key: &str, time: Option<ConfigDuration>) -> ValidationResult {
        require(time.is_none_or(|time| time.0 >= MIN_INTERVAL), key, format!("this must be at least {MIN_INTERVAL:?}"))
    }

    pub fn validate_regex(&self, key: &str, pattern: Option<&String>) -> ValidationResult {
        let Some(Err(error)) = pattern.map(|pattern| Regex::new(pattern)) else { return Ok(()) };
        require(false, key, format!("this is no regular expression: {}", input::regex_error_reason(&error)))
    }

    /// The path of an HTTP request.
    pub fn validate_request_path(&self, key: &str, path: &str) -> ValidationResult {
        let is_valid = path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic());
        require(is_valid, key, "a path starts with /, and has %20 and the like in place of spaces and other letters")
    }

    pub fn validate_sql(&self, key: &str, sql: &str) -> ValidationResult {
        self.explain_sql_error(key, self.sql_validator.validate_query(sql))
    }

    pub fn explain_sql_error(&self, key: &str, tried: anyhow::Result<()>) -> ValidationResult {
        let Err(error) = tried.map_err(|error| error.to_string()) else { return Ok(()) };
        let unknown = error.strip_prefix("no such ").and_then(|rest| rest.split_once(": ")).map(|(_, name)| name);
        let near =
            unknown.and_then(|name| input::did_you_mean(name, self.sql_validator.view_and_column_names().into_iter()));
        require(false, key, format!("in this SQL, {error}{}", near.map(|near| format!("; {near}")).unwrap_or_default()))
    }
}
