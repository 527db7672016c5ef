//! Files in `/proc` that are lines of `Name: value`.

use anyhow::{Context, Result};
use std::fs;

pub struct ProcStatus(String);

impl ProcStatus {
    pub fn for_pid(pid: impl std::fmt::Display) -> Result<Self> {
        Self::read(&format!("/proc/{pid}/status"))
    }

    pub fn read(path: &str) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The first word of the field's value.
    pub fn field(&self, field: &str) -> Result<&str> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.and_then(|value| value.split_whitespace().next()).with_context(|| format!("/proc has no field {field}"))
    }

    pub fn number(&self, field: &str, radix: u32) -> Result<u64> {
        Ok(u64::from_str_radix(self.field(field)?, radix)?)
    }

    /// Running, or only waiting for a core.
    pub fn is_runnable(&self) -> bool {
        self.field("State").is_ok_and(|state| state == "R")
    }

    /// Stopped until its tracer has dealt with it.
    pub fn is_in_tracing_stop(&self) -> bool {
        self.field("State").is_ok_and(|state| state == "t")
    }

    /// A field given in kB, in bytes.
    pub fn size_in_bytes(&self, field: &str) -> Result<u64> {
        Ok(self.number(field, 10)? * 1024)
    }

    /// Whether a signal mask such as `SigCgt` has `signal`.
    pub fn has_signal(&self, field: &str, signal: i32) -> Result<bool> {
        Ok(self.number(field, 16)? >> (signal - 1) & 1 == 1)
    }
}
