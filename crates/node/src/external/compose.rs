//! A Compose project. Its files are read by Compose's own tool, which gives them back with all their parts put in.

use super::journal::UndoJournal;
use super::manager::ExternalNodeStatus;
use super::subprocess::{capture_output, command};
use super::undo::UndoAction;
use super::{manager, subprocess};
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spec::NodeGroup;
use spec::layout::WORKLOAD;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

const PROJECT_NAME_VARIABLE: &str = "COMPOSE_PROJECT_NAME";
static IS_PLUGIN: LazyLock<bool> =
    LazyLock::new(|| capture_output(&mut command("docker", ["compose", "version"])).is_ok());

#[derive(Clone, Serialize, Deserialize)]
pub struct ComposeProject {
    files: Vec<PathBuf>,
    directory: PathBuf,
    /// The experiment's, and those that tell Compose which project is meant.
    variables: BTreeMap<String, String>,
}

pub struct ComposeService {
    pub name: String,
    pub group: String,
    pub count: usize,
    pub details: Value,
}

/// The containers of a project.
pub struct ComposeContainers {
    /// By service, in the order of their numbers.
    by_service: BTreeMap<String, Vec<ExternalNodeStatus>>,
    /// This run has brought them up, and will take them down.
    pub are_transient: bool,
}

fn label<'a>(info: &'a ExternalNodeStatus, name: &str) -> &'a str {
    info.details["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or_default()
}

fn is_one_off(info: &ExternalNodeStatus) -> bool {
    label(info, "oneoff") == "True"
}

fn ids(all: &[ExternalNodeStatus]) -> Vec<String> {
    all.iter().map(|info| info.name.clone()).collect()
}

fn inspect(listing: &str) -> Result<Vec<ExternalNodeStatus>> {
    if listing.trim().is_empty() { Ok(Vec::new()) } else { manager::inspect_containers(listing.split_whitespace()) }
}

/// With only the letters that a group's name can have, and not to be taken for a host's.
fn group_name_for(service: &str, all: &[String]) -> String {
    let is_numbered = |(stem, number): (&str, &str)| number.parse::<u32>().is_ok() && all.iter().any(|it| it == stem);
    let is_taken = [WORKLOAD, "localhost"].contains(&service) || service.rsplit_once('-').is_some_and(is_numbered);
    let is_fit = !is_taken && service.starts_with(|first: char| first.is_ascii_alphabetic());
    format!("{}{}", if is_fit { "" } else { "service-" }, service.replace('.', "-"))
}

impl ComposeProject {
    pub fn new(files: &[String], directory: &Path, vars: &BTreeMap<String, String>) -> Option<Self> {
        let own = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let variables = own.filter(|(name, _)| name.starts_with("COMPOSE_")).chain(vars.clone()).collect();
        let files: Vec<_> = files.iter().map(|file| directory.join(file)).collect();
        (!files.is_empty()).then(|| Self { files, directory: directory.into(), variables })
    }

