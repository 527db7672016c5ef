//! Faults that delete or damage a node's files, as an operator's mistake would, and the undoing of them.
//!
//! A backup holds the damage of the faults before it. So to undo a fault, the later ones on the same files are undone
//! first, and then injected again.

use anyhow::{Context, Result, ensure};
use models::PathGlobs;
use regex::bytes::RegexBuilder;
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::fs;
use std::fs::File;
use std::io::{BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// What a file fault does to each file that it hits.
#[derive(Clone, Serialize, Deserialize)]
pub enum FileFaultKind {
    Delete,
    /// Flips random bits; holds their number.
    FlipBits(u32),
    /// Cuts off the end of the file; holds the share of its size that is kept.
    Truncate(f64),
    /// Replaces every match of a regular expression.
    Substitute {
        pattern: String,
        replacement: String,
    },
}

/// A fault that deletes or damages files on a node's host.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileDamageSpec {
    /// Glob patterns for the files to hit. A relative one starts at the node's directory.
    pub paths: Vec<String>,
    pub kind: FileFaultKind,
    /// Whether the fault will be undone later, for which the files are backed up.
    pub is_temporary: bool,
}

/// How to undo a file fault's damage to one file.
#[derive(Serialize, Deserialize)]
enum FileFaultUndo {
    /// Restores the copy in the backup directory, which is named after the file's index in the list of targets.
    Copy,
    /// Flips the bits back. Restoring a copy would also take back what the node has written since.
    Patches(Vec<FileBitFlipUndoRecord>),
}

/// The bytes around some flipped bits, which are enough to tell whether the node has overwritten them.
#[derive(Serialize, Deserialize)]
struct FileBitFlipUndoRecord {
    offset: u64,
    original: Vec<u8>,
    corrupt: Vec<u8>,
}

/// A temporary file fault that has been injected and not undone.
#[derive(Serialize, Deserialize)]
struct ActiveFileFault {
    fault: FileDamageSpec,
    seed: u64,
    /// The paths that the fault has hit, each with how to undo that.
    targets: Vec<(PathBuf, FileFaultUndo)>,
}

/// The file that lists a host's temporary file faults in the order of their injection. It is locked while it is open,
/// so that one job at a time changes the host's files.
struct ActiveFileFaultList {
    file: File,
    faults: Vec<ActiveFileFault>,
}

impl ActiveFileFaultList {
    fn lock() -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open("/run/faultload/.file-faults")?;
        file.lock()?;
        let faults = serde_json::Deserializer::from_reader(BufReader::new(&file)).into_iter().next().transpose()?;
        Ok(Self { faults: faults.unwrap_or_default(), file })
    }

    fn save(mut self) -> Result<()> {
        self.file.set_len(0)?;
        Ok(self.file.write_all(&serde_json::to_vec(&self.faults)?)?)
    }
}

const PATCH_BYTES: u64 = 16;

/// Returns the directory that holds a temporary fault's backups.
fn backup_directory(seed: u64) -> PathBuf {
    format!("/run/faultload/.undo-{seed}").into()
}

/// Adds the paths at or below `path` that match. Only files with data count, unless `takes_any_type` is set.
fn collect_matches(path: &Path, globs: &PathGlobs, takes_any_type: bool, found: &mut Vec<PathBuf>) {
    // The node may remove files meanwhile. A fault that finds no target at all fails.
    let Ok(metadata) = path.symlink_metadata() else { return };
    if globs.matches(path) && (takes_any_type || (metadata.is_file() && metadata.len() > 0)) {
        found.push(path.into());
    } else if metadata.is_dir() {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            collect_matches(&entry.path(), globs, takes_any_type, found);
        }
    }
}

