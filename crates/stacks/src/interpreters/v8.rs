//! Reads the JavaScript frames of V8 in Node.js. Each is a frame of machine code that keeps its function in a slot.

use super::javascript_lines::line_of_call;
use super::memory::{FrameSource, ProcessMemory};
use super::v8_heap::{V8Function, V8Heap, V8Layout, small_integer};
use crate::frame::{ScriptFrame, ScriptLanguage};
use rustc_hash::FxHashMap;
use std::ops::Range;
use tracer::backtrace::{LoadedElfObject, UnwoundFrame};

/// Reads the JavaScript frames of a process.
pub struct V8Frames {
    object: LoadedElfObject,
    layout: V8Layout,
    /// The functions' sources by their script's name and their range in it. Addresses change with each collection.
    sources: FxHashMap<(String, Option<Range<usize>>), Option<FunctionSource>>,
}

/// The source text of one function.
struct FunctionSource {
    first_line: u32,
    text: String,
}

/// A function that is being called, by which its caller's line is found.
struct CalledFunction {
    name: String,
    frame_pointer: u64,
}

impl V8Frames {
    pub fn open(memory: ProcessMemory, object: &LoadedElfObject) -> Option<Self> {
        Some(Self { layout: V8Layout::read(memory, object)?, object: object.clone(), sources: FxHashMap::default() })
    }

    /// Whether a frame runs code that V8 has generated, either now or when it was built. A frame of C++ could have
    /// anything in the slot for the function.
    fn is_generated(&self, frame: &UnwoundFrame) -> bool {
        let (elf, address) = (&self.object.elf, frame.location.address);
        match (&frame.location.object, elf.symbol_at(address)) {
            (None, _) => true,
            (Some(path), _) if *path != self.object.path => false,
            (_, Some(symbol)) => symbol.raw_name.starts_with("Builtins_") || symbol.raw_name.contains("embedded_blob"),
            (_, None) => elf.function_range(address).is_none(),
        }
    }
}

impl FunctionSource {
    fn read(heap: V8Heap, function: &V8Function) -> Option<Self> {
        let source = heap.string_units(function.script_source)?;
        let range = function.source_range.clone()?;
        let lines_before = source.get(..range.start)?.iter().filter(|&&unit| unit == u16::from(b'\n')).count();
        let text = String::from_utf16_lossy(source.get(range.start..range.end.min(source.len()))?);
        Some(Self { first_line: 1 + lines_before as u32, text })
    }

    fn line_that_calls(&self, heap: V8Heap, callee: &CalledFunction) -> Option<u32> {
        // The receiver comes before the first argument.
        let argument = heap.memory.word(callee.frame_pointer, heap.layout.frame_arguments + 8);
        let lines = line_of_call(&self.text, &callee.name, argument.and_then(|value| heap.string(value)).as_deref())?;
        Some(self.first_line + lines as u32)
    }
}

impl FrameSource for V8Frames {
    fn read_frames(
        &mut self,
        memory: ProcessMemory,
        native: &[UnwoundFrame],
        frames: &mut Vec<ScriptFrame>,
    ) -> Option<()> {
        let heap = V8Heap { memory, layout: &self.layout };
        let mut callee: Option<CalledFunction> = None;
        let generated: Vec<_> = native.iter().filter(|frame| self.is_generated(frame)).collect();
        for frame in generated {
            let frame_pointer = frame.registers.frame_pointer;
            let function = memory.word(frame_pointer, self.layout.frame_function);
            let Some(function) = function.and_then(|value| heap.function(value)) else { continue };
            let key = (function.script_name.clone(), function.source_range.clone());
            let source = self.sources.entry(key).or_insert_with(|| FunctionSource::read(heap, &function)).as_ref();
            let call_line = source.zip(callee).and_then(|(source, callee)| source.line_that_calls(heap, &callee));
            // Only an interpreted frame has an integer in this slot.
            let bytecode_offset = small_integer(memory.word(frame_pointer, self.layout.frame_bytecode_offset)?);
            frames.push(ScriptFrame {
                language: ScriptLanguage::JavaScript,
                function: if function.name.is_empty() { "<anonymous>" } else { &function.name }.into(),
                file: function.script_name.strip_prefix("file://").unwrap_or(&function.script_name).into(),
                line: call_line.or(source.map(|source| source.first_line)),
                bytecode_offset: bytecode_offset.filter(|_| call_line.is_none()).map(|offset| offset as u32),
            });
            callee = Some(CalledFunction { name: function.name, frame_pointer });
        }
        Some(())
    }
}
