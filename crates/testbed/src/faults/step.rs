//! The things that can be done to a host. Each gives evidence that it was done, or fails.

use super::message::Interception;
use super::resources::Ramp;
use crate::director::{Act, Shared};
use crate::disk::{self, DiskFault};
use crate::host::protocol::{Answer, Job, Request};
use crate::host::{ClockChange, Resource, Task};
use crate::network::Rule;
use crate::remote::Call;
use crate::workload::Change;
use anyhow::{Context, Result, bail, ensure};
use sandbox::cgroup::Controller;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    End {
        grace: Option<Duration>,
        may_restart: bool,
    },
    Start,
    /// Ends the node, empties its directory and takes it off the workload's list.
    Leave {
        grace: Option<Duration>,
    },
    /// Starts the node of the same group that has been away for longest.
    Replace,
    Pause,
    Resume,
    /// With what it does, in words.
    Impose(Rule, String),
    Lift,
    ChangeRate(Change),
    RestoreRate,
    Run(Job),
    /// A job that runs until `Finish`.
    Begin(Job),
    Finish,
    /// Stops the node if it is running, and starts it.
    Restart {
        grace: Duration,
        /// A command for while it is down.
        repair: Option<String>,
        may_fail: bool,
    },
    /// One that is still running after so long, or at the end of the run, is ended. Such is a stressor.
    Command(String, Option<Duration>),
    Limit(Resource, Ramp),
    Unlimit(Resource),
    ExhaustMemory,
    /// Whether the device is to be there.
    Plug(String, bool),
    /// A disk fault that lasts until `Cure`.
    Ail(DiskFault),
    Cure,
    Disk(disk::Order),
    /// Fails if the node keeps its data where a disk fault would miss it.
    CheckDisk,
    SetClock(Option<ClockChange>),
    Intercept(Box<Interception>),
    StopIntercepting(Box<Interception>),
    /// One after the other. After one has failed, only limits are still lifted.
    All(Vec<Step>),
}

/// One hit of one firing, and what its undo needs to know of its apply.
pub struct Doing {
    stage: Shared,
    host: usize,
    /// The firing and the hit.
    name: (u64, usize),
    life: u64,
    was_running: bool,
    has_pledged: bool,
    rule: Option<Rule>,
    frames: u64,
    traffic: proxy::Traffic,
    task: Option<Task>,
    is_load: bool,
    /// With its start, and the task that moves it.
    ramp: Option<(Ramp, Instant, JoinHandle<()>)>,
}

/// How long an undo or a repair may go on after the run.
const OVERTIME: Duration = Duration::from_secs(60);

fn last_line(output: &str) -> String {
    output.lines().next_back().unwrap_or("exit 0").chars().take(300).collect()
}

fn joined(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")
}

impl Step {
    /// Whether it is an undo that fails if the fault has done nothing.
    pub fn gives_the_evidence(&self) -> bool {
        match self {
            Self::All(steps) => steps.iter().any(Self::gives_the_evidence),
            _ => matches!(self, Self::Finish | Self::StopIntercepting(_) | Self::Cure),
        }
    }

    /// Whether it is an undo that has to be made at the end of the run, even for a fault that was to last.
    pub fn is_needed_at_the_end(&self) -> bool {
        !matches!(self, Self::Start | Self::Leave { .. } | Self::Replace)
    }
}

impl Doing {
    pub fn new(stage: Shared, host: usize, name: (u64, usize)) -> Self {
        Self {
            stage,
            host,
            name,
            life: stage.nodes[host].now().life,
            was_running: stage.nodes[host].now().is_running,
            has_pledged: false,
            rule: None,
            frames: 0,
            traffic: Default::default(),
            task: None,
            is_load: false,
            ramp: None,
        }
    }

    pub fn has_node_run(&self) -> bool {
        self.was_running || self.stage.nodes[self.host].now().life != self.life
    }

    /// When something else started the node that this has ended, and was to keep down.
    pub fn escape_s(&self) -> Option<f64> {
        self.stage.nodes[self.host].now().escape.filter(|(life, _)| *life == self.life + 1).map(|(_, time)| time)
    }

    pub async fn until_node_is_back(&self) {
        self.stage.nodes[self.host].until(|state| state.life != self.life && state.is_running).await
    }

    /// Has a node that outlives the run keep the user's own undo command, in case the run never gets to it.
    pub async fn pledge(&mut self, undo: Option<&Step>) -> Result<()> {
        let is_existing = self.stage.variant.layout.hosts[self.host].existing.is_some();
        let (true, Some(Step::Run(Job::Shell(command)))) = (is_existing, undo) else { return Ok(()) };
        self.has_pledged = true;
        self.stage.nodes[self.host].host.ask(Request::Pledge(self.name.0, Some(command.clone()))).await.map(drop)
    }

    pub async fn redeem(&mut self) {
        if std::mem::take(&mut self.has_pledged) {
            // If the host is gone, the run is about to end for that.
            let _ = self.stage.nodes[self.host].host.ask(Request::Pledge(self.name.0, None)).await;
        }
    }

