//! An operator's mistakes with files, and their undoing.

use anyhow::{Context, Result, ensure};
use models::PathGlobs;
use regex::bytes::RegexBuilder;
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::fs;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Serialize, Deserialize)]
pub enum FileFaultKind {
    Delete,
    FlipBits(u32),
    /// Keeps this share of each file.
    Truncate(f64),
    /// A regular expression, and what takes the place of each match.
    Replace(String, String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileFault {
    pub paths: Vec<String>,
    #[serde(rename = "slip")]
    pub kind: FileFaultKind,
    /// Whether it is to be undone later.
    pub is_temporary: bool,
}

/// What it takes to undo the mishap to one file.
#[derive(Serialize, Deserialize)]
enum FileFaultUndo {
    /// There is one in the stash, under the victim's number.
    Copy,
    /// A copy would also take back what the node has written since.
    Patches(Vec<BitFlipPatch>),
}

/// Some bytes around flipped bits: enough to tell whether the node has written over them.
#[derive(Serialize, Deserialize)]
struct BitFlipPatch {
    offset: u64,
    original: Vec<u8>,
    corrupt: Vec<u8>,
}

const PATCH_BYTES: u64 = 16;

/// It has the copies, and the list of the victims with their cures.
fn backup_directory(seed: u64) -> PathBuf {
    format!("/run/faultload/.undo-{seed}").into()
}

fn collect_matches(path: &Path, globs: &PathGlobs, takes_directories: bool, found: &mut Vec<PathBuf>) {
    let Ok(it) = path.symlink_metadata() else { return };
    if globs.matches(path) && (takes_directories || (it.is_file() && it.len() > 0)) {
        found.push(path.into());
    } else if it.is_dir() {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| collect_matches(&entry.path(), globs, takes_directories, found));
    }
}

fn remove(path: &Path) -> std::io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn flip_bits(file: &File, bits: &[u64]) -> Result<Vec<BitFlipPatch>> {
    let patch = |bits: &[u64]| {
        let (offset, mut original) = (bits[0] / 8 / PATCH_BYTES * PATCH_BYTES, vec![0; PATCH_BYTES as usize]);
        let length = file.read_at(&mut original, offset)?;
        original.truncate(length);
        let mut corrupt = original.clone();
        for bit in bits {
            let place = (bit / 8 - offset) as usize;
            *corrupt.get_mut(place).context("it has just become shorter")? ^= 1 << (bit % 8);
        }
        let patch = BitFlipPatch { offset, original, corrupt };
        patch.write(file, &patch.corrupt).map(|()| patch)
    };
    bits.chunk_by(|one, other| one / 8 / PATCH_BYTES == other / 8 / PATCH_BYTES).map(patch).collect()
}

impl BitFlipPatch {
    /// Leaves the bytes alone that the fault has not changed, as the node may be writing to them.
    fn write(&self, file: &File, bytes: &[u8]) -> Result<()> {
        let mut changed = (0..bytes.len()).filter(|&place| self.original[place] != self.corrupt[place]);
        Ok(changed.try_for_each(|place| file.write_all_at(&bytes[place..=place], self.offset + place as u64))?)
    }

    fn is_still_applied(&self, file: &File) -> bool {
        let mut now = vec![0; self.corrupt.len()];
        file.read_exact_at(&mut now, self.offset).is_ok() && now == self.corrupt
    }
}

impl FileFault {
    /// Says what it did.
    pub fn inject(&self, directory: &Path, seed: u64) -> Result<String> {
        let (globs, mut targets) = (PathGlobs::new("path", &self.paths, directory)?, Vec::new());
        for pattern in self.paths.iter().map(Path::new) {
            let literal = pattern.iter().take_while(|part| !part.to_string_lossy().contains(['*', '?', '[', '{']));
            let start = if pattern.is_absolute() { literal.collect() } else { directory.to_owned() };
            collect_matches(&start, &globs, matches!(self.kind, FileFaultKind::Delete), &mut targets);
        }
        targets.sort();
        targets.dedup_by(|later, earlier| later.starts_with(earlier));
        ensure!(!targets.is_empty(), "no file with any data matches {}", self.paths.join(" or "));
        let (mut rng, mut summary, mut undo_steps) = (SeededRng::new(seed, 0), Vec::new(), Vec::new());
        if self.is_temporary {
            fs::create_dir_all(backup_directory(seed))?;
            let mut copied = targets.iter().enumerate().filter(|_| !matches!(self.kind, FileFaultKind::FlipBits(_)));
            copied.try_for_each(|(index, it)| {
                sandbox::copy_recursively(it, &backup_directory(seed).join(index.to_string()))
            })?;
        }
        for target in &targets {
            let shown = globs.relative(target).display();
            let (what, undo_step) = self.apply_to_file(target, &mut rng).with_context(|| shown.to_string())?;
            summary.extend(what.map(|what| format!("{what} {shown}")));
            undo_steps.extend(self.is_temporary.then_some((target, undo_step)));
        }
        if self.is_temporary {
            fs::write(backup_directory(seed).join("list"), serde_json::to_string(&undo_steps)?)?;
        }
        ensure!(!summary.is_empty(), "it would change nothing in {}", globs.relative(&targets[0]).display());
        let more = if summary.len() > 3 { format!(", and {} more", summary.len() - 3) } else { String::new() };
        Ok(summary[..summary.len().min(3)].join(", ") + &more)
    }

