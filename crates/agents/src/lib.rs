//! An experiment's nodes on other machines. Machines are known by number: this one, the controller, is 0, and those of
//! `[hosts]` follow in their order.
//!
//! An [`agent`] is started on each by [`ssh`]. Its line to the controller is carried by the [`post`] over [`nats`], and
//! frames go between machines by the [`tunnel`]. What is said on those lines during a run is the testbed's business.

#![forbid(unsafe_code)]

pub mod agent;
mod bridge;
mod key;
mod nats;
mod placement;
mod protocol;
mod server;
mod ssh;
mod tunnel;

use anyhow::{Context, Result, bail, ensure};
use bridge::{NatsBridge, NatsRoute};
use experiment::ExperimentVariant;
use experiment::remote::{AgentConnection, CONTROLLER, DeployedAgents, RemoteHostsConfig};
use key::SigningKey;
use nats::{NatsClient, NatsConnectOptions};
use placement::PlacementProblem;
use protocol::{AgentBootstrapConfig, AgentHello};
use server::NatsServer;
use ssh::SshSession;
use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tunnel::UdpTunnel;

/// For an agent's answer before the run.
const AGENT_REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// For the agents to stop their nodes, before another run might start its own.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The processes that keep a [`Fleet`] in touch. Dropping it ends them, and the agents.
pub struct AgentDeployment {
    sockets: BTreeMap<usize, UnixStream>,
    sessions: BTreeMap<usize, SshSession>,
    _bridge: NatsBridge,
    _server: Option<NatsServer>,
}

/// Fails if this machine lacks what the variant's `[hosts]` need of it.
pub fn check_prerequisites(variant: &ExperimentVariant) -> Result<()> {
    let Some(hosts) = variant.hosts() else { return Ok(()) };
    which::which("ssh").context("[hosts] needs ssh; install it with: sudo apt install openssh-client")?;
    hosts
        .nats
        .as_deref()
        .map_or_else(|| server::find_executable().map(drop), |url| NatsConnectOptions::from_url(url).map(drop))
}

/// Starts the agents, measures the hosts, and places the nodes. The caller must have one thread.
pub fn deploy(variant: &ExperimentVariant, seed: u64) -> Result<Option<(AgentDeployment, DeployedAgents)>> {
    let Some(hosts) = variant.hosts() else { return Ok(None) };
    let (names, requirements, key) = (hosts.names(), variant.placement_requirements(seed), SigningKey::new()?);
    let count = hosts.count.unwrap_or(names.len()).min(requirements.nodes.len());
    // Each host takes about ten.
    linux::privileges::set_soft_limit(linux::process::Pid::this(), libc::RLIMIT_NOFILE, 1 << 16)?;
    let (sessions, absent) = ssh::start_all(hosts)?;
    let is_pinned = |machine| requirements.nodes.iter().any(|node| node.pinned_machine == Some(machine));
    if let Some((_, why)) = absent.iter().find(|(machine, _)| sessions.len() < count || is_pinned(**machine)) {
        bail!("{why}");
    }
    let mut deployment = AgentDeployment::connect(hosts, sessions, key)?;
    let tunnel = UdpTunnel::open(CONTROLLER, key, 0)?;
    let (hellos, delays) = deployment.probe_hosts(hosts, &tunnel)?;
    let capacities = hellos.iter().map(|(&machine, hello)| (machine, hello.capacity)).collect();
    let problem = PlacementProblem { requirements: &requirements, capacities, delays: &delays, machine_count: count };
    let placement = problem.solve().map_err(|error| anyhow::anyhow!(error.explain(&names)))?;
    let mut agents = Vec::new();
    for (&machine, line) in &deployment.sockets {
        let (name, capacity) = (names[machine - 1].to_owned(), hellos[&machine].capacity);
        match placement.contains(&machine) {
            true => agents.push(AgentConnection {
                machine,
                name,
                socket: line.try_clone()?,
                cores: capacity.cores,
                memory: capacity.memory,
            }),
            false => line.shutdown(Shutdown::Both)?,
        }
    }
    deployment.sockets.retain(|machine, _| placement.contains(machine));
    let delays = delays.iter().map(|row| row.iter().map(|delay| delay.unwrap_or_default()).collect()).collect();
    let notes = absent.into_values().map(|why| format!("A host was left out: {why}.")).collect();
    linux::process::wait_until_single_threaded()?;
    Ok(Some((deployment, DeployedAgents { agents, placement, delays, tunnel: Arc::new(tunnel), notes })))
}

