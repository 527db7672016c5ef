//! Where results go: to the file that `--out` names, or else to the next of a series.

use crate::{Campaign, ResultsFile, Series};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

pub struct Out {
    pub chosen: Option<PathBuf>,
    pub overwrite: bool,
    /// The campaign is a further variant of the chosen file.
    pub joins: bool,
    pub series: Series,
}

impl Out {
    /// Refuses a name under which there is something else than a file, or a file that may not be replaced.
    pub fn check(path: &Path, may_replace: bool) -> Result<()> {
        let name = path.display();
        ensure!(
            !path.exists() || path.is_file(),
            "--out: {name} is not a file; give the name of one, such as results.db"
        );
        ensure!(
            may_replace || !path.exists(),
            "{name} is there already; choose another --out, or replace it with --overwrite"
        );
        Ok(())
    }

    /// The files in which this variant may have been begun, the latest first.
    pub fn begun(&self, variant: &str) -> Result<Vec<PathBuf>> {
        let has_variant =
            |path| Ok::<_, anyhow::Error>(ResultsFile::open(path)?.variants()?.iter().any(|it| it == variant));
        Ok(match &self.chosen {
            _ if self.overwrite => Vec::new(),
            None => self.series.files().collect(),
            Some(path) if path.exists() && (!self.joins || has_variant(path)?) => vec![path.clone()],
            Some(_) => Vec::new(),
        })
    }

    pub fn create(&self, campaign: &Campaign) -> Result<ResultsFile> {
        match &self.chosen {
            Some(path) if self.joins => {
                let mut file = ResultsFile::open(path)?;
                file.claim().and_then(|()| file.add_campaign(campaign)).map(|()| file)
            }
            Some(path) => ResultsFile::create(path, campaign, self.overwrite),
            None => self.series.add(|path| ResultsFile::create(path, campaign, false)),
        }
    }
}
