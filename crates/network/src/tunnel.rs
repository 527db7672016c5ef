//! The interface by which frames reach the switches of other machines.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// Carries frames between the machines' switches.
pub trait EthernetFrameTunnel: Send + Sync {
    /// Sends a frame to a host on another machine, without blocking.
    fn send(&self, machine: usize, host: usize, frame: &[u8]);
    /// Passes each frame that arrives to `deliver`, with the index of the host that it is for. Never returns.
    fn receive(&self, deliver: &mut dyn FnMut(usize, &[u8]));
    /// Counts the frames that this machine has sent so far, by the machine that they were for.
    fn sent_frames(&self) -> BTreeMap<usize, TunnelSentFrameCount>;
    /// Works out what was lost on the way here, given what each other machine says that it has `sent` to this one.
    fn lost_frames(&self, sent: &BTreeMap<usize, TunnelSentFrameCount>) -> RealNetworkLossReport;
}

/// How many frames one machine has sent to another through the tunnel.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TunnelSentFrameCount {
    pub frames: u64,
    /// The number of short time spans in which any frame was sent. It tells an outage from a burst that met a full
    /// queue.
    pub active_spans: u32,
}

/// The frames that the real network lost on their way to one machine, which no fault asked for.
#[derive(Serialize, Deserialize)]
pub struct RealNetworkLossReport {
    pub frames: u64,
    /// Each machine from which nothing got through for a while, with how long ago its first outage began.
    pub outages: Vec<(usize, Duration)>,
}
