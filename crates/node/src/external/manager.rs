//! Finds, starts and stops an external node through its manager: Docker, systemd, or a command of the user's.

use super::process_identity::ProcessIdentity;
use super::subprocess::{self, ExternalNodeShellCommand, capture_output, command};
use crate::child::UNKNOWN_STATUS;
use crate::processes::NodeProcessScope;
use anyhow::{Context, Result, bail};
use linux::process::Pid;
use sandbox::cgroup::{CgroupController, CgroupDir};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// The way in which an external node is known to its manager.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExternalNodeLocator {
    /// A Docker container. Discovery replaces the name that the user gave with the full id.
    Container(String),
    /// A systemd unit, by name.
    Unit(String),
    /// A process that was given by its id, and that nothing can start again.
    Process(ProcessIdentity),
    /// The process whose id is in a file.
    PidFile { path: PathBuf, start_command: Option<ExternalNodeShellCommand> },
}

/// The state of an external node, as its manager reports it.
#[derive(Default)]
pub struct ExternalNodeStatus {
    /// The node's main process. The manager may not have noticed yet that it has ended.
    pub pid: Option<Pid>,
    /// The status with which the node last exited, as a shell would give it.
    pub exit_status: Option<i32>,
    pub was_oom_killed: bool,
    /// Whether the manager is starting or stopping the node.
    pub is_transitioning: bool,
    /// Whether the manager starts the node again when it fails.
    pub auto_restarts: bool,
    /// The container's full id, or the unit's canonical name.
    pub name: String,
    /// The id that systemd gave to the unit's current run.
    pub invocation: String,
    /// The whole output of `docker inspect` for a container.
    pub details: Value,
}

/// Asks Docker for the state of some containers, given by name or id.
pub fn inspect_containers<'a>(containers: impl IntoIterator<Item = &'a str>) -> Result<Vec<ExternalNodeStatus>> {
    let stdout = capture_output(command("docker", ["container", "inspect", "--"]).args(containers))?;
    let status = |details: Value| {
        let state = &details["State"];
        ExternalNodeStatus {
            pid: state["Pid"].as_i64().filter(|&pid| pid > 0).map(|pid| Pid::from_raw(pid as i32)),
            exit_status: state["ExitCode"].as_i64().map(|code| code as i32),
            was_oom_killed: state["OOMKilled"] == true,
            is_transitioning: state["Restarting"] == true,
            auto_restarts: !matches!(details["HostConfig"]["RestartPolicy"]["Name"].as_str(), None | Some("" | "no")),
            name: details["Id"].as_str().unwrap_or_default().into(),
            invocation: String::new(),
            details,
        }
    };
    Ok(serde_json::from_str::<Vec<Value>>(&stdout)?.into_iter().map(status).collect())
}

/// The error that systemd does not know a unit; holds the unit's name.
#[derive(Debug)]
struct UnknownSystemdUnitError(String);

impl std::fmt::Display for UnknownSystemdUnitError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "No such unit: {}", self.0)
    }
}

impl std::error::Error for UnknownSystemdUnitError {}

fn inspect_unit(unit: &str) -> Result<ExternalNodeStatus> {
    const WANTED: &str =
        "--property=Id,LoadState,ActiveState,MainPID,ExecMainCode,ExecMainStatus,Result,Restart,InvocationID";
    let stdout = capture_output(&mut command("systemctl", ["show", WANTED, "--", unit]))?;
    let text =
        |name: &str| stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default();
    let number = |name| text(name).parse::<i32>().unwrap_or(0);
    if text("LoadState") == "not-found" {
        return Err(UnknownSystemdUnitError(unit.into()).into());
    }
    Ok(ExternalNodeStatus {
        pid: Some(number("MainPID")).filter(|&pid| pid > 0).map(Pid::from_raw),
        exit_status: Some(number("ExecMainStatus") + if number("ExecMainCode") > libc::CLD_EXITED { 128 } else { 0 }),
        was_oom_killed: text("Result") == "oom-kill",
        is_transitioning: matches!(text("ActiveState"), "activating" | "deactivating"),
        auto_restarts: !matches!(text("Restart"), "" | "no" | "on-success"),
        name: text("Id").into(),
        invocation: text("InvocationID").into(),
        details: Value::Null,
    })
}

