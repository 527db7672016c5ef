//! Reads a fault that is sent to a running experiment. It is read and checked as a table of the file would be.

use super::validation::fault_validator;
use super::variant::ExperimentVariant;
use anyhow::{Context, Result, anyhow, ensure};
use faults::{FaultOrigin, ServiceFaultSpec};
use results::SqlValidator;
use serde_json::Value;
use spec::{ExperimentKeyValidator, ExperimentSource};

/// Writes a JSON value as an inline TOML value, without its nulls. JSON's strings and numbers are valid TOML.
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

/// Reads and checks the fault with these JSON keys. `earlier_faults` are all that the run has so far.
pub fn parse_api_fault(
    variant: &ExperimentVariant,
    keys: &Value,
    earlier_faults: Vec<ServiceFaultSpec>,
) -> Result<ServiceFaultSpec> {
    ensure!(keys.is_object(), "a fault is an object, such as {{\"kind\": \"pause\", \"target\": \"web-1\"}}");
    let source = ExperimentSource::new(Default::default(), format!("faults = [{}]", to_toml(keys)));
    let table = source.root_table(&variant.vars)?.remove_tables("faults")?.pop().context("there is no fault")?;
    let position = earlier_faults.len();
    let fault = ServiceFaultSpec::from_table(table, FaultOrigin { is_api: true, position })?;
    ensure!(fault.schedule.trigger.weight().is_none(), "weight is for the faults of the file");

    let mut experiment = variant.experiment.clone();
    experiment.faults = earlier_faults;
    experiment.faults.push(fault.clone());
    let sql_validator = SqlValidator::for_service(&experiment.sensor_names(), &experiment.measure_names())?;
    let keys =
        ExperimentKeyValidator { source: &source, layout: &variant.layout, variant: &variant.name, sql_validator };
    fault_validator(&experiment, &keys).validate_fault(position).map_err(|error| anyhow!(error.message))?;
    faults::require_provisioned(&fault, &variant.experiment.faults, &variant.layout)?;
    Ok(fault)
}
