//! Lets gdb drive a faulted run over its remote protocol. The run stays in the sandbox, and gdb outside.
//!
//! gdb sees the process that gets the fault, with all its threads. The other processes run unseen, and the scheduler
//! chooses the threads as in the campaign, whichever of them gdb resumes.

mod session;
mod socket;
mod target;

use super::injector::ExactModeInjector;
use crate::plan::InjectionRequest;
use anyhow::{Error, Result, anyhow, bail};
use gdbstub::conn::ConnectionExt;
use gdbstub::stub::GdbStub;
use gdbstub::stub::run_blocking::{BlockingEventLoop, Event, WaitForStopReasonError};
use session::{GdbServerSession, GdbStopReason};
use socket::GdbStubSocket;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use tracer::run::ExactModeRun;
use translator::Translator;

/// Injects a fault, and serves one gdb connection on the listening socket that is the worker's stdout.
pub fn serve(injector: &mut ExactModeInjector, request: &InjectionRequest) -> Result<()> {
    let (mut run, resolved) = injector
        .advance_to_fault(request)?
        .or_else(|missed| bail!("fault {} was not injected: {}", request.id, missed.row.fault))?;
    injector.arm(&mut run, &resolved)?;
    injector.budget.preempt_once_overdue(&mut run, &resolved.report.row);
    serve_run(run, &mut injector.translators[request.model])
}

/// Serves one gdb connection for a run that is stopped in the thread which gdb is to start in.
pub fn serve_run(run: ExactModeRun, translator: &mut Translator) -> Result<()> {
    let listener = UnixListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut session = GdbServerSession::new(run, translator)?;
    match GdbStub::new(GdbStubSocket::new(listener.accept()?.0)).run_blocking::<GdbServerSession>(&mut session) {
        Err(error) if error.is_target_error() => {
            Err(error.into_target_error().unwrap_or(anyhow!("the debugger failed")))
        }
        // A broken connection only means that gdb has gone.
        _ => Ok(()),
    }
}

impl BlockingEventLoop for GdbServerSession<'_> {
    type Target = Self;
    type Connection = GdbStubSocket;
    type StopReason = GdbStopReason;

    fn wait_for_stop_reason(
        session: &mut Self,
        connection: &mut GdbStubSocket,
    ) -> Result<Event<GdbStopReason>, WaitForStopReasonError<Error, io::Error>> {
        loop {
            if let Some(reason) = session.run_briefly().map_err(WaitForStopReasonError::Target)? {
                return Ok(Event::TargetStopped(reason));
            }
            if connection.peek().map_err(WaitForStopReasonError::Connection)?.is_some() {
                return connection.read().map(Event::IncomingData).map_err(WaitForStopReasonError::Connection);
            }
        }
    }

    fn on_interrupt(session: &mut Self) -> Result<Option<GdbStopReason>> {
        session.interrupt().map(Some)
    }
}
