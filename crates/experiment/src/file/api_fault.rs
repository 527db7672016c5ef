//! A fault that is given to a running experiment. It is read and checked as a table of the file would be.

use super::fault::Fault;
use super::{ExperimentVariant, Validator};
use crate::faults::{needs_node_features, possible_targets, validate};
use anyhow::{Result, anyhow, ensure};
use results::SqlValidator;
use serde::Deserialize;
use serde_json::Value;
use spec::ExperimentSource;

pub const PROVISIONING_HINT: &str =
    "to have it ready, give the file such a fault with optional = true and an at that is past the end";

#[derive(Deserialize)]
struct SingleFaultDocument {
    faults: [Fault; 1],
}

/// JSON's strings and numbers are TOML's too.
fn to_toml(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(to_toml).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            let pairs: Vec<_> =
                given.map(|(key, value)| format!("{} = {}", Value::from(&**key), to_toml(value))).collect();
            format!("{{{}}}", pairs.join(", "))
        }
        other => other.to_string(),
    }
}

impl ExperimentVariant {
    /// `others` are the run's faults so far.
    pub(crate) fn parse_api_fault(&self, keys: &Value, others: Vec<Fault>) -> Result<Fault> {
        ensure!(keys.is_object(), "a fault is an object, such as {{\"kind\": \"pause\", \"target\": \"web-1\"}}");
        let (index, table) = (others.len(), to_toml(keys));
        let source = |text| ExperimentSource::new(Default::default(), text);
        let read = source(format!("faults = [{table}]")).deserialize(&self.vars);
        let SingleFaultDocument { faults: [fault] } =
            read.map_err(|error| anyhow!("{}", error.to_string().trim_start_matches(": line 1: ")))?;
        let (fault, mut experiment) = (Fault { is_from_outside: true, ..fault }, self.experiment.clone());
        experiment.faults = [others, vec![fault.clone()]].concat();
        let sql_validator = SqlValidator::for_service(&experiment.sensor_names(), &experiment.measure_names())?;
        let source = &source(format!("faults = [{}{table}]", "{}, ".repeat(index)));
        let validator = Validator {
            experiment: &experiment,
            keys: spec::KeyValidator { source, layout: &self.layout, variant: &self.name, sql_validator },
        };
        ensure!(fault.weight.is_none(), "weight is for the faults of the file");
        validate(&validator, index).map_err(|mistake| anyhow!(mistake.message))?;
        self.validate_node_features(&fault).map(|()| fault)
    }

    /// Hosts get their cgroups, disks and clocks before their nodes start, for the faults of the file.
    fn validate_node_features(&self, fault: &Fault) -> Result<()> {
        let alike = self.experiment.faults.iter().filter(|it| it.kind == fault.kind && it.entries >= fault.entries);
        let equipped: Vec<_> = alike.flat_map(|other| possible_targets(other, &self.layout)).collect();
        for host in possible_targets(fault, &self.layout).into_iter().filter(|_| needs_node_features(fault)) {
            let (name, kind) = (&self.layout.hosts[host].name, fault.kind.name());
            ensure!(equipped.contains(&host), "{name} was not set up for a {kind} fault; {PROVISIONING_HINT}");
        }
        Ok(())
    }
}
