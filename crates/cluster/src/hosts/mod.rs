//! An experiment's nodes on other machines. Machines are known by number: this one, the controller, is 0, and those of
//! `[hosts]` follow in their order.
//!
//! An [`agent`] is started on each by [`ssh`]. Its line to the controller is carried by the [`post`] over [`nats`], and
//! frames go between machines by the [`tunnel`]. What is said on those lines during a run is the testbed's business.

pub mod agent;
mod key;
mod nats;
mod placement;
mod post;
mod protocol;
mod server;
mod ssh;
mod tunnel;

use anyhow::{Context, Result, bail, ensure};
use key::Key;
use nats::{Access, Nats};
use placement::Problem;
use post::{Post, Route};
use protocol::{Hello, Welcome};
use server::Server;
use ssh::Session;
use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use testbed::Variant;
use testbed::remote::{Agent, CONTROLLER, Fleet, Hosts};
use tunnel::Tunnel;

/// For an agent's answer before the run.
const PATIENCE: Duration = Duration::from_secs(60);
/// For the agents to stop their nodes, before another run might start its own.
const GRACE: Duration = Duration::from_secs(5);

/// The processes that keep a [`Fleet`] in touch. Dropping it ends them, and the agents.
pub struct Deployment {
    lines: BTreeMap<usize, UnixStream>,
    sessions: BTreeMap<usize, Session>,
    _post: Post,
    _server: Option<Server>,
}

/// Fails if this machine lacks what the variant's `[hosts]` need of it.
pub fn check(variant: &Variant) -> Result<()> {
    let Some(hosts) = variant.hosts() else { return Ok(()) };
    which::which("ssh").context("[hosts] needs ssh; install it with: sudo apt install openssh-client")?;
    hosts.nats.as_deref().map_or_else(|| server::program().map(drop), |url| Access::of_user(url).map(drop))
}

/// Starts the agents, measures the hosts, and places the nodes. The caller must have one thread.
pub fn deploy(variant: &Variant, seed: u64) -> Result<Option<(Deployment, Fleet)>> {
    let Some(hosts) = variant.hosts() else { return Ok(None) };
    let (names, demands, key) = (hosts.names(), variant.demands(seed), Key::new()?);
    let count = hosts.count.unwrap_or(names.len()).min(demands.nodes.len());
    // Each host takes about ten.
    linux::privileges::set_limit(linux::process::Pid::this(), libc::RLIMIT_NOFILE, 1 << 16)?;
    let (sessions, absent) = ssh::start_all(hosts)?;
    let is_pinned = |machine| demands.nodes.iter().any(|node| node.machine == Some(machine));
    if let Some((_, why)) = absent.iter().find(|(machine, _)| sessions.len() < count || is_pinned(**machine)) {
        bail!("{why}");
    }
    let mut deployment = Deployment::connect(hosts, sessions, key)?;
    let tunnel = Tunnel::open(CONTROLLER, key, 0)?;
    let (hellos, delays) = deployment.survey(hosts, &tunnel)?;
    let offers = hellos.iter().map(|(&machine, hello)| (machine, hello.offer)).collect();
    let problem = Problem { demands: &demands, offers, delays: &delays, count };
    let machine_of = problem.solve().map_err(|misfit| anyhow::anyhow!(misfit.explain(&names)))?;
    let mut agents = Vec::new();
    for (&machine, line) in &deployment.lines {
        let (name, offer) = (names[machine - 1].to_owned(), hellos[&machine].offer);
        match machine_of.contains(&machine) {
            true => {
                agents.push(Agent { machine, name, line: line.try_clone()?, cores: offer.cores, memory: offer.memory })
            }
            false => line.shutdown(Shutdown::Both)?,
        }
    }
    deployment.lines.retain(|machine, _| machine_of.contains(machine));
    let delays = delays.iter().map(|row| row.iter().map(|delay| delay.unwrap_or_default()).collect()).collect();
    let notes = absent.into_values().map(|why| format!("A host was left out: {why}.")).collect();
    linux::process::await_other_threads()?;
    Ok(Some((deployment, Fleet { agents, machine_of, delays, tunnel: Arc::new(tunnel), notes })))
}

