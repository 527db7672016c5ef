//! Finds the mistakes in an experiment's faults before anything starts.

use crate::families::files;
use crate::fault::{ServiceFaultSpec, matches_wildcard};
use crate::faultload::WeightedFaultSchedule;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, require};
use crate::provisioning::unsupported_on_external;
use crate::requirements::{EligibleHosts, ProxiedPorts};
use crate::target::NodeSelector;
use crate::trigger::{DiskOperationTrigger, ServiceFaultTrigger};
use network::EmulatedNetworkConfig;
use results::service::BUILT_IN_SENSORS;
use rng::SeededRng;
use rustc_hash::{FxHashMap, FxHashSet};
use spec::values::{ConfigDuration, TargetNodeCountOrShare};
use spec::{ConfigKeyValidationError, ExperimentKeyValidator, ValidationResult};
use std::time::Duration;

/// The longest name of a guard's mark, in bytes.
const MAX_MARK_BYTES: usize = 64;

/// The parts of an experiment against which its faults are checked.
pub struct FaultValidationContext<'a> {
    pub keys: &'a ExperimentKeyValidator<'a>,
    /// All the experiment's faults, including those of other variants.
    pub faults: &'a [ServiceFaultSpec],
    pub faultload: Option<&'a WeightedFaultSchedule>,
    /// The length of the measured time.
    pub duration: Duration,
    pub variant_names: Vec<&'a str>,
    /// The names of the user's own sensors.
    pub sensors: Vec<&'a str>,
    /// Whether the experiment has `[hosts]`.
    pub has_remote_hosts: bool,
    pub network: Option<&'a EmulatedNetworkConfig>,
    /// The experiment's `devices`.
    pub devices: &'a [String],
    /// The hosts that a benchmark judges, into whose processes no fault may be injected.
    pub benchmark_targets: Vec<usize>,
    /// The port that the workload sends to, if the proxy speaks its protocol.
    pub workload_port: Option<u16>,
    pub proxied_ports: ProxiedPorts,
}

/// Checks the faults of one variant of an experiment. It gathers the facts about all faults once, since there can be
/// thousands.
pub struct ServiceFaultValidator<'a> {
    inputs: FaultValidationContext<'a>,
    /// The index of the first fault with each name.
    index_by_name: FxHashMap<&'a str, usize>,
    /// The hosts that this variant's faults trace in order to change their clocks.
    hosts_with_skewed_clock: FxHashSet<usize>,
    /// Whether any fault takes a node out of the service.
    can_node_become_absent: bool,
}

impl<'a> ServiceFaultValidator<'a> {
    pub fn new(inputs: FaultValidationContext<'a>) -> Self {
        let FaultValidationContext { keys, faults, .. } = inputs;
        let named = faults.iter().enumerate().filter_map(|(index, fault)| Some((fault.name()?, index)));
        let skewing =
            faults.iter().filter(|fault| fault.kind.requirements().skews_clock && fault.is_in_variant(keys.variant));
        Self {
            index_by_name: named.rev().collect(),
            hosts_with_skewed_clock: skewing.flat_map(|fault| fault.possible_targets(keys.layout)).collect(),
            can_node_become_absent: faults.iter().any(|fault| fault.kind.requirements().makes_node_absent),
            inputs,
        }
    }

    /// Checks that `[faultload]` and the faults with a `weight` fit each other and the run.
    pub fn validate_faultload(&self) -> ValidationResult {
        let FaultValidationContext { keys, faults, faultload, duration, .. } = self.inputs;
        let weighted: Vec<_> = faults.iter().filter(|fault| fault.schedule.trigger.weight().is_some()).collect();
        let Some(faultload) = faultload else {
            let Some(first) = weighted.first() else { return Ok(()) };
            let message = "weight needs a [faultload] with every, the time between slots";
            return Err(locate(first, FaultConfigError::new("weight", message)));
        };
        keys.validate_interval("faultload/every", Some(faultload.every))?;
        spec::require(!weighted.is_empty(), "faultload", "no fault has a weight")?;
        let in_variant = weighted.iter().filter(|fault| fault.is_in_variant(keys.variant)).count();
        let needed = faultload.slots.unwrap_or(0).max(in_variant);
        let available = faultload.slot_times(duration).len();
        let message = format!("it needs {needed} slots, one at least for each fault, and has time for {available}");
        spec::require(available >= needed, "faultload/slots", message)
    }

    /// Checks the fault with this index: its variants, its trigger, the keys of its kind and its target.
    pub fn validate_fault(&self, index: usize) -> ValidationResult {
        let fault = &self.inputs.faults[index];
        let check = || {
            let layout = self.inputs.keys.layout;
            let possible_targets = fault.possible_targets(layout);
            self.validate_variants(fault)?;
            self.validate_trigger(fault)?;
            self.validate_references(fault, index)?;
            self.validate_kind(fault, &possible_targets)?;
            self.validate_selector(fault)?;
            self.validate_targets(fault, &possible_targets)?;
            unsupported_on_external(fault, layout).map_or(Ok(()), |reason| Err(FaultConfigError::new("", reason)))
        };
        check().map_err(|error| locate(fault, error))
    }

