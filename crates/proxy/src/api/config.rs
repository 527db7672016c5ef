//! The config file: Toxiproxy's array of proxies, in which each may also have its toxics and rules.

use super::bodies::{self, ProxyBody};
use super::routes::add_toxic;
use crate::engine::Engine;
use anyhow::{Context, Result, anyhow, ensure};
use std::path::Path;

const MOST_MIB: u64 = 16;
/// What `GET /proxies` shows besides a proxy's settings, here and in Toxiproxy.
const OUTPUTS: [&str; 2] = ["traffic", "logger"];

pub async fn load(path: &Path, engine: &Engine) -> Result<()> {
    let text = input::read_text(path, MOST_MIB)?;
    let entries: Vec<ProxyBody> =
        bodies::parse(text.as_bytes()).map_err(plain).context("it has to be a JSON array of proxies")?;
    for (index, entry) in entries.into_iter().enumerate() {
        entry.check(&format!(" at proxy {}", index + 1))?;
        let name = entry.name.clone();
        create(entry, engine).await.with_context(|| format!("proxy {name}"))?;
    }
    Ok(())
}

fn plain(refusal: crate::Refusal) -> anyhow::Error {
    anyhow!("{}", refusal.text.trim_start_matches("bad request body: "))
}

async fn create(entry: ProxyBody, engine: &Engine) -> Result<()> {
    let spec = entry.spec()?;
    let has_port = spec.upstream.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port, "the upstream {} has no port; write it as in localhost:6379", spec.upstream);
    for key in entry.unknown.keys().filter(|key| !OUTPUTS.contains(&key.as_str())) {
        bodies::warn(&format!("the proxy {:?} ignores {key:?}", entry.name));
    }
    let create = engine.call(move |proxies| {
        proxies.create(spec, entry.enabled.unwrap_or(true))?;
        for toxic in &entry.toxics {
            add_toxic(proxies, &entry.name, toxic.to_string().as_bytes())?;
        }
        entry
            .rules
            .iter()
            .try_for_each(|rule| proxies.add_rule(&entry.name, bodies::rule(rule.to_string().as_bytes())?))
    });
    create.await.map_err(plain)
}
