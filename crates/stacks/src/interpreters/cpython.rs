//! Reads the frames of CPython 3.8 to 3.14, starting from its exported variable `_PyRuntime`.
//!
//! The offsets are those that a C compiler gives for each version's headers on x86-64.

use super::cpython_lines::LineTableFormat;
use super::memory::{FrameSource, MAX_SCRIPT_FRAMES, ProcessMemory, variable_address};
use crate::frame::{ScriptFrame, ScriptLanguage};
use rustc_hash::FxHashMap;
use std::iter::successors;
use std::sync::Arc;
use tracer::backtrace::{LoadedElfObject, UnwoundFrame};

/// The largest number of interpreters, and of threads in each, that are searched for the current thread.
const MAX_LIST_LENGTH: usize = 4096;
/// The offset of `next` in a `PyThreadState`.
const THREAD_NEXT: i64 = 8;
/// The offset of the length in a string or a `bytes` object.
const OBJECT_LENGTH: i64 = 16;
const BYTES_DATA: i64 = 32;
const STRING_STATE: i64 = 32;
/// The lowest value of a frame's `owner` that marks a frame which only stands for a call from C.
const FIRST_C_OWNER: u8 = 3;

/// The way in which a frame records the instruction that it executes.
#[derive(Clone, Copy)]
enum InstructionField {
    /// The frame has an `int` at `offset` that counts units of `unit` bytes.
    Index { offset: i64, unit: i64 },
    /// The frame has a pointer at `offset` into the bytecode, which starts `bytecode` bytes into the code object.
    Pointer { offset: i64, bytecode: u64 },
}

/// The offsets of the fields that lead from `_PyRuntime` to a frame's source line.
#[derive(Clone, Copy)]
struct CPythonLayout {
    runtime_interpreters: i64,
    interpreter_next: i64,
    interpreter_threads: i64,
    thread_id: i64,
    /// The pointers to follow from a thread to its innermost frame.
    thread_frame: &'static [i64],
    frame_previous: i64,
    frame_code: i64,
    frame_instruction: InstructionField,
    frame_owner: Option<i64>,
    /// The offset of `co_filename`, which `co_name` follows.
    code_file: i64,
    code_first_line: i64,
    code_line_table: i64,
    line_table_format: LineTableFormat,
    /// The size of the header of an ASCII string, and of any other.
    string_headers: (i64, i64),
}

const PYTHON_3_8: CPythonLayout = CPythonLayout {
    runtime_interpreters: 32,
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_id: 176,
    thread_frame: &[24],
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: InstructionField::Index { offset: 104, unit: 1 },
    frame_owner: None,
    code_file: 104,
    code_first_line: 40,
    code_line_table: 120,
    line_table_format: LineTableFormat::Steps,
    string_headers: (48, 72),
};

const PYTHON_3_10: CPythonLayout = CPythonLayout {
    frame_instruction: InstructionField::Index { offset: 96, unit: 2 },
    line_table_format: LineTableFormat::Ranges,
    ..PYTHON_3_8
};

const PYTHON_3_11: CPythonLayout = CPythonLayout {
    runtime_interpreters: 40,
    interpreter_threads: 16,
    thread_id: 152,
    thread_frame: &[56, 8],
    frame_previous: 48,
    frame_instruction: InstructionField::Pointer { offset: 56, bytecode: 184 },
    code_file: 112,
    code_first_line: 72,
    code_line_table: 136,
    line_table_format: LineTableFormat::Locations,
    ..PYTHON_3_8
};

const PYTHON_3_12: CPythonLayout = CPythonLayout {
    interpreter_threads: 72,
    thread_id: 136,
    thread_frame: &[56, 0],
    frame_previous: 8,
    frame_code: 0,
    frame_instruction: InstructionField::Pointer { offset: 56, bytecode: 192 },
    frame_owner: Some(70),
    code_first_line: 68,
    string_headers: (40, 56),
    ..PYTHON_3_11
};

const PYTHON_3_13: CPythonLayout = CPythonLayout {
    thread_id: 152,
    thread_frame: &[72],
    frame_instruction: InstructionField::Pointer { offset: 56, bytecode: 200 },
    ..PYTHON_3_12
};

const PYTHON_3_14: CPythonLayout = CPythonLayout {
    frame_instruction: InstructionField::Pointer { offset: 56, bytecode: 208 },
    frame_owner: Some(74),
    ..PYTHON_3_13
};

impl CPythonLayout {
    /// Takes the offsets that move between patch releases from `_Py_DebugOffsets`, with which `_PyRuntime` begins from
    /// 3.13 on. Returns `None` for a free-threaded build, whose objects have other headers.
    fn with_debug_offsets(self, memory: ProcessMemory, runtime: u64) -> Option<Self> {
        let field = |index: i64| memory.word(runtime, 8 * index).map(|offset| offset as i64);
        let is_free_threaded = field(2)? != 0;
        let layout = Self {
            runtime_interpreters: field(5)?,
            interpreter_next: field(8)?,
            interpreter_threads: field(9)?,
            ..self
        };
        (!is_free_threaded).then_some(layout)
    }
}

/// The parts of a code object that name its frames.
struct PythonCode {
    function: Arc<str>,
    file: Arc<str>,
    line_table: Vec<u8>,
}

