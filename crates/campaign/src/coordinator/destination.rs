//! Where a campaign's results go, and what may already be there.

use super::Job;
use super::recipe::Recipe;
use crate::{Shard, Spec, Text};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{AccessFlags, access};
use results::{Campaign, DEFAULT_DIRECTORY, Out, ResultsFile, Series};
use std::path::{Path, PathBuf};

pub struct Destination {
    out: Out,
    /// The chosen path, without links or dots.
    whole: Option<PathBuf>,
    variant: String,
    shard: Option<Shard>,
    directory: PathBuf,
}

/// The path without links or dots, whether or not the file exists.
fn whole(path: &Path) -> Result<PathBuf> {
    let (shown, absolute) = (path.display(), std::path::absolute(path)?);
    Out::check(path, true)?;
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

impl Destination {
    pub fn new(job: &Job, program: &Path) -> Result<Self> {
        let directory = std::path::absolute(DEFAULT_DIRECTORY)?;
        let whole = job.out.as_deref().map(whole).transpose()?;
        let part = job.shard.map(|Shard { number, of }| format!("shard-{number}-of-{of}-")).unwrap_or_default();
        let series = Series::named(&(part + &program.file_name().unwrap_or_default().to_string_lossy()));
        let target = whole.clone().unwrap_or(directory.join("results"));
        let parent = target.ancestors().skip(1).find(|above| above.exists()).unwrap_or(&target);
        ensure!(
            parent.is_dir() && access(parent, AccessFlags::W_OK).is_ok(),
            "cannot write results in {}; choose another place with --out",
            parent.display()
        );
        if let Some((path, whole)) = job.out.as_ref().zip(whole.as_ref()).filter(|(_, whole)| whole.exists()) {
            let mut used = job.spec.command.iter().chain(&job.spec.stdin).map(Text::path).chain([program]);
            ensure!(
                !used.any(|word| word.canonicalize().is_ok_and(|used| used == *whole)),
                "--out: the program uses {}; choose another name",
                path.display()
            );
        }
        let out = Out { chosen: job.out.clone(), overwrite: job.overwrite, joins: job.joins, series };
        Ok(Self { out, whole, variant: job.variant.clone(), shard: job.shard, directory })
    }

    pub fn is_chosen(&self) -> bool {
        self.whole.is_some()
    }

    pub fn hidden(&self) -> Vec<Text> {
        let chosen = self.whole.iter().flat_map(|whole| [whole.clone(), ResultsFile::journal_of(whole)]);
        chosen
            .filter(|path| !path.starts_with(&self.directory))
            .chain([self.directory.clone()])
            .map(Text::new)
            .collect()
    }

    /// The error for a chosen file that holds another campaign.
    pub fn taken(&self, why: &str) -> anyhow::Error {
        let path = self.out.chosen.as_ref().unwrap_or(&self.directory);
        anyhow!(
            "{} holds another campaign: {why}; choose another --out, or replace it with --overwrite",
            path.display()
        )
    }

    /// The files in which a campaign with these options might go on.
    pub fn earlier(&self, spec: &Spec) -> Result<Vec<(ResultsFile, Recipe)>> {
        self.earlier_that(|stored| stored == spec)
    }

    pub fn earlier_that(&self, is_same: impl Fn(&Spec) -> bool) -> Result<Vec<(ResultsFile, Recipe)>> {
        let is_same = |recipe: &Recipe| recipe.shard == self.shard && is_same(&recipe.spec);
        let load = |path: &Path| {
            let mut file = ResultsFile::open(path)?;
            file.focus(&self.variant)?;
            Ok::<_, anyhow::Error>((Recipe::stored_in(&file)?, file))
        };
        let begun = self.out.begun(&self.variant)?;
        match begun.first().filter(|_| self.is_chosen()) {
            Some(path) => match load(path) {
                Ok((recipe, file)) if is_same(&recipe) => Ok(vec![(file, recipe)]),
                Ok(_) => Err(self.taken("its command, directory or options differ")),
                Err(error) => bail!("{error}; choose another --out, or replace it with --overwrite"),
            },
            None => {
                let all = begun.iter().filter_map(|path| load(path).ok());
                let unfinished = all.filter(|(recipe, file)| {
                    is_same(recipe)
                        && file
                            .missing(recipe.plan.total)
                            .is_ok_and(|ids| self.shard.unwrap_or(Shard::WHOLE).count_in(&ids) > 0)
                });
                Ok(unfinished.map(|(recipe, file)| (file, recipe)).collect())
            }
        }
    }

    pub fn create(&self, campaign: &Campaign) -> Result<ResultsFile> {
        self.out.create(campaign)
    }
}
