//! Writes a first experiment for a Compose project: a workload if a service has a port, and one fault of each common
//! kind.

use super::compose::{ComposeProject, ComposeService};
use anyhow::{Context, Result};
use serde_json::Value;
use std::fmt::Write;
use std::path::Path;

/// A popular server that can be recognised by its image or its port.
struct WellKnownServerImage {
    images: &'static [&'static str],
    port: u16,
    /// The kind of workload that speaks the server's protocol, if faultload has one.
    workload: Option<&'static str>,
}

const KNOWN_SERVERS: [WellKnownServerImage; 9] = [
    WellKnownServerImage { images: &["nginx", "httpd", "caddy", "traefik"], port: 80, workload: Some("http") },
    WellKnownServerImage { images: &["redis", "valkey"], port: 6379, workload: Some("redis") },
    WellKnownServerImage { images: &["etcd"], port: 2379, workload: Some("etcd") },
    WellKnownServerImage { images: &["postgres"], port: 5432, workload: Some("postgres") },
    WellKnownServerImage { images: &["mysql", "mariadb"], port: 3306, workload: None },
    WellKnownServerImage { images: &["mongo"], port: 27017, workload: None },
    WellKnownServerImage { images: &["rabbitmq"], port: 5672, workload: None },
    WellKnownServerImage { images: &["kafka"], port: 9092, workload: None },
    WellKnownServerImage { images: &["memcached"], port: 11211, workload: None },
];
/// The number of seconds from one generated fault to the next.
const FAULT_INTERVAL_SECONDS: usize = 10;

/// Returns the container's port from an entry of a service's `ports` or `expose`, if that entry is for TCP.
fn container_port(entry: &Value) -> Option<u16> {
    let entry = entry.get("target").map_or(Some(entry), |port| (entry["protocol"] != "udp").then_some(port))?;
    let text = entry.as_str().map_or(entry.to_string(), String::from);
    text.trim_end_matches("/tcp").rsplit(':').next()?.split('-').next()?.parse().ok()
}

impl ComposeService {
    fn ports(&self, key: &str) -> Vec<u16> {
        self.details[key].as_array().into_iter().flatten().filter_map(container_port).collect()
    }

    /// Guesses the port that clients use: the first listed one other than HTTPS, or else the image's usual one.
    fn port(&self) -> Option<u16> {
        let image = self.details["image"].as_str().and_then(|image| image.rsplit('/').next()?.split([':', '@']).next());
        let by_image = KNOWN_SERVERS.iter().find(|known| image.is_some_and(|image| known.images.contains(&image)));
        let given = [self.ports("ports"), self.ports("expose")].concat();
        given.iter().copied().find(|&port| port != 443).or(by_image.map(|known| known.port))
    }

    /// Guesses the kind of workload for the service. Any port that is not well known is taken for HTTP.
    fn workload(&self) -> Option<&'static str> {
        let port = self.port()?;
        KNOWN_SERVERS.iter().find(|known| known.port == port).map_or(Some("http"), |known| known.workload)
    }

    fn has_own_network(&self) -> bool {
        self.details["network_mode"].as_str().is_none_or(|mode| mode == "bridge")
    }

    fn has_health_check(&self) -> bool {
        let check = &self.details["healthcheck"];
        !check.is_null() && check["disable"] != true && check["test"][0] != "NONE"
    }

    /// Whether the service could be a job that exits, since nothing shows that it is a server.
    fn may_have_exited(&self) -> bool {
        let is_kept_up = matches!(self.details["restart"].as_str(), Some("always" | "unless-stopped"));
        !is_kept_up && self.port().is_none() && !self.has_health_check()
    }

    /// Whether another service waits for this one to finish.
    fn is_init_job(&self, all: &[Self]) -> bool {
        all.iter()
            .any(|service| service.details["depends_on"][&self.name]["condition"] == "service_completed_successfully")
    }
}

/// Returns the text of an experiment file that is to be saved beside the Compose file.
pub fn scaffold_experiment(compose: &Path) -> Result<String> {
    let whole = std::path::absolute(compose)?;
    let name = whole.file_name().and_then(|name| name.to_str()).context("it is no file with a UTF-8 name")?;
    let directory = whole.parent().unwrap_or(&whole);
    // Compose adds an override file by itself, but only when it is given no file.
    let stem =
        whole.file_stem().and_then(|stem| stem.to_str()).filter(|stem| ["compose", "docker-compose"].contains(stem));
    let overrides = stem.iter().flat_map(|stem| ["yml", "yaml"].map(|ending| format!("{stem}.override.{ending}")));
    let files: Vec<_> =
        [name.into()].into_iter().chain(overrides.filter(|file| directory.join(file).is_file())).collect();
    let services =
        ComposeProject::new(&files, directory, &Default::default()).context("there is no file")?.services()?;
    Ok(render_experiment(if files.len() == 1 { name.into() } else { files.into() }, &services)?)
}

fn render_experiment(files: Value, all: &[ComposeService]) -> Result<String, std::fmt::Error> {
    let lasting: Vec<_> = all.iter().filter(|service| !service.is_init_job(all)).collect();
    // The service that users come to speaks HTTP, has a published port, and depends on the others.
    let rank = |service: &&&ComposeService| {
        (
            service.workload() == Some("http"),
            !service.ports("ports").is_empty(),
            !service.details["depends_on"].is_null(),
        )
    };
    let entry = lasting.iter().rev().filter(|service| service.workload().is_some()).max_by_key(rank);
    let mut faults = Vec::new();
    let others = lasting.iter().filter(|service| entry.is_none_or(|entry| entry.name != service.name));
    if let Some(target) = others.min_by_key(|service| service.may_have_exited()).or(entry) {
        let has_peers = target.has_own_network() && lasting.len() > 1;
        faults.extend(has_peers.then_some((target, "delay", "delay = \"100ms\"\n")));
        faults.extend(has_peers.then_some((target, "partition", "")));
        faults.push((target, "pause", ""));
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
            let extra_lines = if kind == "http" { "path = \"/\"" } else { "# It writes keys or a table of its own." };
            writeln!(
                text,
                "\n[workload]\nkind = \"{kind}\"\ntarget = \"{}\"\nport = {port}\nrate = 50\n{extra_lines}",
                entry.group
            )?
        }
        None => writeln!(
            text,
            "\n# No service has a port that a workload is known for. Add [workload] to measure availability."
        )?,
    }
    for (slot, (service, kind, extra_lines)) in faults.into_iter().enumerate() {
        let (group, at) = (&service.group, FAULT_INTERVAL_SECONDS * slot + FAULT_INTERVAL_SECONDS / 2);
        writeln!(
            text,
            "\n[[faults]]\nkind = \"{kind}\"\ntarget = \"{group}-1\"\n{extra_lines}at = \"{at}s\"\nfor = \"3s\""
        )?;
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
