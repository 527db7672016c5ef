//! Joins the shards of a campaign into the file that one run would have written.

use super::recipe::Recipe;
use crate::shard::{Shard, spans};
use anyhow::{Context, Result, bail, ensure};
use results::{DEFAULT_VARIANT, ResultsFile};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Nothing is written unless all the shards are there, whole and of one campaign.
pub fn merge(paths: &[PathBuf], out: &Path, overwrite: bool) -> Result<ResultsFile> {
    check_destination(paths, out, overwrite)?;
    let (mut first, mut found, mut unfinished) = (None, BTreeMap::<u64, &PathBuf>::new(), Vec::new());
    // One at a time, as there can be more shards than a process may have files open.
    for path in paths {
        let (name, file) = (path.display(), ResultsFile::open(path)?);
        let (recipe, shard) = load(&file)?;
        if let Some((model, Shard { of, number: other })) = &first {
            let other = found[other].display();
            ensure!(shard.of == *of, "{other} is one of {of} shards, and {name} one of {}", shard.of);
            if let Some(why) = recipe.disagreement(model) {
                bail!("{name} and {other} are not shards of one campaign: {why}");
            }
        }
        if let Some(other) = found.insert(shard.number, path) {
            bail!("{} and {name} are both shard {shard}; give each shard once", other.display());
        }
        let lacking = shard.count_in(&file.missing(recipe.plan.total).with_context(|| format!("cannot read {name}"))?);
        unfinished.extend((lacking > 0).then(|| format!("{name} (shard {shard}) lacks {lacking} of its faults")));
        first.get_or_insert((recipe, shard));
    }
    let (mut recipe, Shard { of, .. }) = first.context("no shard was given")?;
    let absent: Vec<_> = (1..=of).filter(|number| !found.contains_key(number)).collect();
    let mut complaints = match absent[..] {
        [] => Vec::new(),
        [number] => vec![format!("shard {number} of {of} is missing; make it with --shard {number}/{of}")],
        _ => vec![format!("shards {} of {of} are missing; make each with --shard I/{of}", spans(&absent))],
    };
    complaints.extend((!unfinished.is_empty()).then(|| unfinished.join(", ") + "; the same command resumes a shard"));
    ensure!(complaints.is_empty(), "{}", complaints.join("; "));
    recipe.shard = None;
    let whole = recipe.campaign(DEFAULT_VARIANT)?;
    ResultsFile::create_from_parts(out, &whole, found.values().map(|path| path.as_path()), overwrite)
}

fn load(file: &ResultsFile) -> Result<(Recipe, Shard)> {
    let no_shard = || format!("{} is not a shard; those are made by inject --shard I/N", file.path().display());
    ensure!(!file.is_service() && file.variants()? == [DEFAULT_VARIANT], no_shard());
    let recipe = Recipe::stored_in(file)?;
    let shard = recipe.shard.with_context(no_shard)?;
    Ok((recipe, shard))
}

fn check_destination(shards: &[PathBuf], out: &Path, overwrite: bool) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let is_shard = identity(out).is_some_and(|out| shards.iter().any(|shard| identity(shard) == Some(out)));
    ensure!(!is_shard, "--out: {} is one of the files to be merged; choose another name", out.display());
    results::Out::check(out, overwrite)
}
