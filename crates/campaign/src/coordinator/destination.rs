//! Where a campaign's results go, and what may already be there.

use super::Job;
use super::recipe::Recipe;
use crate::{Shard, Spec, Text};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{AccessFlags, access};
use results::{Campaign, DEFAULT_DIRECTORY, ResultsFile, Series};
use std::path::{Path, PathBuf};

pub struct Destination {
    /// As the user gave it, and whole.
    chosen: Option<(PathBuf, PathBuf)>,
    overwrite: bool,
    joins: bool,
    variant: String,
    shard: Option<Shard>,
    directory: PathBuf,
    series: Series,
}

/// The path without links or dots, whether or not the file exists.
fn whole(path: &Path) -> Result<PathBuf> {
    let (shown, absolute) = (path.display(), std::path::absolute(path)?);
    if let Ok(existing) = absolute.canonicalize() {
        ensure!(existing.is_file(), "--out: {shown} is not a file; give the name of one, such as results.db");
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
        let chosen = job.out.as_ref().map(|path| Ok::<_, anyhow::Error>((path.clone(), whole(path)?))).transpose()?;
        let part = job.shard.map(|Shard { number, of }| format!("shard-{number}-of-{of}-")).unwrap_or_default();
        let series = Series::named(&(part + &program.file_name().unwrap_or_default().to_string_lossy()));
        let destination = Self {
            chosen,
            overwrite: job.overwrite,
            joins: job.joins,
            variant: job.variant.clone(),
            shard: job.shard,
            directory,
            series,
        };
        let target =
            destination.chosen.as_ref().map_or(destination.directory.join("results"), |(_, whole)| whole.clone());
        let parent = target.ancestors().skip(1).find(|above| above.exists()).unwrap_or(&target);
        ensure!(
            parent.is_dir() && access(parent, AccessFlags::W_OK).is_ok(),
            "cannot write results in {}; choose another place with --out",
            parent.display()
        );
        if let Some((path, whole)) = destination.chosen.as_ref().filter(|(_, whole)| whole.exists()) {
            let mut used = job.spec.command.iter().chain(&job.spec.stdin).map(Text::path).chain([program]);
            ensure!(
                !used.any(|word| word.canonicalize().is_ok_and(|used| used == *whole)),
                "--out: the program uses {}; choose another name",
                path.display()
            );
        }
        Ok(destination)
    }

    pub fn is_chosen(&self) -> bool {
        self.chosen.is_some()
    }

    pub fn hidden(&self) -> Vec<Text> {
        let chosen = self.chosen.iter().flat_map(|(_, whole)| [whole.clone(), ResultsFile::journal_of(whole)]);
        chosen
            .filter(|path| !path.starts_with(&self.directory))
            .chain([self.directory.clone()])
            .map(Text::new)
            .collect()
    }

    /// The error for a chosen file that holds another campaign.
    pub fn taken(&self, why: &str) -> anyhow::Error {
        let path = self.chosen.as_ref().map_or(&self.directory, |(path, _)| path);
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
        match &self.chosen {
            _ if self.overwrite => Ok(Vec::new()),
            Some((path, _)) if self.joins && !ResultsFile::open(path)?.variants()?.contains(&self.variant) => {
                Ok(Vec::new())
            }
            Some((path, _)) if path.exists() => match load(path) {
                Ok((recipe, file)) if is_same(&recipe) => Ok(vec![(file, recipe)]),
                Ok(_) => Err(self.taken("its command, directory or options differ")),
                Err(error) => bail!("{error}; choose another --out, or replace it with --overwrite"),
            },
            Some(_) => Ok(Vec::new()),
            None => {
                let all = self.series.files().filter_map(|path| load(&path).ok());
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
        if let Some((path, _)) = self.chosen.as_ref().filter(|_| self.joins) {
            let mut file = ResultsFile::open(path)?;
            return file.claim().and_then(|()| file.add_campaign(campaign)).map(|()| file);
        }
        if let Some((path, _)) = &self.chosen {
            return ResultsFile::create(path, campaign, self.overwrite);
        }
        self.series.add(|path| ResultsFile::create(path, campaign, false))
    }
}
