//! The thread on which a workload runs, and the handle by which the experiment's runner directs it.

use crate::config::WorkloadConfig;
use crate::control::WorkloadControl;
use crate::driver::WorkloadDriverContext;
use crate::generator::WorkloadStepRequest;
use anyhow::{Context, Result};
use linux::process;
use node::NodeAgentClient;
use results::service::ExperimentRecorderHandle;
use spec::layout::ExperimentHostList;
use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use tls::{CertificateAuthority, TlsClient};
use tokio::sync::{mpsc, oneshot};

/// Everything that is needed to start a workload in one run of an experiment.
pub struct WorkloadStartContext {
    pub workload: WorkloadConfig,
    pub layout: ExperimentHostList,
    /// The node agent of the workload's own host, which starts the user's client programs.
    pub host: NodeAgentClient,
    /// The directory of the experiment file.
    pub directory: PathBuf,
    /// The authority of the fault proxies that decrypt TLS, which the workload has to trust.
    pub proxy_authority: Option<Arc<CertificateAuthority>>,
    pub seed: u64,
    pub control: Arc<WorkloadControl>,
    pub recorder: ExperimentRecorderHandle,
}

/// A command for the workload's thread, with the channel for its result.
struct PendingWorkloadCommand {
    command: WorkloadStepRequest,
    reply: oneshot::Sender<Result<()>>,
}

/// Sends commands to the workload's thread. The thread ends when the handle is dropped.
pub struct WorkloadHandle(mpsc::UnboundedSender<PendingWorkloadCommand>);

impl WorkloadHandle {
    /// Starts the workload's thread in the network namespace `network`.
    pub fn start(config: WorkloadStartContext, network: OwnedFd) -> Result<Self> {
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
    pub async fn execute(&self, command: WorkloadStepRequest) -> Result<()> {
        let (reply, result) = oneshot::channel();
        // If the thread has ended, `reply` is dropped here and the wait below fails.
        let _ = self.0.send(PendingWorkloadCommand { command, reply });
        result.await.context("the workload has failed")?
    }
}

impl PendingWorkloadCommand {
    fn finish(self, result: Result<()>) {
        // Nobody waits for the result once the run has ended for another reason.
        let _ = self.reply.send(result);
    }
}

fn serve_commands(
    config: WorkloadStartContext,
    network: OwnedFd,
    commands: &mut mpsc::UnboundedReceiver<PendingWorkloadCommand>,
) -> Result<()> {
    process::enter_network_namespace(network).context("cannot enter the workload's host")?;
    let WorkloadStartContext { workload, layout, host, directory, proxy_authority, seed, control, recorder } = config;
    let tls = workload
        .common
        .tls_settings()
        .map(|settings| TlsClient::load(&settings, &directory, proxy_authority.as_deref()))
        .transpose()?;
    let has_external_nodes = layout.hosts.iter().any(|host| host.external.is_some());
    let key_offset = if has_external_nodes { UNIX_EPOCH.elapsed()?.as_micros() as i64 } else { 0 };
    let context = WorkloadDriverContext {
        name: workload.name.clone(),
        data_suffix: workload.data_suffix(),
        keys: workload.common.clone(),
        checks: workload.checks.clone(),
        tls: tls.map(Rc::new),
        key_offset: Rc::new(Cell::new(key_offset)),
        port: workload.port(),
        mix: workload.operation_mix(),
        layout,
        host,
        seed: workload.name().map_or(seed, |name| rng::derive_seed(seed, name)),
        control,
        recorder: recorder.for_workload(workload.name()),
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
