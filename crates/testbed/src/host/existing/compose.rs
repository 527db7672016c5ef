//! A Compose project. Its files are read by Compose's own tool, which gives them back with all their parts put in.

use super::journal::Journal;
use super::manager::{self, Sight};
use super::tools::{self, ask, command};
use super::undo::Undo;
use crate::file::types::Experiment;
use crate::layout::WORKLOAD;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

const NAME: &str = "COMPOSE_PROJECT_NAME";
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
    pub group: String,
    pub count: usize,
    pub details: Value,
}

/// The containers of a project.
pub struct Containers {
    /// By service, in the order of their numbers.
    all: BTreeMap<String, Vec<Sight>>,
    /// This run has brought them up, and will take them down.
    pub are_transient: bool,
}

fn label<'a>(sight: &'a Sight, name: &str) -> &'a str {
    sight.details["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or_default()
}

fn is_one_off(sight: &Sight) -> bool {
    label(sight, "oneoff") == "True"
}

fn ids(all: &[Sight]) -> Vec<String> {
    all.iter().map(|sight| sight.name.clone()).collect()
}

fn inspect(listing: &str) -> Result<Vec<Sight>> {
    if listing.trim().is_empty() { Ok(Vec::new()) } else { manager::inspect(listing.split_whitespace()) }
}

/// With only the letters that a group's name can have, and not to be taken for a host's.
fn group_for(service: &str, all: &[String]) -> String {
    let is_numbered = |(stem, number): (&str, &str)| number.parse::<u32>().is_ok() && all.iter().any(|it| it == stem);
    let is_taken = [WORKLOAD, "localhost"].contains(&service) || service.rsplit_once('-').is_some_and(is_numbered);
    let is_fit = !is_taken && service.starts_with(|first: char| first.is_ascii_alphabetic());
    format!("{}{}", if is_fit { "" } else { "service-" }, service.replace('.', "-"))
}

impl Project {
    pub fn of(files: &[String], directory: &Path, vars: &BTreeMap<String, String>) -> Option<Self> {
        let own = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let variables = own.filter(|(name, _)| name.starts_with("COMPOSE_")).chain(vars.clone()).collect();
        let files: Vec<_> = files.iter().map(|file| directory.join(file)).collect();
        (!files.is_empty()).then(|| Self { files, directory: directory.into(), variables })
    }

    fn title(&self) -> String {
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
        let Value::Object(all) = model["services"].take() else { bail!("{} has no services", self.title()) };
        let names: Vec<_> = all.keys().cloned().collect();
        let service = |(name, details): (String, Value)| Service {
            group: group_for(&name, &names),
            count: details["deploy"]["replicas"].as_u64().or(details["scale"].as_u64()).unwrap_or(1) as usize,
            name,
            details,
        };
        Ok(all.into_iter().map(service).filter(|it| it.count > 0 && is_on(&it.details)).collect())
    }

    /// With those of `compose run`, in the order of their numbers.
    fn containers(&self) -> Result<Vec<Sight>> {
        let mut all = inspect(&ask(&mut self.command(&["ps", "--all", "--quiet"])?)?)?;
        all.sort_by_key(|sight| label(sight, "container-number").parse::<u32>().ok());
        Ok(all)
    }

    /// Compose knows a project by its name alone, which by default is that of a directory.
    fn require_no_mix_up(&self, found: &Containers) -> Result<()> {
        if self.variables.contains_key(NAME) {
            return Ok(());
        }
        let real = |path: &Path| path.canonicalize().ok();
        let (file, home) = (self.files[0].file_name(), self.files[0].parent().and_then(real));
        let is_from_here = |sight: &Sight| real(label(sight, "project.working_dir").as_ref()) == home;
        if let Some(stranger) = found.all.values().flatten().find(|sight| !is_from_here(sight)) {
            let [name, place] = ["project", "project.working_dir"].map(|key| label(stranger, key));
            bail!("the project {name} was started from {place}; set {NAME} in [vars], to {name} if that one is meant");
        }
        if found.are_running() {
            return Ok(());
        }
        // A second copy would use the same files.
        let running =
            inspect(&ask(&mut command("docker", ["ps", "--quiet", "--filter=label=com.docker.compose.oneoff=False"]))?);
        let has_file =
            |it: &Sight| label(it, "project.config_files").split(',').any(|it| Path::new(it).file_name() == file);
        if let Some(twin) = running.iter().flatten().find(|sight| is_from_here(sight) && has_file(sight)) {
            bail!("it is running as the project {0}; set {NAME} = \"{0}\" in [vars]", label(twin, "project"));
        }
        Ok(())
    }

