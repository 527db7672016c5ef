//! An operator's mistakes with files, and their undoing.

use anyhow::{Context, Result, ensure};
use campaign::Globs;
use dice::Dice;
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
    pub is_temporary: bool,
}

/// What it takes to undo the mishap to one file.
#[derive(Serialize, Deserialize)]
enum Cure {
    /// There is one in the stash, under the victim's number.
    Copy,
    /// A copy would also take back what the node has written since.
    Patches(Vec<Patch>),
}

/// Some bytes around flipped bits: enough to tell whether the node has written over them.
#[derive(Serialize, Deserialize)]
struct Patch {
    offset: u64,
    sound: Vec<u8>,
    corrupt: Vec<u8>,
}

const PATCH: u64 = 16;

/// It has the copies, and the list of the victims with their cures.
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

fn flip_bits(file: &File, bits: &[u64]) -> Result<Vec<Patch>> {
    let patch = |bits: &[u64]| {
        let (offset, mut sound) = (bits[0] / 8 / PATCH * PATCH, vec![0; PATCH as usize]);
        let length = file.read_at(&mut sound, offset)?;
        sound.truncate(length);
        let mut corrupt = sound.clone();
        for bit in bits {
            let place = (bit / 8 - offset) as usize;
            *corrupt.get_mut(place).context("it has just become shorter")? ^= 1 << (bit % 8);
        }
        let patch = Patch { offset, sound, corrupt };
        patch.write(file, &patch.corrupt).map(|()| patch)
    };
    bits.chunk_by(|one, other| one / 8 / PATCH == other / 8 / PATCH).map(patch).collect()
}

impl Patch {
    /// Leaves the bytes alone that the fault has not changed, as the node may be writing to them.
    fn write(&self, file: &File, bytes: &[u8]) -> Result<()> {
        let mut changed = (0..bytes.len()).filter(|&place| self.sound[place] != self.corrupt[place]);
        Ok(changed.try_for_each(|place| file.write_all_at(&bytes[place..=place], self.offset + place as u64))?)
    }

    fn is_in(&self, file: &File) -> bool {
        let mut now = vec![0; self.corrupt.len()];
        file.read_exact_at(&mut now, self.offset).is_ok() && now == self.corrupt
    }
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
        let (mut dice, mut said, mut cures) = (Dice::new(seed, 0), Vec::new(), Vec::new());
        if self.is_temporary {
            fs::create_dir_all(stash(seed))?;
            let mut copied = victims.iter().enumerate().filter(|_| !matches!(self.slip, Slip::FlipBits(_)));
            copied.try_for_each(|(index, it)| sandbox::copy_whole(it, &stash(seed).join(index.to_string())))?;
        }
        for victim in &victims {
            let shown = globs.relative(victim).display();
            let (what, cure) = self.hit(victim, &mut dice).with_context(|| shown.to_string())?;
            said.extend(what.map(|what| format!("{what} {shown}")));
            cures.extend(self.is_temporary.then_some((victim, cure)));
        }
        if self.is_temporary {
            fs::write(stash(seed).join("list"), serde_json::to_string(&cures)?)?;
        }
        ensure!(!said.is_empty(), "it would change nothing in {}", globs.relative(&victims[0]).display());
        let more = if said.len() > 3 { format!(", and {} more", said.len() - 3) } else { String::new() };
        Ok(said[..said.len().min(3)].join(", ") + &more)
    }

    /// In place, so that a program which has the file open sees it too. What it does is on the disk for good.
    fn hit(&self, path: &Path, dice: &mut Dice) -> Result<(Option<String>, Cure)> {
        if let Slip::Delete = self.slip {
            return Ok(remove(path).map(|()| (Some("deleted".into()), Cure::Copy))?);
        }
        let file = File::options().read(true).write(true).open(path)?;
        let (size, mut cure) = (file.metadata()?.len(), Cure::Copy);
        let said = match &self.slip {
            Slip::FlipBits(count) => {
                let mut bits = std::collections::BTreeSet::new();
                while (bits.len() as u64) < u64::from(*count).min(8 * size) {
                    bits.insert(dice.below(8 * size));
                }
                cure = Cure::Patches(flip_bits(&file, &Vec::from_iter(bits.iter().copied()))?);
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
        Ok(file.sync_all().map(|()| (said, cure))?)
    }
}

pub fn mend(seed: u64) -> Result<String> {
    let victims: Vec<(PathBuf, Cure)> = serde_json::from_slice(&fs::read(stash(seed).join("list"))?)?;
    let mut overwritten = 0;
    for (index, (victim, cure)) in victims.iter().enumerate() {
        match cure {
            Cure::Copy => put_back(&stash(seed).join(index.to_string()), victim)?,
            Cure::Patches(patches) if !victim.exists() => overwritten += patches.len(),
            Cure::Patches(patches) => overwritten += patches.len() - flip_back(patches, victim)?,
        }
    }
    fs::remove_dir_all(stash(seed))?;
    Ok(match overwritten {
        0 => "put back".into(),
        _ => format!("put back, but for {overwritten} places that the node has changed since"),
    })
}

fn put_back(copy: &Path, victim: &Path) -> Result<()> {
    if copy.symlink_metadata()?.is_file() && victim.is_file() {
        fs::copy(copy, victim)?;
    } else {
        // The node may have made another meanwhile.
        let _ = remove(victim);
        sandbox::copy_whole(copy, victim)?;
    }
    Ok(crate::disk::sync_all(victim)?)
}

/// Gives how many of them were still there.
fn flip_back(patches: &[Patch], victim: &Path) -> Result<usize> {
    let file = File::options().read(true).write(true).open(victim)?;
    let left: Vec<_> = patches.iter().filter(|patch| patch.is_in(&file)).collect();
    left.iter().try_for_each(|patch| patch.write(&file, &patch.sound))?;
    Ok(file.sync_all().map(|()| left.len())?)
}
