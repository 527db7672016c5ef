//! Collects the distinct calls of a run, and gives each its site once the run has ended.

use super::error_path::ErrorEnd;
use super::identity::{CallSiteIdentity, CodePlace};
use super::source_text::SourceFiles;
use crate::frame::StackFrame;
use crate::symbolized::{FunctionIdentity, SourcePosition, SymbolizedFrame, SymbolizedStack};
use crate::symbolizer::Symbolizer;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use tracer::objects::ElfCache;

/// How a call came by the file that it operates on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallFileOrigin {
    /// The call names its file by a path, or has none.
    Unopened,
    /// The call opens a file, or uses one that the program opened. This is the id of the stack that opened it.
    OpenedBy(usize),
    /// The call uses a descriptor whose opening was not seen, such as stdout or a socket.
    Inherited,
}

/// What is known about a call besides its arguments. Calls that agree in all of this have the same site.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RecordedCall {
    /// The id of the call's stack, from [`CallSiteTable::symbolize`].
    pub stack: usize,
    /// The name of the executable that makes the call.
    pub program: Rc<str>,
    /// The name of the system call or function.
    pub name: Rc<str>,
    /// The call's file, under a name that is the same in every run.
    pub file: Option<Rc<str>>,
    pub origin: CallFileOrigin,
    /// Whether the call opens its file only for reading, or uses a file that was opened so.
    pub is_read_only: bool,
}

/// The index of a call's site in the list that [`CallSiteTable::name_sites`] returns.
pub type RecordedCallId = usize;

/// The site of a call, as a campaign's plan stores it.
#[derive(Clone, Serialize, Deserialize)]
pub struct CallSiteName {
    /// The value of the `site` column.
    pub name: String,
    /// The line to show for a call that has none of the program's own frames, such as the flush of a stream at exit.
    pub fallback: Option<SourcePosition>,
}

/// The distinct calls of one run, with their stacks.
pub struct CallSiteTable {
    symbolizer: Symbolizer,
    /// The stacks, each at the index of its id.
    stacks: Vec<Rc<SymbolizedStack>>,
    calls: FxHashMap<RecordedCall, RecordedCallId>,
}

impl CallSiteTable {
    pub fn new(objects: &ElfCache) -> Self {
        Self { symbolizer: Symbolizer::new(objects), stacks: Vec::new(), calls: FxHashMap::default() }
    }

    /// Symbolizes a stack, unless it has been seen before.
    pub fn symbolize(&mut self, frames: &[StackFrame]) -> Rc<SymbolizedStack> {
        let stack = self.symbolizer.stack(frames);
        if stack.id == self.stacks.len() {
            self.stacks.push(stack.clone());
        }
        stack
    }

    /// Adds a call that the run has made. Equal calls get the same id.
    pub fn record(&mut self, call: RecordedCall) -> RecordedCallId {
        let next = self.calls.len();
        *self.calls.entry(call).or_insert(next)
    }

    /// Returns the site of each recorded call. Source files with relative names are looked for in `directory`.
    pub fn name_sites(&self, directory: &Path) -> Vec<CallSiteName> {
        let mut calls: Vec<_> = self.calls.iter().collect();
        calls.sort_by_key(|&(_, id)| id);
        let calls: Vec<_> = calls.into_iter().map(|(call, _)| call).collect();
        let mut sources = SourceFiles::new(directory);
        let rules = CallSiteRules::new(&self.stacks, &calls, &mut sources);
        let identities: Vec<_> = calls.iter().map(|call| rules.identify(call)).collect();

        let mut first_calls = BTreeMap::new();
        for (identity, call) in identities.iter().zip(&calls) {
            // A call on a file says more about its site than one that reads the clock for a temporary name.
            let first = first_calls.entry(identity).or_insert(call);
            if first.file.is_none() && call.file.is_some() {
                *first = call;
            }
        }
        // Sites that would have the same name are numbered in the order of their code.
        let mut counts = FxHashMap::default();
        let mut names = FxHashMap::default();
        for (identity, call) in first_calls {
            let first_call = call.file.as_ref().map_or(call.name.to_string(), |file| format!("{}({file})", call.name));
            let name = identity.name(&first_call, &mut sources);
            let count = *counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
            names.insert(identity, if count == 1 { name } else { format!("{name} ({count})") });
        }
        let site = |(identity, call)| CallSiteName { name: names[identity].clone(), fallback: self.fallback(call) };
        identities.iter().zip(calls).map(site).collect()
    }

    fn fallback(&self, call: &RecordedCall) -> Option<SourcePosition> {
        let stack = &self.stacks[call.stack];
        if stack.own_frames().next().is_some() {
            return None;
        }
        let opening = match call.origin {
            CallFileOrigin::OpenedBy(opener) => self.stacks[opener].own_frames().next(),
            CallFileOrigin::Unopened | CallFileOrigin::Inherited => None,
        };
        opening.and_then(SymbolizedFrame::source_position).or_else(|| self.symbolizer.finished_main(stack))
    }
}

/// What identifies an open file among the calls of a run: the stack that opened it, or else its name.
#[derive(PartialEq, Eq, Hash)]
struct OpenFileKey(CallFileOrigin, Option<Rc<str>>);

impl OpenFileKey {
    fn of(call: &RecordedCall) -> Self {
        Self(call.origin, call.file.clone().filter(|_| call.origin == CallFileOrigin::Inherited))
    }
}