    /// A project that is running is taken as it is. Any other is brought up, to be put back as it was afterwards.
    pub fn join(self, experiment: &Experiment, journal: &Journal) -> Result<Containers> {
        let (before, journal) = (self.containers()?, journal.of("compose"));
        let mut visit = Visit { project: self.clone(), before: ids(&before), after: None };
        let found = Containers::of(before, false);
        self.require_no_mix_up(&found)?;
        if found.are_running() {
            return Ok(found);
        }
        let mut up = self.command(&["up", "--detach", "--no-recreate"])?;
        for (service, count) in experiment.nodes.values().filter_map(|group| group.service.as_ref().zip(group.count)) {
            // Compose would remove those that are too many.
            found
                .all
                .get(service)
                .filter(|own| own.len() > count)
                .map(|_| found.of_service(service, count))
                .transpose()?;
            up.arg(format!("--scale={service}={count}"));
        }
        journal.write("project", &Undo::TakeDown(visit.clone()))?;
        let is_interrupted = linux::process::catch_interrupts()?;
        tools::run("Compose", || tools::exec(&mut up), || is_interrupted.load(Ordering::Relaxed))?;
        let after = self.containers()?;
        visit.after = Some(ids(&after));
        journal.write("project", &Undo::TakeDown(visit))?;
        Ok(Containers::of(after, true))
    }
}

impl Containers {
    fn of(sights: Vec<Sight>, are_transient: bool) -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for sight in sights.into_iter().filter(|sight| !is_one_off(sight)) {
            all.entry(label(&sight, "service").into()).or_default().push(sight);
        }
        Self { all, are_transient }
    }

    fn are_running(&self) -> bool {
        self.all.values().flatten().any(|sight| sight.pid.is_some() || sight.is_in_transit)
    }

    /// Fails unless it has so many.
    pub fn of_service(&self, service: &str, wanted: usize) -> Result<&[Sight]> {
        let own = self.all.get(service).map_or(&[][..], Vec::as_slice);
        ensure!(!own.is_empty(), "the project is running without {service}; bring all of it up, or take it down");
        let count = own.len();
        ensure!(count == wanted, "{service} has {count} containers and not {wanted}; give its group count = {count}");
        Ok(own)
    }
}

/// A project that a run brings up, with the ids of its containers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Visit {
    project: Project,
    before: Vec<String>,
    /// Once it is up.
    after: Option<Vec<String>>,
}

impl Visit {
    pub fn describe_end(&self) -> String {
        format!("{} {}", if self.before.is_empty() { "take down" } else { "stop" }, self.project.title())
    }

    /// Removes only what the run has made, and no volume that has a name.
    pub fn end(&self) -> Result<()> {
        let compose = |order| ask(&mut self.project.command(&[order])?).map(drop);
        let (one_offs, all): (Vec<_>, Vec<_>) = self.project.containers()?.into_iter().partition(is_one_off);
        let is_known = |id: &String| self.after.as_ref().is_none_or(|after| after.contains(id));
        let all = ids(&all);
        // Somebody has taken it down since, and brought up their own.
        if !all.is_empty() && !all.iter().any(is_known) {
            return Ok(());
        }
        compose("stop")?;
        let made: Vec<_> = all.iter().filter(|id| !self.before.contains(id)).collect();
        if !made.is_empty() {
            ask(command("docker", ["rm", "--force", "--volumes"]).args(made))?;
        }
        if self.before.is_empty() && one_offs.is_empty() { compose("down") } else { Ok(()) }
    }
}
