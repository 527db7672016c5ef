//! Jobs beside the node. The keeper is outside it, so each first goes to where the node is.

use super::{ExternalNode, NodeGeneration};
use crate::external::manager::ProcessIdentity;
use crate::external::subprocess;
use crate::protocol::NodeJob;
use anyhow::Result;
use linux::process;
use linux::process::Pid;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::SIGKILL;
use rng::SeededRng;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

impl ExternalNode {
    pub fn track_job(&mut self, job: &NodeJob, pid: Pid) {
        if let (NodeJob::Spin(_) | NodeJob::Leak(_), Some(generation)) = (job, &mut self.generation) {
            generation.stressors.extend(ProcessIdentity::for_pid(pid));
        }
    }

    /// In the job's own process: takes that to where the node is, and has `work` do the rest.
    pub fn run_job(&self, job: &NodeJob, agent: Pid, work: impl Fn(&NodeJob) -> Result<String>) -> Result<String> {
        subprocess::set_parent_death_signal(agent, SIGKILL)?;
        let enter_network = || match &self.generation {
            Some(generation) => process::enter_network_namespace(&generation.connection.network),
            None if self.network.is_shared => process::enter_network_namespace(&self.network.host_namespace),
            None => Ok(()),
        };
        // The keeper's address leads to the node only through a gateway or a relay.
        let has_gateway = self.generation.as_ref().is_some_and(|generation| generation.connection.gateway.is_some());
        let local_address = |address: &SocketAddr| {
            let own =
                self.addresses().into_iter().map(|it| it.addr()).find(|it| it.is_ipv4() && !address.ip().is_loopback());
            self.generation()?;
            enter_network().map(|()| SocketAddr::new(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port()))
        };
        match job {
            NodeJob::Shell(_) | NodeJob::LoggedShell(_) => {
                enter_network().and_then(|()| subprocess::run_tied_to_parent(agent, || work(job)))
            }
            NodeJob::AwaitPort(address) if !has_gateway || address.ip().is_loopback() => {
                work(&NodeJob::AwaitPort(local_address(address)?))
            }
            NodeJob::Fetch { address, path } => {
                work(&NodeJob::Fetch { address: local_address(address)?, path: path.clone() })
            }
            // The node's files are where it sees them.
            NodeJob::Flip(flip, seed) => {
                let NodeGeneration { members, pidfd, .. } = self.generation()?;
                let all = members.pids();
                setns(pidfd, CloneFlags::CLONE_NEWNS)?;
                sandbox::make_proc_writable().and_then(|()| flip.inject(&all, SeededRng::new(*seed, 0)))
            }
            NodeJob::FailCalls(calls, seed) => {
                let NodeGeneration { members, process, .. } = self.generation()?;
                calls.inject(
                    &members.pids(),
                    &fs::read_link(format!("/proc/{}/cwd", process.pid()))?,
                    SeededRng::new(*seed, 0),
                )
            }
            _ => work(job),
        }
    }
}
