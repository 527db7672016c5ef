//! The ptrace stop loop.
//!
//! [`run_stop_loop`] waits for the threads of a [`TraceeSet`], passes each stop to a [`TraceeStopHandler`], and resumes
//! the thread with the signal that it was about to receive. A thread can be killed at any time, even while it is
//! stopped, so an error in handling a stop is ignored if the thread turns out to be dead. Every other error reaches the
//! handler.

use anyhow::Result;
use linux::process::Pid;
use linux::tracee::{TraceeEvent, TraceeSet, TraceeStop};
use std::process::ExitStatus;
use std::time::Duration;

/// What the stop loop does next, as its handler decides before each wait.
pub enum StopLoopControl<T> {
    /// Wait at most this long for the next event.
    Wait(Duration),
    /// Pass a thread that was [held](TraceeStopAction::Hold) to [`TraceeStopHandler::on_release`].
    Release(Pid),
    /// Leave the loop with this result.
    Finish(T),
}

/// What the stop loop does with a thread once the handler has dealt with its stop.
pub enum TraceeStopAction<T> {
    /// Resume the thread. If it stopped for a signal, deliver that signal.
    Resume,
    /// Resume the thread, and discard the signal that it stopped for.
    ResumeWithoutSignal,
    /// Leave the thread stopped until the handler [releases](StopLoopControl::Release) it.
    Hold,
    /// Handle this further stop, into which the handler has run the thread.
    Handle(TraceeStop),
    /// Leave the loop with this result, and the thread stopped.
    Finish(T),
}

/// The policy of one use of the stop loop. It owns the traced threads, and decides what happens at each of their stops.
pub trait TraceeStopHandler {
    /// The result with which the handler ends the loop.
    type Output;

    /// The threads that the loop waits for and resumes.
    fn tracees(&mut self) -> &mut impl TraceeSet;

    /// Decides whether the loop waits for another event, and for how long.
    fn next_step(&mut self) -> Result<StopLoopControl<Self::Output>>;

    /// Deals with a stop of one thread.
    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<Self::Output>>;

    /// Whether a thread that is being resumed should stop again when it next leaves or enters a system call.
    fn stops_at_syscalls(&self, _thread: Pid) -> bool {
        false
    }

    /// Finishes dealing with the stop of a thread that was held.
    fn on_release(&mut self, _thread: Pid) -> Result<TraceeStopAction<Self::Output>> {
        Ok(TraceeStopAction::Resume)
    }

    /// Takes note of a new thread or process. The loop then resumes the parent.
    fn on_spawn(&mut self, _parent: Option<Pid>, _child: Pid, _is_thread: bool) {}

    /// Takes note of a thread that has exited.
    fn on_exit(&mut self, _thread: Pid, _status: ExitStatus) -> Result<()> {
        Ok(())
    }

    /// Decides what follows an error in handling or resuming a thread that is still alive. By default it ends the loop.
    fn on_error(&mut self, _thread: Pid, error: anyhow::Error) -> Result<()> {
        Err(error)
    }
}

/// Serves the handler's threads until the handler finishes or fails. The threads must be running, or be about to report
/// a stop. If they all exit first, the error is [`AllTraceesExited`](linux::tracee::AllTraceesExited).
pub fn run_stop_loop<H: TraceeStopHandler>(handler: &mut H) -> Result<H::Output> {
    loop {
        let (thread, served) = match handler.next_step()? {
            StopLoopControl::Finish(output) => return Ok(output),
            StopLoopControl::Release(thread) => {
                (thread, handler.on_release(thread).and_then(|action| carry_out(handler, thread, 0, action)))
            }
            StopLoopControl::Wait(timeout) => match handler.tracees().next_event(timeout)? {
                None => continue,
                Some(TraceeEvent::Exited(thread, status)) => {
                    handler.on_exit(thread, status)?;
                    continue;
                }
                Some(TraceeEvent::Spawned { parent, child, is_thread }) => {
                    handler.on_spawn(parent, child, is_thread);
                    let Some(parent) = parent else { continue };
                    (parent, carry_out(handler, parent, 0, TraceeStopAction::Resume))
                }
                Some(TraceeEvent::Stopped(thread, stop)) => (thread, serve_stop(handler, thread, stop)),
            },
        };
        match served {
            Ok(Some(output)) => return Ok(output),
            Ok(None) => {}
            Err(_) if handler.tracees().has_died(thread) => {}
            Err(error) => handler.on_error(thread, error)?,
        }
    }
}

/// Passes a stop to the handler and does what it asks. Returns the loop's result if the handler has finished.
fn serve_stop<H: TraceeStopHandler>(handler: &mut H, thread: Pid, stop: TraceeStop) -> Result<Option<H::Output>> {
    let pending_signal = if let TraceeStop::Signal(signal) = stop { signal } else { 0 };
    let action = handler.on_stop(thread, stop)?;
    carry_out(handler, thread, pending_signal, action)
}

