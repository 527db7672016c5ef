//! The thread that moves frames between the hosts' interfaces and the [`EmulatedSwitch`].

use crate::config::EmulatedNetworkConfig;
use crate::interfaces::{host_at_port, switch_port};
use crate::switch::EmulatedSwitch;
use crate::topology;
use crate::tunnel::EthernetFrameTunnel;
use anyhow::Result;
use linux::packets::{PacketSender, PacketSocket};
use spec::layout::ExperimentHostList;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// The most frames that are received, or sent, before the other direction has its turn.
const BATCH: usize = 32;
/// The last part of each wait, which is spent spinning because a timer wakes a sleeping core late.
const SPIN_TIME: Duration = Duration::from_micros(60);
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);

/// A handle to the thread that runs the emulated switch. The thread lives until the process ends.
pub struct NetworkEmulator(Arc<Mutex<EmulatedSwitch>>);

fn send_to_host(sender: &PacketSender, host: usize, frame: &[u8]) {
    // A frame for a host whose interface is down is lost, as it would be on a cable.
    let _ = sender.send(switch_port(host), frame);
}

impl NetworkEmulator {
    /// Starts the emulator in the calling thread's network namespace. A frame gets its delay and its faults on the
    /// machine that sends it, and then goes through the tunnel if its receiver is on another machine.
    pub fn start(
        network: Option<&EmulatedNetworkConfig>,
        layout: &ExperimentHostList,
        seed: u64,
        tunnel: Option<Arc<dyn EthernetFrameTunnel>>,
    ) -> Result<Self> {
        let switch =
            Arc::new(Mutex::new(EmulatedSwitch::new(topology::emulated_conditions(network, layout, seed), seed)));
        let socket = PacketSocket::open()?;
        let emulator = Self(switch.clone());
        let layout = layout.clone();
        let hosts = layout.hosts.len();
        if let Some(tunnel) = tunnel.clone() {
            let sender = socket.sender()?;
            let receive = move || tunnel.receive(&mut |to, frame| send_to_host(&sender, to, frame));
            thread::Builder::new().name("tunnel".into()).spawn(receive)?;
        }
        let sender = socket.sender()?;
        let send = move |to: usize, frame: &[u8]| match tunnel.as_ref().filter(|_| !layout.is_local(to)) {
            Some(tunnel) => tunnel.send(layout.hosts[to].machine, to, frame),
            None => send_to_host(&sender, to, frame),
        };
        thread::Builder::new().name("network".into()).spawn(move || emulator.forward_frames(socket, hosts, send))?;
        Ok(Self(switch))
    }

    /// Locks the switch, which holds up all frames until the guard is dropped.
    pub fn switch(&self) -> MutexGuard<'_, EmulatedSwitch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until every frame that the hosts have sent so far has been delivered, or until `timeout` has passed.
    pub fn drain(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        let wait_until = |is_done: &dyn Fn(&EmulatedSwitch) -> bool| {
            while !is_done(&self.switch()) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
        };
        let times_caught_up = self.switch().times_caught_up;
        wait_until(&|switch| switch.times_caught_up > times_caught_up);
        let last_due = self.switch().last_due();
        wait_until(&|switch| switch.next_due().is_none_or(|due| Some(due) > last_due));
    }

    fn forward_frames(&self, mut socket: PacketSocket, hosts: usize, send: impl Fn(usize, &[u8])) {
        // By default a timer may be 50 µs late on purpose. It is no error if that cannot be changed.
        let _ = nix::sys::prctl::set_timerslack(1);
        let start = Instant::now();
        let mut next_drop_check = Duration::ZERO;
        loop {
            let mut switch = self.switch();
            let now = start.elapsed();
            let mut accept = |port: u32, frame: &[u8]| {
                if let Some(from) = host_at_port(port).filter(|&from| from < hosts) {
                    switch.receive(now, from, frame);
                }
            };
            let received = (0..BATCH).take_while(|_| socket.receive(&mut accept).is_some()).count();
            switch.times_caught_up += u64::from(received < BATCH);
            let sent = (0..BATCH).take_while(|_| switch.deliver(now, &send)).count();
            if now >= next_drop_check {
                // Reading the statistics of an open packet socket cannot fail.
                switch.overflow += u64::from(socket.take_drop_count().unwrap_or(0));
                next_drop_check = now + IDLE_TIMEOUT;
            }
            let timeout = switch
                .next_due()
                .map_or(IDLE_TIMEOUT, |due| due.saturating_sub(start.elapsed() + SPIN_TIME).min(IDLE_TIMEOUT));
            drop(switch);
            if received + sent == 0 && !timeout.is_zero() {
                socket.wait(timeout);
            }
        }
    }
}