/// Reads the Python frames of a process.
pub struct CPythonFrames {
    runtime: u64,
    layout: CPythonLayout,
    /// The code objects by the addresses of their file, name and line table. The object's own address would not do,
    /// since the next module's code often takes the place of the last one's.
    code_objects: FxHashMap<[u64; 3], PythonCode>,
}

/// Finds the `N` of Python 3.N. Only versions from 3.11 on export it, and the others have it in their file's name.
fn minor_version(memory: ProcessMemory, object: &LoadedElfObject) -> Option<u8> {
    if let Some(version) = variable_address(object, "Py_Version") {
        return memory.u8(version, 2);
    }
    let (_, rest) = object.path.rsplit_once("python3.")?;
    rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

impl CPythonFrames {
    /// Returns `None` for a version whose layout is not known.
    pub fn open(memory: ProcessMemory, object: &LoadedElfObject) -> Option<Self> {
        let runtime = variable_address(object, "_PyRuntime")?;
        let layout = match minor_version(memory, object)? {
            8 | 9 => PYTHON_3_8,
            10 => PYTHON_3_10,
            11 => PYTHON_3_11,
            12 => PYTHON_3_12,
            13 => PYTHON_3_13.with_debug_offsets(memory, runtime)?,
            14 => PYTHON_3_14.with_debug_offsets(memory, runtime)?,
            _ => return None,
        };
        Some(Self { runtime, layout, code_objects: FxHashMap::default() })
    }

    /// Finds the stopped thread's innermost frame. The thread need not hold the global lock, and in a system call it
    /// seldom does.
    fn innermost_frame(&self, memory: ProcessMemory) -> Option<u64> {
        let layout = &self.layout;
        let list = |first, next| successors(first, move |&item| memory.pointer(item, next)).take(MAX_LIST_LENGTH);
        // Python identifies a thread by `pthread_self`, which is the base of its thread-local storage.
        let thread_id = memory.0.tracee.registers.fs_base;
        list(memory.pointer(self.runtime, layout.runtime_interpreters), layout.interpreter_next)
            .flat_map(|interpreter| list(memory.pointer(interpreter, layout.interpreter_threads), THREAD_NEXT))
            .filter(|&thread| memory.word(thread, layout.thread_id) == Some(thread_id))
            .find_map(|thread| layout.thread_frame.iter().try_fold(thread, |base, &field| memory.pointer(base, field)))
    }

    fn read_string(&self, memory: ProcessMemory, string: u64) -> Option<Arc<str>> {
        let state = memory.u8(string, STRING_STATE)?;
        let (width, is_ascii) = (usize::from((state >> 2) & 7), state & 0x40 != 0);
        let header = if is_ascii { self.layout.string_headers.0 } else { self.layout.string_headers.1 };
        let size =
            memory.word(string, OBJECT_LENGTH)?.checked_mul(width as u64).filter(|_| matches!(width, 1 | 2 | 4))?;
        let letter = |unit: &[u8]| {
            let number = unit.iter().rev().fold(0, |number, &byte| (number << 8) | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(memory.bytes(string, header, size)?.chunks(width).map(letter).collect::<String>().into())
    }

    fn read_frame(&mut self, memory: ProcessMemory, frame: u64) -> Option<ScriptFrame> {
        let layout = self.layout;
        // From 3.14 on, the lowest bits of the pointer are tags.
        let code = memory.pointer(frame, layout.frame_code)? & !3;
        let field = |offset| memory.pointer(code, offset);
        let key @ [file, name, table] =
            [field(layout.code_file)?, field(layout.code_file + 8)?, field(layout.code_line_table)?];
        if !self.code_objects.contains_key(&key) {
            let line_table = memory.bytes(table, BYTES_DATA, memory.word(table, OBJECT_LENGTH)?)?;
            let (function, file) = (self.read_string(memory, name)?, self.read_string(memory, file)?);
            self.code_objects.insert(key, PythonCode { function, file, line_table });
        }
        let instruction = match layout.frame_instruction {
            InstructionField::Index { offset, unit } => i64::from(memory.i32(frame, offset)?) * unit,
            InstructionField::Pointer { offset, bytecode } => {
                memory.word(frame, offset)?.wrapping_sub(code).wrapping_sub(bytecode) as i64
            }
        };
        let PythonCode { function, file, line_table } = &self.code_objects[&key];
        let first_line = memory.i32(code, layout.code_first_line)?;
        let line = layout.line_table_format.line_at(line_table, first_line, instruction);
        let (function, file) = (function.clone(), file.clone());
        Some(ScriptFrame { language: ScriptLanguage::Python, function, file, line, bytecode_offset: None })
    }
}

impl FrameSource for CPythonFrames {
    fn read_frames(&mut self, memory: ProcessMemory, _: &[UnwoundFrame], frames: &mut Vec<ScriptFrame>) -> Option<()> {
        let layout = self.layout;
        let chain = successors(self.innermost_frame(memory), |&frame| memory.pointer(frame, layout.frame_previous));
        for frame in chain.take(MAX_SCRIPT_FRAMES) {
            if layout.frame_owner.map_or(Some(0), |owner| memory.u8(frame, owner))? < FIRST_C_OWNER {
                frames.push(self.read_frame(memory, frame)?);
            }
        }
        Some(())
    }
}