/// Runs `systemctl stop` or `restart` on this unit alone. The units that require it are no targets, and would otherwise
/// be stopped with it and never started again.
fn control_unit(verb: &str, unit: &str) -> Result<()> {
    capture_output(&mut command("systemctl", [verb, "--no-block", "--job-mode=ignore-dependencies", "--", unit]))
        .map(drop)
}

/// Reads the id of a running process from a pid file.
fn read_pid(file: &Path) -> Option<Pid> {
    let text = fs::read_to_string(file).ok()?;
    let written = file.metadata().ok()?.modified().ok()?;
    let pid = Pid::from_raw(text.trim_start_matches('\u{feff}').split_whitespace().next()?.parse().ok()?);
    // A stale file may name an unrelated process that got the same id after the file was written.
    (written.elapsed().unwrap_or_default().as_secs_f64() < ProcessIdentity::for_pid(pid)?.age() + 5.0).then_some(pid)
}

/// Whether an error from Docker or systemd says that the node no longer exists.
pub fn is_removed_error(error: &anyhow::Error) -> bool {
    // Docker's command line tells its errors apart only by their text.
    let text = error.to_string();
    error.is::<UnknownSystemdUnitError>()
        || ["No such container", "marked for removal"].iter().any(|sign| text.contains(sign))
}

/// How an external node ended, according to its manager.
pub struct ExternalNodeExit {
    /// The exit status, as a shell would give it.
    pub status: i32,
    pub was_oom_killed: bool,
}

impl ExternalNodeStatus {
    /// Returns the exit status of a node that is down. It is unknown if the manager still lists a process.
    pub fn final_exit_status(&self) -> i32 {
        self.exit_status.filter(|_| self.pid.is_none()).unwrap_or(UNKNOWN_STATUS)
    }

    /// Returns the node's main process, if it is really running.
    pub fn process(&self) -> Option<ProcessIdentity> {
        ProcessIdentity::for_pid(self.pid?)
    }
}

impl ExternalNodeLocator {
    /// Asks the manager for the node's state.
    pub fn inspect(&self) -> Result<ExternalNodeStatus> {
        match self {
            Self::Container(id) => inspect_containers([&**id])?.pop().context("Docker says nothing of it"),
            Self::Unit(name) => inspect_unit(name),
            Self::Process(process) => Ok(ExternalNodeStatus {
                pid: process.is_alive().then(|| process.pid()),
                ..ExternalNodeStatus::default()
            }),
            Self::PidFile { path: file, .. } => {
                Ok(ExternalNodeStatus { pid: read_pid(file), ..ExternalNodeStatus::default() })
            }
        }
    }