fn carry_out<H: TraceeStopHandler>(
    handler: &mut H,
    thread: Pid,
    pending_signal: i32,
    action: TraceeStopAction<H::Output>,
) -> Result<Option<H::Output>> {
    let signal = match action {
        TraceeStopAction::Resume => pending_signal,
        TraceeStopAction::ResumeWithoutSignal => 0,
        TraceeStopAction::Hold => return Ok(None),
        TraceeStopAction::Handle(stop) => return serve_stop(handler, thread, stop),
        TraceeStopAction::Finish(output) => return Ok(Some(output)),
    };
    let stop_at_syscalls = handler.stops_at_syscalls(thread);
    handler.tracees().resume_thread(thread, signal, stop_at_syscalls)?;
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::{Context, bail};
    use linux::tracee::Tracee;
    use std::collections::VecDeque;

    const THREAD: Pid = Pid::from_raw(7);

    /// Plays back events, answers each stop with the next action or else with an error, and records what is resumed.
    #[derive(Default)]
    struct ScriptedStopLoopMock {
        events: VecDeque<TraceeEvent>,
        actions: VecDeque<TraceeStopAction<()>>,
        held: Option<Pid>,
        is_dead: bool,
        /// The signal of each resumption.
        resumed: Vec<i32>,
    }

    impl TraceeSet for ScriptedStopLoopMock {
        fn next_event(&mut self, _: Duration) -> Result<Option<TraceeEvent>> {
            Ok(self.events.pop_front())
        }

        fn tracee_mut(&mut self, _: Pid) -> Result<&mut Tracee> {
            bail!("a script has no real threads")
        }

        fn has_died(&mut self, _: Pid) -> bool {
            self.is_dead
        }

        fn resume_thread(&mut self, _: Pid, signal: i32, _: bool) -> Result<()> {
            self.resumed.push(signal);
            Ok(())
        }
    }

    impl TraceeStopHandler for ScriptedStopLoopMock {
        type Output = ();

        fn tracees(&mut self) -> &mut impl TraceeSet {
            self
        }

        fn next_step(&mut self) -> Result<StopLoopControl<()>> {
            if !self.events.is_empty() {
                return Ok(StopLoopControl::Wait(Duration::ZERO));
            }
            Ok(self.held.take().map_or(StopLoopControl::Finish(()), StopLoopControl::Release))
        }

        fn on_stop(&mut self, _: Pid, _: TraceeStop) -> Result<TraceeStopAction<()>> {
            self.actions.pop_front().context("the handler failed")
        }
    }

    fn script<const N: usize>(stop: TraceeStop, actions: [TraceeStopAction<()>; N]) -> ScriptedStopLoopMock {
        ScriptedStopLoopMock {
            events: [TraceeEvent::Stopped(THREAD, stop)].into(),
            actions: actions.into(),
            ..ScriptedStopLoopMock::default()
        }
    }

    fn resumptions(mut script: ScriptedStopLoopMock) -> Vec<i32> {
        run_stop_loop(&mut script).unwrap();
        script.resumed
    }

    #[test]
    fn a_signal_is_forwarded_unless_the_handler_discards_it() {
        let signal = TraceeStop::Signal(libc::SIGTERM);
        assert_eq!(resumptions(script(signal, [TraceeStopAction::Resume])), [libc::SIGTERM]);
        assert_eq!(resumptions(script(signal, [TraceeStopAction::ResumeWithoutSignal])), [0]);
    }

    #[test]
    fn a_signal_that_the_handler_steps_into_is_not_lost() {
        let actions = [TraceeStopAction::Handle(TraceeStop::Signal(libc::SIGSEGV)), TraceeStopAction::Resume];
        assert_eq!(resumptions(script(TraceeStop::Paused, actions)), [libc::SIGSEGV]);
    }

    #[test]
    fn a_held_thread_resumes_only_when_it_is_released() {
        let held = || script(TraceeStop::SyscallEntry { foreign: false }, [TraceeStopAction::Hold]);
        assert!(resumptions(held()).is_empty());
        assert_eq!(resumptions(ScriptedStopLoopMock { held: Some(THREAD), ..held() }), [0]);
    }

    #[test]
    fn the_parent_of_a_new_thread_is_resumed() {
        let spawn = |parent| TraceeEvent::Spawned { parent, child: Pid::from_raw(8), is_thread: true };
        assert_eq!(
            resumptions(ScriptedStopLoopMock {
                events: [spawn(None), spawn(Some(THREAD))].into(),
                ..ScriptedStopLoopMock::default()
            }),
            [0]
        );
    }

    #[test]
    fn only_the_death_of_the_thread_excuses_an_error() {
        assert!(run_stop_loop(&mut script(TraceeStop::Paused, [])).is_err());
        assert!(run_stop_loop(&mut ScriptedStopLoopMock { is_dead: true, ..script(TraceeStop::Paused, []) }).is_ok());
    }
}
