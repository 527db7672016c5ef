//! A Compose project. Its files are read by Compose's own tool, which gives them back with all their parts put in.

use super::journal::Journal;
use super::manager::{self, Sight};
use super::tools::{self, ask, command};
use super::undo::Undo;
use crate::file::types::Experiment;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

static IS_PLUGIN: LazyLock<bool> = LazyLock::new(|| ask(&mut command("docker", ["compose", "version"])).is_ok());

#[derive(Clone, Serialize, Deserialize)]
pub struct Project {
    files: Vec<PathBuf>,
    directory: PathBuf,
    /// The experiment's, and those that tell Compose which project is meant.
    variables: BTreeMap<String, String>,
}

pub struct Service {
    pub name: String,
    /// That name, with only the letters that a group's can have.
    pub group: String,
    pub count: usize,
    pub details: Value,
}

/// The containers of a project.
pub struct Containers {
    /// By service, in the order of their numbers.
    pub all: BTreeMap<String, Vec<Sight>>,
    /// This run has brought them up, and will take them down.
    pub are_transient: bool,
}

impl Project {
    pub fn of(files: &[String], directory: &Path, vars: &BTreeMap<String, String>) -> Option<Self> {
        let own = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let variables = own.filter(|(name, _)| name.starts_with("COMPOSE_")).chain(vars.clone()).collect();
        let files: Vec<_> = files.iter().map(|file| directory.join(file)).collect();
        (!files.is_empty()).then(|| Self { files, directory: directory.into(), variables })
    }

    pub fn title(&self) -> String {
        self.files.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" and ")
    }

    fn command(&self, words: &[&str]) -> Result<Command> {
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

    /// Those that `up` would start.
    pub fn services(&self) -> Result<Vec<Service>> {
        let mut model: Value = serde_yaml_ng::from_str(&ask(&mut self.command(&["config"])?)?)?;
        let profiles: Vec<_> = self.variables.get("COMPOSE_PROFILES").iter().flat_map(|it| it.split(',')).collect();
        let is_on = |details: &Value| {
            // Only the old tool lists those whose profiles are off.
            let own = details["profiles"].as_array().filter(|_| !*IS_PLUGIN);
            own.is_none_or(|own| own.iter().any(|it| profiles.iter().any(|on| it == on)))
        };
        let service = |(name, details): (String, Value)| Service {
            group: name.replace('.', "-"),
            count: details["deploy"]["replicas"].as_u64().or(details["scale"].as_u64()).unwrap_or(1) as usize,
            name,
            details,
        };
        let Value::Object(all) = model["services"].take() else { bail!("{} has no services", self.title()) };
        Ok(all.into_iter().map(service).filter(|it| it.count > 0 && is_on(&it.details)).collect())
    }

    fn containers(&self) -> Result<BTreeMap<String, Vec<Sight>>> {
        let (ids, mut all) = (ask(&mut self.command(&["ps", "--all", "--quiet"])?)?, BTreeMap::<_, Vec<_>>::new());
        let mut sights = if ids.trim().is_empty() { Vec::new() } else { manager::inspect(ids.split_whitespace())? };
        let label = |sight: &Sight, name: &str| {
            sight.details["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or("").to_owned()
        };
        sights.sort_by_key(|sight| label(sight, "container-number").parse::<u32>().ok());
        for sight in sights.into_iter().filter(|sight| label(sight, "oneoff") != "True") {
            all.entry(label(&sight, "service")).or_default().push(sight);
        }
        Ok(all)
    }

    /// A project that is running is taken as it is. Any other is brought up, to be put back as it was afterwards.
    pub fn join(self, experiment: &Experiment, journal: &Journal) -> Result<Containers> {
        let all = self.containers()?;
        if all.values().flatten().any(|sight| sight.pid.is_some()) {
            return Ok(Containers { all, are_transient: false });
        }
        let counts = experiment.nodes.values().filter_map(|group| group.service.as_ref().zip(group.count));
        let scales =
            counts.filter(|(_, count)| *count > 1).map(|(service, count)| format!("--scale={service}={count}"));
        let mut up = self.command(&["up", "--detach", "--no-recreate"])?;
        journal.of("compose").write("project", &Undo::TakeDown { project: self.clone(), removes: all.is_empty() })?;
        let is_interrupted = linux::process::catch_interrupts()?;
        tools::run(up.args(scales), || is_interrupted.load(Ordering::Relaxed))?;
        Ok(Containers { all: self.containers()?, are_transient: true })
    }

    /// Volumes that have a name are never removed.
    pub fn take_down(&self, removes: bool) -> Result<()> {
        let steps: &[&[&str]] = if removes { &[&["rm", "--stop", "--force", "-v"], &["down"]] } else { &[&["stop"]] };
        steps.iter().try_for_each(|words| ask(&mut self.command(words)?).map(drop))
    }
}