fn remove(path: &Path) -> std::io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// Flips the bits at these positions, which must be sorted, and returns the patches that undo it.
fn flip_bits(file: &File, bits: &[u64]) -> Result<Vec<FileBitFlipUndoRecord>> {
    let patch = |bits: &[u64]| {
        let offset = bits[0] / 8 / PATCH_BYTES * PATCH_BYTES;
        let mut original = vec![0; PATCH_BYTES as usize];
        let length = file.read_at(&mut original, offset)?;
        original.truncate(length);
        let mut corrupt = original.clone();
        for bit in bits {
            let index = (bit / 8 - offset) as usize;
            *corrupt.get_mut(index).context("it has just become shorter")? ^= 1 << (bit % 8);
        }
        let patch = FileBitFlipUndoRecord { offset, original, corrupt };
        patch.write(file, &patch.corrupt).map(|()| patch)
    };
    bits.chunk_by(|one, other| one / 8 / PATCH_BYTES == other / 8 / PATCH_BYTES).map(patch).collect()
}

impl FileBitFlipUndoRecord {
    /// Writes `bytes` only where the fault changed the file, since the node may be writing to the other bytes.
    fn write(&self, file: &File, bytes: &[u8]) -> Result<()> {
        let mut changed = (0..bytes.len()).filter(|&index| self.original[index] != self.corrupt[index]);
        Ok(changed.try_for_each(|index| file.write_all_at(&bytes[index..=index], self.offset + index as u64))?)
    }

    fn is_still_applied(&self, file: &File) -> bool {
        let mut now = vec![0; self.corrupt.len()];
        file.read_exact_at(&mut now, self.offset).is_ok() && now == self.corrupt
    }
}

impl FileDamageSpec {
    /// Damages the matching files, and returns the evidence. Fails if that would change nothing.
    pub fn inject(&self, directory: &Path, seed: u64) -> Result<String> {
        let mut list = ActiveFileFaultList::lock()?;
        let mut targets = Vec::new();
        let evidence = self.damage_files(directory, seed, &mut targets)?;
        list.faults.extend(self.is_temporary.then(|| ActiveFileFault { fault: self.clone(), seed, targets }));
        list.save().map(|()| evidence)
    }

    /// Does the work of [`Self::inject`], and adds each file that it has hit to `undo_steps`.
    fn damage_files(
        &self,
        directory: &Path,
        seed: u64,
        undo_steps: &mut Vec<(PathBuf, FileFaultUndo)>,
    ) -> Result<String> {
        let globs = PathGlobs::new("path", &self.paths, directory)?;
        let targets = self.find_targets(&globs, directory);
        ensure!(!targets.is_empty(), "no file with any data matches {}", self.paths.join(" or "));
        if self.is_temporary {
            self.back_up(&targets, &backup_directory(seed))?;
        }
        let mut rng = SeededRng::new(seed, 0);
        let mut summary = Vec::new();
        for target in &targets {
            let shown = globs.relative(target).display();
            let (what, undo_step) = self.apply_to_file(target, &mut rng).with_context(|| shown.to_string())?;
            summary.extend(what.map(|what| format!("{what} {shown}")));
            undo_steps.push((target.clone(), undo_step));
        }
        ensure!(!summary.is_empty(), "it would change nothing in {}", globs.relative(&targets[0]).display());
        let more = if summary.len() > 3 { format!(", and {} more", summary.len() - 3) } else { String::new() };
        Ok(summary[..summary.len().min(3)].join(", ") + &more)
    }

    /// Lists the matching paths in order, without those that lie inside another.
    fn find_targets(&self, globs: &PathGlobs, directory: &Path) -> Vec<PathBuf> {
        let mut targets = Vec::new();
        for pattern in self.paths.iter().map(Path::new) {
            let literal = pattern.iter().take_while(|part| !part.to_string_lossy().contains(['*', '?', '[', '{']));
            let start = if pattern.is_absolute() { literal.collect() } else { directory.to_owned() };
            collect_matches(&start, globs, matches!(self.kind, FileFaultKind::Delete), &mut targets);
        }
        targets.sort();
        targets.dedup_by(|later, earlier| later.starts_with(earlier));
        targets
    }

    fn back_up(&self, targets: &[PathBuf], backups: &Path) -> Result<()> {
        fs::create_dir_all(backups)?;
        if !matches!(self.kind, FileFaultKind::FlipBits(_)) {
            for (index, target) in targets.iter().enumerate() {
                sandbox::copy_recursively(target, &backups.join(index.to_string()))?;
            }
        }
        Ok(())
    }

