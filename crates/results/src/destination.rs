//! Chooses a campaign's results file: the one that `--out` names, or else the next in a numbered series.

use crate::file::ResultsFile;
use crate::record::campaign::CampaignMetadata;
use crate::series::NumberedResultsFiles;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

/// Where a campaign's results go, and whether an existing file is resumed, extended or replaced.
pub struct ResultsDestination {
    /// The path that `--out` gives.
    pub explicit_path: Option<PathBuf>,
    pub overwrite: bool,
    /// Whether the campaign is a further variant, to be added to the file at `explicit_path`.
    pub appends_variant: bool,
    /// The default names, which are used if there is no explicit path.
    pub series: NumberedResultsFiles,
}

impl ResultsDestination {
    /// Refuses a path that holds something other than a regular file, or a file that may not be replaced.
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

    /// Lists the files that may hold an unfinished run of this variant, the latest first.
    pub fn resume_candidates(&self, variant: &str) -> Result<Vec<PathBuf>> {
        let has_variant = |path| anyhow::Ok(ResultsFile::open(path)?.variants()?.iter().any(|name| name == variant));
        Ok(match &self.explicit_path {
            _ if self.overwrite => Vec::new(),
            None => self.series.files().collect(),
            Some(path) if path.exists() && (!self.appends_variant || has_variant(path)?) => vec![path.clone()],
            Some(_) => Vec::new(),
        })
    }

    /// Starts a campaign in a new file, or as a further variant of an existing one. The file is locked for writing.
    pub fn create(&self, campaign: &CampaignMetadata) -> Result<ResultsFile> {
        match &self.explicit_path {
            Some(path) if self.appends_variant => {
                let mut file = ResultsFile::open(path)?;
                file.lock_for_writing()?;
                file.add_campaign(campaign)?;
                Ok(file)
            }
            Some(path) => ResultsFile::create(path, campaign, self.overwrite),
            None => self.series.create_next(|path| ResultsFile::create(path, campaign, false)),
        }
    }
}
