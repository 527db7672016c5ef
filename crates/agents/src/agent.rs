//! The agent: the faultload process that ssh starts on another machine, to run some of an experiment's nodes there.

use crate::bridge::{AgentNatsRelayProcess, NatsBridgeEndpoint};
use crate::nats::NatsClient;
use crate::placement::AgentMachineCapacity;
use crate::protocol::{self, RemoteAgentBootstrapConfig, RemoteAgentHello};
use crate::tunnel::UdpTunnel;
use anyhow::{Context, Result};
use linux::process;
use linux::status::ProcStatus;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// The hidden subcommand that runs an agent.
pub const COMMAND: &str = "agent";
/// The first line that an agent prints, by which the controller recognises it and its version.
pub(crate) const GREETING: &str = concat!("faultload-agent ", env!("CARGO_PKG_VERSION"));

/// How long an agent waits while the controller measures the machines and places the nodes.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(600);

/// Runs an agent until the controller closes the control connection, or is lost.
pub fn serve() -> Result<()> {
    println!("{GREETING}");
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let RemoteAgentBootstrapConfig { machine, key, nats_options, is_relayed, port } = protocol::receive(&stdin)?;
    let (control, bridge_end) = UnixStream::pair()?;
    let route = NatsBridgeEndpoint::to_controller(key, machine, bridge_end);
    let ends = if is_relayed {
        (stdin.try_clone()?, io::stdout().as_fd().try_clone_to_owned()?.into())
    } else {
        nats_options.dial()?
    };
    let nats = NatsClient::connect(ends, &nats_options, [route.inbound()].into_iter())?;
    let tunnel = Arc::new(UdpTunnel::open(machine, key, port.unwrap_or(0))?);
    let bridge = AgentNatsRelayProcess::start(nats, key, vec![route], move || {
        if !is_relayed {
            // When the controller is killed, ssh closes stdin sooner than the silence on NATS would be noticed.
            thread::spawn(move || stdin.read(&mut [0]).map(|_| std::process::exit(0)));
        }
        Ok(())
    })?;
    // The variable reads "CLIENT_ADDRESS CLIENT_PORT SERVER_ADDRESS SERVER_PORT".
    let address = std::env::var("SSH_CONNECTION").ok().and_then(|value| value.split(' ').nth(2)?.parse().ok());
    let hello = RemoteAgentHello { capacity: measure_capacity()?, address, port: tunnel.port()? };
    control.set_read_timeout(Some(CONTROLLER_TIMEOUT))?;
    let assignment = tunnel.with_ping_responder(|| {
        channel::send(&control, &hello)?;
        channel::send(&control, &tunnel.measure_round_trips(&protocol::receive(&control)?))?;
        // Other agents may still be pinging this one until the controller has placed the nodes.
        anyhow::Ok(channel::receive_unbuffered(&control)?)
    })?;
    process::wait_until_single_threaded()?;
    let result = match assignment {
        Some(assignment) => experiment::remote::run_assignment(assignment, &control, tunnel),
        // The controller closes the connection of a machine that gets no nodes.
        None => Ok(()),
    };
    bridge.finish(&control);
    result
}

/// The processor time of the whole machine since boot, in clock ticks.
struct HostCpuTicks {
    total: f64,
    idle: f64,
}

fn read_cpu_ticks() -> Result<HostCpuTicks> {
    let text = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> = text.split_whitespace().skip(1).take(8).filter_map(|word| word.parse().ok()).collect();
    Ok(HostCpuTicks { total: ticks.iter().sum(), idle: *ticks.get(3).context("/proc/stat has no idle time")? })
}

fn measure_capacity() -> Result<AgentMachineCapacity> {
    let cores = thread::available_parallelism()?.get() as f64;
    let before = read_cpu_ticks()?;
    thread::sleep(Duration::from_millis(200));
    let after = read_cpu_ticks()?;
    Ok(AgentMachineCapacity {
        cores,
        idle_cores: cores * (after.idle - before.idle) / (after.total - before.total).max(1.0),
        memory: ProcStatus::read("/proc/meminfo")?.size_in_bytes("MemAvailable")?,
    })
}
