//! What stands between the hosts of a run on this machine: the network emulator and the fault proxies.

use super::proxies::NodeProxies;
use crate::file::ExperimentVariant;
use anyhow::{Context, Result};
use network::{EmulatedSwitch, EthernetFrameTunnel, NetworkEmulator};
use results::service::ExperimentRecorderHandle;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

/// The longest that the end of a run waits for frames that a fault has delayed.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(10);

/// The network emulator and the fault proxies of one machine in a run.
pub struct RunNetworkEmulation {
    emulator: Option<NetworkEmulator>,
    pub proxies: NodeProxies,
}

impl RunNetworkEmulation {
    /// Starts the emulator, if the experiment needs it. Frames for other machines go through the tunnel.
    pub fn start(
        variant: &ExperimentVariant,
        seed: u64,
        proxies: NodeProxies,
        tunnel: Option<Arc<dyn EthernetFrameTunnel>>,
    ) -> Result<Self> {
        let ExperimentVariant { experiment, layout, .. } = variant;
        let emulator = if experiment.is_network_emulated() {
            Some(NetworkEmulator::start(experiment.network.as_ref(), layout, seed, tunnel)?)
        } else {
            None
        };
        Ok(Self { emulator, proxies })
    }

    /// Locks the emulated switch. Fails if the network is not emulated.
    pub fn switch(&self) -> Result<MutexGuard<'_, EmulatedSwitch>> {
        self.emulator.as_ref().map(NetworkEmulator::switch).context("the network is not emulated")
    }

    /// Blocks until the emulator, if there is one, has delivered the frames that have been sent so far.
    pub fn drain(&self) {
        if let Some(emulator) = &self.emulator {
            emulator.drain(MAX_DRAIN_TIME);
        }
    }

    /// Leaves a note in the results if the emulator has lost frames for lack of room.
    pub fn note_overflow(&self, recorder: &ExperimentRecorderHandle) {
        let frames = self.emulator.as_ref().map_or(0, |emulator| emulator.switch().overflow);
        if frames > 0 {
            recorder.note(format!(
                "The network emulator could not keep up, and lost {frames} frames that no fault asked for."
            ));
        }
    }
}
