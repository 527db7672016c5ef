//! One inverted bit.

use anyhow::{Context, Result, ensure};
use clock::Storage;
use linux::tracee::Tracee;

#[derive(Clone, Copy)]
pub enum Place {
    Register(Storage),
    Memory(u64),
}

pub struct Flip {
    pub place: Place,
    pub bit: u16,
    /// The instruction is executed first, and what it wrote is hit.
    pub afterwards: bool,
    pub description: String,
}

impl Flip {
    pub fn address(&self) -> Option<u64> {
        if let Place::Memory(address) = self.place { Some(address) } else { None }
    }

    /// Inverts the bit, and makes sure that the kernel took the change.
    pub fn apply(&self, tracee: &mut Tracee) -> Result<()> {
        let (byte, mask) = (usize::from(self.bit / 8), 1u8 << (self.bit % 8));
        match self.place {
            Place::Register(Storage::General(number)) => *tracee.registers.general(number) ^= 1 << self.bit,
            Place::Register(Storage::Flags) => tracee.registers.flags ^= 1 << self.bit,
            Place::Register(Storage::ProgramCounter) => tracee.registers.rip ^= 1 << self.bit,
            Place::Register(storage @ (Storage::Vector(number) | Storage::Mask(number))) => {
                let mut state = tracee.vector_state()?;
                let is_mask = matches!(storage, Storage::Mask(_));
                let held = if is_mask { state.mask_byte(number, byte) } else { state.vector_byte(number, byte) };
                *held.with_context(|| format!("this processor has no {}", self.description))? ^= mask;
                tracee.set_vector_state(&state)?;
                ensure!(tracee.vector_state()? == state, "the kernel did not take the flip of {}", self.description);
            }
            Place::Memory(address) => {
                let mut held = [0];
                ensure!(tracee.peek(address, &mut held)? == 1, "cannot read {}", self.description);
                tracee.poke(address, &[held[0] ^ mask])?;
            }
        }
        Ok(())
    }
}
