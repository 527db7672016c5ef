//! Reads the files in `/proc` that consist of `Name: value` lines.

use anyhow::{Context, Result};
use std::fs;

/// The content of `/proc/PID/status`, or of another file in that format such as `/proc/meminfo`.
pub struct ProcStatus(String);

impl ProcStatus {
    pub fn for_pid(pid: impl std::fmt::Display) -> Result<Self> {
        Self::read(&format!("/proc/{pid}/status"))
    }

    pub fn read(path: &str) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Returns the first word of a field's value.
    pub fn field(&self, field: &str) -> Result<&str> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.and_then(|value| value.split_whitespace().next()).with_context(|| format!("/proc has no field {field}"))
    }

    pub fn lines(&self) -> std::str::Lines<'_> {
        self.0.lines()
    }

    pub fn number(&self, field: &str, radix: u32) -> Result<u64> {
        Ok(u64::from_str_radix(self.field(field)?, radix)?)
    }

    /// Whether the process is running, or waiting only for a core.
    pub fn is_runnable(&self) -> bool {
        self.field("State").is_ok_and(|state| state == "R")
    }

    /// Whether the process is in a ptrace stop, waiting for its tracer.
    pub fn is_in_tracing_stop(&self) -> bool {
        self.field("State").is_ok_and(|state| state == "t")
    }

    /// Returns a field that is given in kB, converted to bytes.
    pub fn size_in_bytes(&self, field: &str) -> Result<u64> {
        Ok(self.number(field, 10)? * 1024)
    }

    /// Whether a signal mask such as `SigCgt` has `signal`.
    pub fn has_signal(&self, field: &str, signal: i32) -> Result<bool> {
        Ok(self.number(field, 16)? >> (signal - 1) & 1 == 1)
    }
}
