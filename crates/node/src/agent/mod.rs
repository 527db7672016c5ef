//! The node agent: the first process of a host, which runs the node and carries out the runner's requests.
//!
//! An agent has one thread, so that it can fork, and does in a child whatever could take a while. It lives until the
//! experiment ends. If it fails before that, its last message tells the runner why.

mod event_loop;
mod log;
mod pause;

use crate::account::NodeCommandEnvironment;
use crate::clock::NodeClock;
use crate::disk::FuseDiskHandle;
use crate::external::ExternalNode;
use crate::host_resources::CgroupAndFuseHandles;
use crate::jobs::NodeProcessLauncher;
use crate::limits::ActiveNodeResourceLimits;
use crate::protocol::{
    NodeAgentConfig, NodeAgentMessage, NodeAgentRequest, NodeAgentRequestWithId, NodeAgentResponse, TRUST_BUNDLE_PATH,
};
use crate::resolver::{self, NodeResolver};
use crate::{child, host_network};
use anyhow::{Result, bail};
use channel::JsonLinesChannel;
use event_loop::{NodeAgent, reply};
use linux::process;
use sandbox::SandboxFileViewFactory;
use std::fs::{self, Permissions};
use std::io::{self, PipeWriter};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

/// The parts of a host that are made once its configuration has arrived.
type LauncherAndDisk = (NodeProcessLauncher, Option<FuseDiskHandle>);

/// Runs the agent of a node that faultload starts in a sandbox, and returns the agent's exit status.
pub fn serve(
    socket: UnixStream,
    sandbox: &SandboxFileViewFactory,
    resources: &CgroupAndFuseHandles,
    is_privileged: bool,
) -> i32 {
    run_and_report(socket, None, |config, log| {
        sandbox.new_tree(process::total_memory()? / 4)?.pivot_into(&config.name, &config.hosts_file)?;
        set_up_features(config, log, resources, is_privileged)
    })
}

/// Runs the agent of an external node, and returns the agent's exit status. It has no namespace but its network.
pub fn serve_external(socket: UnixStream, mut external: ExternalNode) -> i32 {
    let (directory, disk) = (external.directory.clone(), external.disk.take());
    run_and_report(socket, Some(external), |config, log| {
        let account = NodeCommandEnvironment::in_directory(directory, config, true)?;
        Ok((NodeProcessLauncher { account, log, limits: ActiveNodeResourceLimits::new(None), clock: None }, disk))
    })
}

fn run_and_report(
    socket: UnixStream,
    external: Option<ExternalNode>,
    set_up: impl FnOnce(NodeAgentConfig, PipeWriter) -> Result<LauncherAndDisk>,
) -> i32 {
    let mut channel = JsonLinesChannel::new(socket);
    let Err(error) = run(&mut channel, external, set_up) else { return 0 };
    // If this cannot be sent, the runner has ended already.
    let _ = channel.send(&NodeAgentMessage::Failed(format!("{error:#}")));
    1
}

fn run(
    channel: &mut JsonLinesChannel,
    external: Option<ExternalNode>,
    set_up: impl FnOnce(NodeAgentConfig, PipeWriter) -> Result<LauncherAndDisk>,
) -> Result<()> {
    let Some(NodeAgentRequestWithId { id, request }) = channel.receive()? else { return Ok(()) };
    let NodeAgentRequest::SetUp(config) = request else { bail!("the host is not set up") };
    let (log_reader, log_writer) = io::pipe()?;
    let set_up_host = || {
        // In a session of its own, the host does not get the terminal's Ctrl-C.
        nix::unistd::setsid()?;
        host_network::configure(config.index, &config.addresses)?;
        let (has_resolver, names) = (config.features.dns, config.dns_names.clone());
        let parts = set_up(*config, log_writer)?;
        let server = (has_resolver && external.is_none()).then(|| resolver::serve_hosts(names)).transpose()?;
        Ok((parts, has_resolver.then(|| NodeResolver { servers: Vec::from_iter(server), ..NodeResolver::default() })))
    };
    match set_up_host() {
        Ok(((launcher, disk), resolver)) => {
            reply(channel, id, Ok(NodeAgentResponse::Done))?;
            NodeAgent::new(channel, launcher, disk, resolver, log_reader, external).run()
        }
        Err(error) => {
            reply(channel, id, Err(error))?;
            // The agent stays until the runner hangs up, or its exit could be reported in place of this error.
            io::copy(&mut channel.socket(), &mut io::sink())?;
            Ok(())
        }
    }
}

fn set_up_features(
    config: NodeAgentConfig,
    log: PipeWriter,
    resources: &CgroupAndFuseHandles,
    is_privileged: bool,
) -> Result<LauncherAndDisk> {
    let features = config.features;
    let cgroup = match &resources.cgroup {
        Some(parent) if features.cgroup => Some(parent.child(&config.name)?),
        _ => None,
    };
    // Servers open /dev/stderr again, as whichever user they have become.
    fs::set_permissions(linux::memory::proc_fd_path(&log), Permissions::from_mode(0o666))?;
    child::dev_null()?;
    if let Some(bundle) = &config.trust_bundle {
        fs::write(TRUST_BUNDLE_PATH, bundle)?;
        fs::set_permissions(TRUST_BUNDLE_PATH, Permissions::from_mode(0o644))?;
    }
    let account = NodeCommandEnvironment::new(config, is_privileged)?;
    let disk = match (features.disk, &resources.fuse) {
        (Some(features), Some(fuse)) => Some(FuseDiskHandle::new(features, &account.directory, account.owner(), fuse)?),
        _ => None,
    };
    let clock = if features.clock { Some(NodeClock::new()?) } else { None };
    Ok((NodeProcessLauncher { account, log, limits: ActiveNodeResourceLimits::new(cgroup), clock }, disk))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_fails_sends_its_reason() {
        let (runner_end, agent_end) = UnixStream::pair().unwrap();
        let mut runner = JsonLinesChannel::new(runner_end);
        runner.send(&NodeAgentRequestWithId { id: 0, request: NodeAgentRequest::Wipe }).unwrap();
        assert_eq!(run_and_report(agent_end, None, |_, _| unreachable!()), 1);
        let message = runner.receive().unwrap();
        assert!(matches!(message, Some(NodeAgentMessage::Failed(reason)) if reason == "the host is not set up"));
    }
}
