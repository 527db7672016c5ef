//! Mappings of code that cannot change without a system call, and so can be translated.
//!
//! A region is known by its place and its content. Translations therefore carry over to the next run that maps the
//! same code, and changed code is a new region.

use crate::DecodedInstruction;
use crate::stuck_bits::StuckBitsKind;
use anyhow::Result;
use iced_x86::InstructionInfoFactory;
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::{Index, Range};
use std::rc::Rc;

/// Gives the addresses of a mapping of code that are in scope.
pub type ScopeResolver = Box<dyn FnMut(&MemoryMapping) -> Vec<Range<u64>>>;

/// Which instructions the clock counts a second time, so that a fault can be drawn uniformly from just those.
#[derive(Default)]
pub struct FaultSiteFilter {
    /// Only instructions that use a register.
    pub with_operands: bool,
    pub scope: Option<ScopeResolver>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeRegionId(usize);

#[derive(Clone)]
pub struct CodeRegion {
    pub id: CodeRegionId,
    pub range: Range<u64>,
    /// Code that forces a stuck word is another region's.
    pub stuck: Option<StuckBitsKind>,
    content_hash: blake3::Hash,
    with_operands: bool,
    scope: Option<Vec<Range<u64>>>,
}

impl CodeRegion {
    pub fn is_site(&self, instruction: &DecodedInstruction, factory: &mut InstructionInfoFactory) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.iter().any(|range| range.contains(&instruction.0.ip())))
            && (!self.with_operands || instruction.has_operands(factory))
    }
}

pub struct CodeRegionTable {
    site_filter: FaultSiteFilter,
    all: Vec<CodeRegion>,
    by_identity: FxHashMap<(Range<u64>, blake3::Hash, Option<StuckBitsKind>), CodeRegionId>,
}

impl CodeRegionTable {
    pub fn new(sites: FaultSiteFilter) -> Self {
        Self { site_filter: sites, all: Vec::new(), by_identity: FxHashMap::default() }
    }

    pub fn find(&self, mapped: &[CodeRegionId], address: u64) -> Option<CodeRegionId> {
        mapped.iter().copied().find(|&id| self[id].range.contains(&address))
    }

    pub fn overlaps(&self, mapped: &[CodeRegionId], range: &Range<u64>) -> bool {
        mapped.iter().any(|&id| self[id].range.start < range.end && range.start < self[id].range.end)
    }

    /// Whether an instruction anywhere, in a region or not, is a site.
    pub fn is_site(&self, mapped: &[CodeRegionId], instruction: &DecodedInstruction) -> bool {
        let factory = &mut InstructionInfoFactory::new();
        match self.find(mapped, instruction.0.ip()) {
            Some(region) => self[region].is_site(instruction, factory),
            None => {
                self.site_filter.scope.is_none()
                    && (!self.site_filter.with_operands || instruction.has_operands(factory))
            }
        }
    }

    /// The regions that the tracee has now. Those of `before` that lie outside `changed` are not read again.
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

    fn intern(&mut self, tracee: &Tracee, mapping: &MemoryMapping) -> Result<CodeRegionId> {
        let mut hasher = blake3::Hasher::new();
        let mut chunk = vec![0; mapping.size().min(1 << 16) as usize];
        for start in mapping.range.clone().step_by(chunk.len()) {
            let wanted = chunk.len().min((mapping.range.end - start) as usize);
            let length = tracee.peek(start, &mut chunk[..wanted])?;
            hasher.update(&chunk[..length]);
        }
        let (range, content, with_operands) =
            (mapping.range.clone(), hasher.finalize(), self.site_filter.with_operands);
        Ok(*self.by_identity.entry((range.clone(), content, None)).or_insert_with(|| {
            let (id, scope) =
                (CodeRegionId(self.all.len()), self.site_filter.scope.as_mut().map(|scope| scope(mapping)));
            self.all.push(CodeRegion { id, range, stuck: None, content_hash: content, with_operands, scope });
            id
        }))
    }

    /// The same code, for a process with this kind of defect.
    pub fn with_stuck_bits(&mut self, mapped: &[CodeRegionId], stuck: Option<StuckBitsKind>) -> Rc<[CodeRegionId]> {
        let variant = |&base: &CodeRegionId| {
            let identity = (self.all[base.0].range.clone(), self.all[base.0].content_hash, stuck);
            *self.by_identity.entry(identity).or_insert_with(|| {
                let id = CodeRegionId(self.all.len());
                self.all.push(CodeRegion { id, stuck, ..self.all[base.0].clone() });
                id
            })
        };
        mapped.iter().map(variant).collect()
    }
}

impl Index<CodeRegionId> for CodeRegionTable {
    type Output = CodeRegion;

    fn index(&self, id: CodeRegionId) -> &CodeRegion {
        &self.all[id.0]
    }
}
