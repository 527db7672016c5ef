//! The things that can be done to a host. Each gives evidence that it was done, or fails.

use super::message::MessageInterception;
use super::resources::LimitRamp;
use crate::remote::RemoteAgentRequest;
use crate::runner::{RunContextRef, RunPhase};
use anyhow::{Context, Result, bail, ensure};
use network::LinkFaultRule;
use node::disk::DiskFault;
use node::protocol::{NodeAgentRequest, NodeAgentResponse, NodeJob};
use node::{ClockChange, LimitedResource, NodeJobHandle, disk};
use sandbox::cgroup::CgroupController;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use workload::RateChange;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultStep {
    Terminate {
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
    AddLinkRule(LinkFaultRule, String),
    #[serde(rename = "lift")]
    RemoveLinkRule,
    ChangeRate(RateChange),
    RestoreRate,
    Run(NodeJob),
    /// A job that runs until `Finish`.
    StartJob(NodeJob),
    #[serde(rename = "finish")]
    StopJob,
    /// Stops the node if it is running, and starts it.
    Restart {
        grace: Duration,
        /// A command for while it is down.
        repair: Option<String>,
        may_fail: bool,
    },
    /// One that is still running after so long, or at the end of the run, is ended. Such is a stressor.
    Command(String, Option<Duration>),
    Limit(LimitedResource, LimitRamp),
    Unlimit(LimitedResource),
    ExhaustMemory,
    /// Whether the device is to be there.
    #[serde(rename = "plug")]
    SetDevicePresent(String, bool),
    /// A disk fault that lasts until `Cure`.
    BeginDiskFault(DiskFault),
    #[serde(rename = "cure")]
    EndDiskFault,
    Disk(disk::DiskCommand),
    /// Fails if the node keeps its data where a disk fault would miss it.
    CheckDisk,
    SetClock(Option<ClockChange>),
    Intercept(Box<MessageInterception>),
    StopIntercepting(Box<MessageInterception>),
    /// One after the other. After one has failed, only limits are still lifted.
    All(Vec<FaultStep>),
}

/// One hit of one firing, and what its undo needs to know of its apply.
pub struct ActiveFault {
    context: RunContextRef,
    host: usize,
    /// The firing and the hit.
    hit_id: (u64, usize),
    generation: u64,
    was_running: bool,
    has_registered_undo: bool,
    link_rule: Option<LinkFaultRule>,
    frames_at_start: u64,
    traffic_at_start: proxy::ProxyTrafficStats,
    task: Option<NodeJobHandle>,
    is_stress_job: bool,
    /// With its start, and the task that moves it.
    ramp: Option<(LimitRamp, Instant, JoinHandle<()>)>,
}

/// How long an undo or a repair may go on after the run.
const POST_RUN_TIMEOUT: Duration = Duration::from_secs(60);

fn last_line(output: &str) -> String {
    output.lines().next_back().unwrap_or("exit 0").chars().take(300).collect()
}

fn join_evidence(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("; ")
}

impl FaultStep {
    /// Whether it is an undo that fails if the fault has done nothing.
    pub fn provides_evidence(&self) -> bool {
        match self {
            Self::All(steps) => steps.iter().any(Self::provides_evidence),
            _ => matches!(self, Self::StopJob | Self::StopIntercepting(_) | Self::EndDiskFault),
        }
    }

    /// Whether it is an undo that has to be made at the end of the run, even for a fault that was to last.
    pub fn must_run_at_end(&self) -> bool {
        !matches!(self, Self::Start | Self::Leave { .. } | Self::Replace)
    }
}

impl ActiveFault {
    pub fn new(context: RunContextRef, host: usize, name: (u64, usize)) -> Self {
        Self {
            context,
            host,
            hit_id: name,
            generation: context.nodes[host].current_state().generation,
            was_running: context.nodes[host].current_state().is_running,
            has_registered_undo: false,
            link_rule: None,
            frames_at_start: 0,
            traffic_at_start: Default::default(),
            task: None,
            is_stress_job: false,
            ramp: None,
        }
    }

    pub fn has_node_run(&self) -> bool {
        self.was_running || self.context.nodes[self.host].current_state().generation != self.generation
    }

    /// When something else started the node that this has ended, and was to keep down.
    pub fn unexpected_restart_s(&self) -> Option<f64> {
        self.context.nodes[self.host]
            .current_state()
            .unexpected_restart
            .filter(|(generation, _)| *generation == self.generation + 1)
            .map(|(_, time)| time)
    }

    pub async fn wait_for_node_restart(&self) {
        self.context.nodes[self.host]
            .wait_for_state(|state| state.generation != self.generation && state.is_running)
            .await
    }

    /// Has a node that outlives the run keep the user's own undo command, in case the run never gets to it.
    pub async fn register_undo(&mut self, undo: Option<&FaultStep>) -> Result<()> {
        let is_existing = self.context.variant.layout.hosts[self.host].external.is_some();
        let (true, Some(FaultStep::Run(NodeJob::Shell(command)))) = (is_existing, undo) else { return Ok(()) };
        self.has_registered_undo = true;
        self.context.nodes[self.host]
            .host
            .request(NodeAgentRequest::JournalUndoCommand(self.hit_id.0, Some(command.clone())))
            .await
            .map(drop)
    }

    pub async fn unregister_undo(&mut self) {
        if std::mem::take(&mut self.has_registered_undo) {
            // If the host is gone, the run is about to end for that.
            let _ = self.context.nodes[self.host]
                .host
                .request(NodeAgentRequest::JournalUndoCommand(self.hit_id.0, None))
                .await;
        }
    }

    /// The evidence may be empty.
    pub async fn execute(&mut self, step: FaultStep) -> Result<String> {
        let (context, host) = (self.context, self.host);
        let (node, state) = (&context.nodes[host], context.nodes[host].current_state());
        let is_on_node = !matches!(step, FaultStep::AddLinkRule(..) | FaultStep::RemoveLinkRule | FaultStep::Replace);
        if let Some((pool, machine)) = context.agent_for(host).filter(|_| is_on_node) {
            self.anticipate_remote_state(&step);
            return pool
                .request(machine, RemoteAgentRequest::ExecuteStep { host, name: self.hit_id, step: step.into() })
                .await;
        }
        let firing = self.hit_id.0;
        let ask = async |request| node.host.request(request).await.map(NodeAgentResponse::text);
        Ok(match step {
            FaultStep::All(steps) => {
                let mut done = Vec::<Result<String>>::new();
                for step in steps {
                    if matches!(step, FaultStep::Unlimit(_)) || done.iter().all(Result::is_ok) {
                        done.push(Box::pin(self.execute(step)).await);
                    }
                }
                join_evidence(done.into_iter().collect::<Result<Vec<_>>>()?)
            }
            FaultStep::Restart { grace, repair, may_fail } => {
                if state.is_running {
                    context.terminate_node(host, Some(grace), false).await?;
                }
                if let Some(command) = repair {
                    Box::pin(self.execute(FaultStep::Run(NodeJob::LoggedShell(command)))).await?;
                }
                self.start_node(may_fail).await?
            }
            FaultStep::Limit(resource, ramp) => self.apply_limit(resource, ramp).await?,
            FaultStep::Unlimit(resource) => {
                let shortfall = self.stop_ramp(resource);
                join_evidence([shortfall, ask(NodeAgentRequest::Limit(firing, resource, None)).await?])
            }
            FaultStep::ExhaustMemory => {
                // A limit that binds nobody starts the count, and lifting it also lifts the job's.
                let limit = |value| {
                    ask(NodeAgentRequest::Limit(firing, LimitedResource::Cgroup(CgroupController::Memory), value))
                };
                limit(Some(1e15)).await?;
                let done = node.host.spawn_job(NodeJob::ExhaustMemory).wait().await;
                let count = limit(None).await;
                self.ignore_error_if_node_died(done).await.and(count)?
            }
            FaultStep::SetDevicePresent(device, is_there) => {
                ask(NodeAgentRequest::SetDevicePresent(device, is_there)).await?
            }
            FaultStep::BeginDiskFault(fault) => {
                ask(NodeAgentRequest::Disk(disk::DiskCommand::Begin(firing, fault))).await?
            }
            FaultStep::EndDiskFault => ask(NodeAgentRequest::Disk(disk::DiskCommand::End(firing))).await?,
            FaultStep::CheckDisk => node.host.spawn_job(NodeJob::CheckDisk).wait().await?,
            FaultStep::Disk(order) => ask(NodeAgentRequest::Disk(order)).await?,
            FaultStep::SetClock(change) => ask(NodeAgentRequest::Clock(firing, change)).await?,
            // Its agent and the controller have chosen it at the same moment.
            FaultStep::Terminate { .. } if state.is_terminating() => bail!("another fault has just ended it"),
            FaultStep::Terminate { grace, may_restart } => context.terminate_node(host, grace, may_restart).await?,
            FaultStep::Start => self.start_node(false).await?,
            FaultStep::Leave { grace } => {
                context.workload_control.set_member(host, false);
                let ended = if state.is_running {
                    context.terminate_node(host, grace, false).await?
                } else {
                    "it was down already".into()
                };
                context.decommission_node(host).await.map(|()| ended)?
            }
            FaultStep::Replace => {
                let host_infos = &context.variant.layout.hosts;
                let away = (0..host_infos.len()).filter(|&other| {
                    host_infos[other].group == host_infos[host].group && !context.nodes[other].current_state().is_member
                });
                let longest = away.min_by(|&one, &other| {
                    context.nodes[one]
                        .current_state()
                        .left_at_s
                        .total_cmp(&context.nodes[other].current_state().left_at_s)
                });
                let other = longest.context("no node of its group is away")?;
                Box::pin(Self::new(context, other, self.hit_id).execute(FaultStep::Start))
                    .await
                    .map(|_| format!("{} joined", context.nodes[other].name))?
            }
            FaultStep::Pause => {
                node.state.send_modify(|state| state.pause_count += 1);
                format!("{} stopped", context.signal_node(host, libc::SIGSTOP).await?)
            }
            // It may have been killed meanwhile.
            FaultStep::Resume if !state.is_running || state.generation != self.generation => String::new(),
            FaultStep::Resume => {
                node.state.send_modify(|state| state.pause_count -= 1);
                if state.pause_count == 1 {
                    context.signal_node(host, libc::SIGCONT).await.map(|_| String::new())?
                } else {
                    String::new()
                }
            }
            FaultStep::AddLinkRule(rule, how) => {
                let has_bandwidth = |&path: &_| {
                    context.switch().is_ok_and(|it| it.conditions(path).combine(rule.conditions).bandwidth.is_some())
                };
                ensure!(
                    rule.conditions.cross_traffic == 0.0 || rule.paths.iter().all(has_bandwidth),
                    "some of its links have no bandwidth to fill"
                );
                self.link_rule = Some(rule);
                self.frames_at_start = self.set_link_rule(true).await?;
                how
            }
            FaultStep::RemoveLinkRule => {
                let frames = self.set_link_rule(false).await? - self.frames_at_start;
                if frames == 0 {
                    context.recorder.note(format!("Nothing was sent where fault {} hit {}.", self.hit_id.0, node.name));
                }
                format!("{frames} frames met it")
            }
            FaultStep::Intercept(interception) => {
                self.traffic_at_start = interception.install(context, host).await?;
                String::new()
            }
            FaultStep::StopIntercepting(interception) => {
                interception.remove(context, host, self.traffic_at_start).await?
            }
            FaultStep::ChangeRate(change) => {
                format!(
                    "the rate went to {:.0} a second",
                    context.workload_control.change_rate(self.hit_id.0, Some(change))
                )
            }
            FaultStep::RestoreRate => {
                context.workload_control.change_rate(self.hit_id.0, None);
                String::new()
            }
            FaultStep::Run(job) => tokio::select! {
                output = node.host.spawn_job(job).wait() => last_line(&output?),
                () = async { context.wait_for_phase(RunPhase::Recovering).await; sleep(POST_RUN_TIMEOUT).await } => {
                    bail!("it was still running {POST_RUN_TIMEOUT:?} after the end of the run")
                }
            },
            FaultStep::Command(command, length) => tokio::select! {
                output = node.host.spawn_job(NodeJob::Shell(command)).wait() => last_line(&output?),
                () = sleep(length.unwrap_or_default()), if length.is_some() => "it ran for as long as the fault lasted".into(),
                () = context.wait_for_phase(RunPhase::Recovering) => "it ran to the end".into(),
            },
            FaultStep::StartJob(job) => {
                self.is_stress_job = matches!(job, NodeJob::Spin(_) | NodeJob::Leak(_));
                self.task = Some(node.host.spawn_job(job));
                String::new()
            }
            FaultStep::StopJob => {
                let done = self.task.take().context("nothing was begun")?.stop().await;
                if self.is_stress_job { self.ignore_error_if_node_died(done).await? } else { done? }
            }
        })
    }

    /// For a node on another machine, whose agent's word would come too late for targets that are chosen just now.
    fn anticipate_remote_state(&self, step: &FaultStep) {
        let (context, host) = (self.context, self.host);
        match step {
            FaultStep::Terminate { .. } | FaultStep::Restart { .. } => context.mark_terminating(host, false),
            FaultStep::Leave { .. } => {
                context.workload_control.set_member(host, false);
                context.mark_terminating(host, false)
            }
            FaultStep::Start => context.nodes[host].state.send_modify(|state| state.is_member = true),
            FaultStep::All(steps) => steps.iter().for_each(|step| self.anticipate_remote_state(step)),
            _ => {}
        }
    }

    /// A job in the node's cgroup may be killed with the node: by the kernel if that frees too little, or by systemd.
    async fn ignore_error_if_node_died(&self, done: Result<String>) -> Result<String> {
        let ended = self.context.nodes[self.host]
            .wait_for_state(|state| !state.is_running || state.generation != self.generation);
        let is_excused = done.is_err() && self.was_running && timeout(Duration::from_secs(2), ended).await.is_ok();
        if is_excused { Ok(String::new()) } else { done }
    }

    /// Returns how many frames its paths have been given so far.
    async fn set_link_rule(&self, is_imposed: bool) -> Result<u64> {
        let (context, rule) = (self.context, self.link_rule.as_ref().context("no rule was imposed")?);
        let here = context.switch()?.set_rule(self.hit_id, is_imposed.then(|| rule.clone()));
        let Some(pool) = context.role.agent_pool() else { return Ok(here) };
        Ok(here + pool.set_link_rule(context, self.hit_id, rule, is_imposed).await?)
    }

    async fn apply_limit(&mut self, resource: LimitedResource, ramp: LimitRamp) -> Result<String> {
        let (context, node, firing, start) =
            (self.context, &self.context.nodes[self.host], self.hit_id.0, Instant::now());
        let set = async move |value| node.host.request(NodeAgentRequest::Limit(firing, resource, Some(value))).await;
        set(ramp.from).await?;
        let ramp_task = tokio::task::spawn_local(async move {
            for (time, value) in ramp.later_values() {
                tokio::time::sleep_until(start + time).await;
                if let Err(error) = set(value).await {
                    return context.recorder.note_failure(format!(
                        "The limit of fault {firing} on {} could not move on: {error}.",
                        node.name
                    ));
                }
            }
        });
        self.ramp = Some((ramp, start, ramp_task));
        let from = if ramp.steps > 0 { format!("from {} ", resource.describe(ramp.from)) } else { String::new() };
        Ok(format!("limited {from}to {}", resource.describe(ramp.to)))
    }

    /// Says so if the limit has not come to its last value.
    fn stop_ramp(&mut self, resource: LimitedResource) -> String {
        let Some((ramp, start, ramp_task)) = self.ramp.take() else { return String::new() };
        ramp_task.abort();
        let reached = ramp.value_at(start.elapsed());
        if start.elapsed() >= ramp.duration {
            return String::new();
        }
        let (output, node) =
            (format!("had come only to {}", resource.describe(reached)), &self.context.nodes[self.host]);
        self.context
            .recorder
            .note(format!("The limit of fault {} on {} {output} when it ended.", self.hit_id.0, node.name));
        format!("it {output}")
    }

    async fn start_node(&self, may_fail: bool) -> Result<String> {
        let (context, host, node) = (self.context, self.host, &self.context.nodes[self.host]);
        // Another fault may have been quicker.
        if node.current_state().is_running {
            return Ok(String::new());
        }
        node.state.send_modify(|state| state.may_fail_to_start = may_fail);
        context.start_node(host).await.map(|()| "started".into())
    }
}
