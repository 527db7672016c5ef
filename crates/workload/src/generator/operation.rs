//! Performs one operation within its timeout, and decides whether it happened, did not happen, or may have.

use super::exchange::{self, WorkloadOperation};
use super::state::LoadGenerator;
use crate::driver::{WorkloadOperationResult, WorkloadProtocolDriver};
use results::service::{
    OperationAction, OperationFailureMode, OperationOutcome, ServiceEventRecord, WorkloadOperationRow,
};
use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// The longest wait for an answer after its operation has timed out.
const MAX_LATE_ANSWER_WAIT: Duration = Duration::from_secs(2);

/// A wait for a free connection is counted as long from this length on.
const LONG_QUEUE_WAIT: Duration = Duration::from_millis(20);

/// An operation that the load generator is about to send.
pub struct DueOperation {
    /// When the operation is due, in seconds from the start of the measured time.
    pub start_s: f64,
    /// The target whose turn it is, or `None` if every target has left the service.
    pub node: Option<usize>,
    pub operation: WorkloadOperation,
}

/// How the attempt to perform one operation ended, as the client saw it.
pub enum OperationAttemptEnd {
    Answered(WorkloadOperationResult),
    /// The connection could not be made, or it broke.
    Broken {
        error: io::Error,
        was_sent: bool,
    },
    /// The timeout passed before the operation had a connection.
    NeverSent,
    /// The operation was sent, and the timeout passed without an answer.
    TimedOut {
        /// The answer, if it came soon afterwards and was a success.
        late_success: Option<WorkloadOperationResult>,
    },
}

impl OperationAttemptEnd {
    /// The service's answer, if that says that the operation was carried out, even if it came too late.
    pub fn success(&self) -> Option<&WorkloadOperationResult> {
        match self {
            Self::Answered(result) => Some(result).filter(|result| result.is_success()),
            Self::TimedOut { late_success } => late_success.as_ref(),
            Self::Broken { .. } | Self::NeverSent => None,
        }
    }
}

/// Why an operation did not succeed, in the terms of the `operations` view.
#[derive(Debug, PartialEq)]
pub struct OperationFailure {
    pub outcome: OperationOutcome,
    mode: OperationFailureMode,
    pub detail: String,
}

/// Classifies the end of an attempt. Returns `None` for a success.
pub fn classify(end: OperationAttemptEnd, action: OperationAction) -> Option<OperationFailure> {
    use OperationOutcome::{Failed, Unknown, Wrong};
    // An operation that only reads has changed nothing, whatever its error.
    let in_doubt = if action.is_read_only() { Failed } else { Unknown };
    let (outcome, mode, detail) = match end {
        OperationAttemptEnd::Answered(WorkloadOperationResult::Wrong(detail)) => {
            (Wrong, OperationFailureMode::Wrong, detail)
        }
        OperationAttemptEnd::Answered(WorkloadOperationResult::Rejected(detail)) => {
            (Failed, OperationFailureMode::Error, detail)
        }
        OperationAttemptEnd::Answered(WorkloadOperationResult::Indeterminate(detail)) => {
            (in_doubt, OperationFailureMode::Error, detail)
        }
        OperationAttemptEnd::Answered(_) => return None,
        OperationAttemptEnd::Broken { error, was_sent: true } => {
            (in_doubt, OperationFailureMode::Error, error.to_string())
        }
        OperationAttemptEnd::Broken { error, was_sent: false } => {
            (Failed, OperationFailureMode::Error, error.to_string())
        }
        OperationAttemptEnd::NeverSent => (Failed, OperationFailureMode::NoAnswer, "no connection in time".into()),
        OperationAttemptEnd::TimedOut { late_success: Some(_) } => {
            (Unknown, OperationFailureMode::Late, "timed out".into())
        }
        OperationAttemptEnd::TimedOut { late_success: None } => {
            (Unknown, OperationFailureMode::NoAnswer, "timed out".into())
        }
    };
    Some(OperationFailure { outcome, mode, detail })
}

/// Adds one to a counter for as long as it lives, so the count stays right if its future is cancelled.
struct CounterGuard<'a>(&'a Cell<u64>);

impl<'a> CounterGuard<'a> {
    fn new(counter: &'a Cell<u64>) -> Self {
        counter.update(|count| count + 1);
        Self(counter)
    }
}

impl Drop for CounterGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