    /// Inspects the node until its state `is_wanted` or `timeout` has passed, and returns the last state seen.
    pub fn poll_until(
        &self,
        timeout: Duration,
        is_wanted: impl Fn(&ExternalNodeStatus) -> bool,
    ) -> Result<ExternalNodeStatus> {
        let start = Instant::now();
        loop {
            let status = self.inspect()?;
            if is_wanted(&status) || start.elapsed() > timeout {
                return Ok(status);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Asks the manager how the node's `process` ended, waiting until the manager has noticed. If the manager cannot
    /// be asked, as when the container has been removed, the status is unknown.
    pub fn wait_for_exit(&self, process: &ProcessIdentity) -> ExternalNodeExit {
        let has_noticed = |status: &ExternalNodeStatus| status.pid != Some(process.pid());
        let last_seen = self.poll_until(Duration::from_secs(10), has_noticed).unwrap_or_default();
        ExternalNodeExit { status: last_seen.final_exit_status(), was_oom_killed: last_seen.was_oom_killed }
    }

    /// Whether Docker or systemd manages the node.
    pub fn is_managed(&self) -> bool {
        matches!(self, Self::Container(_) | Self::Unit(_))
    }

    pub fn can_start(&self) -> bool {
        !matches!(self, Self::Process(_) | Self::PidFile { start_command: None, .. })
    }

    /// Starts the node unless it is running, and returns its state. The user's start command runs in the `network`
    /// namespace.
    pub fn start(&self, network: &File) -> Result<ExternalNodeStatus> {
        let status =
            self.poll_until(Duration::from_secs(10), |status| status.pid.is_none() || status.process().is_some())?;
        match self {
            _ if status.process().is_some() => return Ok(status),
            // Docker is about to restart the container, and refuses to do it any sooner.
            Self::Container(_) if status.is_transitioning => {}
            Self::Container(id) => drop(capture_output(&mut command("docker", ["start", id]))?),
            Self::Unit(name) => {
                // The unit may have hit its start limit. This fails harmlessly for a unit that is not loaded.
                let _ = capture_output(&mut command("systemctl", ["reset-failed", "--", name]));
                let start = || subprocess::exec(&mut command("systemctl", ["start", "--", name]));
                subprocess::run("systemctl", start, || false)?;
            }
            Self::PidFile { start_command: Some(shell), .. } => shell.spawn_detached(network)?,
            _ => bail!("nothing is known that would start it"),
        }
        let is_settled =
            |status: &ExternalNodeStatus| status.process().is_some() || (self.is_managed() && !status.is_transitioning);
        let status = self.poll_until(Duration::from_secs(30), is_settled)?;
        match self {
            Self::PidFile { path: file, .. } if status.pid.is_none() => {
                bail!("its command started no process that {} names", file.display())
            }
            _ => Ok(status),
        }
    }

    /// Has the manager stop the node, by `SIGKILL` if `is_forced`, and not restart it. The node may still be running
    /// when this returns.
    pub fn stop(&self, is_forced: bool) -> Result<()> {
        match self {
            Self::Container(id) => {
                let stop_signal = self.inspect()?.details["Config"]["StopSignal"].as_str().map(String::from);
                let signal = if is_forced { "KILL" } else { stop_signal.as_deref().unwrap_or("TERM") };
                capture_output(&mut command("docker", ["kill", "--signal", signal, id])).map(drop)
            }
            Self::Unit(name) => control_unit("stop", name),
            _ => Ok(()),
        }
    }

    /// Restarts a node that was asked to stop and is still running, since its manager would no longer restart it after
    /// a failure.
    pub fn restart(&self) -> Result<()> {
        match self {
            Self::Container(id) => capture_output(&mut command("docker", ["restart", "-t", "2", id])).map(drop),
            Self::Unit(name) => control_unit("restart", name),
            _ => Ok(()),
        }
    }

    /// Returns a command that prints the node's log from the Unix time `since` on, and follows it until the node exits.
    pub fn log_follower(&self, status: &ExternalNodeStatus, since: f64) -> Option<Command> {
        match self {
            Self::Container(id) => Some(command("docker", ["logs", "--follow", "--since", &format!("{since:.3}"), id])),
            Self::Unit(_) => {
                let filter = format!("_SYSTEMD_INVOCATION_ID={}", status.invocation);
                let since = format!("--since=@{since:.3}");
                Some(command("journalctl", ["--follow", "--quiet", "--output=cat", "--lines=all", &since, &filter]))
            }
            _ => None,
        }
    }

    /// Finds the cgroup that the manager made for this node alone, given the node's main process.
    pub fn cgroup_dir(&self, pid: Pid, controller: CgroupController) -> Result<CgroupDir> {
        let (Self::Container(name) | Self::Unit(name)) = self else { bail!("it has no cgroup of its own") };
        let dir = CgroupDir::for_process(pid, controller)?.find_ancestor(|group| group.contains(name.as_str()));
        dir.with_context(|| format!("it has no {} cgroup of its own", controller.name()))
    }

    /// Returns the rule that finds the node's processes: its cgroup if it has one, or else the tree below `pid`.
    pub fn processes(&self, pid: Pid) -> NodeProcessScope {
        let dir = CgroupController::ALL.into_iter().rev().find_map(|controller| self.cgroup_dir(pid, controller).ok());
        dir.map_or(NodeProcessScope::Tree(pid), |dir| NodeProcessScope::Cgroup(dir.path().into()))
    }

    /// Returns the variable that names the container or the unit to the user's commands.
    pub fn environment_variable(&self) -> Option<(String, String)> {
        match self {
            Self::Container(id) => Some(("NODE_CONTAINER".into(), id.clone())),
            Self::Unit(name) => Some(("NODE_UNIT".into(), name.clone())),
            _ => None,
        }
    }
}