    fn display_name(&self) -> String {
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
    pub fn services(&self) -> Result<Vec<ComposeService>> {
        let mut model: Value = serde_yaml_ng::from_str(&capture_output(&mut self.command(&["config"])?)?)?;
        let profiles: Vec<_> = self.variables.get("COMPOSE_PROFILES").iter().flat_map(|it| it.split(',')).collect();
        let is_on = |details: &Value| {
            // Only the old tool lists those whose profiles are off.
            let own = details["profiles"].as_array().filter(|_| !*IS_PLUGIN);
            own.is_none_or(|own| own.iter().any(|it| profiles.iter().any(|on| it == on)))
        };
        let Value::Object(all) = model["services"].take() else { bail!("{} has no services", self.display_name()) };
        let names: Vec<_> = all.keys().cloned().collect();
        let service = |(name, details): (String, Value)| ComposeService {
            group: group_name_for(&name, &names),
            count: details["deploy"]["replicas"].as_u64().or(details["scale"].as_u64()).unwrap_or(1) as usize,
            name,
            details,
        };
        Ok(all.into_iter().map(service).filter(|it| it.count > 0 && is_on(&it.details)).collect())
    }

    /// With those of `compose run`, in the order of their numbers.
    fn containers(&self) -> Result<Vec<ExternalNodeStatus>> {
        let mut all = inspect(&capture_output(&mut self.command(&["ps", "--all", "--quiet"])?)?)?;
        all.sort_by_key(|info| label(info, "container-number").parse::<u32>().ok());
        Ok(all)
    }

    /// Compose knows a project by its name alone, which by default is that of a directory.
    fn check_project_identity(&self, found: &ComposeContainers) -> Result<()> {
        if self.variables.contains_key(PROJECT_NAME_VARIABLE) {
            return Ok(());
        }
        let real = |path: &Path| path.canonicalize().ok();
        let (file, home) = (self.files[0].file_name(), self.files[0].parent().and_then(real));
        let is_from_here = |info: &ExternalNodeStatus| real(label(info, "project.working_dir").as_ref()) == home;
        if let Some(foreign) = found.by_service.values().flatten().find(|info| !is_from_here(info)) {
            let [name, place] = ["project", "project.working_dir"].map(|key| label(foreign, key));
            bail!(
                "the project {name} was started from {place}; set {PROJECT_NAME_VARIABLE} in [vars], to {name} if that one is meant"
            );
        }
        if found.are_running() {
            return Ok(());
        }
        // A second copy would use the same files.
        let running = inspect(&capture_output(&mut command(
            "docker",
            ["ps", "--quiet", "--filter=label=com.docker.compose.oneoff=False"],
        ))?);
        let has_file = |it: &ExternalNodeStatus| {
            label(it, "project.config_files").split(',').any(|it| Path::new(it).file_name() == file)
        };
        if let Some(duplicate) = running.iter().flatten().find(|info| is_from_here(info) && has_file(info)) {
            bail!(
                "it is running as the project {0}; set {PROJECT_NAME_VARIABLE} = \"{0}\" in [vars]",
                label(duplicate, "project")
            );
        }
        Ok(())
    }

    /// A project that is running is taken as it is. Any other is brought up, to be put back as it was afterwards.
    pub fn attach_or_start(
        self,
        groups: &indexmap::IndexMap<String, NodeGroup>,
        journal: &UndoJournal,
    ) -> Result<ComposeContainers> {
        let (before, journal) = (self.containers()?, journal.for_node("compose"));
        let mut teardown = ComposeTeardown { project: self.clone(), before: ids(&before), after: None };
        let found = ComposeContainers::new(before, false);
        self.check_project_identity(&found)?;
        if found.are_running() {
            return Ok(found);
        }
        let mut up = self.command(&["up", "--detach", "--no-recreate"])?;
        for (service, count) in groups.values().filter_map(|group| group.service.as_ref().zip(group.count)) {
            // Compose would remove those that are too many.
            found
                .by_service
                .get(service)
                .filter(|own| own.len() > count)
                .map(|_| found.for_service(service, count))
                .transpose()?;
            up.arg(format!("--scale={service}={count}"));
        }
        journal.write("project", &UndoAction::TakeDown(teardown.clone()))?;
        let is_interrupted = linux::process::catch_interrupts()?;
        subprocess::run("Compose", || subprocess::exec(&mut up), || is_interrupted.load(Ordering::Relaxed))?;
        let after = self.containers()?;
        teardown.after = Some(ids(&after));
        journal.write("project", &UndoAction::TakeDown(teardown))?;
        Ok(ComposeContainers::new(after, true))
    }
}

impl ComposeContainers {
    fn new(infos: Vec<ExternalNodeStatus>, are_transient: bool) -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for info in infos.into_iter().filter(|info| !is_one_off(info)) {
            all.entry(label(&info, "service").into()).or_default().push(info);
        }
        Self { by_service: all, are_transient }
    }

    fn are_running(&self) -> bool {
        self.by_service.values().flatten().any(|info| info.pid.is_some() || info.is_transitioning)
    }

    /// Fails unless it has so many.
    pub fn for_service(&self, service: &str, wanted: usize) -> Result<&[ExternalNodeStatus]> {
        let own = self.by_service.get(service).map_or(&[][..], Vec::as_slice);
        ensure!(!own.is_empty(), "the project is running without {service}; bring all of it up, or take it down");
        let count = own.len();
        ensure!(count == wanted, "{service} has {count} containers and not {wanted}; give its group count = {count}");
        Ok(own)
    }
}

/// A project that a run brings up, with the ids of its containers.
#[derive(Clone, Serialize, Deserialize)]
pub struct ComposeTeardown {
    project: ComposeProject,
    before: Vec<String>,
    /// Once it is up.
    after: Option<Vec<String>>,
}

impl ComposeTeardown {
    pub fn describe(&self) -> String {
        format!("{} {}", if self.before.is_empty() { "take down" } else { "stop" }, self.project.display_name())
    }

    /// Removes only what the run has made, and no volume that has a name.
    pub fn run(&self) -> Result<()> {
        let compose = |subcommand| capture_output(&mut self.project.command(&[subcommand])?).map(drop);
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
            capture_output(command("docker", ["rm", "--force", "--volumes"]).args(made))?;
        }
        if self.before.is_empty() && one_offs.is_empty() { compose("down") } else { Ok(()) }
    }
}
