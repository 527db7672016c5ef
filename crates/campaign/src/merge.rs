//! Merges the results files of a campaign's shards into the file that an unsharded run would have written.

use crate::manifest::{self, CampaignManifest};
use crate::shard::{CampaignShard, format_ranges};
use anyhow::{Context, Result, bail, ensure};
use results::{ResultsDestination, ResultsFile};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The campaign that is being merged, as the first shard's file describes it.
struct ShardMergeReference<'a, Manifest> {
    first_path: &'a Path,
    variant: String,
    shard_count: u64,
    manifest: Manifest,
}

impl<Manifest: CampaignManifest> ShardMergeReference<'_, Manifest> {
    /// Checks that a further shard belongs to this campaign, and takes over what its manifest adds.
    fn add_shard(&mut self, file: &ResultsFile, shard: CampaignShard) -> Result<()> {
        let (name, first_name) = (file.path().display(), self.first_path.display());
        let mismatch = || format!("{name} and {first_name} are not shards of one campaign");
        ensure!(
            shard.count == self.shard_count,
            "{first_name} is one of {} shards, and {name} one of {}",
            self.shard_count,
            shard.count
        );
        ensure!(file.variant() == self.variant, "{}: their variants differ", mismatch());
        let manifest = Manifest::load(file).with_context(mismatch)?;
        if let Some(conflict) = manifest::merge_conflict(&manifest, &self.manifest) {
            bail!("{}: {conflict}", mismatch());
        }
        self.manifest.absorb_shard(shard, &manifest);
        Ok(())
    }
}

/// Merges shards into the new results file `out`. Nothing is written unless every shard is present and finished, and
/// all belong to one campaign.
pub fn merge<Manifest: CampaignManifest>(paths: &[PathBuf], out: &Path, overwrite: bool) -> Result<ResultsFile> {
    validate_destination(paths, out, overwrite)?;
    let mut merged: Option<ShardMergeReference<Manifest>> = None;
    let mut path_by_shard = BTreeMap::<u64, &Path>::new();
    let mut unfinished = Vec::new();
    // The files are opened one at a time, as there can be more shards than a process may have files open.
    for path in paths {
        let name = path.display();
        let (file, shard) = open_shard(path)?;
        let campaign = match &mut merged {
            Some(campaign) => {
                campaign.add_shard(&file, shard)?;
                campaign
            }
            None => merged.insert(ShardMergeReference {
                first_path: path,
                variant: file.variant().into(),
                shard_count: shard.count,
                manifest: Manifest::load(&file)?,
            }),
        };
        if let Some(other) = path_by_shard.insert(shard.number, path) {
            bail!("{} and {name} are both shard {shard}; give each shard once", other.display());
        }
        let missing_ids =
            file.missing_ids(campaign.manifest.fault_count()).with_context(|| format!("cannot read {name}"))?;
        let missing_count = shard.count_in(&missing_ids);
        if missing_count > 0 {
            unfinished.push(format!("{name} (shard {shard}) lacks {missing_count} of its faults"));
        }
    }
    let ShardMergeReference { variant, shard_count, manifest, .. } = merged.context("no shard was given")?;
    let absent: Vec<_> = (1..=shard_count).filter(|number| !path_by_shard.contains_key(number)).collect();
    ensure_complete(shard_count, &absent, &unfinished)?;
    let metadata = manifest::results_metadata(&manifest, None, &variant)?;
    let mut file = ResultsFile::create_from_shards(out, &metadata, path_by_shard.into_values(), overwrite)?;
    file.select_variant(&variant)?;
    Ok(file)
}

/// Fails with one message that names all absent shards and all unfinished ones, if there are any.
fn ensure_complete(count: u64, absent: &[u64], unfinished: &[String]) -> Result<()> {
    let mut problems = match absent {
        [] => Vec::new(),
        [number] => vec![format!("shard {number} of {count} is missing; make it with --shard {number}/{count}")],
        _ => vec![format!("shards {} of {count} are missing; make each with --shard I/{count}", format_ranges(absent))],
    };
    if !unfinished.is_empty() {
        problems.push(unfinished.join(", ") + "; the same command resumes a shard");
    }
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    Ok(())
}

/// Opens a shard's results file, and selects its only variant.
fn open_shard(path: &Path) -> Result<(ResultsFile, CampaignShard)> {
    let not_a_shard =
        || format!("{} is not a shard; those are made by inject --shard I/N or run --shard I/N", path.display());
    let mut file = ResultsFile::open(path)?;
    ensure!(!file.is_service(), not_a_shard());
    let [variant] = &file.variants()?[..] else { bail!(not_a_shard()) };
    file.select_variant(variant)?;
    let shard = manifest::stored_shard(&file)?.with_context(not_a_shard)?;
    Ok((file, shard))
}

fn validate_destination(shards: &[PathBuf], out: &Path, overwrite: bool) -> Result<()> {
    let inode = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let is_shard = inode(out).is_some_and(|out| shards.iter().any(|shard| inode(shard) == Some(out)));
    ensure!(!is_shard, "--out: {} is one of the files to be merged; choose another name", out.display());
    ResultsDestination::validate_path(out, overwrite)
}
