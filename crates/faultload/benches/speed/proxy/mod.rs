//! Compares `faultload proxy` with haproxy and Toxiproxy, on loopback. See docs/proxy.md.

mod encrypted;
mod peers;

use crate::tools::quantile;
use anyhow::{Context, Result, ensure};
use encrypted::TlsSink;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peers::{ComparedProxy, RunningProxy, ServerProcess, free_address};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

/// The number of measurements of each proxy. The proxies take turns, so that changes in the machine's load affect them
/// alike.
const ROUNDS: usize = 5;
const REQUESTS: u32 = 100_000;
const CONNECTIONS: u64 = 10_000;
/// The number of files that a proxy has open besides its connections.
const OTHER_FILES: u64 = 16;

pub fn run(toxiproxy: Option<&Path>, directory: &Path) -> Result<()> {
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
    let (ours, parsing) = (ComparedProxy::Faultload("tcp"), ComparedProxy::Faultload("redis"));
    let toxiproxy = toxiproxy.map(ComparedProxy::Toxiproxy);
    let (sink, redis) = (free_address()?, free_address()?);
    let options = format!("--bind 127.0.0.1 --port {} --save  --maxclients 11000", redis.port());
    let _redis = ServerProcess::start("redis-server", &options, redis)?;

    let title = "Bulk: one iperf3 stream for 2 s.";
    compare(title, ["Gbit/s"], &[ours, ComparedProxy::Haproxy, ComparedProxy::Direct], toxiproxy, ROUNDS, |peer| {
        let _sink = ServerProcess::start("iperf3", &format!("-s -B 127.0.0.1 -p {}", sink.port()), sink)?;
        bulk(&peer.start(sink, directory)?)
    })?;
    let tls_sink = TlsSink::start(directory)?;
    let title = "Bulk over TLS, decrypted and encrypted again: one stream for 2 s.";
    let peers = [ComparedProxy::FaultloadWithTls, ComparedProxy::HaproxyWithTls, ComparedProxy::Direct];
    compare(title, ["Gbit/s", "CPU a GB, s"], &peers, None, ROUNDS, |peer| {
        tls_sink.measure(&peer.start(tls_sink.address, directory)?)
    })?;
    let columns = ["CPU a request, µs", "requests/s"];
    let peers = [ours, parsing, ComparedProxy::Haproxy, ComparedProxy::Direct];
    compare("Redis GET on 50 connections.", columns, &peers, toxiproxy, ROUNDS, |peer| {
        requests(&peer.start(redis, directory)?)
    })?;
    let columns = ["median, ms", "99th percentile, ms"];
    compare("A round trip through a 10 ms latency toxic, less the 10 ms.", columns, &[ours], toxiproxy, 3, |peer| {
        lateness(&peer.start(redis, directory)?)
    })?;
    let count = CONNECTIONS.min((max_files - OTHER_FILES) / 2);
    let title = format!("{count} open connections, each used. A process may have {max_files} files here.");
    compare(&title, ["peak memory, MB"], &[ours, parsing], toxiproxy, 1, |peer| {
        memory(&peer.start(redis, directory)?, count)
    })
}

/// Measures each proxy, and prints its medians. The last column is the first proxy's first figure divided by this
/// proxy's.
fn compare<const N: usize>(
    title: &str,
    columns: [&str; N],
    peers: &[ComparedProxy],
    toxiproxy: Option<ComparedProxy>,
    rounds: usize,
    measure: impl Fn(ComparedProxy) -> Result<[f64; N]>,
) -> Result<()> {
    let peers: Vec<_> = peers.iter().copied().chain(toxiproxy).collect();
    let round = |_| peers.iter().map(|peer| measure(*peer).context(peer.name())).collect::<Result<Vec<_>>>();
    let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let median = |peer: usize, column: usize| quantile(rounds.iter().map(|round| round[peer][column]).collect(), 0.5);
    println!("\n{title}\n\n| | {} | first row over this |\n|---|---|{}", columns.join(" | "), "---|".repeat(N));
    for (index, peer) in peers.iter().enumerate() {
        let cells: String = (0..N).map(|column| format!(" {:.2} |", median(index, column))).collect();
        let ratio = Some(median(0, 0) / median(index, 0)).filter(|ratio| ratio.is_finite());
        println!("| {} |{cells} {} |", peer.name(), ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default());
    }
    Ok(())
}

fn output_of(program: &str, arguments: String) -> Result<Vec<u8>> {
    let output = Command::new(program).args(arguments.split(' ')).output().context(program.to_owned())?;
    ensure!(output.status.success(), "{program} failed: {output:?}");
    Ok(output.stdout)
}

/// Measures the throughput of one TCP stream, in Gbit/s.
fn bulk(running: &RunningProxy) -> Result<[f64; 1]> {
    let report = output_of("iperf3", format!("-J -t 2 -c 127.0.0.1 -p {}", running.address.port()))?;
    let rate = serde_json::from_slice::<Value>(&report)?["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok([rate.context("iperf3 gave no rate")? / 1e9])
}

/// Measures the proxy's CPU time per Redis request in microseconds, and the requests per second.
fn requests(running: &RunningProxy) -> Result<[f64; 2]> {
    let (before, start) = (running.cpu_seconds()?, Instant::now());
    output_of("redis-benchmark", format!("-q -t get -c 50 -n {REQUESTS} -p {}", running.address.port()))?;
    Ok([
        1e6 * (running.cpu_seconds()? - before) / f64::from(REQUESTS),
        f64::from(REQUESTS) / start.elapsed().as_secs_f64(),
    ])
}

fn ping(mut stream: &TcpStream) -> Result<()> {
    let mut reply = [0; 7];
    stream.write_all(b"PING\r\n").and_then(|()| stream.read_exact(&mut reply))?;
    ensure!(&reply == b"+PONG\r\n", "Redis did not answer PING");
    Ok(())
}

/// Measures by how many milliseconds a round trip exceeds a 10 ms latency toxic, as the median and the 99th percentile.
fn lateness(running: &RunningProxy) -> Result<[f64; 2]> {
    running.post("/proxies/p/toxics", json!({ "type": "latency", "attributes": { "latency": 10 } }))?;
    let stream = TcpStream::connect(running.address)?;
    let trip = |_| {
        let start = Instant::now();
        ping(&stream).map(|()| 1e3 * start.elapsed().as_secs_f64() - 10.0)
    };
    let trips = (0..200).map(trip).collect::<Result<Vec<_>>>()?;
    Ok([0.5, 0.99].map(|share| quantile(trips.clone(), share)))
}

/// Measures the proxy's peak memory in MB with `count` connections open.
fn memory(running: &RunningProxy, count: u64) -> Result<[f64; 1]> {
    let open = |_| {
        let stream = TcpStream::connect(running.address)?;
        ping(&stream).map(|()| stream)
    };
    let streams = (0..count).map(open).collect::<Result<Vec<_>>>()?;
    streams.iter().try_for_each(ping)?;
    Ok([running.process.as_ref().map_or(0.0, ServerProcess::peak_memory)])
}
