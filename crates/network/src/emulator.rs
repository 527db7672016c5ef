//! The thread that moves frames between the cables and the [`Switch`].

use super::switch::EmulatedSwitch;
use super::{switch_port, topology};
use crate::{FrameTunnel, NetworkConfig};
use anyhow::Result;
use linux::packets::PacketSocket;
use spec::layout::HostLayout;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// So many frames come in or go out before the others have their turn.
const BATCH: usize = 32;
/// A timer wakes a sleeping core late, so the last of a wait is spent awake.
const SPIN_TIME: Duration = Duration::from_micros(60);
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);

/// Runs until the process ends.
pub struct NetworkEmulator(Arc<Mutex<EmulatedSwitch>>);

impl NetworkEmulator {
    /// Frames meet their conditions on the machine that sends them, and then go by the tunnel if they have to.
    pub fn start(
        network: Option<&NetworkConfig>,
        layout: &HostLayout,
        seed: u64,
        tunnel: Option<Arc<dyn FrameTunnel>>,
    ) -> Result<Self> {
        let switch =
            Arc::new(Mutex::new(EmulatedSwitch::new(topology::emulated_conditions(network, layout, seed), seed)));
        let (tap, own, layout) = (PacketSocket::open()?, Self(switch.clone()), layout.clone());
        let hosts = layout.hosts.len();
        if let Some(tunnel) = tunnel.clone() {
            let outlet = tap.sender()?;
            let receive = move || tunnel.receive(&mut |to, frame| drop(outlet.send(switch_port(to), frame)));
            thread::Builder::new().name("tunnel".into()).spawn(receive)?;
        }
        let outlet = tap.sender()?;
        let send = move |to: usize, frame: &[u8]| match tunnel.as_ref().filter(|_| !layout.is_local(to)) {
            Some(tunnel) => tunnel.send(layout.hosts[to].machine, to, frame),
            // A frame for a host whose interface is down is lost, as it would be on a cable.
            None => drop(outlet.send(switch_port(to), frame)),
        };
        thread::Builder::new().name("network".into()).spawn(move || own.forward_frames(tap, hosts, send))?;
        Ok(Self(switch))
    }

    pub fn switch(&self) -> MutexGuard<'_, EmulatedSwitch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn forward_frames(&self, mut tap: PacketSocket, hosts: usize, send: impl Fn(usize, &[u8])) {
        // By default a timer may be 50 µs late on purpose. It is no error if that cannot be changed.
        let _ = nix::sys::prctl::set_timerslack(1);
        let (start, mut next_count) = (Instant::now(), Duration::ZERO);
        loop {
            let (mut switch, now) = (self.switch(), start.elapsed());
            let mut accept = |port: u32, frame: &[u8]| {
                let from = port.checked_sub(switch_port(0)).map(|from| from as usize).filter(|&from| from < hosts);
                from.into_iter().for_each(|from| switch.receive(now, from, frame));
            };
            let received = (0..BATCH).take_while(|_| tap.receive(&mut accept).is_some()).count();
            let sent = (0..BATCH).take_while(|_| switch.deliver(now, &send)).count();
            if now >= next_count {
                (switch.overflow, next_count) =
                    (switch.overflow + u64::from(tap.take_drop_count().unwrap_or(0)), now + IDLE_TIMEOUT);
            }
            let timeout = switch
                .next_due()
                .map_or(IDLE_TIMEOUT, |due| due.saturating_sub(start.elapsed() + SPIN_TIME).min(IDLE_TIMEOUT));
            drop(switch);
            if received + sent == 0 && !timeout.is_zero() {
                tap.wait(timeout);
            }
        }
    }
}
