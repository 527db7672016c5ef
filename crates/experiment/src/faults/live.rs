//! `flip` and `syscall`: the campaign's models, on the processes of a running node.

use crate::file::fault::{BitFlipModel, Fault};
use models::live::{LiveBitFlip, LiveSyscallFault};
use models::{CallFaultOptions, FaultModelName};
use node::protocol::NodeJob;
use rng::SeededRng;

pub fn bit_flip_job(fault: &Fault, rng: &mut SeededRng) -> NodeJob {
    let model = match fault.model {
        BitFlipModel::Reg => FaultModelName::Reg,
        BitFlipModel::Mem => FaultModelName::Mem,
        BitFlipModel::Code => FaultModelName::Code,
    };
    let flip = LiveBitFlip {
        model,
        regions: fault.region.to_vec(),
        scope: fault.scope.to_vec(),
        bits: fault.bits.unwrap_or(1),
    };
    NodeJob::Flip(flip, rng.below(u64::MAX))
}

pub fn failing_calls_config(fault: &Fault) -> LiveSyscallFault {
    let list = |given: &[String], default: &str| {
        let words: Vec<_> = given.iter().flat_map(|text| text.split(',')).map(|word| word.trim().to_owned()).collect();
        if words.is_empty() { vec![default.into()] } else { words }
    };
    let (names, errors) = (list(&fault.calls, "io"), list(&fault.errors, "EIO"));
    let calls = CallFaultOptions { names, errors, paths: super::relative_paths(fault), ..Default::default() };
    LiveSyscallFault { calls, share: fault.share.map_or(1.0, |share| share.0) }
}

pub fn failing_calls_job(fault: &Fault, rng: &mut SeededRng) -> NodeJob {
    NodeJob::FailCalls(failing_calls_config(fault), rng.below(u64::MAX))
}
