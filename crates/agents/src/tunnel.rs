//! Carries Ethernet frames between machines, one in each signed UDP datagram. Before the run, the same socket measures
//! round-trip times.

use crate::key::{AgentMessageAuthKey, SIGNATURE_LEN};
use crate::poll::is_readable;
use anyhow::{Context, Result};
use experiment::remote::{RealNetworkLossReport, TunnelSentFrameCount};
use nix::sys::socket::{setsockopt, sockopt};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

// The kinds of datagram.
const PING: u8 = 0;
const PONG: u8 = 1;
const FRAME: u8 = 2;
/// The body that makes a ping as large as the largest frame, so that a network that drops fragments shows at once.
const PADDING: [u8; 1530] = [0; 1530];
/// How many round trips to a machine are measured. The fastest one counts.
const ROUND_TRIP_SAMPLES: u32 = 5;
/// The most pings that are sent to a machine. One that answers none of them counts as unreachable.
const PING_ATTEMPTS: u32 = 10;
const PING_TIMEOUT: Duration = Duration::from_millis(700);
/// How many time spans in a row must lose all their frames to count as an outage. Spans with no frames are skipped.
const OUTAGE_SPANS: u32 = 5;
const SPAN_LENGTH: Duration = Duration::from_millis(100);

/// One machine's end of the tunnel that carries frames between the machines of a run.
pub struct UdpTunnel {
    local_machine: usize,
    key: AgentMessageAuthKey,
    socket: UdpSocket,
    start: Instant,
    peers: Mutex<BTreeMap<usize, TunnelPeer>>,
    pong_received: Condvar,
}

/// What the tunnel knows about one other machine. Times count from the tunnel's start.
#[derive(Default)]
struct TunnelPeer {
    address: Option<SocketAddr>,
    round_trips: Vec<Duration>,
    /// The frames sent to the peer so far. Each frame carries this count, with itself included.
    sent: TunnelSentFrameCount,
    span_end: Duration,
    received: u64,
    /// The highest count that any frame from the peer has carried.
    highest_count: TunnelSentFrameCount,
    /// When the frame with the highest count arrived.
    highest_count_at: Duration,
    /// When the first outage of frames from the peer began.
    first_outage: Option<Duration>,
}

impl TunnelPeer {
    fn count_sent(&mut self, now: Duration) -> TunnelSentFrameCount {
        self.sent.frames += 1;
        if now >= self.span_end {
            self.sent.active_spans += 1;
            self.span_end = now + SPAN_LENGTH;
        }
        self.sent
    }

    fn count_received(&mut self, count: TunnelSentFrameCount, now: Duration) {
        self.received += 1;
        if count.frames > self.highest_count.frames {
            self.first_outage = self.outage_start(count.active_spans - 1);
            self.highest_count = count;
            self.highest_count_at = now;
        }
    }

    /// Returns when the first outage began, if there was one, given that the peer has sent frames in so many `spans`.
    fn outage_start(&self, spans: u32) -> Option<Duration> {
        self.first_outage.or((spans >= self.highest_count.active_spans + OUTAGE_SPANS).then_some(self.highest_count_at))
    }
}

/// The fields that follow the signature in each datagram of the tunnel.
struct TunnelHeader {
    kind: u8,
    /// The machine that sent the datagram.
    from: usize,
    /// The host that a frame is for.
    host: usize,
    /// A frame's sequence number, or the time in nanoseconds at which a ping was sent.
    number: u64,
    /// The number of time spans in which the sender has sent frames to this machine.
    spans: u32,
}

