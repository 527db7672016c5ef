//! Chooses a campaign's results file, and finds the files in which the campaign can be resumed.
//!
//! A file that `--out` names is resumed if it holds the same campaign, and is otherwise an error. Without `--out`, the
//! latest unfinished file of the same campaign in the default directory is resumed, and other files are left alone.

use crate::backend::CampaignBackend;
use crate::job::CampaignRunConfig;
use crate::manifest::{self, CampaignManifest};
use crate::shard::CampaignShard;
use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{AccessFlags, access};
use results::{DEFAULT_DIRECTORY, NumberedResultsFiles, ResultsDestination, ResultsFile};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

const CONFLICT_ADVICE: &str = "choose another --out, or replace it with --overwrite";

/// The place where a campaign's results are to be written, checked but not yet created.
pub struct CampaignDestination<Backend> {
    out: ResultsDestination,
    /// The canonical form of the path that `--out` names.
    canonical_out: Option<PathBuf>,
    /// The absolute path of the directory for results files that have no explicit name.
    default_directory: PathBuf,
    variant: String,
    shard: Option<CampaignShard>,
    backend: PhantomData<Backend>,
}

/// An existing results file that holds a campaign with the wanted settings.
pub struct ResumableResultsFile<Manifest> {
    pub file: ResultsFile,
    pub manifest: Manifest,
}

/// Resolves the symbolic links and dots in the path of a results file, whether or not the file exists.
fn canonical_path(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    ResultsDestination::validate_path(path, true)?;
    if let Ok(existing) = absolute.canonicalize() {
        return Ok(existing);
    }
    let names_directory = path.to_string_lossy().ends_with('/');
    let parent = absolute.parent().and_then(|parent| parent.canonicalize().ok()).filter(|_| !names_directory);
    let parent =
        parent.with_context(|| format!("--out: the directory of {} does not exist; make it first", path.display()))?;
    Ok(parent.join(absolute.file_name().unwrap_or_default()))
}

/// Fails unless the nearest existing ancestor of `path` is a directory that the user may write to.
fn ensure_creatable(path: &Path) -> Result<()> {
    let parent = path.ancestors().skip(1).find(|ancestor| ancestor.exists()).unwrap_or(path);
    ensure!(
        parent.is_dir() && access(parent, AccessFlags::W_OK).is_ok(),
        "cannot write results in {}; choose another place with --out",
        parent.display()
    );
    Ok(())
}

impl<Backend: CampaignBackend> CampaignDestination<Backend> {
    pub fn new(job: &CampaignRunConfig<Backend>) -> Result<Self> {
        let default_directory = std::path::absolute(DEFAULT_DIRECTORY)?;
        let canonical_out = job.out.as_deref().map(canonical_path).transpose()?;
        ensure_creatable(&canonical_out.clone().unwrap_or(default_directory.join("results")))?;
        if let Some(out) = job.out.as_deref().filter(|out| out.exists()) {
            job.backend.ensure_not_input(out)?;
        }
        let series_name = match job.shard {
            Some(CampaignShard { number, count }) => {
                format!("shard-{number}-of-{count}-{}", job.backend.results_name())
            }
            None => job.backend.results_name(),
        };
        let out = ResultsDestination {
            explicit_path: job.out.clone(),
            overwrite: job.overwrite,
            appends_variant: job.appends_variant,
            series: NumberedResultsFiles::new(&series_name),
        };
        let variant = job.variant.clone();
        Ok(Self { out, canonical_out, default_directory, variant, shard: job.shard, backend: PhantomData })
    }

    /// Returns whether the user named the results file with `--out`.
    pub fn is_explicit(&self) -> bool {
        self.canonical_out.is_some()
    }

    /// Lists the paths that the target must not see, since they change while the campaign runs.
    pub fn hidden_paths(&self) -> Vec<PathBuf> {
        let explicit = self.canonical_out.iter().flat_map(|out| [out.clone(), ResultsFile::journal_path(out)]);
        let outside_default_directory = explicit.filter(|path| !path.starts_with(&self.default_directory));
        outside_default_directory.chain([self.default_directory.clone()]).collect()
    }

    /// Builds the error for an `--out` file that cannot be resumed. `conflict` follows the file's name.
    pub fn conflict_error(&self, conflict: &str) -> anyhow::Error {
        let path = self.out.explicit_path.as_ref().unwrap_or(&self.default_directory);
        anyhow!("{} {conflict}; {CONFLICT_ADVICE}", path.display())
    }

    /// Opens a results file, and returns it if it holds this job's variant and shard with the same settings.
    fn open_candidate(
        &self,
        path: &Path,
        has_same_settings: impl Fn(&Backend::Manifest) -> bool,
    ) -> Result<Option<ResumableResultsFile<Backend::Manifest>>> {
        let mut file = ResultsFile::open(path)?;
        file.select_variant(&self.variant)?;
        let manifest = Backend::Manifest::load(&file)?;
        let is_same = manifest::stored_shard(&file)? == self.shard && has_same_settings(&manifest);
        Ok(is_same.then_some(ResumableResultsFile { file, manifest }))
    }

    /// Lists the files in which a campaign with the same settings could be resumed, the latest first.
    pub fn find_resumable(
        &self,
        has_same_settings: impl Fn(&Backend::Manifest) -> bool,
    ) -> Result<Vec<ResumableResultsFile<Backend::Manifest>>> {
        let paths = self.out.resume_candidates(&self.variant)?;
        if let Some(path) = paths.first().filter(|_| self.is_explicit()) {
            return match self.open_candidate(path, has_same_settings) {
                Ok(Some(candidate)) => Ok(vec![candidate]),
                Ok(None) => Err(self.conflict_error(Backend::OTHER_SETTINGS_MESSAGE)),
                Err(error) => Err(anyhow!("{error}; {CONFLICT_ADVICE}")),
            };
        }
        let shard = self.shard.unwrap_or(CampaignShard::WHOLE);
        let is_unfinished = |ResumableResultsFile { file, manifest }: &ResumableResultsFile<Backend::Manifest>| {
            file.missing_ids(manifest.fault_count()).is_ok_and(|ids| shard.count_in(&ids) > 0)
        };
        // A file in the default directory that cannot be read is not this campaign's, so the campaign gets a new one.
        let candidates = paths.iter().filter_map(|path| self.open_candidate(path, &has_same_settings).ok()?);
        Ok(candidates.filter(is_unfinished).collect())
    }

    /// Creates the results file of a new campaign, or adds the campaign to the file of the earlier variants.
    pub fn create(&self, manifest: &Backend::Manifest) -> Result<ResultsFile> {
        self.out.create(&manifest::results_metadata(manifest, self.shard, &self.variant)?)
    }
}
