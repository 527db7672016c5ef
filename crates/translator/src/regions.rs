//! Code regions: executable mappings that cannot change without a system call, and can therefore be translated.
//!
//! A region is identified by its address range and its content. Translations thus carry over to the next run that maps
//! the same code, and changed code is a new region.

use crate::instruction::DecodedX86Instruction;
use crate::stuck_bits::StuckBitsTranslationKey;
use anyhow::Result;
use iced_x86::InstructionInfoFactory;
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::{Index, Range};
use std::rc::Rc;

/// A callback that returns the address ranges of an executable mapping in which faults may be injected.
pub type ScopeResolver = Box<dyn FnMut(&MemoryMapping) -> Vec<Range<u64>>>;

/// Selects the instructions that are fault sites. The translator counts sites separately, so that a fault can be drawn
/// uniformly from only those.
#[derive(Default)]
pub struct FaultSiteFilter {
    /// Whether only instructions that use a register or a flag are sites.
    pub with_operands: bool,
    /// Limits the sites to certain address ranges. `None` means no limit.
    pub scope: Option<ScopeResolver>,
    /// The test for mappings that have no sites, whatever the scope says.
    pub excluded: Option<fn(&MemoryMapping) -> bool>,
}

/// The index of a code region in the translator's table of regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeRegionId(usize);

/// An executable, read-only and private mapping, whose code can be translated.
#[derive(Clone)]
pub struct TranslatableCodeRegion {
    pub id: CodeRegionId,
    pub range: Range<u64>,
    /// The kind of stuck bits that this region's translations force. The same code is a separate region for each kind.
    pub stuck: Option<StuckBitsTranslationKey>,
    content_hash: blake3::Hash,
    with_operands: bool,
    scope: Option<Vec<Range<u64>>>,
}

impl TranslatableCodeRegion {
    /// Returns whether an instruction of this region is a fault site.
    pub fn is_site(&self, instruction: &DecodedX86Instruction, factory: &mut InstructionInfoFactory) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.iter().any(|range| range.contains(&instruction.0.ip())))
            && (!self.with_operands || instruction.has_operands(factory))
    }
}

/// All code regions that the translator has seen in any process.
pub struct TranslatorRegionTable {
    site_filter: FaultSiteFilter,
    all: Vec<TranslatableCodeRegion>,
    by_identity: FxHashMap<(Range<u64>, blake3::Hash, Option<StuckBitsTranslationKey>), CodeRegionId>,
}

impl TranslatorRegionTable {
    pub fn new(sites: FaultSiteFilter) -> Self {
        Self { site_filter: sites, all: Vec::new(), by_identity: FxHashMap::default() }
    }

    /// Finds the region among `mapped` that contains an address.
    pub fn find(&self, mapped: &[CodeRegionId], address: u64) -> Option<CodeRegionId> {
        mapped.iter().copied().find(|&id| self[id].range.contains(&address))
    }

    pub fn overlaps(&self, mapped: &[CodeRegionId], range: &Range<u64>) -> bool {
        mapped.iter().any(|&id| self[id].range.start < range.end && range.start < self[id].range.end)
    }

    /// Returns whether an instruction is a fault site, whether or not it lies in a region.
    pub fn is_site(&self, mapped: &[CodeRegionId], instruction: &DecodedX86Instruction) -> bool {
        let factory = &mut InstructionInfoFactory::new();
        match self.find(mapped, instruction.0.ip()) {
            Some(region) => self[region].is_site(instruction, factory),
            None => {
                self.site_filter.scope.is_none()
                    && (!self.site_filter.with_operands || instruction.has_operands(factory))
            }
        }
    }

    /// Returns the tracee's current code regions. Those of `before` that lie outside `changed` are not read again.
    pub fn scan(
        &mut self,
        tracee: &Tracee,
        before: &[CodeRegionId],
        changed: &Range<u64>,
    ) -> Result<Rc<[CodeRegionId]>> {
        let mappings = maps::read(tracee.pid())?;
        let fixed = mappings.iter().filter(|mapping| mapping.executable && !mapping.writable && !mapping.shared);
        let identify = |mapping: &MemoryMapping| {
            let kept =
                before.iter().copied().find(|&id| self[id].range == mapping.range && !self.overlaps(&[id], changed));
            kept.map_or_else(|| self.intern(tracee, mapping), Ok)
        };
        fixed.map(identify).collect()
    }

    /// Hashes a mapping's content, and returns the region with that range and content, which is created if it is new.
    fn intern(&mut self, tracee: &Tracee, mapping: &MemoryMapping) -> Result<CodeRegionId> {
        let mut hasher = blake3::Hasher::new();
        let mut chunk = vec![0; mapping.size().min(1 << 16) as usize];
        for start in mapping.range.clone().step_by(chunk.len()) {
            let wanted = chunk.len().min((mapping.range.end - start) as usize);
            let length = tracee.peek(start, &mut chunk[..wanted])?;
            hasher.update(&chunk[..length]);
        }
        let range = mapping.range.clone();
        let content_hash = hasher.finalize();
        let with_operands = self.site_filter.with_operands;
        Ok(*self.by_identity.entry((range.clone(), content_hash, None)).or_insert_with(|| {
            let id = CodeRegionId(self.all.len());
            let scope = match self.site_filter.excluded {
                Some(is_excluded) if is_excluded(mapping) => Some(Vec::new()),
                _ => self.site_filter.scope.as_mut().map(|resolve| resolve(mapping)),
            };
            self.all.push(TranslatableCodeRegion { id, range, stuck: None, content_hash, with_operands, scope });
            id
        }))
    }

    /// Returns the variants of these regions for a process with the given kind of stuck bits.
    pub fn with_stuck_bits(
        &mut self,
        mapped: &[CodeRegionId],
        stuck: Option<StuckBitsTranslationKey>,
    ) -> Rc<[CodeRegionId]> {
        let variant = |&base: &CodeRegionId| {
            let identity = (self.all[base.0].range.clone(), self.all[base.0].content_hash, stuck);
            *self.by_identity.entry(identity).or_insert_with(|| {
                let id = CodeRegionId(self.all.len());
                self.all.push(TranslatableCodeRegion { id, stuck, ..self.all[base.0].clone() });
                id
            })
        };
        mapped.iter().map(variant).collect()
    }
}

impl Index<CodeRegionId> for TranslatorRegionTable {
    type Output = TranslatableCodeRegion;

    fn index(&self, id: CodeRegionId) -> &TranslatableCodeRegion {
        &self.all[id.0]
    }
}
