//! A Docker Compose project. Its files are read by `docker compose config`, which merges them and fills in their
//! variables.

use super::manager::{self, ExternalNodeStatus};
use super::subprocess::{capture_output, command};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spec::layout::WORKLOAD;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Whether Compose is installed as the plugin `docker compose`, and not only as the older `docker-compose`.
static IS_PLUGIN: LazyLock<bool> =
    LazyLock::new(|| capture_output(&mut command("docker", ["compose", "version"])).is_ok());

/// A Docker Compose project: its files, and the environment in which Compose reads them.
#[derive(Clone, Serialize, Deserialize)]
pub struct ComposeProject {
    pub(super) files: Vec<PathBuf>,
    directory: PathBuf,
    /// The experiment's variables, and the `COMPOSE_*` environment variables, which say what project is meant.
    pub(super) variables: BTreeMap<String, String>,
}

/// One service of a Compose project, which becomes a group of nodes.
pub struct ComposeService {
    pub name: String,
    /// The name of the service's node group in the experiment.
    pub group: String,
    /// The number of containers that the service has.
    pub count: usize,
    /// The service's definition, as `docker compose config` prints it.
    pub details: Value,
}

/// Returns a container's label `com.docker.compose.NAME`, or an empty string if it has none.
pub(super) fn label<'a>(container: &'a ExternalNodeStatus, name: &str) -> &'a str {
    container.details["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or_default()
}

/// Whether `docker compose run` made the container.
pub(super) fn is_one_off(container: &ExternalNodeStatus) -> bool {
    label(container, "oneoff") == "True"
}

pub(super) fn ids(all: &[ExternalNodeStatus]) -> Vec<String> {
    all.iter().map(|container| container.name.clone()).collect()
}

/// Inspects the containers whose ids `docker ps --quiet` has listed.
pub(super) fn inspect(listing: &str) -> Result<Vec<ExternalNodeStatus>> {
    if listing.trim().is_empty() { Ok(Vec::new()) } else { manager::inspect_containers(listing.split_whitespace()) }
}

/// Turns a service's name into a valid group name that cannot be mistaken for the name of a host.
fn group_name_for(service: &str, all: &[String]) -> String {
    let is_numbered =
        |(stem, number): (&str, &str)| number.parse::<u32>().is_ok() && all.iter().any(|name| name == stem);
    let is_taken = [WORKLOAD, "localhost"].contains(&service) || service.rsplit_once('-').is_some_and(is_numbered);
    let is_fit = !is_taken && service.starts_with(|first: char| first.is_ascii_alphabetic());
    format!("{}{}", if is_fit { "" } else { "service-" }, service.replace('.', "-"))
}

impl ComposeProject {
    /// Describes the project in `files`, which are relative to `directory`. Returns `None` if there are no files.
    pub fn new(files: &[String], directory: &Path, vars: &BTreeMap<String, String>) -> Option<Self> {
        let environment =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let variables = environment.filter(|(name, _)| name.starts_with("COMPOSE_")).chain(vars.clone()).collect();
        let files: Vec<_> = files.iter().map(|file| directory.join(file)).collect();
        (!files.is_empty()).then(|| Self { files, directory: directory.into(), variables })
    }

    fn display_name(&self) -> String {
        self.files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and ")
    }

    pub(super) fn command(&self, words: &[&str]) -> Result<Command> {
        let mut command = match which::which("docker-compose") {
            _ if *IS_PLUGIN => command("docker", ["compose"]),
            Ok(program) => Command::new(program),
            Err(_) => bail!("there is neither `docker compose` nor docker-compose; install one"),
        };
        for file in &self.files {
            ensure!(file.is_file(), "there is no file {}", file.display());
            command.arg("--file").arg(file);
        }
        command.args(words).current_dir(&self.directory).envs(&self.variables);
        Ok(command)
    }

    /// Lists the services that `docker compose up` would start.
    pub fn services(&self) -> Result<Vec<ComposeService>> {
        let mut model: Value = serde_yaml_ng::from_str(&capture_output(&mut self.command(&["config"])?)?)?;
        let profiles: Vec<_> = self.variables.get("COMPOSE_PROFILES").iter().flat_map(|list| list.split(',')).collect();
        let is_enabled = |details: &Value| {
            // Only `docker-compose` lists the services whose profiles are inactive.
            let required = details["profiles"].as_array().filter(|_| !*IS_PLUGIN);
            required
                .is_none_or(|required| required.iter().any(|profile| profiles.iter().any(|active| profile == active)))
        };
        let Value::Object(all) = model["services"].take() else { bail!("{} has no services", self.display_name()) };
        let names: Vec<_> = all.keys().cloned().collect();
        let service = |(name, details): (String, Value)| ComposeService {
            group: group_name_for(&name, &names),
            count: details["deploy"]["replicas"].as_u64().or(details["scale"].as_u64()).unwrap_or(1) as usize,
            name,
            details,
        };
        Ok(all.into_iter().map(service).filter(|service| service.count > 0 && is_enabled(&service.details)).collect())
    }

    /// Lists all of the project's containers, including stopped and one-off ones, in the order of their numbers.
    pub(super) fn containers(&self) -> Result<Vec<ExternalNodeStatus>> {
        let mut all = inspect(&capture_output(&mut self.command(&["ps", "--all", "--quiet"])?)?)?;
        all.sort_by_key(|container| label(container, "container-number").parse::<u32>().ok());
        Ok(all)
    }
}

/// The undo action for a Compose project that a run has brought up.
#[derive(Clone, Serialize, Deserialize)]
pub struct ComposeTeardown {
    pub project: ComposeProject,
    /// The ids of the project's containers before the run, which are stopped but not removed.
    pub before: Vec<String>,
    /// The ids of the project's containers once it was up, or `None` if it never got that far.
    pub after: Option<Vec<String>>,
}

impl ComposeTeardown {
    pub fn describe(&self) -> String {
        format!("{} {}", if self.before.is_empty() { "take down" } else { "stop" }, self.project.display_name())
    }

    /// Stops the project. It removes only the containers that the run made, and no named volume.
    pub fn run(&self) -> Result<()> {
        let compose = |subcommand| capture_output(&mut self.project.command(&[subcommand])?).map(drop);
        let (one_offs, all): (Vec<_>, Vec<_>) = self.project.containers()?.into_iter().partition(is_one_off);
        let is_known = |id: &String| self.after.as_ref().is_none_or(|after| after.contains(id));
        let all = ids(&all);
        // Somebody else has taken the project down since, and brought up a new instance.
        if !all.is_empty() && !all.iter().any(is_known) {
            return Ok(());
        }
        compose("stop")?;
        let made: Vec<_> = all.iter().filter(|id| !self.before.contains(id)).collect();
        if !made.is_empty() {
            capture_output(command("docker", ["rm", "--force", "--volumes"]).args(made))?;
        }
        if self.before.is_empty() && one_offs.is_empty() { compose("down") } else { Ok(()) }
    }
}
