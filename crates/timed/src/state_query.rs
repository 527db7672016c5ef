//! Runs the command of `--state` after the program has ended, while its server still holds the data.

use crate::server::{ServerStage, TimedRunProcessRole};
use crate::state::TimedModeRun;
use anyhow::Result;
use linux::process;
use std::time::{Duration, Instant};
use tracer::run::ProgramTermination;
use tracer::stop_loop::StopLoopControl;

/// The longest time for which the server may go on working on what the program sent last.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

impl TimedModeRun {
    /// Kills what is left of the program, if the server's state is wanted. Returns whether it is.
    pub(crate) fn begin_state_query(&mut self) -> bool {
        let Some(server) = self.server.as_mut().filter(|server| server.commands.state.is_some()) else { return false };
        server.stage = ServerStage::Draining { since: Instant::now() };
        for (&pid, _) in self.processes.iter().filter(|(_, process)| process.role == TimedRunProcessRole::Program) {
            // This fails only for a process that has just ended.
            let _ = process::send_signal(pid, libc::SIGKILL);
        }
        true
    }

    /// Whether the program's part of the run is over, so that nothing more is recorded about its processes.
    pub(crate) fn is_querying_state(&self) -> bool {
        let stage = self.server.as_ref().map(|server| server.stage);
        matches!(stage, Some(ServerStage::Draining { .. } | ServerStage::Querying { .. }))
    }

    /// Starts the command once the server is idle, and ends the stop loop when the command has ended or is overdue.
    /// The loop's result then has no meaning.
    pub(crate) fn advance_state_query(&mut self) -> Result<StopLoopControl<ProgramTermination>> {
        let has_drained = !self.has_program_threads() && self.has_server_settled();
        let has_answer = self.files.server_state.get().is_some();
        let Some(server) = &mut self.server else { return Ok(StopLoopControl::Finish(ProgramTermination::Exit(0))) };
        match server.stage {
            ServerStage::Draining { since } if has_drained || since.elapsed() > MAX_DRAIN_TIME => {
                server.stage = ServerStage::Querying { since: Instant::now() };
                server.state_gate.open(1)?;
            }
            ServerStage::Querying { since } if has_answer || since.elapsed() > server.commands.timeout => {
                return Ok(StopLoopControl::Finish(ProgramTermination::Exit(0)));
            }
            _ => {}
        }
        Ok(StopLoopControl::Wait(POLL_INTERVAL))
    }
}
