//! `bus`: one pin of the processor is wrong for one to four accesses.
//!
//! There is no bus to reach, so memory is changed around each instruction to what the processor would have seen or left.

use super::flip::corrupt;
use super::{name_bits, shot};
use crate::Spec;
use crate::models::{Aim, Blow, Dice, Shot, Target, Tools};
use crate::run::{Fault, Run, Then};
use anyhow::Result;
use clock::{Clock, Instruction, Transfer, Until};
use linux::tracee::{Stop, Tracee};
use serde::{Deserialize, Serialize};

/// A fault that has met no access of its kind after so many instructions is over.
const LONGEST: u32 = 1000;
const ADDRESS_LINES: u64 = 47;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pin {
    Data,
    Address,
    Fetch,
    LostWrite,
    StaleRead,
    Width,
}

impl Pin {
    pub const ALL: [Self; 6] = [Self::Data, Self::Address, Self::Fetch, Self::LostWrite, Self::StaleRead, Self::Width];

    pub fn name(self) -> &'static str {
        ["data", "address", "fetch", "lost-write", "stale-read", "width"][self as usize]
    }

    /// After a 68000, which has 16 data pins for operands and instructions, 23 address pins, and a few for control.
    fn weight(self) -> u64 {
        [8, 23, 8, 3, 3, 3][self as usize]
    }

    fn lines(self) -> u64 {
        [64, ADDRESS_LINES, 64, 0, 0, 0][self as usize]
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PinFault {
    pin: Pin,
    lines: u64,
    accesses: u32,
}

pub struct Bus(pub Tools);

impl Aim for Bus {
    fn aim(&self, target: &Target, dice: &mut Dice) -> Result<Option<Shot>> {
        let spec = &*self.0.spec;
        let pins = if spec.bits.pins.is_empty() { &Pin::ALL[..] } else { &spec.bits.pins };
        let Some((&pin, _)) = dice.among(pins, |pin| pin.weight()) else { return Ok(None) };
        let bits = dice.pick((0..pin.lines()).collect(), spec.bits.count as usize);
        let fault = PinFault { pin, lines: bits.iter().map(|bit| 1 << bit).sum(), accesses: 1 + dice.below(4) as u32 };
        let description = format!(
            "{}{} for {} access{} from `{}`",
            pin.name(),
            if bits.is_empty() { String::new() } else { format!(" {}", name_bits(bits.into_iter())) },
            fault.accesses,
            if fault.accesses > 1 { "es" } else { "" },
            Instruction::next_of(target.tracee)?,
        );
        let mut shot = shot(Blow::Bus(fault), description, spec);
        shot.label.kind = Some(pin.name().into());
        Ok(Some(shot))
    }
}

/// A pin fault as it happens in a run.
#[derive(Clone)]
pub struct Glitch {
    fault: PinFault,
    stuck_at: Option<bool>,
    instructions: u32,
    /// The accesses of the instruction that is being executed which are hit, each with what memory held before.
    hit: Vec<(Transfer, Vec<u8>)>,
    /// The latest access, whose data is what a stale read finds on the bus.
    previous: Option<Transfer>,
    on_bus: Vec<u8>,
}

fn bytes_at(tracee: &Tracee, address: u64, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    tracee.read(address, &mut bytes).ok().map(|()| bytes)
}

/// Whether memory is different afterwards. A mapping that is shared and read-only cannot be changed.
fn replace(tracee: &mut Tracee, address: u64, old: &[u8], new: &[u8]) -> bool {
    old != new && tracee.poke(address, new).is_ok()
}

/// The lower half of `moved`, and the rest of `kept`.
fn half(moved: &[u8], kept: &[u8]) -> Vec<u8> {
    let length = moved.len().div_ceil(2);
    [&moved[..length], &kept[length..]].concat()
}

impl Glitch {
    pub fn new(fault: PinFault, spec: &Spec) -> Self {
        Self {
            fault,
            stuck_at: spec.bits.stuck_at,
            instructions: 0,
            hit: Vec::new(),
            previous: None,
            on_bus: Vec::new(),
        }
    }

    /// An access that is narrower than the bus is repeated across it, and so meets every line.
    fn through_data_lines(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for (lane, lines) in self.fault.lines.to_le_bytes().into_iter().enumerate() {
            let index = lane % bytes.len();
            bytes[index] = corrupt(bytes[index].into(), lines.into(), self.stuck_at) as u8;
        }
        bytes
    }

    fn wrong_address(&self, transfer: Transfer) -> u64 {
        corrupt(transfer.address, self.fault.lines, self.stuck_at)
    }

    fn hits(&self, transfer: Transfer) -> bool {
        self.fault.accesses > 0
            && match self.fault.pin {
                Pin::LostWrite => transfer.writes,
                Pin::StaleRead => transfer.reads && !self.on_bus.is_empty(),
                _ => true,
            }
    }

    /// Has memory hold what the processor is to read. Gives the signal that a wrong address raises.
    fn before(&mut self, transfer: Transfer, run: &mut Run) -> Result<Option<Stop>> {
        let Transfer { address, size, reads, writes } = transfer;
        let Some(old) = bytes_at(&run.tracee, address, size) else { return Ok(None) };
        self.fault.accesses -= 1;
        let seen = match self.fault.pin {
            Pin::Address => {
                let wrong = self.wrong_address(transfer);
                for byte in [wrong, wrong + size as u64 - 1] {
                    if let Some(stop) = run.tracee.touch(byte, writes)? {
                        return Ok(Some(stop));
                    }
                }
                bytes_at(&run.tracee, wrong, size).unwrap_or(old.clone())
            }
            Pin::Data | Pin::Fetch => self.through_data_lines(&old),
            Pin::StaleRead => self.on_bus.iter().copied().cycle().take(size).collect(),
            Pin::Width => half(&old, &vec![0; size]),
            Pin::LostWrite => old.clone(),
        };
        run.evidence.applied |= reads && replace(&mut run.tracee, address, &old, &seen);
        self.hit.push((transfer, old));
        Ok(None)
    }

    /// Has memory hold what the processor would have left.
    fn after(&self, transfer: Transfer, old: Vec<u8>, run: &mut Run) {
        let mut now = vec![0; transfer.size];
        if !run.tracee.peek(transfer.address, &mut now).is_ok_and(|length| length == now.len()) {
            return;
        }
        let left = match self.fault.pin {
            _ if !transfer.writes => old,
            Pin::Address if self.wrong_address(transfer) != transfer.address => {
                let wrong = self.wrong_address(transfer);
                run.evidence.applied |= replace(&mut run.tracee, transfer.address, &now, &old);
                let there = bytes_at(&run.tracee, wrong, now.len()).unwrap_or_default();
                run.evidence.applied |= replace(&mut run.tracee, wrong, &there, &now);
                return;
            }
            Pin::Data if !transfer.reads => self.through_data_lines(&now),
            Pin::LostWrite => old,
            Pin::Width => half(&now, &old),
            _ => return,
        };
        run.evidence.applied |= replace(&mut run.tracee, transfer.address, &now, &left) && transfer.writes;
    }

    fn finish_instruction(&mut self, run: &mut Run) {
        // A read that was stale has put nothing new on the bus.
        if let Some(Transfer { address, size, .. }) = self.previous.take() {
            self.on_bus = bytes_at(&run.tracee, address, size).unwrap_or_default();
        }
        while let Some((transfer, old)) = self.hit.pop() {
            self.after(transfer, old, run);
        }
    }
}

impl Fault for Glitch {
    fn act(&mut self, run: &mut Run, _: &mut Clock) -> Result<Then> {
        self.finish_instruction(run);
        (self.instructions, run.evidence.had_chance) = (self.instructions + 1, true);
        if self.fault.accesses == 0 || self.instructions > LONGEST {
            return Ok(Then::Done);
        }
        let (instruction, in_place) = (Instruction::next_of(&run.tracee)?, self.fault.pin == Pin::Fetch);
        let fetch =
            Transfer { address: run.tracee.registers.rip, size: instruction.size().max(1), reads: true, writes: false };
        for transfer in if in_place { vec![fetch] } else { instruction.transfers(run.tracee.registers) } {
            if !self.hits(transfer) {
                self.previous = Some(transfer);
            } else if let Some(stop) = self.before(transfer, run)? {
                // The instruction is not executed, so nothing is written.
                self.hit.iter_mut().for_each(|(transfer, _)| transfer.writes = false);
                self.finish_instruction(run);
                run.evidence.applied = true;
                return Ok(Then::Serve(stop));
            }
        }
        Ok(Then::Again(Until { in_place, ..Until::instructions(run.instructions() + 1) }))
    }
}
