//! The part of the live page through which users inject faults by hand into a running experiment, and lift them.

use crate::control_client::{ControlApiClient, ControlApiFaultStatus, ExperimentProgress, LiveFaultProgress};
use crate::state::WebAppState;
use anyhow::{Result, anyhow};
use maud::{Markup, html};
use report::html::scrollable;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeSet;

/// How many of the latest faults are listed with the nodes that they hit, which takes a request for each.
const MAX_DETAILED_FAULTS: usize = 30;
/// A fault that has hit more nodes than this shows their number in place of their names.
const MAX_NAMED_NODES: usize = 5;

/// The kinds of fault that any run can take, each with example keys. The form lists them first.
const COMMON_FAULT_KINDS: [(&str, &str); 16] = [
    ("kill", ""),
    ("pause", ""),
    ("stop", ""),
    ("restart", ""),
    ("partition", r#"shape = "isolate""#),
    ("delay", r#"delay = "100ms""#),
    ("jitter", r#"jitter = "20ms""#),
    ("loss", r#"loss = "10%""#),
    ("duplication", r#"duplication = "10%""#),
    ("reordering", r#"reordering = "10%""#),
    ("corruption", r#"corruption = "10%""#),
    ("bandwidth", r#"bandwidth = "1Mbit""#),
    ("message", r#"action = "error", share = "50%""#),
    ("rate", "factor = 2"),
    ("flip", r#"model = "mem""#),
    ("syscall", r#"calls = "write", errors = "EIO""#),
];

/// The fields of the form that injects a fault by hand.
#[derive(Deserialize)]
pub struct ManualFaultForm {
    kind: String,
    target: String,
    /// How long the fault lasts. If this is empty, it lasts until it is lifted.
    length: String,
    /// Further keys of the fault, written as between the braces of an inline TOML table.
    keys: String,
}

pub fn form() -> Markup {
    let is_common = |name: &str| COMMON_FAULT_KINDS.iter().any(|(common, _)| *common == name);
    let other_kinds: BTreeSet<_> = experiment::fault_kind_names().filter(|name| !is_common(name)).collect();
    html! {
        form #fault .fields {
            label { "Kind" select name="kind" {
                optgroup label="Usual" { @for (name, keys) in COMMON_FAULT_KINDS { option data-keys=(keys) { (name) } } }
                optgroup label="Others" { @for name in other_kinds { option { (name) } } }
            } }
            label { "Target" select #targets name="target" {} }
            label { "For" input.short name="length" placeholder="until lifted"; }
            label.wide { "More keys" input name="keys" spellcheck="false" placeholder=r#"such as delay = "100ms""#; }
            button.primary { "Trigger" }
        }
    }
}

/// Renders the choices of the form's target field: each node, each group of nodes, and no target.
pub fn target_options(status: &ExperimentProgress) -> Markup {
    let nodes = status.nodes.iter().map(|entry| &entry.node);
    // A node's name is the name of its group, a hyphen and a number.
    let groups: BTreeSet<_> = nodes.clone().filter_map(|node| Some(node.rsplit_once('-')?.0)).collect();
    html! {
        @for node in nodes { option { (node) } }
        @for group in groups { option value=(group) { "all of " (group) } }
        option value="" { "no target" }
    }
}

/// Renders the run's faults, with a button to lift each manual one that is not over.
pub fn table(faults: &[ControlApiFaultStatus]) -> Markup {
    let table = html! {
        table {
            thead { tr { th { "fault" } th { "nodes" } th { "from" } th { "state" } td {} } }
            tbody { @for fault in faults {
                @let nodes: BTreeSet<_> = fault.hits.iter().map(|hit| &*hit.node).collect();
                tr {
                    th { (fault.kind) " " small { (fault.name.as_deref().unwrap_or_default()) } }
                    td { @if nodes.len() > MAX_NAMED_NODES { (nodes.len()) " nodes" } @else { (Vec::from_iter(nodes).join(", ")) } }
                    td { (if fault.from_outside { "by hand" } else { "the file" }) }
                    td { (fault.state) @for failure in &fault.failures { ": " (failure) } }
                    td.figure { @if fault.from_outside && fault.state != LiveFaultProgress::Over {
                        button id={"lift-" (fault.number)} data-lift=(fault.number) aria-label={"Lift the " (fault.kind) " fault"} { "Lift" }
                    } }
                }
            } }
        }
    };
    html! { @if !faults.is_empty() { (scrollable("Faults", table)) } }
}

/// Fetches all of a run's faults, the latest ones with the nodes that they hit.
pub async fn fetch_faults(client: &ControlApiClient) -> Result<Vec<ControlApiFaultStatus>> {
    let mut faults = client.faults().await?;
    for fault in faults.iter_mut().rev().take(MAX_DETAILED_FAULTS) {
        *fault = client.fault(fault.number).await?;
    }
    Ok(faults)
}

/// Injects the fault that the form describes. A key in the field `keys` overrides the form's own field for it.
pub async fn trigger(app: &WebAppState, form: ManualFaultForm) -> Result<Value> {
    let document = format!("keys = {{{}}}", form.keys)
        .parse::<toml::Table>()
        .map_err(|error| anyhow!("write more keys as in loss = \"10%\", peers = \"db\" ({})", error.message()))?;
    let mut fault = serde_json::to_value(&document["keys"])?;
    for (key, value) in [("kind", form.kind), ("target", form.target), ("for", form.length)] {
        if fault.get(key).is_none() && !value.trim().is_empty() {
            fault[key] = value.trim().into();
        }
    }
    app.require_active_run()?.control_client()?.add_fault(&fault).await
}

pub async fn lift(app: &WebAppState, number: u32) -> Result<Value> {
    app.require_active_run()?.control_client()?.remove_fault(number).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_form_offers_each_kind_of_fault_once() {
        let form = form().into_string();
        for kind in ["kill", "misconfigure"] {
            assert_eq!(form.matches(&format!(">{kind}</option>")).count(), 1, "{kind} in {form}");
        }
    }
}
