//! The controller's work before a run: it starts the agents, measures their machines, and places the nodes.

use crate::bridge::{self, AgentNatsRelayProcess, NatsBridgeEndpoint};
use crate::key::AgentMessageAuthKey;
use crate::nats::{NatsClient, NatsConnectOptions};
use crate::placement::{DelayMatrix, NodePlacementInputs};
use crate::poll::is_readable;
use crate::protocol::{self, REPLY_TIMEOUT, RemoteAgentBootstrapConfig, RemoteAgentHello};
use crate::server::{self, NatsServerProcess};
use crate::ssh::{self, RemoteAgentStartResults, SshSession};
use crate::tunnel::UdpTunnel;
use anyhow::{Context, Result, bail, ensure};
use experiment::ExperimentVariant;
use experiment::remote::{CONTROLLER, DeployedAgents, RemoteAgentConnection, RemoteHostsConfig};
use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long the agents get to stop their nodes, before another run might start its own.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The ssh sessions and helper processes that connect the controller to its agents. Dropping it ends them all.
pub struct AgentDeployment {
    /// The control connection to each agent, by machine.
    sockets: BTreeMap<usize, UnixStream>,
    sessions: BTreeMap<usize, SshSession>,
    _bridge: AgentNatsRelayProcess,
    _server: Option<NatsServerProcess>,
}

/// Fails if this machine lacks what the variant's `[hosts]` need of it.
pub fn check_prerequisites(variant: &ExperimentVariant) -> Result<()> {
    let Some(hosts) = variant.hosts() else { return Ok(()) };
    which::which("ssh").context("[hosts] needs ssh; install it with: sudo apt install openssh-client")?;
    match &hosts.nats {
        Some(url) => NatsConnectOptions::from_url(url).map(drop),
        None => server::find_executable().map(drop),
    }
}

/// Starts the agents, measures their machines, and places the nodes. Returns `None` if the variant has no `[hosts]`.
/// The caller must have one thread.
pub fn deploy(variant: &ExperimentVariant, seed: u64) -> Result<Option<(AgentDeployment, DeployedAgents)>> {
    let Some(hosts) = variant.hosts() else { return Ok(None) };
    let names = hosts.names();
    let requirements = variant.placement_requirements(seed);
    let key = AgentMessageAuthKey::new()?;
    let count = hosts.count.unwrap_or(names.len()).min(requirements.nodes.len());
    // Each machine takes about ten file descriptors.
    linux::privileges::set_soft_limit(linux::process::Pid::this(), libc::RLIMIT_NOFILE, 1 << 16)?;
    let RemoteAgentStartResults { sessions, failures } = ssh::start_all(hosts)?;
    let is_pinned = |machine| requirements.nodes.iter().any(|node| node.pinned_machine == Some(machine));
    if let Some((_, why)) = failures.iter().find(|(machine, _)| sessions.len() < count || is_pinned(**machine)) {
        bail!("{why}");
    }
    let mut deployment = AgentDeployment::connect(hosts, sessions, key)?;
    let tunnel = UdpTunnel::open(CONTROLLER, key, 0)?;
    let (hellos, delays) = deployment.probe_hosts(hosts, &tunnel)?;
    let capacities = hellos.iter().map(|(&machine, hello)| (machine, hello.capacity)).collect();
    let problem =
        NodePlacementInputs { requirements: &requirements, capacities, delays: &delays, machine_count: count };
    let placement = problem.solve().map_err(|error| anyhow::anyhow!(error.explain(&names)))?;
    let mut agents = Vec::new();
    for (&machine, socket) in &deployment.sockets {
        if placement.contains(&machine) {
            let capacity = hellos[&machine].capacity;
            agents.push(RemoteAgentConnection {
                machine,
                name: names[machine - 1].to_owned(),
                socket: socket.try_clone()?,
                cores: capacity.cores,
                memory: capacity.memory,
            });
        } else {
            socket.shutdown(Shutdown::Both)?;
        }
    }
    deployment.sockets.retain(|machine, _| placement.contains(machine));
    let delays = delays.iter().map(|row| row.iter().map(|delay| delay.unwrap_or_default()).collect()).collect();
    let notes = failures.into_values().map(|why| format!("A host was left out: {why}.")).collect();
    linux::process::wait_until_single_threaded()?;
    Ok(Some((deployment, DeployedAgents { agents, placement, delays, tunnel: Arc::new(tunnel), notes })))
}