    /// Damages one file in place, so that a program which has it open sees the damage, and then syncs it. Returns what
    /// was done, or `None` if the file is unchanged, and how to undo it.
    fn apply_to_file(&self, path: &Path, rng: &mut SeededRng) -> Result<(Option<String>, FileFaultUndo)> {
        if let FileFaultKind::Delete = self.kind {
            remove(path)?;
            crate::disk::sync_name(path)?;
            return Ok((Some("deleted".into()), FileFaultUndo::Copy));
        }
        let file = File::options().read(true).write(true).open(path)?;
        let size = file.metadata()?.len();
        let mut undo_step = FileFaultUndo::Copy;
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
            FileFaultKind::Substitute { pattern, replacement } => {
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

/// Undoes the temporary file fault that was injected with `seed`, and returns the evidence.
pub fn undo(directory: &Path, seed: u64) -> Result<String> {
    let mut list = ActiveFileFaultList::lock()?;
    let position = list.faults.iter().position(|active| active.seed == seed).context("it has no backup")?;
    let mut overlapping = vec![list.faults.remove(position)];
    for later in list.faults.split_off(position) {
        let overlaps = overlapping.iter().any(|earlier| earlier.overlaps(&later));
        if overlaps { overlapping.push(later) } else { list.faults.push(later) }
    }
    let mut evidence = String::new();
    for active in overlapping.iter().rev() {
        evidence = active.restore_files()?;
    }
    for ActiveFileFault { fault, seed, .. } in overlapping.split_off(1) {
        let mut targets = Vec::new();
        if let Err(error) = fault.damage_files(directory, seed, &mut targets) {
            evidence += &format!("; a later fault on these files no longer applies: {error:#}");
        }
        list.faults.push(ActiveFileFault { fault, seed, targets });
    }
    list.save().map(|()| evidence)
}

impl ActiveFileFault {
    /// Whether the two faults have hit the same file, or one has hit a directory that holds a file of the other's.
    fn overlaps(&self, other: &Self) -> bool {
        self.targets
            .iter()
            .any(|(one, _)| other.targets.iter().any(|(two, _)| one.starts_with(two) || two.starts_with(one)))
    }

    /// Takes the damage back, removes the backups, and returns the evidence.
    fn restore_files(&self) -> Result<String> {
        let backups = backup_directory(self.seed);
        let mut overwritten = 0;
        for (index, (target, undo_step)) in self.targets.iter().enumerate() {
            match undo_step {
                FileFaultUndo::Copy => restore_backup(&backups.join(index.to_string()), target)?,
                FileFaultUndo::Patches(patches) if !target.exists() => overwritten += patches.len(),
                FileFaultUndo::Patches(patches) => overwritten += patches.len() - revert_patches(patches, target)?,
            }
        }
        if backups.exists() {
            fs::remove_dir_all(backups)?;
        }
        Ok(match overwritten {
            0 => "put back".into(),
            _ => format!("put back, but for {overwritten} places that the node has changed since"),
        })
    }
}

fn restore_backup(copy: &Path, target: &Path) -> Result<()> {
    if copy.symlink_metadata()?.is_file() && target.is_file() {
        fs::copy(copy, target)?;
    } else {
        // The node may have made another file of that name meanwhile. Usually there is none to remove.
        let _ = remove(target);
        sandbox::copy_recursively(copy, target)?;
        crate::disk::sync_name(target)?;
    }
    Ok(crate::disk::sync_all(target)?)
}

/// Undoes the patches that the node has not overwritten, and returns their number.
fn revert_patches(patches: &[FileBitFlipUndoRecord], target: &Path) -> Result<usize> {
    let file = File::options().read(true).write(true).open(target)?;
    let left: Vec<_> = patches.iter().filter(|patch| patch.is_still_applied(&file)).collect();
    left.iter().try_for_each(|patch| patch.write(&file, &patch.original))?;
    Ok(file.sync_all().map(|()| left.len())?)
}