    /// The evidence may be empty.
    pub async fn perform(&mut self, step: Step) -> Result<String> {
        let (stage, host) = (self.stage, self.host);
        let (node, state) = (&stage.nodes[host], stage.nodes[host].now());
        let is_on_node = !matches!(step, Step::Impose(..) | Step::Lift | Step::Replace);
        if let Some((troupe, machine)) = stage.agent_of(host).filter(|_| is_on_node) {
            self.foresee(&step);
            return troupe.ask(machine, Call::Perform { host, name: self.name, step: step.into() }).await;
        }
        let firing = self.name.0;
        let ask = async |request| node.host.ask(request).await.map(Answer::text);
        Ok(match step {
            Step::All(steps) => {
                let mut done = Vec::<Result<String>>::new();
                for step in steps {
                    if matches!(step, Step::Unlimit(_)) || done.iter().all(Result::is_ok) {
                        done.push(Box::pin(self.perform(step)).await);
                    }
                }
                joined(done.into_iter().collect::<Result<Vec<_>>>()?)
            }
            Step::Restart { grace, repair, may_fail } => {
                if state.is_running {
                    stage.end(host, Some(grace), false).await?;
                }
                if let Some(command) = repair {
                    Box::pin(self.perform(Step::Run(Job::LoggedShell(command)))).await?;
                }
                self.start(may_fail).await?
            }
            Step::Limit(resource, ramp) => self.limit(resource, ramp).await?,
            Step::Unlimit(resource) => {
                let shortfall = self.end_ramp(resource);
                joined([shortfall, ask(Request::Limit(firing, resource, None)).await?])
            }
            Step::ExhaustMemory => {
                // A limit that binds nobody starts the count, and lifting it also lifts the job's.
                let limit = |value| ask(Request::Limit(firing, Resource::Of(Controller::Memory), value));
                limit(Some(1e15)).await?;
                let done = node.host.begin(Job::ExhaustMemory).finish().await;
                let count = limit(None).await;
                self.excuse_load(done).await.and(count)?
            }
            Step::Plug(device, is_there) => ask(Request::Device(device, is_there)).await?,
            Step::Ail(fault) => ask(Request::Disk(disk::Order::Begin(firing, fault))).await?,
            Step::Cure => ask(Request::Disk(disk::Order::End(firing))).await?,
            Step::CheckDisk => node.host.begin(Job::CheckDisk).finish().await?,
            Step::Disk(order) => ask(Request::Disk(order)).await?,
            Step::SetClock(change) => ask(Request::Clock(firing, change)).await?,
            // Its agent and the controller have chosen it at the same moment.
            Step::End { .. } if state.is_doomed() => bail!("another fault has just ended it"),
            Step::End { grace, may_restart } => stage.end(host, grace, may_restart).await?,
            Step::Start => self.start(false).await?,
            Step::Leave { grace } => {
                stage.control.set_member(host, false);
                let ended =
                    if state.is_running { stage.end(host, grace, false).await? } else { "it was down already".into() };
                stage.forget(host).await.map(|()| ended)?
            }
            Step::Replace => {
                let places = &stage.variant.layout.hosts;
                let away = (0..places.len())
                    .filter(|&other| places[other].group == places[host].group && !stage.nodes[other].now().is_member);
                let longest = away
                    .min_by(|&one, &other| stage.nodes[one].now().left_s.total_cmp(&stage.nodes[other].now().left_s));
                let other = longest.context("no node of its group is away")?;
                Box::pin(Self::new(stage, other, self.name).perform(Step::Start))
                    .await
                    .map(|_| format!("{} joined", stage.nodes[other].name))?
            }
            Step::Pause => {
                node.state.send_modify(|state| state.pauses += 1);
                format!("{} stopped", stage.signal(host, libc::SIGSTOP).await?)
            }
            // It may have been killed meanwhile.
            Step::Resume if !state.is_running || state.life != self.life => String::new(),
            Step::Resume => {
                node.state.send_modify(|state| state.pauses -= 1);
                if state.pauses == 1 {
                    stage.signal(host, libc::SIGCONT).await.map(|_| String::new())?
                } else {
                    String::new()
                }
            }
            Step::Impose(rule, how) => {
                let has_bandwidth = |&path: &_| {
                    stage.switch().is_ok_and(|it| it.conditions(path).and(rule.conditions).bandwidth.is_some())
                };
                ensure!(
                    rule.conditions.cross_traffic == 0.0 || rule.paths.iter().all(has_bandwidth),
                    "some of its links have no bandwidth to fill"
                );
                self.rule = Some(rule);
                self.frames = self.set_rule(true).await?;
                how
            }
            Step::Lift => {
                let frames = self.set_rule(false).await? - self.frames;
                if frames == 0 {
                    stage.recorder.note(format!("Nothing was sent where fault {} hit {}.", self.name.0, node.name));
                }
                format!("{frames} frames met it")
            }
            Step::Intercept(interception) => {
                self.traffic = interception.begin(stage, host).await?;
                String::new()
            }
            Step::StopIntercepting(interception) => interception.end(stage, host, self.traffic).await?,
            Step::ChangeRate(change) => {
                format!("the rate went to {:.0} a second", stage.control.change_rate(self.name.0, Some(change)))
            }
            Step::RestoreRate => {
                stage.control.change_rate(self.name.0, None);
                String::new()
            }
            Step::Run(job) => tokio::select! {
                said = node.host.begin(job).finish() => last_line(&said?),
                () = async { stage.until(Act::Healing).await; sleep(OVERTIME).await } => {
                    bail!("it was still running {OVERTIME:?} after the end of the run")
                }
            },
            Step::Command(command, length) => tokio::select! {
                said = node.host.begin(Job::Shell(command)).finish() => last_line(&said?),
                () = sleep(length.unwrap_or_default()), if length.is_some() => "it ran for as long as the fault lasted".into(),
                () = stage.until(Act::Healing) => "it ran to the end".into(),
            },
            Step::Begin(job) => {
                self.is_load = matches!(job, Job::Spin(_) | Job::Leak(_));
                self.task = Some(node.host.begin(job));
                String::new()
            }
            Step::Finish => {
                let done = self.task.take().context("nothing was begun")?.stop().await;
                if self.is_load { self.excuse_load(done).await? } else { done? }
            }
        })
    }

