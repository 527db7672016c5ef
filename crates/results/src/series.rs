//! The names that results files get by default: `faultload-results/STEM-NUMBER.db`.

use crate::ResultsFile;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

pub const DEFAULT_DIRECTORY: &str = "faultload-results";

pub struct ResultsFileSeries {
    stem: String,
}

impl ResultsFileSeries {
    pub fn new(name: &str) -> Self {
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.+".contains(letter);
        Self { stem: name.chars().take(60).map(|letter| if is_plain(letter) { letter } else { '-' }).collect() }
    }

    fn path(&self, number: u64) -> PathBuf {
        Path::new(DEFAULT_DIRECTORY).join(format!("{}-{number}.db", self.stem))
    }

    /// The latest first.
    fn existing_numbers(&self) -> Vec<u64> {
        let number = |name: &str| name.strip_prefix(&self.stem)?.strip_prefix('-')?.strip_suffix(".db")?.parse().ok();
        let entries = fs::read_dir(DEFAULT_DIRECTORY).into_iter().flatten().flatten();
        let mut numbers: Vec<u64> = entries.filter_map(|entry| number(entry.file_name().to_str()?)).collect();
        numbers.sort_by(|one, other| other.cmp(one));
        numbers
    }

    /// The latest first.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.existing_numbers().into_iter().map(|number| self.path(number))
    }

    /// The first after those that are there.
    pub fn next_path(&self) -> PathBuf {
        self.path(self.existing_numbers().first().map_or(1, |latest| latest + 1))
    }

    /// `create` must fail if its file is there already.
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
