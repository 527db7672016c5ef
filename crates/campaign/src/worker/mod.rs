//! A worker: one process in a sandbox of its own, on one core, that injects the faults which it is sent.

mod bench;
mod exact;
mod probe;
pub mod protocol;
mod timed;
mod trial;

use crate::plan::{Order, Plan};
use anyhow::{Context, Result, bail};
use linux::process;
use protocol::{Channel, Golden, Reply, Report, Request, Setup};
use sandbox::cgroup::Cgroup;
use sandbox::{Host, Sandbox};
use std::io;
use std::os::fd::AsFd;
use trial::NeedsTimedMode;

/// The argument with which the program starts itself as a worker.
pub const WORKER_COMMAND: &str = "worker";

/// One of the two modes.
trait Engine {
    fn inject(&mut self, order: &Order) -> Result<Report>;
    fn replay(&mut self, order: &Order) -> Result<Report>;
    fn debug(&mut self, order: &Order) -> Result<()>;
}

type Ready = (Box<dyn Engine>, Golden, Plan);

/// The whole life of a worker. Returns its exit status.
pub fn serve() -> Result<i32> {
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let mut first = channel.receive()?;
    // Inside, the real files are read-only.
    let mut cgroup = match &first {
        Some(Request::Prepare { setup, .. }) if !setup.cgroups.is_empty() => Some(Cgroup::open(&setup.cgroups)?),
        _ => None,
    };
    Ok(sandbox::enter_or_fence(|host| {
        let Err(error) = host.and_then(|host| answer_all(host, cgroup.take(), first.take(), &mut channel)) else {
            return 0;
        };
        // If this fails too, the coordinator has gone.
        let _ = channel.send(&Reply::Failed(format!("{error:#}")));
        2
    }))
}

fn prepare(sandbox: Sandbox, cgroup: Option<Cgroup>, mut setup: Setup, known: Option<Golden>) -> Result<Ready> {
    setup.conditions = known.as_ref().map(|golden| golden.conditions.clone()).or(setup.conditions);
    let reason = match setup.conditions.as_ref().and_then(|conditions| conditions.timed.as_ref()) {
        Some(timed) => timed.reason.clone(),
        None if setup.spec.has(crate::ModelName::Resource) => "limits need native runs".into(),
        None if setup.spec.timed => "--timed asks for it".into(),
        None if let Some(obstacle) = probe::obstacle_to_the_clock() => obstacle,
        None => match exact::prepare(sandbox.clone(), &setup, known.clone()) {
            Err(error) if setup.conditions.is_none() => error.downcast::<NeedsTimedMode>()?.to_string(),
            ready => return ready,
        },
    };
    timed::prepare(sandbox, cgroup, &setup, known, reason)
}

fn answer_all(host: Host, cgroup: Option<Cgroup>, first: Option<Request>, channel: &mut Channel) -> Result<()> {
    let sandbox = Sandbox::new(host)?;
    let mut engine = match first {
        Some(Request::Prepare { setup, golden, core }) => {
            process::pin_to(core)?;
            let (engine, golden, plan) = prepare(sandbox, cgroup, *setup, golden.map(|golden| *golden))?;
            channel.send(&Reply::Prepared((golden, plan).into()))?;
            engine
        }
        Some(Request::Probe) => return channel.send(&Reply::Probed(probe::probe(sandbox)?)),
        _ => return Ok(()),
    };
    while let Some(request) = channel.receive()? {
        let reply = match request {
            Request::Inject(order) => {
                Reply::Injected(engine.inject(&order).with_context(|| format!("fault {}", order.id))?.into())
            }
            Request::Replay(order) => Reply::Injected(engine.replay(&order)?.into()),
            Request::Debug(order) => engine.debug(&order).map(|()| Reply::Done)?,
            Request::Prepare { .. } | Request::Probe => bail!("the worker is prepared already"),
        };
        channel.send(&reply)?;
    }
    Ok(())
}
