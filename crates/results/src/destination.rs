//! Where results go: to the file that `--out` names, or else to the next of a series.

use crate::{CampaignMetadata, ResultsFile, ResultsFileSeries};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

pub struct ResultsDestination {
    pub explicit_path: Option<PathBuf>,
    pub overwrite: bool,
    /// The campaign is a further variant of the chosen file.
    pub appends_variant: bool,
    pub series: ResultsFileSeries,
}

impl ResultsDestination {
    /// Refuses a name under which there is something else than a file, or a file that may not be replaced.
    pub fn validate_path(path: &Path, may_replace: bool) -> Result<()> {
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
    pub fn resume_candidates(&self, variant: &str) -> Result<Vec<PathBuf>> {
        let has_variant =
            |path| Ok::<_, anyhow::Error>(ResultsFile::open(path)?.variants()?.iter().any(|it| it == variant));
        Ok(match &self.explicit_path {
            _ if self.overwrite => Vec::new(),
            None => self.series.files().collect(),
            Some(path) if path.exists() && (!self.appends_variant || has_variant(path)?) => vec![path.clone()],
            Some(_) => Vec::new(),
        })
    }

    pub fn create(&self, campaign: &CampaignMetadata) -> Result<ResultsFile> {
        match &self.explicit_path {
            Some(path) if self.appends_variant => {
                let mut file = ResultsFile::open(path)?;
                file.lock_for_writing().and_then(|()| file.add_campaign(campaign)).map(|()| file)
            }
            Some(path) => ResultsFile::create(path, campaign, self.overwrite),
            None => self.series.create_next(|path| ResultsFile::create(path, campaign, false)),
        }
    }
}
