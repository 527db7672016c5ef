//! The program as ssh starts it on a host.

use super::nats::Nats;
use super::placement::Offer;
use super::post::{Post, Route};
use super::protocol::{self, Hello, Welcome};
use super::tunnel::Tunnel;
use anyhow::{Context, Result};
use linux::process;
use linux::status::Status;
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
const PATIENCE: Duration = Duration::from_secs(600);

/// Until the controller closes the line, or is lost.
pub fn serve() -> Result<()> {
    println!("{GREETING}");
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Welcome { machine, key, access, is_relayed, port } = protocol::receive(&stdin)?;
    let (line, theirs) = UnixStream::pair()?;
    let route = Route::to_controller(key, machine, theirs);
    let ends = if is_relayed {
        (stdin.try_clone()?, io::stdout().as_fd().try_clone_to_owned()?.into())
    } else {
        access.dial()?
    };
    let nats = Nats::over(ends, &access, [route.inbound()].into_iter())?;
    let tunnel = Arc::new(Tunnel::open(machine, key, port.unwrap_or(0))?);
    let post = Post::start(nats, key, vec![route], move || {
        if !is_relayed {
            // The end of ssh tells of a controller that was killed sooner than its silence does.
            thread::spawn(move || stdin.read(&mut [0]).map(|_| std::process::exit(0)));
        }
        Ok(())
    })?;
    // As "CLIENT PORT SERVER PORT".
    let address = std::env::var("SSH_CONNECTION").ok().and_then(|it| it.split(' ').nth(2)?.parse().ok());
    let hello = Hello { offer: offer()?, address, port: tunnel.port()? };
    line.set_read_timeout(Some(PATIENCE))?;
    let part = tunnel.answering(|| {
        protocol::send(&line, &hello)?;
        protocol::send(&line, &tunnel.measure(&protocol::receive(&line)?))?;
        // Others may still be measuring until the controller has chosen.
        anyhow::Ok(protocol::receive(&line).ok())
    })?;
    process::await_other_threads()?;
    // One that is not chosen is told nothing more.
    let played = part.map_or(Ok(()), |part| testbed::remote::play_part(part, &line, tunnel));
    post.finish(&line);
    played
}

fn offer() -> Result<Offer> {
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
    Ok(Offer { cores, idle, memory: Status::read("/proc/meminfo")?.size("MemAvailable")? })
}