/// One way, by the machine that sends and then by the one that receives. `None` where nothing gets through.
type Delays = Vec<Vec<Option<Duration>>>;

impl Deployment {
    fn connect(hosts: &Hosts, sessions: BTreeMap<usize, Session>, key: Key) -> Result<Self> {
        let (server, access) = match &hosts.nats {
            Some(url) => (None, Access::of_user(url)?),
            None => Server::start().map(|(server, access)| (Some(server), access))?,
        };
        let (mut lines, mut routes, mut relays) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (&machine, session) in &sessions {
            let (ours, theirs) = UnixStream::pair()?;
            lines.insert(machine, ours);
            routes.push(Route::to_agent(key, machine, theirs));
            relays.extend(server.is_some().then(|| session.socket.try_clone()).transpose()?);
        }
        // Nothing is kept for a subscriber that comes late, so the agents are let in only after this.
        let nats = Nats::over(access.dial()?, &access, routes.iter().map(Route::inbound))?;
        for (&machine, session) in &sessions {
            let welcome =
                Welcome { machine, key, access: access.clone(), is_relayed: server.is_some(), port: hosts.port };
            protocol::send(&session.socket, &welcome).with_context(|| session.failure())?;
        }
        let post = Post::start(nats, key, routes, move || {
            relays.into_iter().try_for_each(|ssh| post::relay(ssh, access.dial()?))
        })?;
        Ok(Self { lines, sessions, _post: post, _server: server })
    }

    fn hear<T: serde::de::DeserializeOwned>(&self, machine: usize) -> Result<T> {
        let (line, session, start) = (&self.lines[&machine], &self.sessions[&machine], Instant::now());
        while !protocol::is_readable(line, Duration::from_millis(100)) {
            ensure!(start.elapsed() < PATIENCE && !session.has_ended(), session.failure());
        }
        protocol::receive(line).with_context(|| session.failure())
    }

    fn survey(&self, hosts: &Hosts, tunnel: &Tunnel) -> Result<(BTreeMap<usize, Hello>, Delays)> {
        let names = hosts.names();
        let hellos = self.lines.keys().map(|&machine| Ok((machine, self.hear::<Hello>(machine)?)));
        let hellos = hellos.collect::<Result<BTreeMap<_, _>>>()?;
        let address = |(&machine, hello): (&usize, &Hello)| {
            let name = names[machine - 1];
            let address = hosts.addresses.get(name).copied().or(hello.address);
            Ok((
                machine,
                SocketAddr::new(
                    address.with_context(|| format!("give {name} its address in [hosts.addresses]"))?,
                    hello.port,
                ),
            ))
        };
        let addresses = hellos.iter().map(address).collect::<Result<BTreeMap<_, _>>>()?;
        let mut delays = vec![vec![None; names.len() + 1]; names.len() + 1];
        let mut note = |from: usize, trips: BTreeMap<usize, Duration>| {
            for (to, trip) in trips.into_iter().chain([(from, Duration::ZERO)]) {
                (delays[from][to], delays[to][from]) = (Some(trip / 2), Some(trip / 2));
            }
        };
        note(CONTROLLER, tunnel.answering(|| tunnel.measure(&addresses)));
        // Each pair is measured by its lower machine.
        for (&machine, line) in &self.lines {
            protocol::send(line, &BTreeMap::from_iter(addresses.range(machine + 1..)))?;
        }
        for &machine in self.lines.keys() {
            note(machine, self.hear(machine)?);
        }
        Ok((hellos, delays))
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        self.lines.values().for_each(|line| drop(line.shutdown(Shutdown::Both)));
        let start = Instant::now();
        while start.elapsed() < GRACE && !self.sessions.values().all(Session::has_ended) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
