//! Where a campaign's results go, and what may already be there.

use super::CampaignJob;
use super::manifest::CampaignManifest;
use anyhow::{Context, Result, anyhow, bail, ensure};
use campaign::CampaignShard;
use models::CampaignSpec;
use nix::unistd::{AccessFlags, access};
use results::{CampaignMetadata, DEFAULT_DIRECTORY, ResultsDestination, ResultsFile, ResultsFileSeries};
use std::path::{Path, PathBuf};
use tracer::SerializableOsString;

pub struct CampaignDestination {
    out: ResultsDestination,
    /// The chosen path, without links or dots.
    canonical_path: Option<PathBuf>,
    variant: String,
    shard: Option<CampaignShard>,
    directory: PathBuf,
}

/// The path without links or dots, whether or not the file exists.
fn canonical_path(path: &Path) -> Result<PathBuf> {
    let (shown, absolute) = (path.display(), std::path::absolute(path)?);
    ResultsDestination::validate_path(path, true)?;
    if let Ok(existing) = absolute.canonicalize() {
        return Ok(existing);
    }
    let parent = absolute
        .parent()
        .and_then(|parent| parent.canonicalize().ok())
        .filter(|_| !path.to_string_lossy().ends_with('/'));
    Ok(parent
        .with_context(|| format!("--out: the directory of {shown} does not exist; make it first"))?
        .join(absolute.file_name().unwrap_or_default()))
}

impl CampaignDestination {
    pub fn new(job: &CampaignJob, program: &Path) -> Result<Self> {
        let directory = std::path::absolute(DEFAULT_DIRECTORY)?;
        let whole = job.out.as_deref().map(canonical_path).transpose()?;
        let part =
            job.shard.map(|CampaignShard { number, count: of }| format!("shard-{number}-of-{of}-")).unwrap_or_default();
        let series = ResultsFileSeries::new(&(part + &program.file_name().unwrap_or_default().to_string_lossy()));
        let target = whole.clone().unwrap_or(directory.join("results"));
        let parent = target.ancestors().skip(1).find(|above| above.exists()).unwrap_or(&target);
        ensure!(
            parent.is_dir() && access(parent, AccessFlags::W_OK).is_ok(),
            "cannot write results in {}; choose another place with --out",
            parent.display()
        );
        if let Some((path, whole)) = job.out.as_ref().zip(whole.as_ref()).filter(|(_, whole)| whole.exists()) {
            let mut used =
                job.spec.command.iter().chain(&job.spec.stdin).map(SerializableOsString::path).chain([program]);
            ensure!(
                !used.any(|word| word.canonicalize().is_ok_and(|used| used == *whole)),
                "--out: the program uses {}; choose another name",
                path.display()
            );
        }
        let out = ResultsDestination {
            explicit_path: job.out.clone(),
            overwrite: job.overwrite,
            appends_variant: job.appends_variant,
            series,
        };
        Ok(Self { out, canonical_path: whole, variant: job.variant.clone(), shard: job.shard, directory })
    }

    pub fn is_explicit(&self) -> bool {
        self.canonical_path.is_some()
    }

    pub fn hidden_paths(&self) -> Vec<SerializableOsString> {
        let chosen = self.canonical_path.iter().flat_map(|whole| [whole.clone(), ResultsFile::journal_path(whole)]);
        chosen
            .filter(|path| !path.starts_with(&self.directory))
            .chain([self.directory.clone()])
            .map(SerializableOsString::new)
            .collect()
    }

    /// The error for a chosen file that holds another campaign.
    pub fn conflict_error(&self, why: &str) -> anyhow::Error {
        let path = self.out.explicit_path.as_ref().unwrap_or(&self.directory);
        anyhow!(
            "{} holds another campaign: {why}; choose another --out, or replace it with --overwrite",
            path.display()
        )
    }

    /// The files in which a campaign with these options might go on.
    pub fn find_resumable(&self, spec: &CampaignSpec) -> Result<Vec<(ResultsFile, CampaignManifest)>> {
        self.find_resumable_by(|stored| stored == spec)
    }

    pub fn find_resumable_by(
        &self,
        is_same: impl Fn(&CampaignSpec) -> bool,
    ) -> Result<Vec<(ResultsFile, CampaignManifest)>> {
        let is_same = |manifest: &CampaignManifest| manifest.shard == self.shard && is_same(&manifest.spec);
        let load = |path: &Path| {
            let mut file = ResultsFile::open(path)?;
            file.select_variant(&self.variant)?;
            Ok::<_, anyhow::Error>((CampaignManifest::load(&file)?, file))
        };
        let begun = self.out.resume_candidates(&self.variant)?;
        match begun.first().filter(|_| self.is_explicit()) {
            Some(path) => match load(path) {
                Ok((manifest, file)) if is_same(&manifest) => Ok(vec![(file, manifest)]),
                Ok(_) => Err(self.conflict_error("its command, directory or options differ")),
                Err(error) => bail!("{error}; choose another --out, or replace it with --overwrite"),
            },
            None => {
                let all = begun.iter().filter_map(|path| load(path).ok());
                let unfinished = all.filter(|(manifest, file)| {
                    is_same(manifest)
                        && file
                            .missing_ids(manifest.plan.total)
                            .is_ok_and(|ids| self.shard.unwrap_or(CampaignShard::WHOLE).count_in(&ids) > 0)
                });
                Ok(unfinished.map(|(manifest, file)| (file, manifest)).collect())
            }
        }
    }

    pub fn create(&self, campaign: &CampaignMetadata) -> Result<ResultsFile> {
        self.out.create(campaign)
    }
}