impl AgentDeployment {
    /// Gives each agent a control connection over NATS, after starting a NATS server unless `[hosts]` names one.
    fn connect(
        hosts: &RemoteHostsConfig,
        sessions: BTreeMap<usize, SshSession>,
        key: AgentMessageAuthKey,
    ) -> Result<Self> {
        let (server, nats_options) = match &hosts.nats {
            Some(url) => (None, NatsConnectOptions::from_url(url)?),
            None => NatsServerProcess::start().map(|(server, nats_options)| (Some(server), nats_options))?,
        };
        let mut sockets = BTreeMap::new();
        let mut routes = Vec::new();
        let mut relays = Vec::new();
        for (&machine, session) in &sessions {
            let (ours, theirs) = UnixStream::pair()?;
            sockets.insert(machine, ours);
            routes.push(NatsBridgeEndpoint::to_agent(key, machine, theirs));
            if server.is_some() {
                relays.push(session.socket.try_clone()?);
            }
        }
        // NATS keeps nothing for a subscriber that comes late, so the agents connect only after this has subscribed.
        let nats =
            NatsClient::connect(nats_options.dial()?, &nats_options, routes.iter().map(NatsBridgeEndpoint::inbound))?;
        for (&machine, session) in &sessions {
            let bootstrap = RemoteAgentBootstrapConfig {
                machine,
                key,
                nats_options: nats_options.clone(),
                is_relayed: server.is_some(),
                port: hosts.port,
            };
            channel::send(&session.socket, &bootstrap).with_context(|| session.failure_message())?;
        }
        let bridge = AgentNatsRelayProcess::start(nats, key, routes, move || {
            relays.into_iter().try_for_each(|ssh| bridge::relay(ssh, nats_options.dial()?))
        })?;
        Ok(Self { sockets, sessions, _bridge: bridge, _server: server })
    }

    /// Waits for an agent's next message, and fails with its last line of stderr if it ends or stays silent.
    fn receive<T: serde::de::DeserializeOwned>(&self, machine: usize) -> Result<T> {
        let socket = &self.sockets[&machine];
        let session = &self.sessions[&machine];
        let start = Instant::now();
        while !is_readable(socket, Duration::from_millis(100)) {
            ensure!(start.elapsed() < REPLY_TIMEOUT && !session.has_ended(), session.failure_message());
        }
        protocol::receive(socket).with_context(|| session.failure_message())
    }

    /// Collects the agents' greetings, and measures the delay between every two machines.
    fn probe_hosts(
        &self,
        hosts: &RemoteHostsConfig,
        tunnel: &UdpTunnel,
    ) -> Result<(BTreeMap<usize, RemoteAgentHello>, DelayMatrix)> {
        let names = hosts.names();
        let hellos = self.sockets.keys().map(|&machine| Ok((machine, self.receive::<RemoteAgentHello>(machine)?)));
        let hellos = hellos.collect::<Result<BTreeMap<_, _>>>()?;
        let address = |(&machine, hello): (&usize, &RemoteAgentHello)| {
            let name = names[machine - 1];
            let address = hosts.addresses.get(name).copied().or(hello.address);
            let address = address.with_context(|| format!("give {name} its address in [hosts.addresses]"))?;
            Ok((machine, SocketAddr::new(address, hello.port)))
        };
        let addresses = hellos.iter().map(address).collect::<Result<BTreeMap<_, _>>>()?;
        let mut delays = vec![vec![None; names.len() + 1]; names.len() + 1];
        let mut record_delays = |from: usize, trips: BTreeMap<usize, Duration>| {
            for (to, trip) in trips.into_iter().chain([(from, Duration::ZERO)]) {
                delays[from][to] = Some(trip / 2);
                delays[to][from] = Some(trip / 2);
            }
        };
        record_delays(CONTROLLER, tunnel.with_ping_responder(|| tunnel.measure_round_trips(&addresses)));
        // Each pair of machines is measured by the one with the lower number.
        for (&machine, socket) in &self.sockets {
            channel::send(socket, &BTreeMap::from_iter(addresses.range(machine + 1..)))?;
        }
        for &machine in self.sockets.keys() {
            record_delays(machine, self.receive(machine)?);
        }
        Ok((hellos, delays))
    }
}

impl Drop for AgentDeployment {
    fn drop(&mut self) {
        for socket in self.sockets.values() {
            // The agent may have closed its end already.
            let _ = socket.shutdown(Shutdown::Both);
        }
        let start = Instant::now();
        while start.elapsed() < SHUTDOWN_GRACE_PERIOD && !self.sessions.values().all(SshSession::has_ended) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
