//! The JSON Schema of a fault's table, for editors.
//!
//! It is one flat object with the keys of all kinds, since editors complete that better than a union of objects. The
//! description of a key says which kinds take it.

use crate::fault::{CommonFaultKeys, ServiceFaultSpec};
use crate::kinds::ServiceFaultKind;
use crate::trigger::FaultScheduleKeys;
use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};
use std::borrow::Cow;

/// The schema of each key of a table, by the key's name.
type FaultKeySchemas = Map<String, Value>;

fn properties_of(schema: &Value) -> FaultKeySchemas {
    schema["properties"].as_object().cloned().unwrap_or_default()
}

/// The name of the definition that a schema refers to, if it does.
fn referenced_name(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.rsplit('/').next()
}

/// The name of each kind, with the schemas of its own keys. The definitions of the kinds' structs are not kept.
fn keys_by_kind(generator: &mut SchemaGenerator) -> Vec<(&'static str, FaultKeySchemas)> {
    let union = ServiceFaultKind::json_schema(generator).to_value();
    let mut struct_names = Vec::new();
    let mut keys = Vec::new();
    for mut schema in union["oneOf"].as_array().into_iter().flatten() {
        // An alternative refers to its kind's struct, which may in turn refer to the keys of a family.
        while let Some(name) = referenced_name(schema) {
            struct_names.push(name.to_owned());
            schema = &generator.definitions()[name];
        }
        keys.push(properties_of(schema));
    }
    generator.definitions_mut().retain(|name, _| !struct_names.contains(name));
    ServiceFaultKind::NAMES.iter().copied().zip(keys).collect()
}

/// Merges the keys of all kinds. A key that several kinds have gets a paragraph for each of its meanings.
fn merge_keys(kinds: Vec<(&'static str, FaultKeySchemas)>) -> FaultKeySchemas {
    let mut merged = FaultKeySchemas::new();
    let mut meanings = IndexMap::<String, IndexMap<String, Vec<&str>>>::new();
    for (kind, keys) in kinds {
        for (key, schema) in keys {
            let description = schema["description"].as_str().unwrap_or_default().to_owned();
            meanings.entry(key.clone()).or_default().entry(description).or_default().push(kind);
            merged.entry(key).or_insert(schema);
        }
    }
    for (key, meanings) in meanings {
        let paragraphs: Vec<_> = meanings.iter().map(|(text, kinds)| format!("{}: {text}", kinds.join(", "))).collect();
        merged[&key]["description"] = paragraphs.join("\n\n").into();
    }
    merged
}

/// Stands for the value of a fault's key `kind` in the JSON Schema.
struct FaultKindNameSchema;

impl JsonSchema for FaultKindNameSchema {
    fn schema_name() -> Cow<'static, str> {
        "FaultKind".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "enum": ServiceFaultKind::NAMES })
    }
}

impl JsonSchema for ServiceFaultSpec {
    fn schema_name() -> Cow<'static, str> {
        "Fault".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut properties = FaultKeySchemas::new();
        properties.insert("kind".into(), json!(generator.subschema_for::<FaultKindNameSchema>()));
        properties.extend(properties_of(CommonFaultKeys::json_schema(generator).as_value()));
        properties.extend(properties_of(FaultScheduleKeys::json_schema(generator).as_value()));
        properties.extend(merge_keys(keys_by_kind(generator)));
        json_schema!({
            "type": "object",
            "additionalProperties": false,
            "properties": properties,
            "required": ["kind"],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::FaultOrigin;
    use spec::{ExperimentSource, keys_of};

    /// A value other than the default for a key with this schema, in the form in which it is serialised.
    fn sample_value(schema: &Value, definitions: &FaultKeySchemas) -> Value {
        if let Some(name) = referenced_name(schema) {
            return match name {
                "ConfigDuration" => json!("1s 500ms"),
                "Fraction" => json!(0.25),
                "Bandwidth" => json!("10000bit"),
                "ClockShift" => json!("-1h"),
                "ScalarValue" => json!("64MiB"),
                "StringList" | "PortList" => json!(["a", "b"]),
                _ => sample_value(&definitions[name], definitions),
            };
        }
        let last = |key: &str| schema[key].as_array().and_then(|values| values.last());
        if let Some(value) = schema.get("const").or(last("enum")).or(last("examples")) {
            return value.clone();
        }
        if let Some(alternative) = schema["anyOf"].get(0).or(last("oneOf")) {
            return sample_value(alternative, definitions);
        }
        match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
            Some("string") => json!("text"),
            Some("integer") => json!(3),
            Some("number") => json!(1.5),
            Some("boolean") => json!(true),
            Some("object") => json!({ "field": "pattern" }),
            _ => panic!("there is no sample value for {schema}"),
        }
    }

    /// Reads a fault as an experiment file's table, from the keys that are not null.
    fn read_as_file(keys: &Value) -> ServiceFaultSpec {
        let text = format!("[[faults]]\n{}", toml_lines(keys).join("\n"));
        let mut root = ExperimentSource::new("x.toml".into(), text).root_table(&Default::default()).unwrap();
        ServiceFaultSpec::from_table(root.remove_tables("faults").unwrap().remove(0), FaultOrigin::default()).unwrap()
    }

    fn toml_lines(table: &Value) -> Vec<String> {
        let given = table.as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
        let line = |(key, value): (&String, &Value)| match value {
            Value::Object(_) => format!("{key} = {{ {} }}", toml_lines(value).join(", ")),
            _ => format!("{key} = {value}"),
        };
        given.map(line).collect()
    }

    /// The keys come from the schema, so that no kind and no key can be left out.
    #[test]
    fn a_fault_of_every_kind_keeps_all_its_keys_through_serde_and_through_a_file() {
        let mut generator = SchemaGenerator::default();
        let kinds = keys_by_kind(&mut generator);
        assert_eq!(kinds.len(), ServiceFaultKind::NAMES.len());
        for (kind, keys) in kinds {
            let mut given = json!({
                "kind": kind, "name": "x", "for": "2s", "corrective": true, "optional": true, "variants": ["v*"],
                "on_log": "ready", "log_nodes": ["db"], "at": "1s", "times": 2,
            });
            for (key, schema) in &keys {
                assert!(schema["description"].is_string(), "the key {key} of {kind} has no doc comment");
                given[key] = sample_value(schema, generator.definitions());
            }
            if read_as_file(&given).kind.requirements().eligible_hosts != crate::requirements::EligibleHosts::Workload {
                given["target"] = json!({ "group": ["web"], "site": ["eu"], "where": "cpu > 1", "pick": "50%" });
            }
            let written = serde_json::to_value(read_as_file(&given)).unwrap();
            // Any key but a shared one that is written without having been given is missing from the schema.
            let is_shared =
                |key: &str| [keys_of::<CommonFaultKeys>(), keys_of::<FaultScheduleKeys>()].concat().contains(&key);
            let mut written_as_given = written.clone();
            let is_unset = |value: &Value| value.is_null() || *value == json!([]);
            written_as_given.as_object_mut().unwrap().retain(|key, value| !(is_unset(value) && is_shared(key)));
            assert_eq!(written_as_given, given);
            let deserialised: ServiceFaultSpec = serde_json::from_value(written.clone()).unwrap();
            assert_eq!(serde_json::to_value(deserialised).unwrap(), written);
            assert_eq!(serde_json::to_value(read_as_file(&written)).unwrap(), written);
        }
    }
}
