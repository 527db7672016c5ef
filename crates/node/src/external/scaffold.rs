//! A first experiment for a Compose project: a workload if a service has a port, and one fault of each common sort.

use super::compose::{ComposeProject, ComposeService};
use anyhow::{Context, Result};
use serde_json::Value;
use std::fmt::Write;
use std::path::Path;

/// Servers that are known by their image or their port, with the workload for each that has one.
const KNOWN_SERVERS: [(&[&str], u16, Option<&str>); 9] = [
    (&["nginx", "httpd", "caddy", "traefik"], 80, Some("http")),
    (&["redis", "valkey"], 6379, Some("redis")),
    (&["etcd"], 2379, Some("etcd")),
    (&["postgres"], 5432, Some("postgres")),
    (&["mysql", "mariadb"], 3306, None),
    (&["mongo"], 27017, None),
    (&["rabbitmq"], 5672, None),
    (&["kafka"], 9092, None),
    (&["memcached"], 11211, None),
];
/// Seconds from one fault to the next.
const FAULT_INTERVAL_SECONDS: usize = 10;

/// The container's side of an entry of `ports` or `expose`, if that is for TCP.
fn container_port(entry: &Value) -> Option<u16> {
    let entry = entry.get("target").map_or(Some(entry), |port| (entry["protocol"] != "udp").then_some(port))?;
    let text = entry.as_str().map_or(entry.to_string(), String::from);
    text.trim_end_matches("/tcp").rsplit(':').next()?.split('-').next()?.parse().ok()
}

impl ComposeService {
    fn ports(&self, key: &str) -> Vec<u16> {
        self.details[key].as_array().into_iter().flatten().filter_map(container_port).collect()
    }

    fn port(&self) -> Option<u16> {
        let image = self.details["image"].as_str().and_then(|it| it.rsplit('/').next()?.split([':', '@']).next());
        let by_image = KNOWN_SERVERS.iter().find(|(names, ..)| image.is_some_and(|image| names.contains(&image)));
        let given = [self.ports("ports"), self.ports("expose")].concat();
        given.iter().copied().find(|&port| port != 443).or(by_image.map(|known| known.1))
    }

    /// Any port that is not known is taken for HTTP.
    fn workload(&self) -> Option<&'static str> {
        let port = self.port()?;
        KNOWN_SERVERS.iter().find(|known| known.1 == port).map_or(Some("http"), |known| known.2)
    }

    fn has_own_network(&self) -> bool {
        self.details["network_mode"].as_str().is_none_or(|mode| mode == "bridge")
    }

    fn has_health_check(&self) -> bool {
        let check = &self.details["healthcheck"];
        !check.is_null() && check["disable"] != true && check["test"][0] != "NONE"
    }

    /// Nothing shows that it is a server, and not a job that will have ended.
    fn may_have_exited(&self) -> bool {
        let is_kept_up = matches!(self.details["restart"].as_str(), Some("always" | "unless-stopped"));
        !is_kept_up && self.port().is_none() && !self.has_health_check()
    }

    /// Another waits for it to end.
    fn is_init_job(&self, all: &[Self]) -> bool {
        all.iter().any(|it| it.details["depends_on"][&self.name]["condition"] == "service_completed_successfully")
    }
}

/// For a file beside the Compose file.
pub fn scaffold_experiment(compose: &Path) -> Result<String> {
    let whole = std::path::absolute(compose)?;
    let name = whole.file_name().and_then(|name| name.to_str()).context("it is no file with a UTF-8 name")?;
    let directory = whole.parent().unwrap_or(&whole);
    // Compose adds this by itself, but only when it is given no file.
    let stem = whole.file_stem().and_then(|it| it.to_str()).filter(|it| ["compose", "docker-compose"].contains(it));
    let overrides = stem.iter().flat_map(|stem| ["yml", "yaml"].map(|ending| format!("{stem}.override.{ending}")));
    let files: Vec<_> = [name.into()].into_iter().chain(overrides.filter(|it| directory.join(it).is_file())).collect();
    let services =
        ComposeProject::new(&files, directory, &Default::default()).context("there is no file")?.services()?;
    Ok(render_experiment(if files.len() == 1 { name.into() } else { files.into() }, &services)?)
}

