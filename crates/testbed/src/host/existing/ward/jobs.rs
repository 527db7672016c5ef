//! Jobs beside the node. The keeper is outside it, so each first goes to where the node is.

use super::{Term, Ward};
use crate::host::existing::manager::Life;
use crate::host::existing::tools;
use crate::host::protocol::Job;
use anyhow::Result;
use dice::Dice;
use linux::process::{self, Pid};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::SIGKILL;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

impl Ward {
    pub fn note_job(&mut self, job: &Job, pid: Pid) {
        if let (Job::Spin(_) | Job::Leak(_), Some(term)) = (job, &mut self.term) {
            term.loads.extend(Life::of(pid));
        }
    }

    /// In the job's own process: takes that to where the node is, and has `work` do the rest.
    pub fn carry_out(&self, job: &Job, keeper: Pid, work: impl Fn(&Job) -> Result<String>) -> Result<String> {
        tools::die_with(keeper, SIGKILL)?;
        let visit = || match &self.term {
            Some(term) => process::join_network(&term.connection.network),
            None if self.wiring.is_shared => process::join_network(&self.wiring.machine),
            None => Ok(()),
        };
        // The keeper's address leads to the node only through a gateway or a relay.
        let has_gateway = self.term.as_ref().is_some_and(|term| term.connection.gateway.is_some());
        let nearby = |address: &SocketAddr| {
            let own =
                self.addresses().into_iter().map(|it| it.addr()).find(|it| it.is_ipv4() && !address.ip().is_loopback());
            self.term()?;
            visit().map(|()| SocketAddr::new(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), address.port()))
        };
        match job {
            Job::Shell(_) | Job::LoggedShell(_) => visit().and_then(|()| tools::tethered(keeper, || work(job))),
            Job::AwaitPort(address) if !has_gateway || address.ip().is_loopback() => {
                work(&Job::AwaitPort(nearby(address)?))
            }
            Job::Fetch { address, path } => work(&Job::Fetch { address: nearby(address)?, path: path.clone() }),
            // The node's files are where it sees them.
            Job::Flip(flip, seed) => {
                let Term { members, alarm, .. } = self.term()?;
                let all = members.all();
                setns(alarm, CloneFlags::CLONE_NEWNS)?;
                sandbox::make_proc_writable().and_then(|()| flip.strike(&all, Dice::new(*seed, 0)))
            }
            Job::FailCalls(calls, seed) => {
                let Term { members, life, .. } = self.term()?;
                calls.strike(&members.all(), &fs::read_link(format!("/proc/{}/cwd", life.pid()))?, Dice::new(*seed, 0))
            }
            _ => work(job),
        }
    }
}
