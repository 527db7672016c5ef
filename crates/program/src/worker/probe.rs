//! Tests which features of a campaign this machine allows, for `faultload doctor`.

use super::first_run;
use ::timed::{TimedModeHangLimits, TimedModeRun, TimedRunResourceUsage};
use anyhow::{Result, ensure};
use linux::privileges;
use sandbox::SandboxFileViewFactory;
use std::path::Path;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::kernel::VirtualWallClock;
use tracer::run::{ExactRunStopReason, ProgramLauncher, ProgramTermination};
use translator::{FaultSiteFilter, Translator, TranslatorStopCondition};

/// Runs a traced shell in the sandbox, and fails if that is impossible. Returns a note on each feature that campaigns
/// have to do without.
pub fn probe(mut sandbox: SandboxFileViewFactory) -> Result<Vec<String>> {
    let landlock_note =
        sandbox.landlock_reason().map(|why| format!("it holds only programs that write no files, as {}", why.cause));
    if landlock_note.is_none() {
        sandbox.make_writable(Path::new("/tmp"))?;
    }
    let script = if landlock_note.is_none() { "echo > faultload-probe" } else { "! command echo > faultload-probe" };
    let launcher = ProgramLauncher {
        sandbox,
        program: "/bin/sh".into(),
        arguments: ["sh", "-c", script].map(SerializableOsString::new).into(),
        environment: Vec::new(),
        directory: "/tmp".into(),
        stdin: None,
        stdin_in_memory: None,
        server: None,
        cpuid: Default::default(),
        shape: Default::default(),
        policy: Default::default(),
        limits: first_run::initial_limits()?,
        started: ProgramLauncher::wait_for_mtime_boundary()?,
    };
    let exact_mode_note = exact_mode_obstacle().map(|why| format!("every campaign is in timed mode, as {why}"));
    let termination = if exact_mode_note.is_some() {
        let allowance = TimedModeHangLimits::from_golden(&TimedRunResourceUsage::default(), Duration::from_secs(10));
        ExactRunStopReason::Ended(
            TimedModeRun::start(&launcher, VirtualWallClock::Frozen, None, &())?.finish(&allowance, &mut ())?,
        )
    } else {
        let translator = &mut Translator::new(FaultSiteFilter::default())?;
        let mut template = launcher.start(translator, None)?;
        template.fork()?.advance(translator, TranslatorStopCondition::END)?
    };
    ensure!(
        termination == ExactRunStopReason::Ended(ProgramTermination::Exit(0)),
        "a trial run in the sandbox went wrong: {termination:?}"
    );
    Ok(landlock_note.into_iter().chain(exact_mode_note).collect())
}

/// Returns the reason why this machine cannot run any program in exact mode, if there is one.
pub fn exact_mode_obstacle() -> Option<String> {
    privileges::blocked_tracer_syscall().map(|call| format!("the system call {call} is forbidden here"))
}
