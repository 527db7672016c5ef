//! Conducts one run: starts the nodes, the workload, the sensors and the faults, and ends them in order.

mod comeback;
mod diary;
mod existing;
mod node;
mod recorder;
mod stage;

pub use node::State;
pub use recorder::Recorder;
pub use stage::{Act, Shared, Stage};

use crate::control::{self, Door};
use crate::file::{ExperimentFile, Variant};
use crate::host::protocol::{Identity, Request};
use crate::host::{self, Born, Host, Line};
use crate::network::{self, Emulator, Fronts};
use crate::remote::{Call, Role};
use crate::workload::{self, Control, Order};
use crate::{faults, sensors};
use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use linux::netlink::Netlink;
use node::Node;
use results::ResultsFile;
use results::service::{Description, Record};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, interval, sleep_until};

const TICK: Duration = Duration::from_millis(100);

/// One run of one variant.
#[derive(Clone, Copy)]
pub struct Script<'a> {
    pub file: &'a ExperimentFile,
    pub variant: &'a Variant,
    /// In the results.
    pub name: &'a str,
    pub seed: u64,
    pub out: &'a Path,
    pub door: Option<&'a Door>,
}

/// How a run is getting on.
pub enum Progress {
    Starting {
        ready: usize,
        nodes: usize,
    },
    Measuring {
        elapsed: Duration,
        duration: Duration,
        up: usize,
        operations: u64,
        ok: u64,
    },
    /// The time is up, and the data is being read.
    Finishing,
    /// A line about something that has happened.
    News(String),
    /// The last.
    Done,
}