/// Performs an operation and adds its record to the generator's. `origin` is the start of the measured time.
pub async fn perform<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    origin: Instant,
    DueOperation { start_s, node: turn, operation }: DueOperation,
) {
    let due = origin + Duration::from_secs_f64(start_s);
    // The attempt fills these in as it goes, so that they are known even if it times out.
    let node = Cell::new(turn);
    let sent_s = Cell::new(None);
    let queued_at = Cell::new(None);
    let has_permit = Cell::new(false);
    let deadline = Cell::new(due + generator.timeout);
    let mut attempt = pin!(async {
        let routed = generator.driver.route(turn.ok_or_else(|| io::Error::other("every target has left"))?).await?;
        node.set(Some(routed));
        let pool = &generator.pools[routed];
        let _permit = match pool.permits.try_acquire() {
            Ok(permit) => permit,
            Err(_) => {
                let (_waiting, start) = (CounterGuard::new(&generator.backlog), Instant::now());
                queued_at.set(Some(pool.progress()));
                let permit = pool.permits.acquire().await.map_err(io::Error::other)?;
                // The service has not seen the operation yet, so the wait takes nothing from its time to answer.
                let wait = start.elapsed();
                deadline.update(|deadline| deadline + wait);
                generator.long_waits.update(|count| count + u64::from(wait >= LONG_QUEUE_WAIT));
                permit
            }
        };
        has_permit.set(true);
        let mut connection = generator.take_connection(routed).await?;
        sent_s.set(Some(origin.elapsed().as_secs_f64()));
        let result = exchange::send(generator, &mut connection, routed, &operation).await?;
        generator.return_connection(routed, connection);
        generator.responses.update(|count| count + 1);
        Ok::<_, io::Error>(result)
    });
    let answer = loop {
        let awaited_until = deadline.get();
        match timeout_at(awaited_until, &mut attempt).await {
            Err(_) if deadline.get() > awaited_until => {}
            answer => break answer.ok(),
        }
    };
    if let Some(pool) = node.get().map(|node| &generator.pools[node]) {
        if has_permit.get() {
            (if answer.is_some() { &pool.timely_ends } else { &pool.timeouts }).update(|count| count + 1);
        } else if queued_at.get().is_some_and(|earlier| pool.has_kept_answering(earlier)) {
            generator.dropped_from_queue.update(|count| count + 1);
            generator.in_flight.update(|count| count - 1);
            return;
        }
    }
    // After a stall an answer can be seen later than the timeout, and the checker must not take it to be earlier.
    let latency = if answer.is_some() { due.elapsed() } else { deadline.get() - due };
    if !matches!(&answer, Some(Ok(result)) if result.is_success())
        && let Some(node) = node.get()
    {
        generator.driver.on_failure(node);
    }
    let end = match answer {
        Some(Ok(result)) => OperationAttemptEnd::Answered(result),
        Some(Err(error)) => OperationAttemptEnd::Broken { error, was_sent: sent_s.get().is_some() },
        None if sent_s.get().is_none() => OperationAttemptEnd::NeverSent,
        None => {
            // The client has given up, but waits a little longer to tell a late answer from none.
            let later = timeout((2 * generator.timeout).min(MAX_LATE_ANSWER_WAIT), attempt).await;
            let late_success = later.ok().and_then(Result::ok).filter(WorkloadOperationResult::is_success);
            OperationAttemptEnd::TimedOut { late_success }
        }
    };
    let (operation, failure) = exchange::finish(generator, operation.clone(), end, start_s);
    let WorkloadOperation { action, data } = operation;
    generator.context.control.count_operation(failure.is_none());
    generator.records.borrow_mut().push(ServiceEventRecord::Operation(WorkloadOperationRow {
        start_s,
        sent_s: sent_s.get(),
        latency_ms: 1e3 * latency.as_secs_f64(),
        node: node.get().map(|node| generator.pools[node].name.clone()),
        outcome: failure.as_ref().map_or(OperationOutcome::Ok, |failure| failure.outcome),
        mode: failure.as_ref().map(|failure| failure.mode),
        action,
        data,
        detail: failure.map(|failure| failure.detail),
    }));
    generator.in_flight.update(|count| count - 1);
}

#[cfg(test)]
mod tests {
    use super::*;
    use OperationOutcome::{Failed, Unknown, Wrong};

    const WRITE: OperationAction = OperationAction::Add(1);
    const READ: OperationAction = OperationAction::Read { key: 0, value: None };

    fn outcome(end: OperationAttemptEnd, action: OperationAction) -> Option<OperationOutcome> {
        classify(end, action).map(|failure| failure.outcome)
    }

    fn broken(was_sent: bool) -> OperationAttemptEnd {
        OperationAttemptEnd::Broken { error: io::ErrorKind::ConnectionReset.into(), was_sent }
    }

    #[test]
    fn a_write_has_failed_only_if_it_was_refused_or_never_sent() {
        assert_eq!(
            outcome(OperationAttemptEnd::Answered(WorkloadOperationResult::Rejected("no".into())), WRITE),
            Some(Failed)
        );
        assert_eq!(outcome(broken(false), WRITE), Some(Failed));
        assert_eq!(outcome(OperationAttemptEnd::NeverSent, WRITE), Some(Failed));
        assert_eq!(outcome(broken(true), WRITE), Some(Unknown));
        assert_eq!(
            outcome(OperationAttemptEnd::Answered(WorkloadOperationResult::Indeterminate("?".into())), WRITE),
            Some(Unknown)
        );
    }

    #[test]
    fn an_error_in_a_read_is_a_definite_failure() {
        assert_eq!(outcome(broken(true), READ), Some(Failed));
        assert_eq!(
            outcome(OperationAttemptEnd::Answered(WorkloadOperationResult::Indeterminate("?".into())), READ),
            Some(Failed)
        );
    }

    #[test]
    fn only_a_timely_and_well_formed_answer_is_a_success() {
        assert_eq!(classify(OperationAttemptEnd::Answered(WorkloadOperationResult::Value(None)), READ), None);
        assert_eq!(
            outcome(OperationAttemptEnd::Answered(WorkloadOperationResult::from_register(Some("x"))), READ),
            Some(Wrong)
        );
        let timed_out = |has_succeeded: bool| {
            let late_success = has_succeeded.then_some(WorkloadOperationResult::Success);
            classify(OperationAttemptEnd::TimedOut { late_success }, WRITE).unwrap()
        };
        assert_eq!((timed_out(true).outcome, timed_out(true).mode), (Unknown, OperationFailureMode::Late));
        assert_eq!((timed_out(false).outcome, timed_out(false).mode), (Unknown, OperationFailureMode::NoAnswer));
    }
}