    /// In place, so that a program which has the file open sees it too. What it does is on the disk for good.
    fn apply_to_file(&self, path: &Path, rng: &mut SeededRng) -> Result<(Option<String>, FileFaultUndo)> {
        if let FileFaultKind::Delete = self.kind {
            return Ok(remove(path).map(|()| (Some("deleted".into()), FileFaultUndo::Copy))?);
        }
        let file = File::options().read(true).write(true).open(path)?;
        let (size, mut undo_step) = (file.metadata()?.len(), FileFaultUndo::Copy);
        let summary = match &self.kind {
            FileFaultKind::FlipBits(count) => {
                let mut bits = std::collections::BTreeSet::new();
                while (bits.len() as u64) < u64::from(*count).min(8 * size) {
                    bits.insert(rng.below(8 * size));
                }
                undo_step = FileFaultUndo::Patches(flip_bits(&file, &Vec::from_iter(bits.iter().copied()))?);
                bits.first().map(|first| format!("flipped {} bits from byte {} of", bits.len(), first / 8))
            }
            FileFaultKind::Truncate(share) => {
                let kept = (share * size as f64) as u64;
                file.set_len(kept)?;
                (kept < size).then(|| format!("cut {} bytes off", size - kept))
            }
            FileFaultKind::Replace(pattern, replacement) => {
                let old = fs::read(path)?;
                let new =
                    RegexBuilder::new(pattern).multi_line(true).build()?.replace_all(&old, replacement.as_bytes());
                file.write_all_at(&new, 0).and_then(|()| file.set_len(new.len() as u64))?;
                (*new != *old).then(|| "changed".into())
            }
            FileFaultKind::Delete => None,
        };
        Ok(file.sync_all().map(|()| (summary, undo_step))?)
    }
}

pub fn undo(seed: u64) -> Result<String> {
    let targets: Vec<(PathBuf, FileFaultUndo)> =
        serde_json::from_slice(&fs::read(backup_directory(seed).join("list"))?)?;
    let mut overwritten = 0;
    for (index, (target, undo_step)) in targets.iter().enumerate() {
        match undo_step {
            FileFaultUndo::Copy => restore_backup(&backup_directory(seed).join(index.to_string()), target)?,
            FileFaultUndo::Patches(patches) if !target.exists() => overwritten += patches.len(),
            FileFaultUndo::Patches(patches) => overwritten += patches.len() - revert_patches(patches, target)?,
        }
    }
    fs::remove_dir_all(backup_directory(seed))?;
    Ok(match overwritten {
        0 => "put back".into(),
        _ => format!("put back, but for {overwritten} places that the node has changed since"),
    })
}

fn restore_backup(copy: &Path, target: &Path) -> Result<()> {
    if copy.symlink_metadata()?.is_file() && target.is_file() {
        fs::copy(copy, target)?;
    } else {
        // The node may have made another meanwhile.
        let _ = remove(target);
        sandbox::copy_recursively(copy, target)?;
    }
    Ok(crate::disk::sync_all(target)?)
}

/// Gives how many of them were still there.
fn revert_patches(patches: &[BitFlipPatch], target: &Path) -> Result<usize> {
    let file = File::options().read(true).write(true).open(target)?;
    let left: Vec<_> = patches.iter().filter(|patch| patch.is_still_applied(&file)).collect();
    left.iter().try_for_each(|patch| patch.write(&file, &patch.original))?;
    Ok(file.sync_all().map(|()| left.len())?)
}
