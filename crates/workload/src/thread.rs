//! The thread on which the workload runs, and the handle by which the experiment's runner directs it.

use crate::config::Workload;
use crate::control::WorkloadControl;
use crate::driver::DriverContext;
use crate::generator::WorkloadCommand;
use anyhow::{Context, Result};
use linux::process;
use node::NodeAgentClient;
use results::service::ResultsRecorder;
use spec::layout::HostLayout;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};

/// Everything that is needed to start a workload in one run of an experiment.
pub struct WorkloadStartConfig {
    pub workload: Workload,
    pub layout: HostLayout,
    /// The node agent of the workload's own host, which starts the user's client programs.
    pub host: NodeAgentClient,
    pub seed: u64,
    pub control: Arc<WorkloadControl>,
    pub recorder: ResultsRecorder,
}

/// A command for the workload's thread, with the channel for its result.
struct PendingCommand {
    command: WorkloadCommand,
    reply: oneshot::Sender<Result<()>>,
}

/// Sends commands to the workload's thread. The thread ends when the handle is dropped.
pub struct WorkloadHandle(mpsc::UnboundedSender<PendingCommand>);

impl WorkloadHandle {
    /// Starts the workload's thread in the network namespace `network`.
    pub fn start(config: WorkloadStartConfig, network: OwnedFd) -> Result<Self> {
        let (sender, mut commands) = mpsc::unbounded_channel();
        std::thread::Builder::new().name("workload".into()).spawn(move || {
            // An error in setting up becomes the result of the first command.
            if let Err(error) = serve_commands(config, network, &mut commands)
                && let Some(first) = commands.blocking_recv()
            {
                first.finish(Err(error));
            }
        })?;
        Ok(Self(sender))
    }

    /// Has the workload's thread carry out a command, and waits until it is done.
    pub async fn execute(&self, command: WorkloadCommand) -> Result<()> {
        let (reply, result) = oneshot::channel();
        // If the thread has ended, `reply` is dropped here and the wait below fails.
        let _ = self.0.send(PendingCommand { command, reply });
        result.await.context("the workload has failed")?
    }
}

impl PendingCommand {
    fn finish(self, result: Result<()>) {
        // Nobody waits for the result once the run has ended for another reason.
        let _ = self.reply.send(result);
    }
}

fn serve_commands(
    config: WorkloadStartConfig,
    network: OwnedFd,
    commands: &mut mpsc::UnboundedReceiver<PendingCommand>,
) -> Result<()> {
    process::enter_network_namespace(network).context("cannot enter the workload's host")?;
    let WorkloadStartConfig { workload, layout, host, seed, control, recorder } = config;
    let context = DriverContext {
        keys: workload.common.clone(),
        port: workload.port(),
        mix: workload.kind.operation_mix(),
        layout,
        host,
        seed,
        control,
        recorder,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let generator = workload.kind.generator(&context)?;
        while let Some(pending) = commands.recv().await {
            let result = generator.clone().execute(&pending.command).await;
            pending.finish(result);
        }
        Ok(())
    })
}
