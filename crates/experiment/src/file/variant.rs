//! One variant of an experiment, with its variables expanded and its keys checked.

use super::config::ExperimentConfig;
use super::hosts::{self, PlacementRequirements, RemoteHostsConfig};
use super::load::ExperimentPurpose;
use super::{external, validation};
use anyhow::Result;
use faults::ServiceFaultSpec;
use results::SqlValidator;
use results::service::SafetyMeasure;
use spec::layout::ExperimentHostList;
use spec::values::{ConfigDuration, duration_or_millis};
use spec::{ExperimentKeyValidator, ExperimentSource, NodeGroupConfig, ValidationResult, require};
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

/// The duration against which a file that has none is checked for a search.
const STAND_IN_DURATION: Duration = Duration::from_secs(3600);

/// An experiment as it is with one set of variables. It has been validated, and holds only the faults of this variant.
#[derive(Clone)]
pub struct ExperimentVariant {
    pub name: String,
    /// The values of all variables: the file's, the variant's and those of the command line.
    pub vars: BTreeMap<String, String>,
    /// The SQL conditions that must hold for a run to pass.
    pub expect: Vec<String>,
    /// The safety measures whose violation does not fail a run.
    pub(crate) allow: Vec<SafetyMeasure>,
    pub(crate) experiment: ExperimentConfig,
    pub(crate) layout: ExperimentHostList,
}

impl ExperimentVariant {
    /// Reads the file with these variables, and checks it. An error names its line.
    pub(super) fn resolve(
        source: &ExperimentSource,
        directory: &Path,
        name: &str,
        vars: BTreeMap<String, String>,
        purpose: ExperimentPurpose,
    ) -> Result<Self> {
        let locate = |error| source.locate_error(error);
        let read = source.root_table(&vars).and_then(ExperimentConfig::from_table);
        let mut experiment = read.map_err(|error| source.add_line(error))?;
        if purpose == ExperimentPurpose::Search || (purpose == ExperimentPurpose::Either && experiment.search.is_some())
        {
            // A search gives each run a duration of its own.
            experiment.duration.get_or_insert(ConfigDuration(STAND_IN_DURATION));
        }
        let (expect_key, mut expect) = match experiment.variants.get(name).and_then(|variant| variant.expect.as_ref()) {
            Some(expect) => (format!("variants/{name}/expect"), expect.to_vec()),
            None => ("expect".into(), experiment.expect.to_vec()),
        };
        external::add_external_groups(&mut experiment, directory, &vars, source).map_err(locate)?;
        validation::validate_structure(&experiment, &vars, source).map_err(locate)?;

        let sql_validator = if experiment.campaign_table().is_some() {
            SqlValidator::for_campaign()?
        } else {
            SqlValidator::for_service(&experiment.sensor_names(), &experiment.measure_names())?
        };
        let layout = experiment.layout();
        let keys = ExperimentKeyValidator { source, layout: &layout, variant: name, sql_validator };
        validation::validate_expectations(&keys, &expect_key, &expect).map_err(locate)?;
        let allow = validation::read_allowed_measures(&experiment, &keys).map_err(locate)?;
        validation::validate_tables(&experiment, &keys).map_err(locate)?;
        for workload in experiment.workloads() {
            expect.extend(validation::read_workload_expectations(workload, &keys).map_err(locate)?);
        }
        experiment.faults.retain(|fault| fault.is_in_variant(name));
        require_awaited_faults(&experiment.faults, name).map_err(locate)?;
        Ok(Self { name: name.into(), vars, expect, allow, experiment, layout })
    }

    /// The keys of `[program]`, if the file holds a campaign on a program.
    pub fn program(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.experiment.program.as_ref()
    }

    /// The keys of `[machine]`, if the file holds a campaign on a whole machine.
    pub fn machine(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.experiment.machine.as_ref()
    }

    /// Whether the file holds a campaign, and not a service.
    pub fn is_campaign(&self) -> bool {
        self.experiment.campaign_table().is_some()
    }

    /// The seed that the file sets, if it does.
    pub fn seed(&self) -> Option<u64> {
        self.experiment.seed
    }

    /// The length of the measured time.
    pub fn duration(&self) -> Duration {
        self.experiment.duration()
    }

    /// The number of nodes, including spare ones.
    pub fn node_count(&self) -> usize {
        self.layout.nodes().len()
    }

    /// The `[hosts]` table, if the nodes run on other machines.
    pub fn hosts(&self) -> Option<&RemoteHostsConfig> {
        self.experiment.hosts.as_ref()
    }

    /// What the nodes need of the machines, and the delays between them. A generated topology depends on the seed.
    pub fn placement_requirements(&self, seed: u64) -> PlacementRequirements {
        let machines = self.hosts().map(RemoteHostsConfig::names).unwrap_or_default();
        let conditions = network::base_conditions(self.experiment.network.as_ref(), &self.layout, seed);
        PlacementRequirements {
            nodes: hosts::node_requirements(&self.experiment.nodes, &self.layout, &machines),
            delays: conditions.iter().map(|row| row.iter().map(|link| link.delay).collect()).collect(),
        }
    }

    /// How long the controller or a remote agent may be silent before it counts as lost.
    pub(crate) fn heartbeat_timeout(&self) -> Duration {
        duration_or_millis(self.hosts().and_then(|hosts| hosts.timeout), 10_000)
    }

    /// All SQL of the user's in this variant, each with words that say where it is.
    pub(crate) fn queries(&self) -> impl Iterator<Item = (String, &String)> {
        let expectations = self.expect.iter().map(|condition| ("an expectation".to_owned(), condition));
        let measures = self.experiment.measures.iter().map(|(name, sql)| (format!("the measure {name}"), sql));
        let of_faults = self.experiment.faults.iter().flat_map(|fault| {
            let condition = fault.selector().and_then(|selector| selector.condition.as_ref());
            fault.schedule.queries().chain(condition).map(|sql| (fault.display_name(), sql))
        });
        expectations.chain(measures).chain(of_faults)
    }

    /// The group of a node. The workload's host has none, and must not be asked for.
    pub(crate) fn group_of(&self, node: usize) -> &NodeGroupConfig {
        &self.experiment.nodes[&self.layout.hosts[node].group]
    }

    /// Whether the host is an external node that Docker or systemd manages.
    pub(crate) fn is_managed(&self, host: usize) -> bool {
        self.experiment.nodes.get(&self.layout.hosts[host].group).is_some_and(NodeGroupConfig::is_managed)
    }
}

/// Fails if one of a variant's faults waits for a fault that the variant does not have.
fn require_awaited_faults(faults: &[ServiceFaultSpec], variant: &str) -> ValidationResult {
    let names: HashSet<_> = faults.iter().filter_map(ServiceFaultSpec::name).collect();
    for fault in faults {
        for awaited in fault.schedule.awaited_faults() {
            let message = format!("the variant {variant} has this fault, and not {awaited} which it waits for");
            require(names.contains(awaited.as_str()), &fault.table_path(), message)?;
        }
    }
    Ok(())
}
