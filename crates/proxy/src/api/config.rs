//! The config file: Toxiproxy's array of proxies, in which each may also have its toxics and rules.

use super::bodies::{self, ProxyDefinition};
use super::routes::add_toxic;
use crate::engine::{ProxyEngineHandle, ProxyRegistry, ProxySpec};
use anyhow::{Context, Result, ensure};
use std::path::Path;

const MAX_CONFIG_MIB: u64 = 16;
/// Keys that `GET /proxies` adds to a proxy's settings, here or in Toxiproxy. A config file may repeat them without a
/// warning.
const READ_ONLY_KEYS: [&str; 2] = ["traffic", "logger"];

/// Creates the proxies that the config file at `path` describes, with their toxics and rules.
pub async fn load(path: &Path, engine: &ProxyEngineHandle) -> Result<()> {
    let text = input::read_text(path, MAX_CONFIG_MIB)?;
    let entries: Vec<ProxyDefinition> =
        bodies::parse(text.as_bytes()).context("it has to be a JSON array of proxies")?;
    for (index, entry) in entries.into_iter().enumerate() {
        entry.validate(&format!(" at proxy {}", index + 1))?;
        let name = entry.name.clone();
        create_proxy(entry, engine).await.with_context(|| format!("proxy {name}"))?;
    }
    Ok(())
}

async fn create_proxy(entry: ProxyDefinition, engine: &ProxyEngineHandle) -> Result<()> {
    let spec = entry.to_spec()?;
    let has_port = spec.upstream.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port, "the upstream {} has no port; write it as in localhost:6379", spec.upstream);
    for key in entry.unknown.keys().filter(|key| !READ_ONLY_KEYS.contains(&key.as_str())) {
        bodies::warn(&format!("the proxy {:?} ignores {key:?}", entry.name));
    }
    engine.call(move |proxies| Ok(create_with_faults(proxies, spec, &entry))).await?
}

/// Creates a proxy with its toxics and rules, on the engine's thread.
fn create_with_faults(proxies: &mut ProxyRegistry, spec: ProxySpec, entry: &ProxyDefinition) -> Result<()> {
    proxies.create(spec, entry.enabled.unwrap_or(true))?;
    for toxic in &entry.toxics {
        add_toxic::<anyhow::Error>(proxies, &entry.name, toxic.to_string().as_bytes())?;
    }
    for rule in &entry.rules {
        proxies.add_rule(&entry.name, bodies::parse_rule(rule.to_string().as_bytes())?)?;
    }
    Ok(())
}
