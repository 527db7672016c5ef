//! Writes a first experiment for a Compose project: a workload if a service has a port, and one fault of each common
//! kind.

use super::compose::{ComposeProject, ComposeService};
use super::entrance::ComposeEntrance;
use anyhow::{Context, Result};
use serde_json::Value;
use std::fmt::Write;
use std::path::Path;

/// The number of seconds from one generated fault to the next.
const FAULT_INTERVAL_SECONDS: usize = 10;

impl ComposeService {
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
    let entrance = ComposeEntrance::find(&lasting);
    let entry = entrance.as_ref().map(|entrance| entrance.service);
    let behind_entry = entry.map(|entry| entry.dependencies(&lasting)).unwrap_or_default();
    let others = lasting.iter().copied().filter(|service| entry.is_none_or(|entry| entry.name != service.name));
    let mut faults = Vec::new();
    let used_first = behind_entry.first().copied().or(others.min_by_key(|service| service.may_have_exited()));
    if let Some(target) = used_first.or(entry) {
        let has_peers = target.has_own_network() && lasting.len() > 1;
        faults.extend(has_peers.then_some((target, "delay", "delay = \"100ms\"\n")));
        faults.extend(has_peers.then_some((target, "partition", "")));
        faults.push((target, "pause", ""));
    }
    faults.extend(lasting.iter().map(|&service| (service, "kill", "")));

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
        writeln!(text, "expect = [\"recovery_status != 'never'\"]   # it recovers from each fault")?;
    }
    // Killing the entrance affects the workload in any case, and shows nothing about the services behind it.
    let tested = if behind_entry.is_empty() { &lasting } else { &behind_entry };
    writeln!(text, "# The run is inconclusive unless the workload feels a fault on one of these.")?;
    writeln!(text, "must_affect_workload = {}", Value::from_iter(tested.iter().map(|service| &*service.group)))?;
    for service in lasting.iter().filter(|service| !service.has_health_check()) {
        if let Some(port) = service.port() {
            writeln!(text, "\n[nodes.{}]\nready = {{ port = {port}, timeout = \"2m\" }}", service.group)?;
        }
    }
    match entrance {
        Some(ComposeEntrance { service: entry, port, workload: kind }) => {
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
    use crate::external::entrance::tests::services;
    use serde_json::json;

    #[test]
    fn the_faults_go_to_what_the_entrance_uses_and_must_affect_the_workload() {
        let project = services(json!({
            "aside": { "image": "redis" },
            "db": { "image": "mariadb" },
            "backend": { "ports": [8000], "depends_on": ["db"] },
            "proxy": { "ports": [80], "depends_on": ["backend"] },
        }));
        let text = render_experiment("compose.yml".into(), &project).unwrap();
        for piece in [
            "must_affect_workload = [\"backend\",\"db\"]",
            "target = \"proxy\"\nport = 80",
            "\"partition\"\ntarget = \"backend-1\"",
        ] {
            assert!(text.contains(piece), "{piece} is not in {text}");
        }
    }
}
