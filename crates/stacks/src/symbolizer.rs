//! Looks up the functions and source lines of call stacks, once for each distinct stack.

use crate::frame::{ScriptFrame, ScriptLanguage, StackFrame};
use crate::ownership::CodeOwner;
use crate::symbolized::{SourcePosition, SymbolizedFrame, SymbolizedStack};
use crate::tail_calls;
use linux::elf::{ElfSymbol, SourceLine};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tracer::objects::{CodeLocation, ElfCache};

/// Turns the frames that were read from a process into functions and source lines, and caches the results.
#[derive(Default)]
pub struct Symbolizer {
    objects: ElfCache,
    stacks: FxHashMap<Vec<StackFrame>, Rc<SymbolizedStack>>,
    /// The frames for a call instruction, by its location and that of the frame which it led to.
    calls: FxHashMap<(CodeLocation, Option<CodeLocation>), Vec<SymbolizedFrame>>,
}

impl Symbolizer {
    pub fn new(objects: &ElfCache) -> Self {
        Self { objects: objects.clone(), ..Self::default() }
    }

    /// Symbolizes the stack of a call. Equal stacks give the same value.
    pub fn stack(&mut self, frames: &[StackFrame]) -> Rc<SymbolizedStack> {
        if let Some(known) = self.stacks.get(frames) {
            return known.clone();
        }
        let mut symbolized = Vec::new();
        let mut callee = None;
        for frame in frames {
            match frame {
                StackFrame::Native(location) => symbolized.extend_from_slice(self.call_frames(location, callee)),
                StackFrame::Script(script) => symbolized.push(script_frame(script)),
            }
            callee = frame.native();
        }
        if frames.iter().any(|frame| frame.native().is_none()) {
            adjust_script_owners(&mut symbolized, frames);
            adjust_main_module_owner(&mut symbolized);
        }
        adjust_rust_entry_owner(&mut symbolized);
        let stack = Rc::new(SymbolizedStack::new(self.stacks.len(), symbolized));
        self.stacks.insert(frames.to_vec(), stack.clone());
        stack
    }

    /// Symbolizes one instruction. If it was inlined, the result is the innermost of the user's functions around it.
    pub fn instruction(&self, location: &CodeLocation) -> SymbolizedFrame {
        let mut frames = self.inlined_frames(location, true);
        let chosen = frames.iter().position(|frame| frame.owner == CodeOwner::User).unwrap_or(0);
        let is_inlined = chosen + 1 < frames.len();
        let frame = frames.swap_remove(chosen);
        if is_inlined && frame.owner == CodeOwner::User {
            return frame;
        }
        let symbol =
            self.objects.for_location(location).and_then(|elf| elf.symbol_at(location.address).map(ElfSymbol::name));
        SymbolizedFrame { function: symbol.map(Into::into), ..frame }
    }

    /// Returns the start of the user's `main`, if the stack is that of a program which has returned from it.
    pub(crate) fn finished_main(&self, stack: &SymbolizedStack) -> Option<SourcePosition> {
        stack.frames.iter().find(|frame| frame.function.as_deref() == Some("exit"))?;
        let entry_point = stack.frames.last()?.code.as_ref()?;
        let elf = self.objects.for_location(entry_point)?;
        let address = elf.symbols.iter().find(|symbol| symbol.raw_name == "main")?.range.start;
        let main = self.inlined_frames(&CodeLocation { object: entry_point.object.clone(), address }, true).pop()?;
        main.source_position().filter(|_| main.owner == CodeOwner::User)
    }

    /// Returns the frames for a call instruction, after those of the functions that led on to `callee` by tail calls.
    fn call_frames(&mut self, location: &CodeLocation, callee: Option<&CodeLocation>) -> &[SymbolizedFrame] {
        let key = (location.clone(), callee.cloned());
        if !self.calls.contains_key(&key) {
            // A runtime's debugging information is large, and its lines are not shown.
            let is_runtime = CodeOwner::of_object(location) == CodeOwner::Runtime;
            let mut frames = self.inlined_frames(location, !is_runtime);
            if let Some(callee) = callee.filter(|_| !is_runtime) {
                let jumps = tail_calls::between(location, callee, &self.objects);
                frames.splice(..0, jumps.iter().flat_map(|jump| self.inlined_frames(jump, true)));
            }
            self.calls.insert(key.clone(), frames);
        }
        &self.calls[&key]
    }

