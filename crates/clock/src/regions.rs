//! Mappings of code that cannot change without a system call, and so can be translated.
//!
//! A region is known by its place and its content. Translations therefore carry over to the next run that maps the
//! same code, and changed code is a new region.

use crate::Instruction;
use crate::defect::Shape;
use anyhow::Result;
use iced_x86::InstructionInfoFactory;
use linux::maps::{self, Mapping};
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::{Index, Range};
use std::rc::Rc;

/// Gives the addresses of a mapping of code that are in scope.
pub type Scope = Box<dyn FnMut(&Mapping) -> Vec<Range<u64>>>;

/// Which instructions the clock counts a second time, so that a fault can be drawn uniformly from just those.
#[derive(Default)]
pub struct Sites {
    /// Only instructions that use a register.
    pub with_operands: bool,
    pub scope: Option<Scope>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionId(usize);

#[derive(Clone)]
pub struct Region {
    pub id: RegionId,
    pub range: Range<u64>,
    /// Code that forces a stuck word is another region's.
    pub stuck: Option<Shape>,
    content: blake3::Hash,
    with_operands: bool,
    scope: Option<Vec<Range<u64>>>,
}

impl Region {
    pub fn is_site(&self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.iter().any(|range| range.contains(&instruction.0.ip())))
            && (!self.with_operands || instruction.has_operands(factory))
    }
}

pub struct Regions {
    sites: Sites,
    all: Vec<Region>,
    by_identity: FxHashMap<(Range<u64>, blake3::Hash, Option<Shape>), RegionId>,
}

impl Regions {
    pub fn new(sites: Sites) -> Self {
        Self { sites, all: Vec::new(), by_identity: FxHashMap::default() }
    }

    pub fn find(&self, mapped: &[RegionId], address: u64) -> Option<RegionId> {
        mapped.iter().copied().find(|&id| self[id].range.contains(&address))
    }

    pub fn overlap(&self, mapped: &[RegionId], range: &Range<u64>) -> bool {
        mapped.iter().any(|&id| self[id].range.start < range.end && range.start < self[id].range.end)
    }

    /// Whether an instruction anywhere, in a region or not, is a site.
    pub fn is_site(&self, mapped: &[RegionId], instruction: &Instruction) -> bool {
        let factory = &mut InstructionInfoFactory::new();
        match self.find(mapped, instruction.0.ip()) {
            Some(region) => self[region].is_site(instruction, factory),
            None => self.sites.scope.is_none() && (!self.sites.with_operands || instruction.has_operands(factory)),
        }
    }

    /// The regions that the tracee has now. Those of `before` that lie outside `changed` are not read again.
    pub fn survey(&mut self, tracee: &Tracee, before: &[RegionId], changed: &Range<u64>) -> Result<Rc<[RegionId]>> {
        let mappings = maps::of(tracee.pid())?;
        let fixed = mappings.iter().filter(|mapping| mapping.executable && !mapping.writable && !mapping.shared);
        let identify = |mapping: &Mapping| {
            let kept =
                before.iter().copied().find(|&id| self[id].range == mapping.range && !self.overlap(&[id], changed));
            kept.map_or_else(|| self.identify(tracee, mapping), Ok)
        };
        fixed.map(identify).collect()
    }

    fn identify(&mut self, tracee: &Tracee, mapping: &Mapping) -> Result<RegionId> {
        let mut hasher = blake3::Hasher::new();
        let mut chunk = vec![0; mapping.size().min(1 << 16) as usize];
        for start in mapping.range.clone().step_by(chunk.len()) {
            let wanted = chunk.len().min((mapping.range.end - start) as usize);
            let length = tracee.peek(start, &mut chunk[..wanted])?;
            hasher.update(&chunk[..length]);
        }
        let (range, content, with_operands) = (mapping.range.clone(), hasher.finalize(), self.sites.with_operands);
        Ok(*self.by_identity.entry((range.clone(), content, None)).or_insert_with(|| {
            let (id, scope) = (RegionId(self.all.len()), self.sites.scope.as_mut().map(|scope| scope(mapping)));
            self.all.push(Region { id, range, stuck: None, content, with_operands, scope });
            id
        }))
    }

    /// The same code, for a process with this kind of defect.
    pub fn with_defect(&mut self, mapped: &[RegionId], stuck: Option<Shape>) -> Rc<[RegionId]> {
        let variant = |&base: &RegionId| {
            let identity = (self.all[base.0].range.clone(), self.all[base.0].content, stuck);
            *self.by_identity.entry(identity).or_insert_with(|| {
                let id = RegionId(self.all.len());
                self.all.push(Region { id, stuck, ..self.all[base.0].clone() });
                id
            })
        };
        mapped.iter().map(variant).collect()
    }
}

impl Index<RegionId> for Regions {
    type Output = Region;

    fn index(&self, id: RegionId) -> &Region {
        &self.all[id.0]
    }
}
