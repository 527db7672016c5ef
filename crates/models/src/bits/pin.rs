//! The processor pins that the `bus` model can fault.

use serde::{Deserialize, Serialize};

const ADDRESS_LINES: u64 = 47;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BusPin {
    Data,
    Address,
    Fetch,
    LostWrite,
    StaleRead,
    Width,
}

impl BusPin {
    pub const ALL: [Self; 6] = [Self::Data, Self::Address, Self::Fetch, Self::LostWrite, Self::StaleRead, Self::Width];

    pub fn name(self) -> &'static str {
        ["data", "address", "fetch", "lost-write", "stale-read", "width"][self as usize]
    }

    /// After a 68000, which has 16 data pins for operands and instructions, 23 address pins, and a few for control.
    pub(super) fn weight(self) -> u64 {
        [8, 23, 8, 3, 3, 3][self as usize]
    }

    pub(super) fn line_count(self) -> u64 {
        [64, ADDRESS_LINES, 64, 0, 0, 0][self as usize]
    }
}
