//! Tries what this machine allows a campaign, for `doctor`.

use super::trial;
use crate::Text;
use crate::crowd::{Allowance, Crowd, Usage};
use crate::kernel::Date;
use crate::run::{Ending, Launcher, Progress};
use anyhow::{Result, ensure};
use clock::{Clock, Sites, Until};
use linux::privileges;
use sandbox::Sandbox;
use std::path::Path;
use std::time::Duration;

/// Fails if no traced process can run contained. Otherwise gives what it is denied, each as "cause; fix".
pub fn probe(mut sandbox: Sandbox) -> Result<Vec<String>> {
    let fenced = sandbox.fenced().map(|why| format!("it holds only programs that write no files, as {why}"));
    if fenced.is_none() {
        sandbox.open_up(Path::new("/tmp"))?;
    }
    let script = if fenced.is_none() { "echo > faultload-probe" } else { "! command echo > faultload-probe" };
    let launcher = Launcher {
        sandbox,
        program: "/bin/sh".into(),
        arguments: ["sh", "-c", script].map(Text::new).into(),
        environment: Vec::new(),
        directory: "/tmp".into(),
        stdin: None,
        cpuid: Default::default(),
        limits: trial::generous_limits()?,
        started: Launcher::wait_for_fresh_times()?,
    };
    let no_clock = obstacle_to_the_clock().map(|why| format!("every campaign is in timed mode, as {why}"));
    let ending = if no_clock.is_some() {
        let allowance = Allowance::beyond(&Usage::default(), Duration::from_secs(10));
        Progress::Ended(Crowd::start(&launcher, Date::Still, None, &())?.finish(&allowance, &mut ())?)
    } else {
        let clock = &mut Clock::new(Sites::default())?;
        let mut pilot = launcher.start(clock, None)?;
        pilot.fork()?.advance(clock, Until::END)?
    };
    ensure!(ending == Progress::Ended(Ending::Exit(0)), "a trial run in the sandbox went wrong: {ending:?}");
    Ok(fenced.into_iter().chain(no_clock).collect())
}

/// Why no program can run in exact mode here, if that is so.
pub fn obstacle_to_the_clock() -> Option<String> {
    privileges::denied_to_tracers().map(|call| format!("the system call {call} is forbidden here"))
}
