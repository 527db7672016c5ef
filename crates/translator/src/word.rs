//! Access to the 64-bit words of a process's registers and memory, which are what bit faults change.

use crate::operands::RegisterId;
use anyhow::{Context, Result, ensure};
use linux::tracee::{Tracee, XsaveState};
use serde::{Deserialize, Serialize};

/// The location of one 64-bit word in a process's registers or memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RegisterOrMemoryWord {
    /// A word of a register, with its index from the least significant word.
    Register(RegisterId, usize),
    /// The word of memory at this address, which is a multiple of 8.
    Memory(u64),
}

fn register_byte(state: &mut XsaveState, storage: RegisterId, index: usize) -> Result<&mut u8> {
    let byte = match storage {
        RegisterId::Vector(number) => state.vector_byte(number, index),
        RegisterId::Mask(number) => state.mask_byte(number, index),
        _ => None,
    };
    byte.context("this processor has no such register")
}

impl RegisterOrMemoryWord {
    /// Returns the word that holds a bit of a register, and the bit's position in that word.
    pub fn for_register_bit(storage: RegisterId, bit: u16) -> (Self, u32) {
        (Self::Register(storage, usize::from(bit / 64)), u32::from(bit % 64))
    }

    /// Returns the word that holds a bit of memory, and the bit's position in that word. `bit` counts from the lowest
    /// bit of the byte at `address`.
    pub fn for_memory_bit(address: u64, bit: u64) -> (Self, u32) {
        let address = address.wrapping_add(bit / 8);
        (Self::Memory(address & !7), (address % 8 * 8 + bit % 8) as u32)
    }

    /// Applies `change` to the word, and returns the old and the new value. A change of a vector register is read back,
    /// to make sure that the kernel accepted it.
    pub fn modify(self, tracee: &mut Tracee, change: impl FnOnce(u64) -> u64) -> Result<[u64; 2]> {
        let mut bytes = [0; 8];
        let (storage, first_byte) = match self {
            Self::Register(storage, index) => (storage, 8 * index),
            Self::Memory(address) => {
                ensure!(tracee.peek(address, &mut bytes)? == 8, "there is no memory at {address:#x}");
                let old = u64::from_le_bytes(bytes);
                let new = change(old);
                // Only the changed bytes are written, since another thread may be writing to the others.
                for (index, byte) in new.to_le_bytes().into_iter().enumerate().filter(|&(at, new)| new != bytes[at]) {
                    tracee.poke(address + index as u64, &[byte])?;
                }
                return Ok([old, new]);
            }
        };
        let register = match storage {
            RegisterId::General(number) => tracee.registers.general_mut(number),
            RegisterId::Flags => &mut tracee.registers.flags,
            RegisterId::ProgramCounter => &mut tracee.registers.rip,
            RegisterId::Vector(_) | RegisterId::Mask(_) => {
                let mut state = tracee.vector_state()?;
                for (index, byte) in bytes.iter_mut().enumerate() {
                    *byte = *register_byte(&mut state, storage, first_byte + index)?;
                }
                let old = u64::from_le_bytes(bytes);
                let new = change(old);
                for (index, byte) in new.to_le_bytes().into_iter().enumerate() {
                    *register_byte(&mut state, storage, first_byte + index)? = byte;
                }
                tracee.set_vector_state(&state)?;
                ensure!(tracee.vector_state()? == state, "the kernel did not take a change of a vector register");
                return Ok([old, new]);
            }
        };
        let old = *register;
        *register = change(old);
        Ok([old, *register])
    }
}
