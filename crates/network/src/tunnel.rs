//! The interface by which frames reach the switches of other machines.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// Carries frames between the machines' switches.
pub trait FrameTunnel: Send + Sync {
    /// Never waits.
    fn send(&self, machine: usize, host: usize, frame: &[u8]);
    /// Hands over each frame that comes, with the host that it is for, and never returns.
    fn receive(&self, deliver: &mut dyn FnMut(usize, &[u8]));
    /// So far, by the machine that they were for.
    fn sent_frames(&self) -> BTreeMap<usize, SentFrameCount>;
    /// Of what the others say that they have sent to this machine.
    fn lost_frames(&self, sent: &BTreeMap<usize, SentFrameCount>) -> FrameLossReport;
}

/// From one machine to another.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SentFrameCount {
    pub frames: u64,
    /// The short spans of time in which there were any. They tell an outage from a burst that found a full queue.
    pub active_spans: u32,
}

#[derive(Serialize, Deserialize)]
pub struct FrameLossReport {
    pub frames: u64,
    /// Each machine from which nothing got through for a time, and how long ago that first began.
    pub outages: Vec<(usize, Duration)>,
}
