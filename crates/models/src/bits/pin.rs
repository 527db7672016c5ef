//! The processor pins that the `bus` model can fault.

use serde::{Deserialize, Serialize};

const DATA_LINES: u64 = 64;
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
        match self {
            Self::Data => "data",
            Self::Address => "address",
            Self::Fetch => "fetch",
            Self::LostWrite => "lost-write",
            Self::StaleRead => "stale-read",
            Self::Width => "width",
        }
    }

    /// After a 68000, which has 16 data pins for operands and instructions, 23 address pins, and a few for control.
    pub(super) fn weight(self) -> u64 {
        match self {
            Self::Data | Self::Fetch => 8,
            Self::Address => 23,
            Self::LostWrite | Self::StaleRead | Self::Width => 3,
        }
    }

    pub(super) fn line_count(self) -> u64 {
        match self {
            Self::Data | Self::Fetch => DATA_LINES,
            Self::Address => ADDRESS_LINES,
            Self::LostWrite | Self::StaleRead | Self::Width => 0,
        }
    }
}