fn render_experiment(files: Value, all: &[ComposeService]) -> Result<String, std::fmt::Error> {
    let lasting: Vec<_> = all.iter().filter(|service| !service.is_init_job(all)).collect();
    // What users come to has a published port, speaks HTTP, and depends on the rest.
    let rank = |it: &&&ComposeService| {
        (it.workload() == Some("http"), !it.ports("ports").is_empty(), !it.details["depends_on"].is_null())
    };
    let entry = lasting.iter().rev().filter(|service| service.workload().is_some()).max_by_key(rank);
    let mut faults = Vec::new();
    let others = lasting.iter().filter(|it| entry.is_none_or(|entry| entry.name != it.name));
    if let Some(victim) = others.min_by_key(|it| it.may_have_exited()).or(entry) {
        let has_peers = victim.has_own_network() && lasting.len() > 1;
        faults.extend(has_peers.then_some((victim, "delay", "delay = \"100ms\"\n")));
        faults.extend(has_peers.then_some((victim, "partition", "")));
        faults.push((victim, "pause", ""));
    }
    faults.extend(lasting.iter().map(|service| (service, "kill", "")));

    let mut text = "# Run it with: sudo faultload run experiment.toml\n".to_owned();
    writeln!(
        text,
        "# A project that is running is used as it is, and put back as it was. Any other is brought up and down."
    )?;
    writeln!(
        text,
        "compose = {files}\nduration = \"{}s\"",
        FAULT_INTERVAL_SECONDS * faults.len() + FAULT_INTERVAL_SECONDS / 2
    )?;
    if entry.is_some() {
        writeln!(
            text,
            "expect = [\"(SELECT count(*) FROM faults WHERE recovery_s ISNULL) = 0\"]   # it recovers from each fault"
        )?;
    }
    for service in lasting.iter().filter(|service| !service.has_health_check()) {
        if let Some(port) = service.port() {
            writeln!(text, "\n[nodes.{}]\nready = {{ port = {port}, timeout = \"2m\" }}", service.group)?;
        }
    }
    match entry.and_then(|entry| Some((entry, entry.workload()?, entry.port()?))) {
        Some((entry, kind, port)) => {
            let own = if kind == "http" { "path = \"/\"" } else { "# It writes keys or a table of its own." };
            writeln!(
                text,
                "\n[workload]\nkind = \"{kind}\"\ntarget = \"{}\"\nport = {port}\nrate = 50\n{own}",
                entry.group
            )?
        }
        None => writeln!(
            text,
            "\n# No service has a port that a workload is known for. Add [workload] to measure availability."
        )?,
    }
    for (slot, (service, kind, own)) in faults.into_iter().enumerate() {
        let (group, at) = (&service.group, FAULT_INTERVAL_SECONDS * slot + FAULT_INTERVAL_SECONDS / 2);
        writeln!(text, "\n[[faults]]\nkind = \"{kind}\"\ntarget = \"{group}-1\"\n{own}at = \"{at}s\"\nfor = \"3s\"")?;
        if service.may_have_exited() {
            writeln!(text, "optional = true   # it may be a job that has ended by then")?;
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_port_is_the_containers_in_every_way_to_write_it() {
        let entries = json!([80, "81", "8080:82/tcp", "127.0.0.1:1:83", "84-86", {"published": 1, "target": 85},
            "53:53/udp", {"target": 53, "protocol": "udp"}]);
        assert_eq!(
            Vec::from_iter(entries.as_array().unwrap().iter().filter_map(container_port)),
            [80, 81, 82, 83, 84, 85]
        );
    }
}
