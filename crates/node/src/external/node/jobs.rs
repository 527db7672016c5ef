//! Jobs for an external node. Its agent is outside the node, so each job first enters the namespaces that it needs.

use super::ExternalNode;
use super::generation::ExternalNodeIncarnation;
use crate::external::process_identity::ProcessIdentity;
use crate::external::subprocess;
use crate::external::volumes::ReplacedVolumes;
use crate::protocol::NodeAgentJob;
use crate::{data_location, disk};
use anyhow::{Context, Result};
use linux::process;
use linux::process::Pid;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::SIGKILL;
use rng::SeededRng;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

impl ExternalNode {
    /// Remembers a job that has started if it is a stressor, which must be stopped when the node exits.
    pub fn track_job(&mut self, job: &NodeAgentJob, pid: Pid) {
        if let Some(generation) = self.generation.as_mut().filter(|_| job.is_stressor()) {
            generation.stressors.extend(ProcessIdentity::for_pid(pid));
        }
    }

    /// Returns the working directory of the node's main process, as the node sees it.
    pub fn working_directory(&self) -> Result<PathBuf> {
        Ok(fs::read_link(format!("/proc/{}/cwd", self.generation()?.process.pid()))?)
    }

    fn volumes(&self) -> Result<&ReplacedVolumes> {
        self.volumes.as_ref().context("it has no disk in place of its volumes")
    }

    /// Moves the calling process, which must be the job's own, to where the node is. `work` then does the job itself.
    pub fn run_job(
        &self,
        job: &NodeAgentJob,
        agent: Pid,
        work: impl Fn(&NodeAgentJob) -> Result<String>,
    ) -> Result<String> {
        subprocess::set_parent_death_signal(agent, SIGKILL)?;
        let enter_network = || match &self.generation {
            Some(generation) => process::enter_network_namespace(&generation.connection.network),
            None if self.network.is_shared => process::enter_network_namespace(&self.network.host_namespace),
            None => Ok(()),
        };
        // The agent's address leads to the node only through a gateway or a relay.
        let has_gateway = self.generation.as_ref().is_some_and(|generation| generation.connection.gateway.is_some());
        let local_address = |address: &SocketAddr| {
            let mut node_ips = self.addresses().into_iter().map(|net| net.addr());
            let node_ip = node_ips.find(|ip| ip.is_ipv4() && !address.ip().is_loopback());
            self.generation()?;
            enter_network().map(|()| SocketAddr::new(node_ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port()))
        };
        match job {
            NodeAgentJob::Shell(_) | NodeAgentJob::FaultCommand(_) | NodeAgentJob::LoggedShell(_) => {
                enter_network().and_then(|()| subprocess::run_tied_to_parent(agent, || work(job)))
            }
            NodeAgentJob::AwaitPort(address) if !has_gateway || address.ip().is_loopback() => {
                work(&NodeAgentJob::AwaitPort(local_address(address)?))
            }
            NodeAgentJob::Fetch { address, path } => {
                work(&NodeAgentJob::Fetch { address: local_address(address)?, path: path.clone() })
            }
            // The node's executables and libraries are found only in its own mount namespace.
            NodeAgentJob::FlipBits { flip, seed } => {
                let ExternalNodeIncarnation { members, pidfd, .. } = self.generation()?;
                let pids = members.pids();
                setns(pidfd, CloneFlags::CLONE_NEWNS)?;
                sandbox::make_proc_writable().and_then(|()| flip.inject(&pids, SeededRng::new(*seed, 0)))
            }
            NodeAgentJob::Sync => Ok(disk::sync_all(&self.volumes()?.directory).map(|()| String::new())?),
            NodeAgentJob::CheckDisk => {
                if let Some(ExternalNodeIncarnation { members, process, .. }) = &self.generation {
                    let (volumes, started) =
                        (self.volumes()?, SystemTime::now() - Duration::from_secs_f64(process.age().max(0.0)));
                    data_location::require_data_in_volumes(
                        &volumes.directory,
                        &volumes.mount_points(process.pid())?,
                        members,
                        started,
                    )?;
                }
                Ok(String::new())
            }
            _ => work(job),
        }
    }
}
