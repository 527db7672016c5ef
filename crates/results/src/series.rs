//! The names that results files get by default: `faultload-results/STEM-NUMBER.db`.

use crate::file::ResultsFile;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

/// The directory, relative to the current one, in which results files go unless `--out` is given.
pub const DEFAULT_DIRECTORY: &str = "faultload-results";

/// The most characters of a program's or experiment's name that a file name takes.
const MAX_STEM_LENGTH: usize = 60;

/// The numbered default results files of one program or experiment, such as `faultload-results/gzip-3.db`.
pub struct NumberedResultsFiles {
    stem: String,
}

impl NumberedResultsFiles {
    /// Makes the series for a program or experiment. Characters that are awkward in a file name become hyphens.
    pub fn new(name: &str) -> Self {
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.+".contains(letter);
        Self {
            stem: name
                .chars()
                .take(MAX_STEM_LENGTH)
                .map(|letter| if is_plain(letter) { letter } else { '-' })
                .collect(),
        }
    }

    /// The part of the files' names before their number.
    pub fn stem(&self) -> &str {
        &self.stem
    }

    fn path(&self, number: u64) -> PathBuf {
        Path::new(DEFAULT_DIRECTORY).join(format!("{}-{number}.db", self.stem))
    }

    /// Lists the numbers that are in use, the highest first. A directory that is missing or unreadable has none.
    fn existing_numbers(&self) -> Vec<u64> {
        let number = |name: &str| name.strip_prefix(&self.stem)?.strip_prefix('-')?.strip_suffix(".db")?.parse().ok();
        let entries = fs::read_dir(DEFAULT_DIRECTORY).into_iter().flatten().flatten();
        let mut numbers: Vec<u64> = entries.filter_map(|entry| number(entry.file_name().to_str()?)).collect();
        numbers.sort_by(|one, other| other.cmp(one));
        numbers
    }

    /// Lists the existing files of the series, the latest first.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.existing_numbers().into_iter().map(|number| self.path(number))
    }

    /// The path that follows the highest-numbered existing file.
    pub fn next_path(&self) -> PathBuf {
        self.path(self.existing_numbers().first().map_or(1, |latest| latest + 1))
    }

    /// Creates the next file of the series by calling `create`, which must fail if its path exists already.
    pub fn create_next(&self, create: impl Fn(&Path) -> Result<ResultsFile>) -> Result<ResultsFile> {
        fs::create_dir_all(DEFAULT_DIRECTORY)
            .with_context(|| format!("cannot make {DEFAULT_DIRECTORY}; choose another place with --out"))?;
        loop {
            let path = self.next_path();
            match create(&path) {
                // Another run took the name just now.
                Err(_) if path.exists() => {}
                created => return created,
            }
        }
    }
}
