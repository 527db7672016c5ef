//! A node as Docker, systemd or the user knows it: found, started and stopped by their means.

use super::subprocess;
use super::subprocess::{ShellCommand, capture_output, command};
use crate::jobs::UNKNOWN_STATUS;
use crate::processes;
use crate::processes::NodeProcesses;
use anyhow::{Context, Result, bail};
use linux::process;
use linux::process::Pid;
use linux::status::ProcStatus;
use sandbox::cgroup::{CgroupController, CgroupDir};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// One process, which a later one with the same number is not taken for, even after a reboot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    number: i32,
    started: u64,
    boot: String,
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl ProcessIdentity {
    pub fn for_pid(pid: Pid) -> Option<Self> {
        const START_TIME: usize = 22;
        let status = ProcStatus::for_pid(pid).ok()?;
        // The first thread may have ended before the others.
        let has_ended = matches!(status.field("State").ok()?, "Z" | "X") && status.number("Threads", 10).ok()? <= 1;
        (!has_ended).then(|| Self {
            number: pid.as_raw(),
            started: processes::stat_fields(pid)(START_TIME),
            boot: boot_id(),
        })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.number)
    }

    /// In seconds.
    pub fn age(&self) -> f64 {
        let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
        uptime.as_secs_f64() - self.started as f64 / processes::TICKS_PER_SECOND
    }

    pub fn is_from_current_boot(&self) -> bool {
        self.boot == boot_id()
    }

    pub fn is_alive(&self) -> bool {
        Self::for_pid(self.pid()).as_ref() == Some(self)
    }

    /// For when it could not be looked into: a process loses its network and its cgroup before it is seen to end.
    pub fn exits_soon(&self) -> bool {
        (0..50).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !self.is_alive()
        })
    }

    /// For a child of this process, which may have ended already.
    pub fn signal(&self, signal: i32) {
        if self.is_alive() {
            let _ = process::send_signal(self.pid(), signal);
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExternalNodeHandle {
    /// By its whole id, once it has been found.
    Container(String),
    Unit(String),
    Process(ProcessIdentity),
    /// With what starts it.
    PidFile(PathBuf, Option<ShellCommand>),
}

/// What a manager says of a node.
#[derive(Default)]
pub struct ExternalNodeStatus {
    /// Its first process, as far as the manager has noticed.
    pub pid: Option<Pid>,
    /// How it last ended, as a shell would say.
    pub exit_status: Option<i32>,
    pub was_oom_killed: bool,
    /// The manager is starting or stopping it.
    pub is_transitioning: bool,
    /// The manager starts it again when it fails.
    pub auto_restarts: bool,
    /// Its whole id, or its unit's own name.
    pub name: String,
    /// What systemd knows this life of a unit by.
    pub invocation: String,
    /// All that Docker says.
    pub details: Value,
}

pub fn inspect_containers<'a>(containers: impl IntoIterator<Item = &'a str>) -> Result<Vec<ExternalNodeStatus>> {
    let stdout = capture_output(command("docker", ["container", "inspect", "--"]).args(containers))?;
    let info = |details: Value| {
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
    Ok(serde_json::from_str::<Vec<Value>>(&stdout)?.into_iter().map(info).collect())
}

fn inspect_unit(unit: &str) -> Result<ExternalNodeStatus> {
    const WANTED: &str =
        "--property=Id,LoadState,ActiveState,MainPID,ExecMainCode,ExecMainStatus,Result,Restart,InvocationID";
    let stdout = capture_output(&mut command("systemctl", ["show", WANTED, "--", unit]))?;
    let text =
        |name: &str| stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default();
    let number = |name| text(name).parse::<i32>().unwrap_or(0);
    if text("LoadState") == "not-found" {
        bail!("No such unit: {unit}");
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

/// The units that require it are not named, and would be stopped with it and never started again.
fn control_unit(order: &str, unit: &str) -> Result<()> {
    capture_output(&mut command("systemctl", [order, "--no-block", "--job-mode=ignore-dependencies", "--", unit]))
        .map(drop)
}

fn read_pid(file: &Path) -> Option<Pid> {
    let (text, written) = (fs::read_to_string(file).ok()?, file.metadata().ok()?.modified().ok()?);
    let pid = Pid::from_raw(text.trim_start_matches('\u{feff}').split_whitespace().next()?.parse().ok()?);
    // A file that was left behind may name a later process, which has nothing to do with it.
    (written.elapsed().unwrap_or_default().as_secs_f64() < ProcessIdentity::for_pid(pid)?.age() + 5.0).then_some(pid)
}

/// Whether the error says that the node has been removed.
pub fn is_removed_error(error: &anyhow::Error) -> bool {
    let text = error.to_string();
    ["No such container", "No such unit", "marked for removal"].iter().any(|sign| text.contains(sign))
}

impl ExternalNodeStatus {
    pub fn process(&self) -> Option<ProcessIdentity> {
        ProcessIdentity::for_pid(self.pid?)
    }
}

impl ExternalNodeHandle {
    pub fn inspect(&self) -> Result<ExternalNodeStatus> {
        match self {
            Self::Container(id) => inspect_containers([&**id])?.pop().context("Docker says nothing of it"),
            Self::Unit(name) => inspect_unit(name),
            Self::Process(process) => Ok(ExternalNodeStatus {
                pid: process.is_alive().then(|| process.pid()),
                ..ExternalNodeStatus::default()
            }),
            Self::PidFile(file, _) => Ok(ExternalNodeStatus { pid: read_pid(file), ..ExternalNodeStatus::default() }),
        }
    }

    /// The first sight that `is_wanted`, or else the last within `patience`.
    pub fn poll_until(
        &self,
        timeout: Duration,
        is_wanted: impl Fn(&ExternalNodeStatus) -> bool,
    ) -> Result<ExternalNodeStatus> {
        let start = Instant::now();
        loop {
            let info = self.inspect()?;
            if is_wanted(&info) || start.elapsed() > timeout {
                return Ok(info);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// How it ended, and whether for lack of memory. A manager takes a moment to notice.
    pub fn exit_status(&self, process: &ProcessIdentity) -> (i32, bool) {
        let info = self.poll_until(Duration::from_secs(10), |info| info.pid != Some(process.pid())).unwrap_or_default();
        (info.exit_status.filter(|_| info.pid.is_none()).unwrap_or(UNKNOWN_STATUS), info.was_oom_killed)
    }

    pub fn is_managed(&self) -> bool {
        matches!(self, Self::Container(_) | Self::Unit(_))
    }

    pub fn can_start(&self) -> bool {
        !matches!(self, Self::Process(_) | Self::PidFile(_, None))
    }

    /// Unless it is running. A command is run in `network`.
    pub fn start(&self, network: &File) -> Result<ExternalNodeStatus> {
        let info = self.poll_until(Duration::from_secs(10), |it| it.pid.is_none() || it.process().is_some())?;
        match self {
            _ if info.process().is_some() => return Ok(info),
            // Docker is about to, and refuses to be hurried.
            Self::Container(_) if info.is_transitioning => {}
            Self::Container(id) => drop(capture_output(&mut command("docker", ["start", id]))?),
            Self::Unit(name) => {
                // It may have hit its limit of starts.
                let _ = capture_output(&mut command("systemctl", ["reset-failed", "--", name]));
                let start = || subprocess::exec(&mut command("systemctl", ["start", "--", name]));
                subprocess::run("systemctl", start, || false)?;
            }
            Self::PidFile(_, Some(shell)) => shell.spawn_detached(network)?,
            _ => bail!("nothing is known that would start it"),
        }
        let is_settled =
            |it: &ExternalNodeStatus| it.process().is_some() || (self.is_managed() && !it.is_transitioning);
        let info = self.poll_until(Duration::from_secs(30), is_settled)?;
        match self {
            Self::PidFile(file, _) if info.pid.is_none() => {
                bail!("its command started no process that {} names", file.display())
            }
            _ => Ok(info),
        }
    }

    /// Has the manager ask it to end, or end it, and not start it again. It may take longer to end than this does.
    pub fn stop(&self, is_forced: bool) -> Result<()> {
        match self {
            Self::Container(id) => {
                let own = self.inspect()?.details["Config"]["StopSignal"].as_str().map(String::from);
                let signal = if is_forced { "KILL" } else { own.as_deref().unwrap_or("TERM") };
                capture_output(&mut command("docker", ["kill", "--signal", signal, id])).map(drop)
            }
            Self::Unit(name) => control_unit("stop", name),
            _ => Ok(()),
        }
    }

    /// For one that was asked to end and has not: its manager no longer looks after it as before.
    pub fn restart(&self) -> Result<()> {
        match self {
            Self::Container(id) => capture_output(&mut command("docker", ["restart", "-t", "2", id])).map(drop),
            Self::Unit(name) => control_unit("restart", name),
            _ => Ok(()),
        }
    }

    /// Prints its log from so many seconds after 1970 on, and follows it to the end of this life.
    pub fn log_follower(&self, info: &ExternalNodeStatus, since: f64) -> Option<Command> {
        match self {
            Self::Container(id) => Some(command("docker", ["logs", "--follow", "--since", &format!("{since:.3}"), id])),
            Self::Unit(_) => {
                let (process, since) =
                    (format!("_SYSTEMD_INVOCATION_ID={}", info.invocation), format!("--since=@{since:.3}"));
                Some(command("journalctl", ["--follow", "--quiet", "--output=cat", "--lines=all", &since, &process]))
            }
            _ => None,
        }
    }

    /// The cgroup that the manager made for it alone.
    pub fn cgroup_dir(&self, pid: Pid, controller: CgroupController) -> Result<CgroupDir> {
        let (Self::Container(name) | Self::Unit(name)) = self else { bail!("it has no cgroup of its own") };
        let own = CgroupDir::for_process(pid, controller)?.find_ancestor(|group| group.contains(name.as_str()));
        own.with_context(|| format!("it has no {} cgroup of its own", controller.name()))
    }

    pub fn processes(&self, pid: Pid) -> NodeProcesses {
        let home = CgroupController::ALL.into_iter().rev().find_map(|controller| self.cgroup_dir(pid, controller).ok());
        home.map_or(NodeProcesses::Tree(pid), |home| NodeProcesses::Cgroup(home.path().into()))
    }

    /// For the user's commands.
    pub fn environment_variable(&self) -> Option<(String, String)> {
        match self {
            Self::Container(id) => Some(("NODE_CONTAINER".into(), id.clone())),
            Self::Unit(name) => Some(("NODE_UNIT".into(), name.clone())),
            _ => None,
        }
    }
}
