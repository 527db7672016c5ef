//! The config file: Toxiproxy's array of proxies, in which each may also have its toxics and rules.

use super::ProxyApi;
use super::bodies::{self, ProxyDefinition};
use super::routes::create_with_faults;
use super::warnings::RequestWarnings;
use anyhow::{Context, Result, ensure};
use std::path::Path;

const MAX_CONFIG_MIB: u64 = 16;

/// Creates the proxies that the config file at `path` describes, with their toxics and rules.
pub async fn load(path: &Path, api: &ProxyApi) -> Result<()> {
    let text = input::read_text(path, MAX_CONFIG_MIB)?;
    let entries: Vec<ProxyDefinition> =
        bodies::parse_json(text.as_bytes()).context("it has to be a JSON array of proxies")?;
    for (index, entry) in entries.iter().enumerate() {
        entry.validate(&format!(" at proxy {}", index + 1))?;
        create_proxy(entry, api, path.parent().unwrap_or(path))
            .await
            .with_context(|| format!("proxy {}", entry.name))?;
    }
    Ok(())
}

async fn create_proxy(entry: &ProxyDefinition, api: &ProxyApi, directory: &Path) -> Result<()> {
    let proxy = entry.to_new_proxy(&api.authority, directory, &mut RequestWarnings::new(api.is_strict))?;
    let upstream = &proxy.spec.upstream;
    let has_port = upstream.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port, "the upstream {upstream} has no port; write it as in localhost:6379");
    Ok(api.engine.call(move |proxies| create_with_faults(proxies, proxy)).await?)
}
