//! A campaign's worker: a process with its own sandbox and core, which injects the faults that the coordinator sends.
//!
//! A worker tries exact mode first. It uses timed mode if the options ask for it, or if the machine or the program does
//! not allow exact mode.

mod context;
mod crash;
mod engine;
mod exact;
mod first_run;
mod limitations;
mod probe;
pub mod protocol;
mod related_files;
mod row;
mod sanitizers;
mod standard_input;
mod timed;

use crate::redaction::CampaignSecrets;
use anyhow::{Context, Result, bail};
use channel::JsonLinesChannel;
use engine::PreparedEngine;
use first_run::NeedsTimedMode;
use linux::process;
use protocol::{GoldenProfile, WorkerReply, WorkerRequest, WorkerSetup};
use sandbox::cgroup::Cgroup;
use sandbox::{SandboxFileViewFactory, SandboxHostContext};
use standard_input::StdinTrialResult;
use std::io;
use std::os::fd::AsFd;

/// The argument with which faultload starts itself as a worker.
pub const WORKER_COMMAND: &str = "worker";

/// Enters the sandbox and answers the coordinator's requests until they end. Returns the worker's exit status.
pub fn serve() -> Result<i32> {
    let mut channel = JsonLinesChannel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let mut first = channel.receive()?;
    // The cgroups are opened first, because the host's files are read-only inside the sandbox.
    let mut cgroup = match &first {
        Some(WorkerRequest::Prepare { setup, .. }) if !setup.cgroups.is_empty() => Some(Cgroup::open(&setup.cgroups)?),
        _ => None,
    };
    let secrets = match &first {
        Some(WorkerRequest::Prepare { setup, .. }) => CampaignSecrets::new(&setup.spec),
        _ => CampaignSecrets::new(&Default::default()),
    };
    Ok(sandbox::enter_or_landlock(|host| {
        let Err(error) =
            host.and_then(|host| serve_requests(host, cgroup.take(), first.take(), &secrets, &mut channel))
        else {
            return 0;
        };
        let reply = match error
            .chain()
            .next()
            .and_then(|outermost| outermost.downcast_ref::<sandbox::MissingPrerequisiteError>())
        {
            Some(setup_error) => WorkerReply::NoSandbox(setup_error.clone()),
            None if let Some(&StdinTrialResult { is_read }) = error.downcast_ref() => {
                WorkerReply::TriedStdin { is_read }
            }
            None => WorkerReply::Failed(secrets.redact(&format!("{error:#}"))),
        };
        // If this fails too, the coordinator has gone.
        let _ = channel.send(&reply);
        2
    }))
}

/// Chooses the mode and makes the golden runs. `known` is the golden profile, if another worker has made it.
fn prepare(
    sandbox: SandboxFileViewFactory,
    cgroup: Option<Cgroup>,
    mut setup: WorkerSetup,
    known: Option<GoldenProfile>,
) -> Result<PreparedEngine> {
    setup.conditions = known.as_ref().map(|golden| golden.conditions.clone()).or(setup.conditions);
    let reason = match setup.conditions.as_ref().and_then(|conditions| conditions.timed.as_ref()) {
        Some(timed) => timed.reason.clone(),
        None if setup.spec.has_model(models::FaultModelName::Resource) => "limits need native runs".into(),
        None if setup.spec.server.is_some() => "--server needs it".into(),
        None if setup.spec.timed => "--timed asks for it".into(),
        None if let Some(obstacle) = probe::exact_mode_obstacle() => obstacle,
        None => match exact::prepare(sandbox.clone(), &setup, known.clone()) {
            Err(error) if setup.conditions.is_none() => error.downcast::<NeedsTimedMode>()?.to_string(),
            ready => return ready,
        },
    };
    timed::prepare(sandbox, cgroup, &setup, known, reason)
}

fn serve_requests(
    host: SandboxHostContext,
    cgroup: Option<Cgroup>,
    first: Option<WorkerRequest>,
    secrets: &CampaignSecrets,
    channel: &mut JsonLinesChannel,
) -> Result<()> {
    let sandbox = SandboxFileViewFactory::new(host)?;
    let mut engine = match first {
        Some(WorkerRequest::Prepare { setup, golden, core }) => {
            process::pin_to_core(core)?;
            if setup.spec.explores_crashes() {
                return crash::serve(sandbox, *setup, golden.map(|golden| *golden), secrets, channel);
            }
            let (engine, mut golden, plan) = prepare(sandbox, cgroup, *setup, golden.map(|golden| *golden))?;
            golden.notes = golden.notes.iter().map(|note| secrets.redact(note)).collect();
            channel.send(&WorkerReply::Prepared((golden, plan).into()))?;
            engine
        }
        Some(WorkerRequest::Probe) => return Ok(channel.send(&WorkerReply::Probed(probe::probe(sandbox)?))?),
        _ => return Ok(()),
    };
    while let Some(request) = channel.receive()? {
        let mut reply = match request {
            WorkerRequest::Inject(request) => {
                WorkerReply::Injected(engine.inject(&request).with_context(|| format!("fault {}", request.id))?.into())
            }
            WorkerRequest::Replay(request) => WorkerReply::Injected(engine.replay(&request)?.into()),
            WorkerRequest::Debug(request) => engine.debug(&request).map(|()| WorkerReply::Done)?,
            WorkerRequest::Prepare { .. } | WorkerRequest::Probe | WorkerRequest::AdoptCrashPlan(_) => {
                bail!("the worker is prepared already")
            }
        };
        if let WorkerReply::Injected(report) = &mut reply {
            secrets.redact_row(&mut report.row, &mut report.differences);
        }
        channel.send(&reply)?;
    }
    Ok(())
}