/// The facts about a whole run from which the site of each of its calls follows.
struct CallSiteRules<'a> {
    stacks: &'a [Rc<SymbolizedStack>],
    /// The places of each stack's own frames, innermost first.
    places: Vec<Vec<CodePlace>>,
    error_ends: Vec<ErrorEnd>,
    /// For each stack that opens a file, the position among its places of the function within which the file is used.
    file_owners: FxHashMap<usize, usize>,
    /// The origins of the files that are opened for reading on one line and used on another.
    inputs: FxHashSet<CallFileOrigin>,
    /// The first place in each function that uses each open file.
    first_uses: FxHashMap<(OpenFileKey, FunctionIdentity), CodePlace>,
}

impl<'a> CallSiteRules<'a> {
    fn new(stacks: &'a [Rc<SymbolizedStack>], calls: &[&RecordedCall], sources: &mut SourceFiles) -> Self {
        let mut rules = Self {
            stacks,
            places: stacks.iter().map(|stack| stack.own_frames().map(CodePlace::of).collect()).collect(),
            error_ends: stacks.iter().map(|stack| ErrorEnd::find(stack, sources)).collect(),
            file_owners: FxHashMap::default(),
            inputs: FxHashSet::default(),
            first_uses: FxHashMap::default(),
        };
        for call in calls.iter().filter(|call| call.origin != CallFileOrigin::Unopened) {
            if let CallFileOrigin::OpenedBy(opener) = call.origin
                && let Some(common) = rules.common_function(opener, call.stack)
            {
                let owner = rules.file_owners.entry(opener).or_default();
                *owner = common.max(*owner);
                if call.is_read_only && rules.places[opener].first() != rules.places[call.stack].first() {
                    rules.inputs.insert(call.origin);
                }
            }
            for place in &rules.places[call.stack] {
                let key = (OpenFileKey::of(call), place.function.clone());
                let first = rules.first_uses.entry(key).or_insert_with(|| place.clone());
                if place < first {
                    *first = place.clone();
                }
            }
        }
        rules
    }

    /// The position of a function among a stack's places.
    fn position_of(&self, function: &FunctionIdentity, stack: usize) -> Option<usize> {
        self.places[stack].iter().rposition(|place| place.function == *function)
    }

    /// The position among the opener's places of the innermost function that the other stack has too.
    fn common_function(&self, opener: usize, stack: usize) -> Option<usize> {
        self.places[opener].iter().position(|place| self.position_of(&place.function, stack).is_some())
    }

    /// The places through which a call's file was opened, from the function that owns the file inwards. Returns `None`
    /// if the opening has none of the program's frames.
    fn opening_places(&self, call: &RecordedCall) -> Option<Vec<CodePlace>> {
        let CallFileOrigin::OpenedBy(opener) = call.origin else { return None };
        let owner = self.file_owners.get(&opener).copied().unwrap_or(0);
        Some(self.places[opener].get(..=owner)?.iter().rev().cloned().collect())
    }

    fn identify(&self, call: &RecordedCall) -> CallSiteIdentity {
        use ErrorEnd::*;
        let (stack, places) = (&self.stacks[call.stack], &self.places[call.stack]);
        let at = |place: &CodePlace| CallSiteIdentity::Code(vec![place.clone()]);
        let first_use_in =
            |frame: usize| at(&self.first_uses[&(OpenFileKey::of(call), places[frame].function.clone())]);
        let end = self.error_ends[call.stack];
        if let Swallowed { frame, line } = end {
            let mut place = places[frame].clone();
            place.line = Some(line);
            return at(&place);
        }
        // One call of a library may use several of its files, and one of its files may serve many unrelated calls.
        if let CallFileOrigin::OpenedBy(opener) = call.origin
            && self.stacks[opener].starts_in_dependency()
            && stack.is_made_by_dependency()
        {
            return at(&places[if let Ignored { frame } = end { frame } else { 0 }]);
        }
        if let Some(opening) = self.opening_places(call) {
            let owner = self.position_of(&opening[0].function, call.stack);
            let is_opening = call.origin == CallFileOrigin::OpenedBy(call.stack);
            let is_in_helper = |frame| !is_opening && !stack.is_buffered() && owner.is_none_or(|owner| frame < owner);
            // A closure of the owner, such as the one that Go makes for `defer`, is no helper.
            let is_owner = |frame: usize| places[frame].function == opening[0].function;
            return match end {
                Ignored { frame } if owner.is_some_and(|owner| frame > owner) => at(&places[frame]),
                Ignored { frame } | Contained { frame } if is_in_helper(frame) && !is_owner(frame) => {
                    first_use_in(frame)
                }
                _ if call.is_read_only && self.inputs.contains(&call.origin) => CallSiteIdentity::Input(opening),
                _ => CallSiteIdentity::Code(opening),
            };
        }
        let has_descriptor = call.origin != CallFileOrigin::Unopened;
        if places.is_empty() || (has_descriptor && stack.is_buffered()) {
            let file = call.file.as_ref().unwrap_or(&call.name).clone();
            return CallSiteIdentity::File { program: call.program.clone(), file };
        }
        match end {
            Ignored { frame } | Contained { frame } if has_descriptor => first_use_in(frame),
            _ if has_descriptor => first_use_in(0),
            Ignored { frame } => at(&places[frame]),
            _ => at(&places[0]),
        }
    }
}