impl UdpTunnel {
    /// Opens the tunnel of `local_machine` on a UDP port. Port 0 picks any that is free.
    pub fn open(local_machine: usize, key: AgentMessageAuthKey, port: u16) -> Result<Self> {
        let socket =
            UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)));
        let socket = socket.with_context(|| format!("cannot use UDP port {port}"))?;
        let buffer_size = 16 << 20;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &buffer_size)
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &buffer_size))?;
        setsockopt(&socket, sockopt::SndBufForce, &buffer_size)
            .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &buffer_size))?;
        Ok(Self {
            local_machine,
            key,
            socket,
            start: Instant::now(),
            peers: Mutex::default(),
            pong_received: Condvar::new(),
        })
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    fn peers(&self) -> MutexGuard<'_, BTreeMap<usize, TunnelPeer>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a ping, or the pong that answers one.
    fn send_probe(&self, to: usize, address: SocketAddr, kind: u8, sent_at_ns: u64) {
        let header = TunnelHeader { kind, from: self.local_machine, host: 0, number: sent_at_ns, spans: 0 };
        self.send_datagram(to, address, header, &PADDING);
    }

    /// Sends a datagram to machine `to`. The signature covers that number, so no other machine accepts the datagram.
    fn send_datagram(&self, to: usize, address: SocketAddr, header: TunnelHeader, body: &[u8]) {
        let TunnelHeader { kind, from, host, number, spans } = header;
        let [from, host] = [from, host].map(|index| (index as u16).to_le_bytes());
        let mut datagram =
            [&[0; SIGNATURE_LEN][..], &[kind], &from, &host, &number.to_le_bytes(), &spans.to_le_bytes(), body]
                .concat();
        let signature = self.key.sign(&[&to.to_le_bytes(), &datagram[SIGNATURE_LEN..]]);
        datagram[..SIGNATURE_LEN].copy_from_slice(&signature);
        // A datagram that cannot be sent is lost, which its receiver counts.
        let _ = self.socket.send_to(&datagram, address);
    }

    /// Returns the next datagram if one is waiting and its signature is valid. If none is waiting, this waits up to
    /// `timeout` for one and returns `None`.
    fn receive_datagram<'a>(
        &self,
        buffer: &'a mut [u8],
        timeout: Duration,
    ) -> Option<(TunnelHeader, &'a [u8], SocketAddr)> {
        let Ok((length, address)) = self.socket.recv_from(buffer) else {
            is_readable(&self.socket, timeout);
            return None;
        };
        let rest = self.key.verify(&self.local_machine.to_le_bytes(), &buffer[..length])?;
        let (&[kind, from @ .., low, high], rest) = rest.split_first_chunk::<5>()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (spans, body) = rest.split_first_chunk()?;
        let [from, host] = [from, [low, high]].map(|bytes| u16::from_le_bytes(bytes).into());
        Some((
            TunnelHeader { kind, from, host, number: u64::from_le_bytes(*number), spans: u32::from_le_bytes(*spans) },
            body,
            address,
        ))
    }

    /// Runs `work` while a thread answers other machines' pings and collects the answers to this machine's.
    pub fn with_ping_responder<T>(&self, work: impl FnOnce() -> T) -> T {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut buffer = [0; 2048];
                while !is_done.load(Ordering::Relaxed) {
                    let Some((TunnelHeader { kind, from, number, .. }, _, address)) =
                        self.receive_datagram(&mut buffer, Duration::from_millis(50))
                    else {
                        continue;
                    };
                    if kind == PING {
                        // A controller behind NAT can be reached only at the address that its ping came from.
                        self.peers().entry(from).or_default().address = Some(address);
                        self.send_probe(from, address, PONG, number);
                    } else if kind == PONG {
                        let trip = self.start.elapsed().saturating_sub(Duration::from_nanos(number));
                        self.peers().entry(from).or_default().round_trips.push(trip);
                        self.pong_received.notify_all();
                    }
                }
            });
            let outcome = work();
            is_done.store(true, Ordering::Relaxed);
            outcome
        })
    }

    /// Measures the round-trip time to each of these machines, and leaves out those that do not answer. It must be
    /// called inside [`Self::with_ping_responder`].
    pub fn measure_round_trips(&self, addresses: &BTreeMap<usize, SocketAddr>) -> BTreeMap<usize, Duration> {
        for (&machine, &address) in addresses {
            self.peers().entry(machine).or_default().address = Some(address);
        }
        let lagging = |peers: &BTreeMap<usize, TunnelPeer>, trips: u32| {
            Vec::from_iter(
                addresses
                    .iter()
                    .filter(|(machine, _)| peers[machine].round_trips.len() < trips.min(ROUND_TRIP_SAMPLES) as usize),
            )
        };
        for round in 1..=PING_ATTEMPTS {
            let due = lagging(&self.peers(), round);
            for (&machine, &address) in due {
                self.send_probe(machine, address, PING, self.start.elapsed().as_nanos() as u64);
            }
            drop(
                self.pong_received
                    .wait_timeout_while(self.peers(), PING_TIMEOUT, |peers| !lagging(peers, round).is_empty()),
            );
        }
        let peers = self.peers();
        addresses.keys().filter_map(|machine| Some((*machine, *peers[machine].round_trips.iter().min()?))).collect()
    }
}

