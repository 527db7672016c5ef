//! A node as Docker, systemd or the user knows it: found, started and stopped by their means.

use super::tools::{self, Shell, ask, command};
use crate::host::jobs::UNKNOWN_STATUS;
use crate::host::processes::{self, Members};
use anyhow::{Context, Result, bail};
use linux::process::{self, Pid};
use linux::status::Status;
use sandbox::cgroup::{Controller, Home};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// One process, which a later one with the same number is not taken for, even after a reboot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Life {
    number: i32,
    started: u64,
    boot: String,
}

pub fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl Life {
    pub fn of(pid: Pid) -> Option<Self> {
        const START_TIME: usize = 22;
        let status = Status::of(pid).ok()?;
        // The first thread may have ended before the others.
        let has_ended = matches!(status.word("State").ok()?, "Z" | "X") && status.number("Threads", 10).ok()? <= 1;
        (!has_ended).then(|| Self {
            number: pid.as_raw(),
            started: processes::statistics(pid)(START_TIME),
            boot: boot(),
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

    pub fn is_of_this_boot(&self) -> bool {
        self.boot == boot()
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid()).as_ref() == Some(self)
    }

    /// For when it could not be looked into: a process loses its network and its cgroup before it is seen to end.
    pub fn ends_soon(&self) -> bool {
        (0..50).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !self.is_alive()
        })
    }

    /// For a child of this process, which may have ended already.
    pub fn end(&self, signal: i32) {
        if self.is_alive() {
            let _ = process::send_signal(self.pid(), signal);
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handle {
    /// By its whole id, once it has been found.
    Container(String),
    Unit(String),
    Process(Life),
    /// With what starts it.
    PidFile(PathBuf, Option<Shell>),
}

/// What a manager says of a node.
#[derive(Default)]
pub struct Sight {
    /// Its first process, as far as the manager has noticed.
    pub pid: Option<Pid>,
    /// How it last ended, as a shell would say.
    pub status: Option<i32>,
    pub was_oom_killed: bool,
    /// The manager is starting or stopping it.
    pub is_in_transit: bool,
    /// The manager starts it again when it fails.
    pub restarts: bool,
    /// Its whole id, or its unit's own name.
    pub name: String,
    /// What systemd knows this life of a unit by.
    pub invocation: String,
    /// All that Docker says.
    pub details: Value,
}

pub fn inspect<'a>(containers: impl IntoIterator<Item = &'a str>) -> Result<Vec<Sight>> {
    let said = ask(command("docker", ["container", "inspect", "--"]).args(containers))?;
    let sight = |details: Value| {
        let state = &details["State"];
        Sight {
            pid: state["Pid"].as_i64().filter(|&pid| pid > 0).map(|pid| Pid::from_raw(pid as i32)),
            status: state["ExitCode"].as_i64().map(|code| code as i32),
            was_oom_killed: state["OOMKilled"] == true,
            is_in_transit: state["Restarting"] == true,
            restarts: !matches!(details["HostConfig"]["RestartPolicy"]["Name"].as_str(), None | Some("" | "no")),
            name: details["Id"].as_str().unwrap_or_default().into(),
            invocation: String::new(),
            details,
        }
    };
    Ok(serde_json::from_str::<Vec<Value>>(&said)?.into_iter().map(sight).collect())
}

fn show_unit(unit: &str) -> Result<Sight> {
    const WANTED: &str =
        "--property=Id,LoadState,ActiveState,MainPID,ExecMainCode,ExecMainStatus,Result,Restart,InvocationID";
    let said = ask(&mut command("systemctl", ["show", WANTED, "--", unit]))?;
    let text =
        |name: &str| said.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default();
    let number = |name| text(name).parse::<i32>().unwrap_or(0);
    if text("LoadState") == "not-found" {
        bail!("No such unit: {unit}");
    }
    Ok(Sight {
        pid: Some(number("MainPID")).filter(|&pid| pid > 0).map(Pid::from_raw),
        status: Some(number("ExecMainStatus") + if number("ExecMainCode") > libc::CLD_EXITED { 128 } else { 0 }),
        was_oom_killed: text("Result") == "oom-kill",
        is_in_transit: matches!(text("ActiveState"), "activating" | "deactivating"),
        restarts: !matches!(text("Restart"), "" | "no" | "on-success"),
        name: text("Id").into(),
        invocation: text("InvocationID").into(),
        details: Value::Null,
    })
}

/// The units that require it are not named, and would be stopped with it and never started again.
fn tell_unit(order: &str, unit: &str) -> Result<()> {
    ask(&mut command("systemctl", [order, "--no-block", "--job-mode=ignore-dependencies", "--", unit])).map(drop)
}

fn read_pid(file: &Path) -> Option<Pid> {
    let (text, written) = (fs::read_to_string(file).ok()?, file.metadata().ok()?.modified().ok()?);
    let pid = Pid::from_raw(text.trim_start_matches('\u{feff}').split_whitespace().next()?.parse().ok()?);
    // A file that was left behind may name a later process, which has nothing to do with it.
    (written.elapsed().unwrap_or_default().as_secs_f64() < Life::of(pid)?.age() + 5.0).then_some(pid)
}

/// Whether the error says that the node has been removed.
pub fn is_removal(error: &anyhow::Error) -> bool {
    let text = error.to_string();
    ["No such container", "No such unit", "marked for removal"].iter().any(|sign| text.contains(sign))
}

impl Sight {
    pub fn life(&self) -> Option<Life> {
        Life::of(self.pid?)
    }
}

impl Handle {
    pub fn look(&self) -> Result<Sight> {
        match self {
            Self::Container(id) => inspect([&**id])?.pop().context("Docker says nothing of it"),
            Self::Unit(name) => show_unit(name),
            Self::Process(life) => Ok(Sight { pid: life.is_alive().then(|| life.pid()), ..Sight::default() }),
            Self::PidFile(file, _) => Ok(Sight { pid: read_pid(file), ..Sight::default() }),
        }
    }

    /// The first sight that `is_wanted`, or else the last within `patience`.
    pub fn look_until(&self, patience: Duration, is_wanted: impl Fn(&Sight) -> bool) -> Result<Sight> {
        let start = Instant::now();
        loop {
            let sight = self.look()?;
            if is_wanted(&sight) || start.elapsed() > patience {
                return Ok(sight);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// How it ended, and whether for lack of memory. A manager takes a moment to notice.
    pub fn ending(&self, life: &Life) -> (i32, bool) {
        let sight = self.look_until(Duration::from_secs(10), |sight| sight.pid != Some(life.pid())).unwrap_or_default();
        (sight.status.filter(|_| sight.pid.is_none()).unwrap_or(UNKNOWN_STATUS), sight.was_oom_killed)
    }

    pub fn is_managed(&self) -> bool {
        matches!(self, Self::Container(_) | Self::Unit(_))
    }

    pub fn can_start(&self) -> bool {
        !matches!(self, Self::Process(_) | Self::PidFile(_, None))
    }

    /// Unless it is running. A command is run in `network`.
    pub fn start(&self, network: &File) -> Result<Sight> {
        let sight = self.look_until(Duration::from_secs(10), |it| it.pid.is_none() || it.life().is_some())?;
        match self {
            _ if sight.life().is_some() => return Ok(sight),
            // Docker is about to, and refuses to be hurried.
            Self::Container(_) if sight.is_in_transit => {}
            Self::Container(id) => drop(ask(&mut command("docker", ["start", id]))?),
            Self::Unit(name) => {
                // It may have hit its limit of starts.
                let _ = ask(&mut command("systemctl", ["reset-failed", "--", name]));
                let start = || tools::exec(&mut command("systemctl", ["start", "--", name]));
                tools::run("systemctl", start, || false)?;
            }
            Self::PidFile(_, Some(shell)) => shell.launch(network)?,
            _ => bail!("nothing is known that would start it"),
        }
        let is_settled = |it: &Sight| it.life().is_some() || (self.is_managed() && !it.is_in_transit);
        let sight = self.look_until(Duration::from_secs(30), is_settled)?;
        match self {
            Self::PidFile(file, _) if sight.pid.is_none() => {
                bail!("its command started no process that {} names", file.display())
            }
            _ => Ok(sight),
        }
    }

    /// Has the manager ask it to end, or end it, and not start it again. It may take longer to end than this does.
    pub fn stop(&self, is_forced: bool) -> Result<()> {
        match self {
            Self::Container(id) => {
                let own = self.look()?.details["Config"]["StopSignal"].as_str().map(String::from);
                let signal = if is_forced { "KILL" } else { own.as_deref().unwrap_or("TERM") };
                ask(&mut command("docker", ["kill", "--signal", signal, id])).map(drop)
            }
            Self::Unit(name) => tell_unit("stop", name),
            _ => Ok(()),
        }
    }

    /// For one that was asked to end and has not: its manager no longer looks after it as before.
    pub fn restart(&self) -> Result<()> {
        match self {
            Self::Container(id) => ask(&mut command("docker", ["restart", "-t", "2", id])).map(drop),
            Self::Unit(name) => tell_unit("restart", name),
            _ => Ok(()),
        }
    }

    /// Prints its log from so many seconds after 1970 on, and follows it to the end of this life.
    pub fn log_follower(&self, sight: &Sight, since: f64) -> Option<Command> {
        match self {
            Self::Container(id) => Some(command("docker", ["logs", "--follow", "--since", &format!("{since:.3}"), id])),
            Self::Unit(_) => {
                let (life, since) =
                    (format!("_SYSTEMD_INVOCATION_ID={}", sight.invocation), format!("--since=@{since:.3}"));
                Some(command("journalctl", ["--follow", "--quiet", "--output=cat", "--lines=all", &since, &life]))
            }
            _ => None,
        }
    }

    /// The cgroup that the manager made for it alone.
    pub fn home(&self, pid: Pid, controller: Controller) -> Result<Home> {
        let (Self::Container(name) | Self::Unit(name)) = self else { bail!("it has no cgroup of its own") };
        let own = Home::of(pid, controller)?.up_to(|group| group.contains(name.as_str()));
        own.with_context(|| format!("it has no {} cgroup of its own", controller.name()))
    }

    pub fn members(&self, pid: Pid) -> Members {
        let home = Controller::ALL.into_iter().rev().find_map(|controller| self.home(pid, controller).ok());
        home.map_or(Members::From(pid), |home| Members::In(home.path().into()))
    }

    /// For the user's commands.
    pub fn variable(&self) -> Option<(String, String)> {
        match self {
            Self::Container(id) => Some(("NODE_CONTAINER".into(), id.clone())),
            Self::Unit(name) => Some(("NODE_UNIT".into(), name.clone())),
            _ => None,
        }
    }
}
