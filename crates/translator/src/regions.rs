//! Code regions: the parts of a process's memory whose code is translated as a unit.
//!
//! An executable mapping that cannot change without a system call is a region, identified by its address range and its
//! content. Translations thus carry over to the next run that maps the same code, and changed code is a new region.
//!
//! All executable mappings that are writable or shared form one more region, that of
//! [generated code](crate::generated_code), whose translations check for changes themselves.

use crate::instruction::DecodedX86Instruction;
use crate::stuck_bits::{StuckBits, StuckBitsTranslationKey};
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CodeRegionId(usize);

/// What the translator knows of the code that one process has mapped.
#[derive(Clone, Default)]
pub struct MappedCode {
    pub(crate) regions: Rc<[CodeRegionId]>,
    /// The address ranges that hold generated code.
    generated: Rc<[Range<u64>]>,
    /// The identity of the region of generated code. It changes when some of that code stops being executable but stays
    /// readable, since its translations could not notice that.
    generated_identity: [u8; 32],
    /// The number of the process's lookup table for indirect branches.
    pub(crate) lookup_table: usize,
    pub(crate) stuck_bits: Option<StuckBits>,
}

impl MappedCode {
    /// Whether the process has stuck bits, which stay stuck only while it runs under the translator.
    pub fn has_stuck_bits(&self) -> bool {
        self.stuck_bits.is_some()
    }
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// An executable, read-only and private mapping, or all the generated code of a process.
#[derive(Clone)]
pub struct TranslatableCodeRegion {
    pub id: CodeRegionId,
    /// The mapping's addresses. The range is empty for generated code.
    range: Range<u64>,
    /// The mapping as the first process to load the code had it, or `None` for generated code.
    pub mapping: Option<MemoryMapping>,
    /// Whether the code is that of a process's executable, and not of a library.
    pub is_executable_file: bool,
    /// The kind of stuck bits that this region's translations force. The same code is a separate region for each kind.
    pub stuck: Option<StuckBitsTranslationKey>,
    content_hash: blake3::Hash,
    with_operands: bool,
    scope: Option<Vec<Range<u64>>>,
}

impl TranslatableCodeRegion {
    pub fn is_generated(&self) -> bool {
        self.mapping.is_none()
    }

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

    /// Finds the region of a process that contains an address, and the addresses around it that are sure to be code.
    pub fn find(&self, code: &MappedCode, address: u64) -> Option<(CodeRegionId, Range<u64>)> {
        if let Some(range) = code.generated.iter().find(|range| range.contains(&address)) {
            return Some((*code.regions.last()?, range.clone()));
        }
        let id = code.regions.iter().copied().find(|&id| self[id].range.contains(&address))?;
        Some((id, self[id].range.clone()))
    }

    /// Whether any of a process's code lies in an address range.
    pub fn has_code_in(&self, code: &MappedCode, range: &Range<u64>) -> bool {
        code.regions.iter().map(|&id| &self[id].range).chain(&*code.generated).any(|code| overlap(code, range))
    }

    /// Returns whether an instruction is a fault site, whether or not it lies in a region.
    pub fn is_site(&self, code: &MappedCode, instruction: &DecodedX86Instruction) -> bool {
        let factory = &mut InstructionInfoFactory::new();
        match self.find(code, instruction.0.ip()) {
            Some((region, _)) => self[region].is_site(instruction, factory),
            None => {
                self.site_filter.scope.is_none()
                    && (!self.site_filter.with_operands || instruction.has_operands(factory))
            }
        }
    }

    /// Brings a process's code up to date with its mappings. Regions that lie outside `changed` are not read again.
    pub fn scan(&mut self, tracee: &Tracee, code: &mut MappedCode, changed: &Range<u64>) -> Result<()> {
        let mappings = maps::read(tracee.pid())?;
        let mut regions = Vec::new();
        let mut generated = Vec::new();
        for mapping in &mappings {
            if mapping.executable && (mapping.writable || mapping.shared) {
                generated.push(mapping.range.clone());
            } else if mapping.executable {
                let is_kept = |&id: &CodeRegionId| self[id].range == mapping.range && !overlap(&mapping.range, changed);
                let kept = code.regions.iter().copied().find(is_kept);
                regions.push(kept.map_or_else(|| self.intern(tracee, mapping), Ok)?);
            } else if (mapping.readable || mapping.writable)
                && code.generated.iter().any(|range| overlap(range, &mapping.range))
            {
                code.generated_identity = blake3::keyed_hash(&code.generated_identity, b"revoked").into();
            }
        }
        if !generated.is_empty() {
            regions.push(self.region_with(None, code.generated_identity.into(), || false));
        }
        code.regions = regions.into();
        code.generated = generated.into();
        Ok(())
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
        let is_executable_file =
            || std::fs::read_link(format!("/proc/{}/exe", tracee.pid())).is_ok_and(|path| path == mapping.name);
        Ok(self.region_with(Some(mapping), hasher.finalize(), is_executable_file))
    }

    /// Returns the region of a mapping with this content, or of generated code with this identity.
    fn region_with(
        &mut self,
        mapping: Option<&MemoryMapping>,
        content_hash: blake3::Hash,
        is_executable_file: impl FnOnce() -> bool,
    ) -> CodeRegionId {
        let range = mapping.map_or(0..0, |mapping| mapping.range.clone());
        let FaultSiteFilter { with_operands, ref mut scope, excluded } = self.site_filter;
        *self.by_identity.entry((range.clone(), content_hash, None)).or_insert_with(|| {
            let id = CodeRegionId(self.all.len());
            let scope = match (mapping, excluded) {
                (Some(mapping), Some(is_excluded)) if is_excluded(mapping) => Some(Vec::new()),
                _ => scope.as_mut().map(|resolve| mapping.map(resolve).unwrap_or_default()),
            };
            self.all.push(TranslatableCodeRegion {
                id,
                range,
                mapping: mapping.cloned(),
                is_executable_file: is_executable_file(),
                stuck: None,
                content_hash,
                with_operands,
                scope,
            });
            id
        })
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