    fn validate_variants(&self, fault: &ServiceFaultSpec) -> FaultKeyResult {
        let names = self.inputs.variant_names.iter().copied();
        for pattern in fault.common.variants.iter() {
            if !names.clone().any(|name| matches_wildcard(pattern, name)) {
                self.inputs.keys.require_one_of("variants", "variant", pattern, names.clone())?;
            }
        }
        Ok(())
    }

    fn validate_trigger(&self, fault: &ServiceFaultSpec) -> FaultKeyResult {
        let FaultValidationContext { keys, duration, .. } = self.inputs;
        let schedule = &fault.schedule;
        let earliest = schedule.earliest_firing();
        require(
            earliest < duration || fault.common.optional || !fault.is_in_variant(keys.variant),
            "at",
            format!("this fault would not fire before {earliest:?}, and the duration is {duration:?}"),
        )?;
        match &schedule.trigger {
            ServiceFaultTrigger::Every(periodic) => {
                keys.validate_interval("every", Some(ConfigDuration(periodic.interval)))?
            }
            ServiceFaultTrigger::Random(poisson) => {
                keys.validate_interval("random", Some(ConfigDuration(poisson.mean_interval)))?
            }
            ServiceFaultTrigger::OnLog(log) => keys.validate_regex("on_log", Some(&log.pattern))?,
            ServiceFaultTrigger::OnMark(trigger) => require(
                (1..=MAX_MARK_BYTES).contains(&trigger.mark.len()) && !trigger.mark.contains(':'),
                "on_mark",
                "a mark's name has 1 to 64 bytes, and a dot for each colon that the program gives it",
            )?,
            ServiceFaultTrigger::When(query) => self.validate_query("when", &query.sql)?,
            ServiceFaultTrigger::OnChange(change) => {
                let sensors = self.inputs.sensors.iter().copied().chain(BUILT_IN_SENSORS);
                keys.require_one_of("on_change", "sensor", &change.sensor, sensors)?
            }
            ServiceFaultTrigger::OnDisk(disk) => self.validate_disk_trigger(disk)?,
            ServiceFaultTrigger::Once
            | ServiceFaultTrigger::OnNode(_)
            | ServiceFaultTrigger::OnFault(_)
            | ServiceFaultTrigger::Slots(_) => {}
        }
        keys.validate_host_names(
            schedule.trigger.watched_nodes_key(),
            schedule.trigger.watched_nodes().unwrap_or_default(),
            false,
        )?;
        schedule.until.iter().try_for_each(|sql| self.validate_query("until", sql))
    }

    fn validate_disk_trigger(&self, trigger: &DiskOperationTrigger) -> FaultKeyResult {
        let layout = self.inputs.keys.layout;
        require(
            !self.inputs.has_remote_hosts,
            "on_disk",
            "on_disk is only for nodes on this machine, without [hosts]",
        )?;
        let mut watched = layout.resolve_or_all_nodes(&trigger.nodes).into_iter().map(|node| &layout.hosts[node]);
        if let Some(host) = watched.find(|host| host.external.is_some()) {
            let message =
                format!("on_disk cannot watch {}, which was there already; name others in on_nodes", host.name);
            return Err(FaultConfigError::new("on_disk", message));
        }
        let paths =
            files::checked_globs(&trigger.paths).map_err(|error| FaultConfigError::new("disk_path", error.message))?;
        let are_relative = paths.iter().all(|path| !path.starts_with('/'));
        require(are_relative, "disk_path", "on_disk watches only the node's directory; give a path from there")
    }

    fn validate_query(&self, key: &str, sql: &str) -> FaultKeyResult {
        let lowercase = sql.trim_start().to_lowercase();
        let is_query = ["select", "with", "values", "--", "/*"].iter().any(|start| lowercase.starts_with(start));
        require(is_query, key, format!("{key} is a whole query, such as \"SELECT avg(cpu) > 0.5 FROM nodes\""))?;
        Ok(self.inputs.keys.validate_sql(key, sql)?)
    }

    /// Checks the fault's name, and the names of the faults that it waits for.
    fn validate_references(&self, fault: &ServiceFaultSpec, index: usize) -> FaultKeyResult {
        let FaultValidationContext { keys, faults, .. } = self.inputs;
        let is_first_of_name = fault.name().is_none_or(|name| self.index_by_name[name] == index);
        require(is_first_of_name, "name", "an earlier fault has this name too")?;
        let names = faults.iter().filter_map(ServiceFaultSpec::name);
        if let Some(name) = &fault.schedule.after
            && self.predecessor(index).is_none()
        {
            keys.require_one_of("after", "fault with the name", name, names.clone())?;
        }
        if let Some(name) = fault.schedule.trigger.followed_fault() {
            let other_names = names.filter(|&other| Some(other) != fault.name());
            keys.require_one_of("on_fault", "other fault with the name", name, other_names)?;
        }
        require(!self.is_first_of_cycle(index), "after", "this fault would wait for itself")?;
        let waits_for_ever = self.predecessor(index).is_some_and(|other| faults[other].schedule.never_ends());
        require(!waits_for_ever, "after", "that fault repeats to the end; give it times or until")
    }

