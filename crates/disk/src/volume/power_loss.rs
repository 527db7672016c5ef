//! The settings and the result of a simulated power loss.

use rng::SeededRng;
use std::fmt;
use std::path::PathBuf;

/// How a power loss treats the changes that were not synced. By default it drops all such data and keeps all names.
#[derive(Default)]
pub struct PowerLossOptions {
    /// The generator that picks the unsynced sectors that survive. Without one, no such sector does.
    pub torn_writes: Option<SeededRng>,
    /// Whether unsynced changes to directories are undone. The file system must have been made to track them.
    pub drops_entries: bool,
}

/// What a power loss destroyed. It prints as the evidence of the fault.
#[derive(Debug, Default, PartialEq)]
pub struct PowerLossReport {
    /// The bytes that were cut off the surviving files or went back to an older value.
    pub lost_bytes: u64,
    /// The number of surviving files that lost any bytes.
    pub damaged_files: usize,
    /// The path of the file that lost the most bytes.
    pub most_damaged_file: Option<PathBuf>,
    /// The number of directory entries that were reverted, or `None` if the power loss was to keep them all.
    pub reverted_entries: Option<u64>,
}

impl fmt::Display for PowerLossReport {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "dropped {} unsynced bytes in {} files", self.lost_bytes, self.damaged_files)?;
        if let Some(path) = &self.most_damaged_file {
            write!(formatter, ", most in {}", path.display())?;
        }
        if let Some(count) = self.reverted_entries {
            write!(formatter, ", and {count} directory entries")?;
        }
        Ok(())
    }
}