pub fn direct(script: Script, hosts: Vec<Born>, role: Role, show: &mut dyn FnMut(Progress)) -> Result<()> {
    let (mut recorder, writer) = Recorder::start(open_results(script)?)?;
    if let Role::Agent(understudy) = &role {
        recorder.tap = Some(Arc::new(understudy.tap()));
    }
    let (layout, (failures, mut failed)) = (&script.variant.layout, mpsc::unbounded_channel());
    let workload_network = layout.workload().map(|index| hosts[index].network.try_clone()).transpose()?;
    let fronts = Fronts::start(script.variant, &hosts, script.seed)?;
    let (hosts, lines): (Vec<_>, Vec<_>) = hosts.into_iter().map(|born| Host::over(born.socket)).unzip();
    let is_emulated = network::is_emulated(&script.variant.experiment);
    let stage: Shared = Box::leak(Box::new(Stage {
        variant: script.variant.clone(),
        seed: script.seed,
        nodes: layout.hosts.iter().zip(hosts).map(|(place, host)| Node::new(&place.name, host)).collect(),
        recorder,
        emulator: is_emulated.then(|| Emulator::start(script.variant, script.seed, role.tunnel())).transpose()?,
        role,
        fronts,
        roster: faults::Roster::of(&script.variant.experiment.faults),
        control: Arc::new(Control::new(script.variant)),
        act: watch::Sender::new(Act::Starting),
        firings: Default::default(),
        begun: tokio::sync::broadcast::Sender::new(4096),
        news: Default::default(),
        born: Instant::now(),
        origin: Instant::now().into(),
        log_watchers: Default::default(),
        failures,
    }));
    // Its tasks are left as they are when it ends, since the process does too.
    let tasks = Box::leak(Box::new(tokio::task::LocalSet::new()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = tasks.block_on(&runtime, async {
        script.door.map(|door| control::start(stage, door, script.name)).transpose()?;
        let mut ticks = interval(TICK);
        let watch = async {
            while !writer.is_finished() {
                ticks.tick().await;
                report(stage, show);
            }
        };
        let conduct = async {
            tokio::select! {
                biased;
                Some(error) = failed.recv() => Err(error),
                played = play(stage, lines, &script.file.directory, workload_network) => played,
                () = watch => Ok(()),
            }
        };
        match &stage.role {
            Role::Alone => conduct.await,
            Role::Controller(troupe) => troupe.attend(stage, conduct).await,
            Role::Agent(understudy) => {
                understudy.attend(stage, conduct).await;
                Ok(())
            }
        }
    });
    report(stage, show);
    show(Progress::Done);
    stage.recorder.close();
    writer.join().map_err(|_| anyhow!("the recorder has failed"))?.and(ended)
}

fn open_results(Script { file, variant, name, seed, out, .. }: Script) -> Result<ResultsFile> {
    let (experiment, mut results) = (&variant.experiment, ResultsFile::open(out)?);
    let nodes = variant.layout.nodes().iter();
    results.add_service(&Description {
        variant: name,
        name: &file.name,
        seed,
        experiment: file.text(),
        vars: serde_json::to_string(&variant.vars)?,
        duration_s: variant.duration().as_secs_f64(),
        check: experiment.workload.as_ref().and_then(workload::checker_for),
        nodes: nodes.map(|node| (&*node.name, &*node.group, node.site.as_deref(), node.address.to_string())).collect(),
    })?;
    Ok(results)
}

fn report(stage: &Stage, show: &mut dyn FnMut(Progress)) {
    // An agent's news goes to the controller.
    if matches!(stage.role, Role::Agent(_)) {
        return;
    }
    stage.news.take().into_iter().for_each(|line| show(Progress::News(line)));
    let count = |is: fn(State) -> bool| stage.nodes.iter().filter(|node| is(node.now())).count();
    show(match *stage.act.borrow() {
        Act::Starting => {
            let nodes = stage.variant.layout.nodes().iter().filter(|node| !node.is_spare).count();
            Progress::Starting { ready: count(|state| state.is_ready), nodes }
        }
        Act::Measuring => {
            let (duration, (operations, ok)) = (stage.variant.duration(), stage.control.counts());
            let elapsed = Duration::from_secs_f64(stage.now()).min(duration);
            stage.recorder.record(Record::Measured(elapsed.as_secs_f64()));
            Progress::Measuring { elapsed, duration, up: count(|state| state.is_running), operations, ok }
        }
        Act::Draining | Act::Healing => Progress::Finishing,
    });
}

fn identity(stage: &Stage, index: usize, directory: &Path) -> Identity {
    let Variant { layout, experiment, vars, .. } = &stage.variant;
    let place = &layout.hosts[index];
    let own = [
        ("NODE", place.name.clone()),
        ("NODE_GROUP", place.group.clone()),
        ("NODE_INDEX", place.number.to_string()),
        ("NODE_IP", place.address.to_string()),
        ("NODE_DIR", host::directory_of(&place.name).display().to_string()),
        ("EXPERIMENT_DIR", directory.display().to_string()),
        ("FAULTLOAD_SEED", crate::guard::seed_of(stage, index).to_string()),
    ];
    Identity {
        name: place.name.clone(),
        index,
        addresses: layout.hosts.iter().map(|host| host.address).collect(),
        hosts_file: layout.hosts_file(),
        variables: vars.clone().into_iter().chain(own.map(|(name, value)| (name.into(), value))).collect(),
        equipment: faults::equipment(&experiment.faults, layout, index),
        user: experiment.nodes.get(&place.group).and_then(|group| group.user.clone()),
    }
}

async fn set_up_hosts(stage: Shared, lines: Vec<Line>, directory: &Path) -> Result<()> {
    let is_here = |index: &usize| stage.variant.layout.is_here(*index);
    for (index, line) in lines.into_iter().enumerate().filter(|(index, _)| is_here(index)) {
        let name = &*stage.nodes[index].name;
        stage.spawn(async move { line.serve(|event| stage.hear(index, event)).await.context(name) });
    }
    let set_up = |(index, node): (usize, &'static Node)| async move {
        let request = Request::SetUp(identity(stage, index, directory).into());
        node.host.ask(request).await.with_context(|| format!("cannot set up the host of {}", node.name))
    };
    try_join_all(stage.nodes.iter().enumerate().filter(|(index, _)| is_here(index)).map(set_up)).await?;
    let netlink = Netlink::open()?;
    let bridge = stage.emulator.is_none().then_some(network::BRIDGE);
    (0..stage.nodes.len()).filter(is_here).map(network::port_of).chain(bridge).try_for_each(|port| netlink.settle(port))
}

async fn play(stage: Shared, lines: Vec<Line>, directory: &Path, workload_network: Option<OwnedFd>) -> Result<()> {
    set_up_hosts(stage, lines, directory).await?;
    sensors::watch_logs(stage)?;
    crate::guard::record_requested_faults(stage);
    let troupe = match &stage.role {
        Role::Agent(understudy) => return understudy.play(stage).await,
        role => role.troupe(),
    };
    let tell_agents = async |call: fn() -> Call| match troupe {
        Some(troupe) => troupe.ask_all(call).await,
        None => Ok(()),
    };
    if let Some(troupe) = troupe {
        troupe.meet(stage).await?;
    }
    stage.start_all().await?;
    stage.await_managers().await?;
    stage.note_shared_networks();
    let clients = workload_network.map(|network| workload::Clients::start(stage, network)).transpose()?;
    let tell = async |order| match &clients {
        Some(clients) => clients.carry_out(order).await,
        None => Ok(()),
    };
    tell(Order::Prepare).await?;
    stage.run_preludes().await?;
    tell_agents(|| Call::RunPreludes).await?;
    sensors::start(stage).await?;
    tell_agents(|| Call::StartSensors).await?;

    stage.set_origin(if let Some(troupe) = troupe { troupe.begin(stage).await? } else { Instant::now() });
    stage.enter(Act::Measuring);
    let duration = stage.variant.duration();
    let conduct = async {
        let time_up = async {
            sleep_until(stage.instant_of(duration)).await;
            stage.recorder.record(Record::Measured(duration.as_secs_f64()));
            stage.enter(Act::Draining);
            Ok(())
        };
        tokio::try_join!(time_up, tell(Order::Run { origin: stage.instant_of(Duration::ZERO), duration }))?;
        stage.enter(Act::Healing);
        Ok(())
    };
    tokio::try_join!(conduct, faults::run_all(stage))?;

    stage.await_comebacks().await;
    tell_agents(|| Call::Finish).await?;
    tell(Order::Inspect { running: stage.nodes.iter().map(|node| node.now().is_running).collect() }).await?;
    stage.note_the_end();
    stage.recorder.record(Record::Finished);
    Ok(())
}