    /// The index of the fault that the one with this index comes `after`.
    fn predecessor(&self, index: usize) -> Option<usize> {
        self.index_by_name.get(self.inputs.faults[index].schedule.after.as_deref()?).copied()
    }

    /// Whether the `after` keys lead from a fault back to it, and it is the first such fault in the file. The search
    /// stops at any earlier fault, so a long chain that is written in order takes one step for each fault.
    fn is_first_of_cycle(&self, index: usize) -> bool {
        let chain = std::iter::successors(self.predecessor(index), |&other| self.predecessor(other));
        // The chain may run into a cycle of later faults.
        chain.take(self.inputs.faults.len()).find(|&other| other <= index) == Some(index)
    }

    fn validate_kind(&self, fault: &ServiceFaultSpec, possible_targets: &[usize]) -> FaultKeyResult {
        fault.kind.effect(&PlannedHostFault { length: fault.length(), ..PlannedHostFault::default() })?;
        fault.kind.validate(&FaultKindValidationContext {
            keys: self.inputs.keys,
            kind_name: fault.kind.name(),
            possible_targets,
            is_from_api: fault.origin.is_api,
            network: self.inputs.network,
            devices: self.inputs.devices,
            workload_port: self.inputs.workload_port,
            proxied_ports: &self.inputs.proxied_ports,
            has_remote_hosts: self.inputs.has_remote_hosts,
        })
    }

    /// Checks that the fault has a target if it needs one, and that the target's names and SQL are valid.
    fn validate_selector(&self, fault: &ServiceFaultSpec) -> FaultKeyResult {
        let keys = self.inputs.keys;
        let requirements = fault.kind.requirements();
        let Some(selector) = fault.selector() else {
            let has_default = requirements.eligible_hosts == EligibleHosts::Workload
                || requirements.targets_all_by_default
                || fault.schedule.trigger.supplies_targets();
            return require(has_default, "", format!("a {} fault needs a target", fault.kind.name()));
        };
        keys.validate_host_names("target", &selector.group, requirements.eligible_hosts == EligibleHosts::AnyHost)?;
        keys.validate_sites("target", &selector.site)?;
        if let Some(query) = selector.query() {
            keys.validate_sql("target/where", &query)?;
        }
        Ok(())
    }

    /// Checks that the fault can be injected into the hosts that its target allows.
    fn validate_targets(&self, fault: &ServiceFaultSpec, hosts: &[usize]) -> FaultKeyResult {
        let layout = self.inputs.keys.layout;
        let requirements = fault.kind.requirements();
        require(!hosts.is_empty(), "target", "no node of that group is at that site")?;
        if requirements.traces_node {
            self.validate_tracing(fault, hosts)?;
        }
        if let Some(TargetNodeCountOrShare::Count(count)) = fault.selector().and_then(|selector| selector.pick) {
            require(count <= hosts.len(), "target", format!("it picks {count} nodes out of {}", hosts.len()))?;
        }
        if requirements.eligible_hosts == EligibleHosts::AbsentNode {
            let can_be_absent = self.can_node_become_absent || hosts.iter().any(|&host| layout.hosts[host].is_spare);
            require(can_be_absent, "target", "no node there is away and could join; give its group spare = 1")?;
        }
        let are_targets_fixed = match fault.selector() {
            Some(NodeSelector { condition, pick, .. }) => condition.is_none() && pick.is_none(),
            None => !fault.schedule.trigger.supplies_targets(),
        };
        if are_targets_fixed {
            let trial = fault.plan(hosts, layout, &mut SeededRng::new(0, 0));
            trial.map_err(|error| FaultConfigError::new("target", error.to_string()))?;
        }
        Ok(())
    }

    /// Checks that a fault which attaches with ptrace may do so on these hosts.
    fn validate_tracing(&self, fault: &ServiceFaultSpec, hosts: &[usize]) -> FaultKeyResult {
        let keys = self.inputs.keys;
        if let Some(&host) = self.inputs.benchmark_targets.iter().find(|host| hosts.contains(host)) {
            let message = format!(
                "{} is the benchmark's target, and this fault goes inside it; aim it elsewhere, or say internal = true \
                in [benchmark]",
                keys.layout.hosts[host].name
            );
            return Err(FaultConfigError::new("target", message));
        }
        let is_traced_already = hosts.iter().any(|host| self.hosts_with_skewed_clock.contains(host));
        require(
            !is_traced_already || !fault.is_in_variant(keys.variant),
            "target",
            "this and a clock fault would both have to trace the same node; aim them at different ones",
        )
    }
}

/// Turns a mistake in a fault's table into one in the experiment file.
fn locate(fault: &ServiceFaultSpec, error: FaultConfigError) -> ConfigKeyValidationError {
    ConfigKeyValidationError { key: format!("{}/{}", fault.table_path(), error.key), message: error.message }
}
