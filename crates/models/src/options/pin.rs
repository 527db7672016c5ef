//! The processor pins that the `bus` model can fault.

use serde::{Deserialize, Serialize};

const DATA_LINES: u64 = 64;
/// The number of bits in a user-space address on x86-64.
const ADDRESS_LINES: u64 = 47;

/// A kind of processor pin that a `bus` fault can hit. Control pins are named after the effect of their fault.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BusPinKind {
    /// A data line, which corrupts the value that is read or written.
    Data,
    /// An address line, which sends the access to another address.
    Address,
    /// A data line during an instruction fetch. The instruction in memory stays correct.
    Fetch,
    /// A control pin whose fault makes a write have no effect.
    LostWrite,
    /// A control pin whose fault makes a read return the data of the previous access.
    StaleRead,
    /// A control pin whose fault makes an access transfer only the lower half of its bytes.
    Width,
}

impl BusPinKind {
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

    /// The relative probability of a fault on this kind of pin. The weights follow a Motorola 68000, which has 16 data
    /// pins for operands and instructions, 23 address pins, and a few for control.
    pub(crate) fn weight(self) -> u64 {
        match self {
            Self::Data | Self::Fetch => 8,
            Self::Address => 23,
            Self::LostWrite | Self::StaleRead | Self::Width => 3,
        }
    }

    /// The number of lines among which a fault chooses its bits, or 0 for a control pin.
    pub(crate) fn line_count(self) -> u64 {
        match self {
            Self::Data | Self::Fetch => DATA_LINES,
            Self::Address => ADDRESS_LINES,
            Self::LostWrite | Self::StaleRead | Self::Width => 0,
        }
    }
}
