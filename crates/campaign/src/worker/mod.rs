//! A worker: one process in a sandbox of its own, on one core, that injects the faults which it is sent.

mod budget;
mod debugger;
mod golden;
mod injector;
pub mod protocol;

use anyhow::{Context, Result, bail};
use golden::Bench;
use injector::Injector;
use linux::process;
use protocol::{Channel, Reply, Request};
use sandbox::{Host, Sandbox};
use std::io;
use std::os::fd::AsFd;

/// The argument with which the program starts itself as a worker.
pub const WORKER_COMMAND: &str = "worker";

/// The whole life of a worker. Returns its exit status.
pub fn serve() -> Result<i32> {
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    Ok(sandbox::enter(|host| {
        let host = host.context("there is no sandbox to be had; `faultload doctor` gives the fix");
        let Err(error) = host.and_then(|host| answer_all(host, &mut channel)) else { return 0 };
        // If this fails too, the coordinator has gone.
        let _ = channel.send(&Reply::Failed(format!("{error:#}")));
        2
    }))
}

fn answer_all(host: Host, channel: &mut Channel) -> Result<()> {
    let sandbox = Sandbox::new(host)?;
    let mut injector = match channel.receive()? {
        Some(Request::Prepare { setup, golden, core }) => {
            process::pin_to(core)?;
            let (bench, golden) = Bench::prepare(sandbox, *setup, golden.map(|golden| *golden))?;
            channel.send(&Reply::Prepared(golden.clone().into()))?;
            Injector::new(bench, golden)
        }
        Some(Request::Probe) => return golden::probe(sandbox).and_then(|()| channel.send(&Reply::Done)),
        _ => return Ok(()),
    };
    while let Some(request) = channel.receive()? {
        let reply = match request {
            Request::Inject(id) => Reply::Injected(injector.inject(id).with_context(|| format!("fault {id}"))?.into()),
            Request::Replay(id) => Reply::Injected(injector.inject_plainly(id)?.into()),
            Request::Debug(id) => debugger::serve(&mut injector, id).map(|()| Reply::Done)?,
            Request::Prepare { .. } | Request::Probe => bail!("the worker is prepared already"),
        };
        channel.send(&reply)?;
    }
    Ok(())
}
