//! `syscall`: each call fails in each way that the kernel could fail it there.

use super::failures::{Failure, Failures};
use super::interference::Effect;
use super::signatures::Family;
use super::subject::Medium;
use super::{CallFault, CallModel, Seen, lastings};
use crate::kernel::Delay;
use crate::models::{Blow, Label, Shot, Tools};
use anyhow::Result;
use std::time::Duration;

/// In timed mode a delay really takes its time.
const DELAY: Duration = Duration::from_secs(10);
const TIMED_DELAY: Duration = Duration::from_millis(100);

pub struct Syscall {
    named: Vec<Failure>,
    lastings: &'static [bool],
    delay: Delay,
}

impl Syscall {
    pub fn new(Tools { spec, timed, .. }: Tools) -> Result<Self> {
        let named = Failure::all_named(&spec)?;
        let length = spec.calls.delay.unwrap_or(if timed { TIMED_DELAY } else { DELAY });
        // Unless delays are what the user is after, a later time stamp in the output must not be a finding.
        let delay = Delay { length, moves_date: named.contains(&Failure::Delay) || spec.calls.delay.is_some() };
        Ok(Self { named, lastings: lastings(&spec), delay })
    }

    /// With what the row says of it. `None` if the call, as it turned out, has no room for the failure.
    fn effect(&self, failure: Failure, call: &Seen) -> Option<(Effect, String)> {
        let (request, family) = (&call.request, call.request.family());
        Some(match failure {
            Failure::Delay => (Effect::Delay(self.delay), format!("is delayed by {:?}", self.delay.length)),
            Failure::Short => {
                // A pipe keeps small writes whole.
                let least = if request.medium == Medium::Pipe { libc::PIPE_BUF as i64 + 1 } else { 2 };
                request.argument("count").or(request.argument("iov")).filter(|_| call.result >= least)?;
                let length = call.result as u64 / 2;
                (Effect::Short(length), format!("is short: {length} of {} bytes", call.result))
            }
            Failure::Error(errno) => match (family, call.unflushed.clone()) {
                (_, Some(loss)) => {
                    (Effect::Late(errno, loss), format!("fails late with {failure}: the last write is lost"))
                }
                (Family::Close, None) => return None,
                (Family::Sync, None) if errno != libc::EIO => return None,
                _ => (Effect::Fail(errno), format!("fails with {failure}")),
            },
        })
    }
}

impl CallModel for Syscall {
    fn faults(&self, call: &Seen) -> Vec<Shot> {
        let possible = Failures::of(&call.request, call.handlers);
        let failures = match self.named.is_empty() {
            true => possible.usual,
            false => self.named.iter().copied().filter(|&failure| possible.contains(failure)).collect(),
        };
        let mut shots = Vec::new();
        for failure in failures {
            let Some((effect, how)) = self.effect(failure, call) else { continue };
            for &lasts in self.lastings.iter().filter(|&&lasts| !lasts || failure.can_last(call.request.family())) {
                let fault = format!("{} {how}{}", call.title(), if lasts { " from then on" } else { "" });
                let label = Label { fault, kind: Some(failure.to_string()), ..Label::default() };
                shots.push(Shot { label, blow: Blow::SystemCall(CallFault::new(call, effect.clone(), lasts)) });
            }
        }
        shots
    }
}
