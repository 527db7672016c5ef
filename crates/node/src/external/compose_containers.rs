//! Finds the containers of a Compose project, and brings the project up if it is not running.

use super::compose::{ComposeProject, ComposeTeardown, ids, inspect, is_one_off, label};
use super::journal::ExternalNodeUndoJournal;
use super::manager::ExternalNodeStatus;
use super::subprocess::{self, capture_output, command};
use super::undo::ExternalNodeUndoAction;
use anyhow::{Result, bail, ensure};
use spec::NodeGroupConfig;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering;

const PROJECT_NAME_VARIABLE: &str = "COMPOSE_PROJECT_NAME";

/// The containers of a Compose project's services.
pub struct ComposeContainers {
    /// The containers of each service, in the order of their numbers.
    by_service: BTreeMap<String, Vec<ExternalNodeStatus>>,
    /// Whether this run brought the containers up, and so will take them down.
    pub are_transient: bool,
}

impl ComposeProject {
    /// Fails if the containers belong to another project of the same name, or if this one is running under another
    /// name. Compose knows a project by its name alone, which by default is that of a directory.
    fn check_project_identity(&self, found: &ComposeContainers) -> Result<()> {
        if self.variables.contains_key(PROJECT_NAME_VARIABLE) {
            return Ok(());
        }
        let real = |path: &Path| path.canonicalize().ok();
        let file = self.files[0].file_name();
        let directory = self.files[0].parent().and_then(real);
        let is_from_here =
            |container: &ExternalNodeStatus| real(label(container, "project.working_dir").as_ref()) == directory;
        if let Some(foreign) = found.by_service.values().flatten().find(|container| !is_from_here(container)) {
            let [name, origin] = ["project", "project.working_dir"].map(|key| label(foreign, key));
            bail!(
                "the project {name} was started from {origin}; set {PROJECT_NAME_VARIABLE} in [vars], to {name} if that one is meant"
            );
        }
        if found.are_running() {
            return Ok(());
        }
        // Bringing up a second instance would have both use the same files.
        let running = inspect(&capture_output(&mut command(
            "docker",
            ["ps", "--quiet", "--filter=label=com.docker.compose.oneoff=False"],
        ))?);
        let has_file = |container: &ExternalNodeStatus| {
            label(container, "project.config_files").split(',').any(|path| Path::new(path).file_name() == file)
        };
        if let Some(duplicate) =
            running.iter().flatten().find(|container| is_from_here(container) && has_file(container))
        {
            bail!(
                "it is running as the project {0}; set {PROJECT_NAME_VARIABLE} = \"{0}\" in [vars]",
                label(duplicate, "project")
            );
        }
        Ok(())
    }

    /// Returns the project's containers. A running project is used as it is. Any other is brought up, and the journal
    /// gets the action that takes it down again. If there is a step `before_start`, it is given the containers once they
    /// have been made, and a running project is refused.
    pub fn attach_or_start(
        self,
        groups: &indexmap::IndexMap<String, NodeGroupConfig>,
        journal: &ExternalNodeUndoJournal,
        before_start: Option<impl FnOnce(&ComposeContainers) -> Result<()>>,
    ) -> Result<ComposeContainers> {
        let before = self.containers()?;
        let journal = journal.for_node("compose");
        let mut teardown = ComposeTeardown { project: self.clone(), before: ids(&before), after: None };
        let found = ComposeContainers::new(before, false);
        self.check_project_identity(&found)?;
        if found.are_running() {
            let message = "it is running, and disk and clock faults have to be set up before it starts; stop it first";
            return if before_start.is_some() { bail!(message) } else { Ok(found) };
        }
        let mut scales = Vec::new();
        for (service, count) in groups.values().filter_map(|group| group.service.as_ref().zip(group.count)) {
            // Compose would remove the surplus containers, so a surplus is refused.
            if found.by_service.get(service).is_some_and(|containers| containers.len() > count) {
                found.for_service(service, count)?;
            }
            scales.push(format!("--scale={service}={count}"));
        }
        journal.write("project", &ExternalNodeUndoAction::TakeDown(teardown.clone()))?;
        let is_interrupted = linux::process::catch_interrupts()?;
        let up = |mode| {
            let mut up = self.command(&["up", mode, "--no-recreate"])?;
            subprocess::run("Compose", || subprocess::exec(up.args(&scales)), || is_interrupted.load(Ordering::Relaxed))
        };
        if let Some(before_start) = before_start {
            up("--no-start")?;
            before_start(&ComposeContainers::new(self.containers()?, true))?;
        }
        up("--detach")?;
        let after = self.containers()?;
        teardown.after = Some(ids(&after));
        journal.write("project", &ExternalNodeUndoAction::TakeDown(teardown))?;
        Ok(ComposeContainers::new(after, true))
    }
}

impl ComposeContainers {
    fn new(containers: Vec<ExternalNodeStatus>, are_transient: bool) -> Self {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for container in containers.into_iter().filter(|container| !is_one_off(container)) {
            all.entry(label(&container, "service").into()).or_default().push(container);
        }
        Self { by_service: all, are_transient }
    }

    pub fn all(&self) -> impl Iterator<Item = &ExternalNodeStatus> {
        self.by_service.values().flatten()
    }

    fn are_running(&self) -> bool {
        self.by_service.values().flatten().any(|container| container.pid.is_some() || container.is_transitioning)
    }

    /// Returns a service's containers, and fails unless there are exactly `wanted` of them.
    pub fn for_service(&self, service: &str, wanted: usize) -> Result<&[ExternalNodeStatus]> {
        let containers = self.by_service.get(service).map_or(&[][..], Vec::as_slice);
        ensure!(
            !containers.is_empty(),
            "the project is running without {service}; bring all of it up, or take it down"
        );
        let count = containers.len();
        ensure!(count == wanted, "{service} has {count} containers and not {wanted}; give its group count = {count}");
        Ok(containers)
    }
}
