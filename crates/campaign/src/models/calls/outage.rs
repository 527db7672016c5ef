//! System calls that fail in a program which is running already, wherever the kernel could fail them so.

use super::failures::{Failure, Failures, Handlers};
use super::signatures::{Family, Signature, families_named};
use super::subject::Request;
use super::{check_call_options, paths};
use crate::Spec;
use crate::globs::Globs;
use crate::models::Dice;
use anyhow::{Result, bail};
use linux::tracee::Tracee;

pub struct Outage {
    families: Vec<Family>,
    paths: Globs,
    errors: Vec<i32>,
}

impl Outage {
    pub fn new(spec: &Spec) -> Result<Self> {
        check_call_options(spec)?;
        let errno = |failure| match failure {
            Failure::Error(errno) => Ok(errno),
            other => bail!("--errors: {other} is for campaigns; give an error such as EIO"),
        };
        let errors = Failure::all_named(spec)?.into_iter().map(errno).collect::<Result<_>>()?;
        Ok(Self {
            families: spec.calls.names.iter().flat_map(|name| families_named(name)).collect(),
            paths: paths(spec)?,
            errors,
        })
    }

    /// An error for the call that a thread is about to make, with the call's name, if it is one of those that fail.
    pub fn error_for(&self, tracee: &Tracee, dice: &mut Dice) -> Option<(i32, String)> {
        // `brk` has no errors, and `close` always does its work.
        let can_fail = |call: &Signature| call.number != libc::SYS_brk && call.family != Family::Close;
        let signature =
            Signature::of(tracee.registers.call_number()).filter(|call| self.families.contains(&call.family));
        let request =
            Some(Request::of(tracee, signature.filter(can_fail)?)).filter(|request| request.is_among(&self.paths))?;
        let possible = Failures::of(&request, Handlers::default());
        let errors = self.errors.iter().copied().filter(|&errno| possible.contains(Failure::Error(errno)));
        let errno = dice.pick(errors.collect(), 1).pop()?;
        let file =
            request.names.first().map(|name| format!("({})", self.paths.relative(name).display())).unwrap_or_default();
        Some((errno, format!("{}{file} with {}", request.signature.name(), Failure::Error(errno))))
    }
}
