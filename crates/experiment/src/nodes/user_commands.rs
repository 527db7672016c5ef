//! Runs the user's `before_workload` and `verify` commands on a host of this machine.

use super::handle::NodeHandle;
use crate::file::ExperimentVariant;
use anyhow::{Result, anyhow};
use node::describe_status;
use node::protocol::{NodeAgentJob, ShellCommandResult};
use results::service::{VerifyCommandOutcome, VerifyCommandRecord};
use spec::values::duration_or_millis;
use std::time::Duration;
use tokio::time::timeout;
use workload::WorkloadConfig;

/// The statuses of a command that could not be started, by faultload or by the shell.
const COMMAND_NOT_RUN: [i32; 3] = [node::INTERNAL_ERROR_STATUS, 126, 127];
const DEFAULT_VERIFY_TIMEOUT_MS: u64 = 60_000;

/// The commands that the file gives for one host, in its `[nodes.NAME]` or in the tables of the workloads.
#[derive(Default)]
pub struct HostUserCommands<'a> {
    pub before_workload: Vec<&'a String>,
    /// Each `verify` command with its time limit.
    pub verify: Vec<(&'a String, Duration)>,
}

impl<'a> HostUserCommands<'a> {
    pub fn of(variant: &'a ExperimentVariant, host: usize) -> Self {
        let mut commands = Self::default();
        let mut add = |before_workload: &'a [String], verify: &'a [String], verify_timeout| {
            commands.before_workload.extend(before_workload);
            let limit = duration_or_millis(verify_timeout, DEFAULT_VERIFY_TIMEOUT_MS);
            commands.verify.extend(verify.iter().map(|command| (command, limit)));
        };
        if host < variant.node_count() {
            let group = variant.group_of(host);
            add(&group.before_workload, &group.verify, group.verify_timeout);
        } else {
            for keys in variant.experiment.workloads().map(WorkloadConfig::common_keys) {
                add(&keys.before_workload, &keys.verify, keys.verify_timeout);
            }
        }
        commands
    }

    /// Runs the `before_workload` commands in order, and fails with the host's log if one of them does.
    pub async fn run_before_workload(&self, host: &NodeHandle) -> Result<()> {
        for &command in &self.before_workload {
            let outcome = host.agent.spawn_job(NodeAgentJob::LoggedShell(command.clone())).wait().await;
            outcome
                .map_err(|error| anyhow!(host.message_with_log(&format!("failed in before_workload with {error}"))))?;
        }
        Ok(())
    }

    /// Runs the `verify` commands in order, and returns how each has ended.
    pub async fn run_verify(&self, host: &NodeHandle) -> Vec<VerifyCommandRecord> {
        use VerifyCommandOutcome::{Failed, Passed, Unfinished};
        let mut records = Vec::new();
        for &(command, limit) in &self.verify {
            let (outcome, ending, output) = match timeout(limit, host.agent.run_check(command)).await {
                Ok(Ok(ShellCommandResult { status, output })) => {
                    let outcome = match status {
                        0 => Passed,
                        _ if COMMAND_NOT_RUN.contains(&status) => Unfinished,
                        _ => Failed,
                    };
                    (outcome, describe_status(status), output)
                }
                Ok(Err(error)) => (Unfinished, format!("{error:#}"), String::new()),
                Err(_) => {
                    let ending = format!("it was still running after verify_timeout = {limit:?}");
                    (Unfinished, ending, String::new())
                }
            };
            records.push(VerifyCommandRecord { node: host.name.to_string(), outcome, ending, output });
        }
        records
    }
}