    /// For a node on another machine, whose agent's word would come too late for targets that are chosen just now.
    fn foresee(&self, step: &Step) {
        let (stage, host) = (self.stage, self.host);
        match step {
            Step::End { .. } | Step::Restart { .. } => stage.doom(host, false),
            Step::Leave { .. } => {
                stage.control.set_member(host, false);
                stage.doom(host, false)
            }
            Step::Start => stage.nodes[host].state.send_modify(|state| state.is_member = true),
            Step::All(steps) => steps.iter().for_each(|step| self.foresee(step)),
            _ => {}
        }
    }

    /// A job in the node's cgroup may be killed with the node: by the kernel if that frees too little, or by systemd.
    async fn excuse_load(&self, done: Result<String>) -> Result<String> {
        let ended = self.stage.nodes[self.host].until(|state| !state.is_running || state.life != self.life);
        let is_excused = done.is_err() && self.was_running && timeout(Duration::from_secs(2), ended).await.is_ok();
        if is_excused { Ok(String::new()) } else { done }
    }

    /// Returns how many frames its paths have been given so far.
    async fn set_rule(&self, is_imposed: bool) -> Result<u64> {
        let (stage, rule) = (self.stage, self.rule.as_ref().context("no rule was imposed")?);
        let here = stage.switch()?.set_rule(self.name, is_imposed.then(|| rule.clone()));
        let Some(troupe) = stage.role.troupe() else { return Ok(here) };
        Ok(here + troupe.set_rule(stage, self.name, rule, is_imposed).await?)
    }

    async fn limit(&mut self, resource: Resource, ramp: Ramp) -> Result<String> {
        let (stage, node, firing, start) = (self.stage, &self.stage.nodes[self.host], self.name.0, Instant::now());
        let set = async move |value| node.host.ask(Request::Limit(firing, resource, Some(value))).await;
        set(ramp.from).await?;
        let mover = tokio::task::spawn_local(async move {
            for (time, value) in ramp.later() {
                tokio::time::sleep_until(start + time).await;
                if let Err(error) = set(value).await {
                    return stage
                        .recorder
                        .object(format!("The limit of fault {firing} on {} could not move on: {error}.", node.name));
                }
            }
        });
        self.ramp = Some((ramp, start, mover));
        let from = if ramp.steps > 0 { format!("from {} ", resource.describe(ramp.from)) } else { String::new() };
        Ok(format!("limited {from}to {}", resource.describe(ramp.to)))
    }

    /// Says so if the limit has not come to its last value.
    fn end_ramp(&mut self, resource: Resource) -> String {
        let Some((ramp, start, mover)) = self.ramp.take() else { return String::new() };
        mover.abort();
        let reached = ramp.at(start.elapsed());
        if start.elapsed() >= ramp.over {
            return String::new();
        }
        let (said, node) = (format!("had come only to {}", resource.describe(reached)), &self.stage.nodes[self.host]);
        self.stage.recorder.note(format!("The limit of fault {} on {} {said} when it ended.", self.name.0, node.name));
        format!("it {said}")
    }

    async fn start(&self, may_fail: bool) -> Result<String> {
        let (stage, host, node) = (self.stage, self.host, &self.stage.nodes[self.host]);
        // Another fault may have been quicker.
        if node.now().is_running {
            return Ok(String::new());
        }
        node.state.send_modify(|state| state.may_fail = may_fail);
        stage.start(host).await.map(|()| "started".into())
    }
}
