//! Joins the shards of a campaign into the file that one run would have written.

use super::manifest::CampaignManifest;
use anyhow::{Context, Result, bail, ensure};
use campaign::{CampaignShard, format_ranges};
use results::{DEFAULT_VARIANT, ResultsFile};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Nothing is written unless all the shards are there, whole and of one campaign.
pub fn merge(paths: &[PathBuf], out: &Path, overwrite: bool) -> Result<ResultsFile> {
    validate_destination(paths, out, overwrite)?;
    let (mut first, mut found, mut unfinished) = (None, BTreeMap::<u64, &PathBuf>::new(), Vec::new());
    // One at a time, as there can be more shards than a process may have files open.
    for path in paths {
        let (name, file) = (path.display(), ResultsFile::open(path)?);
        let (manifest, shard) = load_shard(&file)?;
        if let Some((model, CampaignShard { count: of, number: other })) = &first {
            let other = found[other].display();
            ensure!(shard.count == *of, "{other} is one of {of} shards, and {name} one of {}", shard.count);
            if let Some(why) = manifest.merge_conflict(model) {
                bail!("{name} and {other} are not shards of one campaign: {why}");
            }
        }
        if let Some(other) = found.insert(shard.number, path) {
            bail!("{} and {name} are both shard {shard}; give each shard once", other.display());
        }
        let missing =
            shard.count_in(&file.missing_ids(manifest.plan.total).with_context(|| format!("cannot read {name}"))?);
        unfinished.extend((missing > 0).then(|| format!("{name} (shard {shard}) lacks {missing} of its faults")));
        first.get_or_insert((manifest, shard));
    }
    let (mut manifest, CampaignShard { count: of, .. }) = first.context("no shard was given")?;
    let absent: Vec<_> = (1..=of).filter(|number| !found.contains_key(number)).collect();
    let mut problems = match absent[..] {
        [] => Vec::new(),
        [number] => vec![format!("shard {number} of {of} is missing; make it with --shard {number}/{of}")],
        _ => vec![format!("shards {} of {of} are missing; make each with --shard I/{of}", format_ranges(&absent))],
    };
    problems.extend((!unfinished.is_empty()).then(|| unfinished.join(", ") + "; the same command resumes a shard"));
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    manifest.shard = None;
    let whole = manifest.to_campaign_record(DEFAULT_VARIANT)?;
    ResultsFile::create_from_shards(out, &whole, found.values().map(|path| path.as_path()), overwrite)
}

fn load_shard(file: &ResultsFile) -> Result<(CampaignManifest, CampaignShard)> {
    let no_shard = || format!("{} is not a shard; those are made by inject --shard I/N", file.path().display());
    ensure!(!file.is_service() && file.variants()? == [DEFAULT_VARIANT], no_shard());
    let manifest = CampaignManifest::load(file)?;
    let shard = manifest.shard.with_context(no_shard)?;
    Ok((manifest, shard))
}

fn validate_destination(shards: &[PathBuf], out: &Path, overwrite: bool) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let is_shard = identity(out).is_some_and(|out| shards.iter().any(|shard| identity(shard) == Some(out)));
    ensure!(!is_shard, "--out: {} is one of the files to be merged; choose another name", out.display());
    results::ResultsDestination::validate_path(out, overwrite)
}