/// One way, by the machine that sends and then by the one that receives. `None` where nothing gets through.
type DelayMatrix = Vec<Vec<Option<Duration>>>;

impl AgentDeployment {
    fn connect(hosts: &RemoteHostsConfig, sessions: BTreeMap<usize, SshSession>, key: SigningKey) -> Result<Self> {
        let (server, nats_options) = match &hosts.nats {
            Some(url) => (None, NatsConnectOptions::from_url(url)?),
            None => NatsServer::start().map(|(server, nats_options)| (Some(server), nats_options))?,
        };
        let (mut lines, mut routes, mut relays) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (&machine, session) in &sessions {
            let (ours, theirs) = UnixStream::pair()?;
            lines.insert(machine, ours);
            routes.push(NatsRoute::to_agent(key, machine, theirs));
            relays.extend(server.is_some().then(|| session.socket.try_clone()).transpose()?);
        }
        // Nothing is kept for a subscriber that comes late, so the agents are let in only after this.
        let nats = NatsClient::connect(nats_options.dial()?, &nats_options, routes.iter().map(NatsRoute::inbound))?;
        for (&machine, session) in &sessions {
            let bootstrap = AgentBootstrapConfig {
                machine,
                key,
                nats_options: nats_options.clone(),
                is_relayed: server.is_some(),
                port: hosts.port,
            };
            protocol::send(&session.socket, &bootstrap).with_context(|| session.failure_message())?;
        }
        let bridge = NatsBridge::start(nats, key, routes, move || {
            relays.into_iter().try_for_each(|ssh| bridge::relay(ssh, nats_options.dial()?))
        })?;
        Ok(Self { sockets: lines, sessions, _bridge: bridge, _server: server })
    }

    fn receive<T: serde::de::DeserializeOwned>(&self, machine: usize) -> Result<T> {
        let (line, session, start) = (&self.sockets[&machine], &self.sessions[&machine], Instant::now());
        while !protocol::is_readable(line, Duration::from_millis(100)) {
            ensure!(start.elapsed() < AGENT_REPLY_TIMEOUT && !session.has_ended(), session.failure_message());
        }
        protocol::receive(line).with_context(|| session.failure_message())
    }

    fn probe_hosts(
        &self,
        hosts: &RemoteHostsConfig,
        tunnel: &UdpTunnel,
    ) -> Result<(BTreeMap<usize, AgentHello>, DelayMatrix)> {
        let names = hosts.names();
        let hellos = self.sockets.keys().map(|&machine| Ok((machine, self.receive::<AgentHello>(machine)?)));
        let hellos = hellos.collect::<Result<BTreeMap<_, _>>>()?;
        let address = |(&machine, hello): (&usize, &AgentHello)| {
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
        note(CONTROLLER, tunnel.with_ping_responder(|| tunnel.measure_round_trips(&addresses)));
        // Each pair is measured by its lower machine.
        for (&machine, line) in &self.sockets {
            protocol::send(line, &BTreeMap::from_iter(addresses.range(machine + 1..)))?;
        }
        for &machine in self.sockets.keys() {
            note(machine, self.receive(machine)?);
        }
        Ok((hellos, delays))
    }
}

impl Drop for AgentDeployment {
    fn drop(&mut self) {
        self.sockets.values().for_each(|line| drop(line.shutdown(Shutdown::Both)));
        let start = Instant::now();
        while start.elapsed() < SHUTDOWN_GRACE_PERIOD && !self.sessions.values().all(SshSession::has_ended) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