impl experiment::remote::EthernetFrameTunnel for UdpTunnel {
    fn send(&self, machine: usize, host: usize, frame: &[u8]) {
        let next = self
            .peers()
            .get_mut(&machine)
            .and_then(|peer| Some((peer.address?, peer.count_sent(self.start.elapsed()))));
        if let Some((address, TunnelSentFrameCount { frames, active_spans: spans })) = next {
            let header = TunnelHeader { kind: FRAME, from: self.local_machine, host, number: frames, spans };
            self.send_datagram(machine, address, header, frame);
        }
    }

    fn receive(&self, deliver: &mut dyn FnMut(usize, &[u8])) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            if let Some((TunnelHeader { kind: FRAME, from, host, number, spans }, frame, _)) =
                self.receive_datagram(&mut buffer, Duration::from_secs(60))
            {
                self.peers()
                    .entry(from)
                    .or_default()
                    .count_received(TunnelSentFrameCount { frames: number, active_spans: spans }, self.start.elapsed());
                deliver(host, frame);
            }
        }
    }

    fn sent_frames(&self) -> BTreeMap<usize, TunnelSentFrameCount> {
        self.peers().iter().map(|(&machine, peer)| (machine, peer.sent)).filter(|(_, sent)| sent.frames > 0).collect()
    }

    fn lost_frames(&self, sent: &BTreeMap<usize, TunnelSentFrameCount>) -> RealNetworkLossReport {
        let mut missed = RealNetworkLossReport { frames: 0, outages: Vec::new() };
        for (&machine, peer) in &*self.peers() {
            let TunnelSentFrameCount { frames, active_spans: spans } = sent.get(&machine).copied().unwrap_or_default();
            missed.frames += frames.max(peer.highest_count.frames).saturating_sub(peer.received);
            missed.outages.extend(peer.outage_start(spans).map(|began| (machine, self.start.elapsed() - began)));
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a frame at each of these times, in milliseconds, and returns when the receiver thinks that an outage
    /// began.
    fn outage(times: impl Iterator<Item = u64>, is_lost: impl Fn(u64) -> bool) -> Option<u128> {
        let (mut sender, mut receiver) = (TunnelPeer::default(), TunnelPeer::default());
        for time in times {
            let now = Duration::from_millis(time);
            let count = sender.count_sent(now);
            if !is_lost(time) {
                receiver.count_received(count, now);
            }
        }
        receiver.outage_start(sender.sent.active_spans).map(|began| began.as_millis())
    }

    #[test]
    fn an_outage_is_told_from_a_lost_burst_and_from_losses_between_pauses() {
        assert_eq!(outage(0..3000, |time| (1000..1600).contains(&time)), Some(999));
        assert_eq!(outage(0..3000, |time| time >= 2400), Some(2399));
        assert_eq!(outage(0..3000, |time| (1000..1400).contains(&time) || time % 2 == 0), None);
        assert_eq!(outage((0..60_000).step_by(5000), |time| time % 20_000 != 0), None);
    }
}
