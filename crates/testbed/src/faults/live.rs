//! `flip` and `syscall`: the campaign's models, on the processes of a running node.

use crate::file::fault::{BitModel, Fault};
use crate::host::protocol::Job;
use campaign::live::{BitFlip, FailingCalls};
use campaign::{CallOptions, ModelName};
use dice::Dice;

pub fn flip(fault: &Fault, dice: &mut Dice) -> Job {
    let model = match fault.model {
        BitModel::Reg => ModelName::Reg,
        BitModel::Mem => ModelName::Mem,
        BitModel::Code => ModelName::Code,
    };
    let flip =
        BitFlip { model, regions: fault.region.to_vec(), scope: fault.scope.to_vec(), bits: fault.bits.unwrap_or(1) };
    Job::Flip(flip, dice.below(u64::MAX))
}

pub fn calls_of(fault: &Fault) -> FailingCalls {
    let list = |given: &[String], default: &str| {
        let words: Vec<_> = given.iter().flat_map(|text| text.split(',')).map(|word| word.trim().to_owned()).collect();
        if words.is_empty() { vec![default.into()] } else { words }
    };
    let (names, errors) = (list(&fault.calls, "io"), list(&fault.errors, "EIO"));
    let calls = CallOptions { names, errors, paths: super::relative_paths(fault), ..Default::default() };
    FailingCalls { calls, share: fault.share.map_or(1.0, |share| share.0) }
}

pub fn failing_calls(fault: &Fault, dice: &mut Dice) -> Job {
    Job::FailCalls(calls_of(fault), dice.below(u64::MAX))
}
