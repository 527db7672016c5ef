//! `--baseline` and `--update-baseline`: fails a campaign only on the findings that a text file does not list.

mod file;

use super::conclusion::CommandExpectation;
use super::output::print_error;
use anyhow::{Context, Result, ensure};
use clap::Args;
use file::{BaselineFile, FindingsByIdentity, normalize_blanks};
use results::{DEFAULT_VARIANT, FindingSeverity, ResultsFile};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

const MAX_FILE_MIB: u64 = 16;

/// The options that compare a campaign's findings with a list of known ones. They do not change its rows.
#[derive(Args, Clone, Default)]
#[command(about = None, long_about = None)]
pub struct BaselineArgs {
    /// A text file of known findings; exit 1 if there is any other high or medium one
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    pub baseline: Option<PathBuf>,
    /// Write this campaign's high and medium findings to the file of --baseline
    #[arg(long, help_heading = "Results")]
    pub update_baseline: bool,
}

/// The columns of the `findings` view that a baseline needs.
#[derive(Deserialize)]
struct BaselineFindingRow {
    id: u64,
    severity: FindingSeverity,
    failure: String,
    site: String,
    file: Option<String>,
    line: Option<u32>,
}

impl BaselineFindingRow {
    fn identity(&self) -> String {
        normalize_blanks(&format!("{} {}", self.failure, self.site))
    }
}

/// The baseline files of one command, with the findings of the campaigns that it has judged against each so far. The
/// variants of an experiment file may share a baseline, which must then list the findings of them all.
#[derive(Default)]
pub struct FindingBaselines {
    by_path: BTreeMap<PathBuf, BaselineInUse>,
}

/// One baseline file as it was when the command began, and the findings that belong to it.
struct BaselineInUse {
    file: BaselineFile,
    findings: FindingsByIdentity,
    is_to_be_updated: bool,
}

impl FindingBaselines {
    /// Reads the file that the options name, so that a mistake shows before any work is done.
    pub fn open(&mut self, options: &BaselineArgs, is_shard: bool) -> Result<()> {
        let is_to_be_updated = options.update_baseline;
        ensure!(options.baseline.is_some() || !is_to_be_updated, "--update-baseline needs --baseline FILE");
        ensure!(
            !(is_shard && is_to_be_updated),
            "--update-baseline needs all findings, and a shard has only some; give it to `faultload merge` instead"
        );
        let Some(path) = &options.baseline else { return Ok(()) };
        let name = path.display();
        let text = if path.exists() {
            input::read_text(path, MAX_FILE_MIB).with_context(|| format!("cannot read the baseline {name}"))?
        } else {
            ensure!(is_to_be_updated, "there is no baseline {name}; add --update-baseline once to write it");
            ensure!(directory_of(path)?.is_dir(), "cannot write the baseline {name}: its directory does not exist");
            String::new()
        };
        let file = BaselineFile::parse(&text).with_context(|| format!("{name} is not a baseline"))?;
        let baseline = BaselineInUse { file, findings: FindingsByIdentity::new(), is_to_be_updated };
        self.by_path.entry(path.clone()).or_insert(baseline).is_to_be_updated |= is_to_be_updated;
        Ok(())
    }

    /// Compares the findings of the selected variant with the baseline that `options` name, which must be open. Returns
    /// a failed expectation for each new finding, or else one that held. A baseline that is being updated expects nothing.
    pub fn check(&mut self, options: &BaselineArgs, results: &ResultsFile) -> Result<Vec<CommandExpectation>> {
        let Some(path) = &options.baseline else { return Ok(Vec::new()) };
        let baseline = self.by_path.get_mut(path).context("the baseline has not been read")?;
        ensure!(
            results.expectation_holds("high NOTNULL")?,
            "--baseline needs the severity of each finding, and {} has rows without; run the campaign again with this version",
            results.path().display()
        );
        let sql = "SELECT * FROM findings WHERE severity IN ('high', 'medium') ORDER BY severity = 'medium', id";
        let name = path.display();
        let finder = if results.variant() == DEFAULT_VARIANT { "the campaign" } else { results.variant() };
        let mut expectations = Vec::new();
        for row in results.rows::<BaselineFindingRow>(sql)? {
            let (identity, severity) = (row.identity(), row.severity);
            if !baseline.file.accepts(&identity, severity) {
                let place = row.file.zip(row.line).map(|(file, line)| format!(" at {file}:{line}")).unwrap_or_default();
                let (severity, id) = (severity.name(), row.id);
                expectations.push(CommandExpectation {
                    condition: format!("`{severity} {identity}` in {name}"),
                    failure: Some(format!(
                        "{finder} has a new {severity} finding{place} (fault {id}); mend it, or accept it with this line \
                        in {name}:\n    {severity} {identity}"
                    )),
                });
            }
            baseline.findings.entry(identity).and_modify(|worst| *worst = severity.min(*worst)).or_insert(severity);
        }
        if expectations.is_empty() {
            expectations.push(CommandExpectation {
                condition: format!("{name} lists every high and medium finding"),
                failure: None,
            });
        }
        Ok(if baseline.is_to_be_updated { Vec::new() } else { expectations })
    }

    /// Writes the baselines that are to be updated, and tells of obsolete lines in the others. It must be called only if
    /// every campaign is whole and finished, since a finding that was not looked for would seem to be mended.
    pub fn finish(self) -> Result<()> {
        for (path, BaselineInUse { file, findings, is_to_be_updated }) in self.by_path {
            let name = path.display();
            if is_to_be_updated {
                replace_file(&path, &file.updated_text(&findings))
                    .with_context(|| format!("cannot write the baseline {name}"))?;
                print_error(&format!("wrote {} to {name}", report::pluralize(findings.len() as f64, "finding")));
            } else if let obsolete @ 1.. = file.count_obsolete(&findings) {
                let lines = report::pluralize(obsolete as f64, "finding");
                print_error(&format!("{name} lists {lines} that did not occur; --update-baseline removes such lines"));
            }
        }
        Ok(())
    }
}

fn directory_of(path: &Path) -> io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default())
}

/// Replaces a file whole or not at all, since the comments in it are the user's work. A link's target is replaced.
fn replace_file(path: &Path, text: &str) -> Result<()> {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let mut draft =
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(directory_of(&path)?)?;
    if let Ok(old) = path.metadata() {
        ensure!(old.is_file(), "it is not a regular file");
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