    /// Returns a frame for each function that an instruction belongs to, innermost first. There is at least one.
    fn inlined_frames(&self, location: &CodeLocation, with_lines: bool) -> Vec<SymbolizedFrame> {
        let elf = self.objects.for_location(location);
        let names: Vec<_> = elf.iter().flat_map(|elf| elf.symbols_at(location.address)).map(ElfSymbol::name).collect();
        let object_owner = CodeOwner::of_object(location);
        let plain = SymbolizedFrame {
            function: names.first().map(|name| name.as_str().into()),
            file: None,
            line: None,
            code: Some(location.clone()),
            owner: object_owner.max(CodeOwner::of_function_names(&names)),
            function_start: None,
            call_offset: None,
        };
        let lines =
            elf.as_ref().filter(|_| with_lines).map(|elf| elf.source_lines(location.address)).unwrap_or_default();
        if lines.is_empty() {
            let function = elf.filter(|_| names.is_empty()).and_then(|elf| elf.function_range(location.address));
            // Generated code has another address in every run.
            let call_offset = location.object.is_some().then_some(location.address);
            return vec![SymbolizedFrame { function_start: function.map(|code| code.start), call_offset, ..plain }];
        }
        let with_line = |line: SourceLine| SymbolizedFrame {
            owner: object_owner.max(CodeOwner::of_source_line(&line)),
            function: line.function.map(Into::into).or(plain.function.clone()),
            file: Some(line.file.into()),
            line: line.number,
            ..plain.clone()
        };
        lines.into_iter().map(with_line).collect()
    }
}

fn script_frame(script: &ScriptFrame) -> SymbolizedFrame {
    SymbolizedFrame {
        function: Some(script.function.clone()),
        file: Some(script.file.clone()),
        line: script.line,
        code: None,
        owner: CodeOwner::of_script(script),
        function_start: None,
        call_offset: script.bytecode_offset.map(u64::from),
    }
}

/// Gives the runtime the `main` that the Rust compiler generates, which starts the runtime and not the user's `main`.
fn adjust_rust_entry_owner(symbolized: &mut [SymbolizedFrame]) {
    let starts_runtime =
        |frame: &SymbolizedFrame| frame.function.as_deref().is_some_and(|name| name.starts_with("std::rt::"));
    if let Some(entry) = symbolized.iter().rposition(starts_runtime).and_then(|index| symbolized.get_mut(index + 1))
        && entry.function.as_deref() == Some("main")
    {
        entry.owner = CodeOwner::Runtime;
    }
}

/// Corrects the owners of frames that only look like the program's own, in a stack that has frames of a script.
fn adjust_script_owners(symbolized: &mut [SymbolizedFrame], frames: &[StackFrame]) {
    for frame in symbolized.iter_mut().filter(|frame| frame.owner == CodeOwner::Program) {
        frame.owner = CodeOwner::Runtime;
    }
    // An installer writes a script such as `bin/pytest`, which only calls into the package that it starts.
    let is_python =
        |frame: &StackFrame| matches!(frame, StackFrame::Script(script) if script.language == ScriptLanguage::Python);
    let Some(outermost) = symbolized.iter().rposition(|frame| frame.code.is_none()) else { return };
    if let [.., callee, script] = &mut symbolized[..=outermost]
        && frames.iter().any(is_python)
        && callee.owner == CodeOwner::Dependency
        && script.file.as_deref().and_then(|file| file.rsplit('/').nth(1)) == Some("bin")
    {
        script.owner = CodeOwner::Dependency;
    }
}

/// Takes a module of Python's standard library for an installed program, if `python3 -m` runs it.
fn adjust_main_module_owner(symbolized: &mut [SymbolizedFrame]) {
    let is_runpy = |file: &str| file == "<frozen runpy>" || file.ends_with("/runpy.py");
    let mut scripts = symbolized.iter().rev().filter(|frame| frame.code.is_none()).peekable();
    if scripts.peek().and_then(|frame| frame.function.as_deref()) != Some("_run_module_as_main") {
        return;
    }
    let main = scripts.find(|frame| !frame.file.as_deref().is_some_and(is_runpy));
    let Some(file) =
        main.filter(|frame| frame.function.as_deref() == Some("<module>")).and_then(|main| main.file.clone())
    else {
        return;
    };
    // A package's `__main__.py` stands for the whole package.
    let module = file.strip_suffix("__main__.py").unwrap_or(&file);
    for frame in
        symbolized.iter_mut().filter(|frame| frame.file.as_deref().is_some_and(|file| file.starts_with(module)))
    {
        frame.owner = frame.owner.min(CodeOwner::Dependency);
    }
}
