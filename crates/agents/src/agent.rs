//! The program as ssh starts it on a host.

use super::bridge::{NatsBridge, NatsRoute};
use super::nats::NatsClient;
use super::placement::MachineCapacity;
use super::protocol::{self, AgentBootstrapConfig, AgentHello};
use super::tunnel::UdpTunnel;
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

/// The argument with which it is started.
pub const COMMAND: &str = "agent";
/// Its first line.
pub(super) const GREETING: &str = concat!("faultload-agent ", env!("CARGO_PKG_VERSION"));

/// For the controller, while that measures and chooses.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(600);

/// Until the controller closes the line, or is lost.
pub fn serve() -> Result<()> {
    println!("{GREETING}");
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let AgentBootstrapConfig { machine, key, nats_options, is_relayed, port } = protocol::receive(&stdin)?;
    let (line, theirs) = UnixStream::pair()?;
    let route = NatsRoute::to_controller(key, machine, theirs);
    let ends = if is_relayed {
        (stdin.try_clone()?, io::stdout().as_fd().try_clone_to_owned()?.into())
    } else {
        nats_options.dial()?
    };
    let nats = NatsClient::connect(ends, &nats_options, [route.inbound()].into_iter())?;
    let tunnel = Arc::new(UdpTunnel::open(machine, key, port.unwrap_or(0))?);
    let bridge = NatsBridge::start(nats, key, vec![route], move || {
        if !is_relayed {
            // The end of ssh tells of a controller that was killed sooner than its silence does.
            thread::spawn(move || stdin.read(&mut [0]).map(|_| std::process::exit(0)));
        }
        Ok(())
    })?;
    // As "CLIENT PORT SERVER PORT".
    let address = std::env::var("SSH_CONNECTION").ok().and_then(|it| it.split(' ').nth(2)?.parse().ok());
    let hello = AgentHello { capacity: measure_capacity()?, address, port: tunnel.port()? };
    line.set_read_timeout(Some(CONTROLLER_TIMEOUT))?;
    let assignment = tunnel.with_ping_responder(|| {
        protocol::send(&line, &hello)?;
        protocol::send(&line, &tunnel.measure_round_trips(&protocol::receive(&line)?))?;
        // Others may still be measuring until the controller has chosen.
        anyhow::Ok(protocol::receive(&line).ok())
    })?;
    process::wait_until_single_threaded()?;
    // One that is not chosen is told nothing more.
    let result = assignment.map_or(Ok(()), |assignment| experiment::remote::run_assignment(assignment, &line, tunnel));
    bridge.finish(&line);
    result
}

fn measure_capacity() -> Result<MachineCapacity> {
    // In ticks: all, and those spent idle.
    let times = || {
        let text = fs::read_to_string("/proc/stat")?;
        let ticks: Vec<f64> = text.split_whitespace().skip(1).take(8).filter_map(|it| it.parse().ok()).collect();
        anyhow::Ok((ticks.iter().sum::<f64>(), *ticks.get(3).context("/proc/stat has no idle time")?))
    };
    let (cores, before) = (thread::available_parallelism()?.get() as f64, times()?);
    thread::sleep(Duration::from_millis(200));
    let after = times()?;
    let idle = cores * (after.1 - before.1) / (after.0 - before.0).max(1.0);
    Ok(MachineCapacity {
        cores,
        idle_cores: idle,
        memory: ProcStatus::read("/proc/meminfo")?.size_in_bytes("MemAvailable")?,
    })
}
