//! One whole fault, as a `[[faults]]` table describes it.

use crate::hit::{FiringWithChosenTargets, PlannedHostFault};
use crate::kinds::ServiceFaultKind;
use crate::requirements::EligibleHosts;
use crate::target::{FaultTargetHostChooser, FaultTargetSelector, NodeSelector};
use crate::trigger::{FaultFiringSchedule, FaultScheduleKeys, ServiceFaultTrigger};
use anyhow::Result;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::values::{ConfigDuration, StringList};
use spec::{ConfigError, ConfigTable, keys_of};
use std::cell::OnceCell;
use std::time::Duration;

/// A fault of an experiment: what goes wrong, where and when. It is serialised as one flat table, in the syntax of
/// the experiment file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceFaultSpec {
    #[serde(flatten)]
    pub kind: ServiceFaultKind,
    #[serde(flatten)]
    pub common: CommonFaultKeys,
    #[serde(flatten)]
    pub schedule: FaultFiringSchedule,
    #[serde(skip)]
    pub origin: FaultOrigin,
}

/// The keys that faults of all kinds have, apart from those of their trigger.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommonFaultKeys {
    /// The fault's name, for the results and for the `after` and `on_fault` of other faults.
    pub name: Option<String>,
    /// The nodes that the fault hits: names of nodes, groups or sites, or a table of conditions.
    pub target: Option<FaultTargetSelector>,
    /// How long the fault lasts before it is undone; until the end of the run by default.
    #[serde(rename = "for")]
    pub length: Option<ConfigDuration>,
    /// Marks the fault as a repair. The downtime and recovery of the preceding fault are measured through it.
    #[serde(default)]
    pub corrective: bool,
    /// If true, the run does not fail when this fault never fires, finds no node or cannot be applied.
    #[serde(default)]
    pub optional: bool,
    /// The variants that include this fault; all by default. In a name, * matches any characters.
    #[serde(default)]
    pub variants: StringList,
}

/// Where a fault was given to the experiment, by which messages identify it.
#[derive(Clone, Copy, Default)]
pub struct FaultOrigin {
    /// Whether the fault was sent through the control API. Otherwise it is in the experiment file.
    pub is_api: bool,
    /// The fault's index among the file's `[[faults]]`, or among the run's faults if it came through the API.
    pub position: usize,
}

/// Whether a name matches a pattern in which `*` stands for any characters.
pub fn matches_wildcard(pattern: &str, name: &str) -> bool {
    let expression = format!("^{}$", regex::escape(pattern).replace(r"\*", ".*"));
    regex::Regex::new(&expression).is_ok_and(|expression| expression.is_match(name))
}

impl ServiceFaultSpec {
    /// Reads a fault from its table. Fails for a key that is unknown, missing, mistyped or of no use to the kind.
    pub fn from_table(mut table: ConfigTable, origin: FaultOrigin) -> Result<Self, ConfigError> {
        let shared_keys = [keys_of::<CommonFaultKeys>(), keys_of::<FaultScheduleKeys>()].concat();
        let kind_name = OnceCell::new();
        let describe = |name: &str| format!("a {} fault", kind_name.get_or_init(|| name.to_owned()));
        let kind =
            ServiceFaultKind::extract(&mut table, &shared_keys, describe).map_err(|error| match kind_name.get() {
                Some(name) => error.naming_table(&format!("this {name} fault")),
                None => error,
            })?;
        // Extracting takes the keys out, and with them their lines.
        let located = table.clone();
        let common = table.extract()?;
        let schedule = FaultFiringSchedule::try_from(table.extract::<FaultScheduleKeys>()?)
            .map_err(|error| located.error_at_key(&error.key, error.message))?;
        let fault = Self { kind, common, schedule, origin };
        if fault.selector().is_some() && fault.kind.requirements().eligible_hosts == EligibleHosts::Workload {
            let message = format!("a {} fault has no use for target; leave it out", fault.kind.name());
            return Err(located.error_at_key("target", message));
        }
        Ok(fault)
    }

    pub fn name(&self) -> Option<&str> {
        self.common.name.as_deref()
    }

    /// The fault's `for`.
    pub fn length(&self) -> Option<Duration> {
        self.common.length.map(|time| time.0)
    }

    /// The fault's `target`.
    pub fn selector(&self) -> Option<&NodeSelector> {
        self.common.target.as_ref().map(|target| &target.0)
    }

    /// The path of the fault's table in the experiment file, by which an error finds its line.
    pub fn table_path(&self) -> String {
        format!("faults/{}", self.origin.position)
    }

    /// The phrase with which a message about the fault begins, such as "Fault 2 of the file (kill)".
    pub fn display_name(&self) -> String {
        let kind = self.kind.name();
        if let Some(name) = self.name() {
            return format!("The fault {name} ({kind})");
        }
        let origin = if self.origin.is_api { "from outside" } else { "of the file" };
        format!("Fault {} {origin} ({kind})", self.origin.position + 1)
    }

    pub fn is_in_variant(&self, variant: &str) -> bool {
        let patterns = &self.common.variants;
        patterns.is_empty() || patterns.iter().any(|pattern| matches_wildcard(pattern, variant))
    }

    /// The hosts that the fault's target allows, whatever their state. Without a target, these are all nodes.
    pub fn possible_targets(&self, layout: &ExperimentHostList) -> Vec<usize> {
        self.selector().unwrap_or(&NodeSelector::default()).candidates(layout)
    }

    /// Whether chance decides when the fault fires or which nodes it hits, apart from the faults that it waits for.
    pub fn is_drawn_at_random(&self) -> bool {
        let pick = self.selector().and_then(|selector| selector.pick).or(self.kind.requirements().default_pick);
        pick.is_some()
            || matches!(self.schedule.trigger, ServiceFaultTrigger::Random(_) | ServiceFaultTrigger::Slots(_))
    }

    pub fn target_chooser<'a>(&'a self, layout: &'a ExperimentHostList) -> FaultTargetHostChooser<'a> {
        FaultTargetHostChooser { selector: self.selector(), requirements: self.kind.requirements(), layout }
    }

    /// Decides what one firing does to each host, once its targets have been chosen.
    pub fn plan(
        &self,
        targets: &[usize],
        layout: &ExperimentHostList,
        rng: &mut SeededRng,
    ) -> Result<Vec<PlannedHostFault>> {
        self.kind.plan(FiringWithChosenTargets { targets, layout, length: self.length(), rng })
    }
}
