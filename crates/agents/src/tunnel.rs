//! Frames between machines, one in each signed datagram. The same socket measures round trips before the run.

use super::key::{SIGNATURE_LEN, SigningKey};
use super::protocol::is_readable;
use anyhow::{Context, Result};
use experiment::remote::{FrameLossReport, SentFrameCount};
use nix::sys::socket::{setsockopt, sockopt};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

const PING: u8 = 0;
const PONG: u8 = 1;
const FRAME: u8 = 2;
/// A ping is as large as the largest frame, so that a network that drops fragments shows at once.
const PADDING: [u8; 1530] = [0; 1530];
/// The fastest of so many round trips counts.
const ROUND_TRIP_SAMPLES: u32 = 5;
/// A machine is out of reach after so many pings, each with so long to be answered.
const PING_ATTEMPTS: (u32, Duration) = (10, Duration::from_millis(700));
/// It is an outage if all frames are lost in so many spans in a row, of those in which any are sent.
const OUTAGE_SPANS: u32 = 5;
const SPAN_LENGTH: Duration = Duration::from_millis(100);

pub struct UdpTunnel {
    local_machine: usize,
    key: SigningKey,
    socket: UdpSocket,
    start: Instant,
    peers: Mutex<BTreeMap<usize, TunnelPeer>>,
    pong_received: Condvar,
}

#[derive(Default)]
struct TunnelPeer {
    address: Option<SocketAddr>,
    round_trips: Vec<Duration>,
    /// Each frame carries this count, with itself in it.
    sent: SentFrameCount,
    span_end: Duration,
    received: u64,
    /// The highest count that a frame from it has had, and when that came. Times are since the tunnel's start.
    highest_received: (SentFrameCount, Duration),
    /// When the first began.
    first_outage: Option<Duration>,
}

impl TunnelPeer {
    fn count_sent(&mut self, now: Duration) -> SentFrameCount {
        self.sent.frames += 1;
        if now >= self.span_end {
            (self.sent.active_spans, self.span_end) = (self.sent.active_spans + 1, now + SPAN_LENGTH);
        }
        self.sent
    }

    fn count_received(&mut self, count: SentFrameCount, now: Duration) {
        self.received += 1;
        if count.frames > self.highest_received.0.frames {
            (self.first_outage, self.highest_received) = (self.outage_start(count.active_spans - 1), (count, now));
        }
    }

    /// If it has sent in so many spans.
    fn outage_start(&self, spans: u32) -> Option<Duration> {
        self.first_outage
            .or((spans >= self.highest_received.0.active_spans + OUTAGE_SPANS).then_some(self.highest_received.1))
    }
}

struct TunnelHeader {
    kind: u8,
    from: usize,
    /// The host that a frame is for.
    host: usize,
    /// A frame's number, or when a ping was sent.
    number: u64,
    spans: u32,
}

impl UdpTunnel {
    /// Port 0 is any that is free.
    pub fn open(own: usize, key: SigningKey, port: u16) -> Result<Self> {
        let socket =
            UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)));
        let (socket, room) = (socket.with_context(|| format!("cannot use UDP port {port}"))?, 16 << 20);
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &room).or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &room))?;
        setsockopt(&socket, sockopt::SndBufForce, &room).or_else(|_| setsockopt(&socket, sockopt::SndBuf, &room))?;
        Ok(Self {
            local_machine: own,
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

    fn send_datagram(
        &self,
        (to, address): (usize, SocketAddr),
        kind: u8,
        host: usize,
        (number, spans): (u64, u32),
        body: &[u8],
    ) {
        let (from, host) = ((self.local_machine as u16).to_le_bytes(), (host as u16).to_le_bytes());
        let mut datagram =
            [&[0; SIGNATURE_LEN][..], &[kind], &from, &host, &number.to_le_bytes(), &spans.to_le_bytes(), body]
                .concat();
        let signature = self.key.sign(&[&to.to_le_bytes(), &datagram[SIGNATURE_LEN..]]);
        datagram[..SIGNATURE_LEN].copy_from_slice(&signature);
        // One that cannot be sent is lost, which its receiver counts.
        let _ = self.socket.send_to(&datagram, address);
    }

    /// The next datagram, if one has come within a moment and is of this run.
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

    /// Answers pings, and takes answers to this machine's own, while `work` lasts.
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
                        // A controller behind a translator of addresses can be reached only by the way that it came.
                        self.peers().entry(from).or_default().address = Some(address);
                        self.send_datagram((from, address), PONG, 0, (number, 0), &PADDING);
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

    /// The round trip to each of these machines that answers. It has to be called while [answering](Self::answering).
    pub fn measure_round_trips(&self, addresses: &BTreeMap<usize, SocketAddr>) -> BTreeMap<usize, Duration> {
        addresses
            .iter()
            .for_each(|(&machine, &address)| self.peers().entry(machine).or_default().address = Some(address));
        let lagging = |peers: &BTreeMap<usize, TunnelPeer>, trips: u32| {
            Vec::from_iter(
                addresses
                    .iter()
                    .filter(|(machine, _)| peers[machine].round_trips.len() < trips.min(ROUND_TRIP_SAMPLES) as usize),
            )
        };
        for round in 1..=PING_ATTEMPTS.0 {
            let due = lagging(&self.peers(), round);
            for (&machine, &address) in due {
                self.send_datagram((machine, address), PING, 0, (self.start.elapsed().as_nanos() as u64, 0), &PADDING);
            }
            drop(
                self.pong_received
                    .wait_timeout_while(self.peers(), PING_ATTEMPTS.1, |peers| !lagging(peers, round).is_empty()),
            );
        }
        let peers = self.peers();
        addresses.keys().filter_map(|machine| Some((*machine, *peers[machine].round_trips.iter().min()?))).collect()
    }
}

impl experiment::remote::FrameTunnel for UdpTunnel {
    fn send(&self, machine: usize, host: usize, frame: &[u8]) {
        let next =
            self.peers().get_mut(&machine).and_then(|it| Some((it.address?, it.count_sent(self.start.elapsed()))));
        if let Some((address, SentFrameCount { frames, active_spans: spans })) = next {
            self.send_datagram((machine, address), FRAME, host, (frames, spans), frame);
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
                    .count_received(SentFrameCount { frames: number, active_spans: spans }, self.start.elapsed());
                deliver(host, frame);
            }
        }
    }

    fn sent_frames(&self) -> BTreeMap<usize, SentFrameCount> {
        self.peers().iter().map(|(&machine, peer)| (machine, peer.sent)).filter(|(_, sent)| sent.frames > 0).collect()
    }

    fn lost_frames(&self, sent: &BTreeMap<usize, SentFrameCount>) -> FrameLossReport {
        let mut missed = FrameLossReport { frames: 0, outages: Vec::new() };
        for (&machine, peer) in &*self.peers() {
            let SentFrameCount { frames, active_spans: spans } = sent.get(&machine).copied().unwrap_or_default();
            missed.frames += frames.max(peer.highest_received.0.frames).saturating_sub(peer.received);
            missed.outages.extend(peer.outage_start(spans).map(|began| (machine, self.start.elapsed() - began)));
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of frames that are sent at these times, in ms.
    fn outage(times: impl Iterator<Item = u64>, is_lost: impl Fn(u64) -> bool) -> Option<u128> {
        let (mut sender, mut receiver) = (TunnelPeer::default(), TunnelPeer::default());
        for time in times {
            let (now, is_lost) = (Duration::from_millis(time), is_lost(time));
            Some(sender.count_sent(now))
                .into_iter()
                .filter(|_| !is_lost)
                .for_each(|count| receiver.count_received(count, now));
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
