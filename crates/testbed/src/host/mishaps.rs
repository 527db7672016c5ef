//! An operator's mistakes with files, and their undoing.

use anyhow::{Context, Result, ensure};
use campaign::Globs;
use campaign::live::Dice;
use regex::bytes::RegexBuilder;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Serialize, Deserialize)]
pub enum Slip {
    Delete,
    FlipBits(u32),
    /// Keeps this share of each file.
    Truncate(f64),
    /// A regular expression, and what takes the place of each match.
    Replace(String, String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mishap {
    pub paths: Vec<String>,
    pub slip: Slip,
    /// Whether it is to be undone later.
    pub keeps_copies: bool,
}

/// It has a copy of each victim under its number, and the list of their paths.
fn stash(seed: u64) -> PathBuf {
    format!("/run/faultload/.undo-{seed}").into()
}

fn collect(path: &Path, globs: &Globs, takes_directories: bool, found: &mut Vec<PathBuf>) {
    let Ok(it) = path.symlink_metadata() else { return };
    if globs.matches(path) && (takes_directories || (it.is_file() && it.len() > 0)) {
        found.push(path.into());
    } else if it.is_dir() {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| collect(&entry.path(), globs, takes_directories, found));
    }
}

fn remove(path: &Path) -> std::io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

impl Mishap {
    /// Says what it did.
    pub fn happen(&self, directory: &Path, seed: u64) -> Result<String> {
        let (globs, mut victims) = (Globs::new("path", &self.paths, directory)?, Vec::new());
        for pattern in self.paths.iter().map(Path::new) {
            let literal = pattern.iter().take_while(|part| !part.to_string_lossy().contains(['*', '?', '[', '{']));
            let start = if pattern.is_absolute() { literal.collect() } else { directory.to_owned() };
            collect(&start, &globs, matches!(self.slip, Slip::Delete), &mut victims);
        }
        victims.sort();
        victims.dedup_by(|later, earlier| later.starts_with(earlier));
        ensure!(!victims.is_empty(), "no file with any data matches {}", self.paths.join(" or "));
        if self.keeps_copies {
            fs::create_dir_all(stash(seed))?;
            fs::write(stash(seed).join("list"), serde_json::to_string(&victims)?)?;
            victims
                .iter()
                .enumerate()
                .try_for_each(|(index, it)| sandbox::copy_whole(it, &stash(seed).join(index.to_string())))?;
        }
        let (mut dice, mut said) = (Dice::new(seed, 0), Vec::new());
        for victim in &victims {
            let shown = globs.relative(victim).display();
            said.extend(
                self.hit(victim, &mut dice).with_context(|| shown.to_string())?.map(|what| format!("{what} {shown}")),
            );
        }
        ensure!(!said.is_empty(), "it would change nothing in {}", globs.relative(&victims[0]).display());
        let more = if said.len() > 3 { format!(", and {} more", said.len() - 3) } else { String::new() };
        Ok(said[..said.len().min(3)].join(", ") + &more)
    }

    /// In place, so that a program which has the file open sees it too. What it does is on the disk for good.
    fn hit(&self, path: &Path, dice: &mut Dice) -> Result<Option<String>> {
        if let Slip::Delete = self.slip {
            return Ok(remove(path).map(|()| Some("deleted".into()))?);
        }
        let file = File::options().read(true).write(true).open(path)?;
        let size = file.metadata()?.len();
        let said = match &self.slip {
            Slip::FlipBits(count) => {
                let mut bits = std::collections::BTreeSet::new();
                while (bits.len() as u64) < u64::from(*count).min(8 * size) {
                    bits.insert(dice.below(8 * size));
                }
                for bit in &bits {
                    let mut byte = [0];
                    file.read_exact_at(&mut byte, bit / 8)?;
                    file.write_all_at(&[byte[0] ^ 1 << (bit % 8)], bit / 8)?;
                }
                bits.first().map(|first| format!("flipped {} bits from byte {} of", bits.len(), first / 8))
            }
            Slip::Truncate(share) => {
                let kept = (share * size as f64) as u64;
                file.set_len(kept)?;
                (kept < size).then(|| format!("cut {} bytes off", size - kept))
            }
            Slip::Replace(pattern, replacement) => {
                let old = fs::read(path)?;
                let new =
                    RegexBuilder::new(pattern).multi_line(true).build()?.replace_all(&old, replacement.as_bytes());
                file.write_all_at(&new, 0).and_then(|()| file.set_len(new.len() as u64))?;
                (*new != *old).then(|| "changed".into())
            }
            Slip::Delete => None,
        };
        Ok(file.sync_all().map(|()| said)?)
    }
}

pub fn mend(seed: u64) -> Result<String> {
    let victims: Vec<PathBuf> = serde_json::from_slice(&fs::read(stash(seed).join("list"))?)?;
    for (index, victim) in victims.iter().enumerate() {
        let copy = stash(seed).join(index.to_string());
        if copy.symlink_metadata()?.is_file() && victim.is_file() {
            fs::copy(copy, victim)?;
        } else {
            // The node may have made another meanwhile.
            let _ = remove(victim);
            sandbox::copy_whole(&copy, victim)?;
        }
        crate::disk::sync_all(victim)?;
    }
    Ok(fs::remove_dir_all(stash(seed)).map(|()| "put back".into())?)
}
