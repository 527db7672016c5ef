//! Reads the Java frames of the HotSpot virtual machine, both interpreted and compiled.
//!
//! The walk starts where unwinding the machine code reaches generated code, and ends where the virtual machine called
//! into Java.

use super::hotspot_streams::CompressedStream;
use super::hotspot_tables::HotSpotTables;
use super::memory::{FrameSource, MAX_SCRIPT_FRAMES, ProcessMemory};
use crate::frame::{ScriptFrame, ScriptLanguage};
use tracer::backtrace::{LoadedElfObject, UnwoundFrame};

// These are offsets from the frame pointer of an interpreted frame on x86-64.
const RETURN_ADDRESS: i64 = 8;
const SENDER_STACK_POINTER: i64 = -8;
const METHOD: i64 = -24;
const BYTECODE_POINTER: i64 = -64;

/// The bit of a `ConstMethod`'s flags that says that a line table follows its bytecode.
const HAS_LINE_TABLE: u8 = 1;
/// The value in a code heap's segment map for a segment that is not in use.
const FREE_SEGMENT: u8 = 0xff;
/// The most bytes that the three numbers at the start of a scope can take.
const SCOPE_HEADER_BYTES: u64 = 15;

/// The registers of a frame of generated code.
struct JavaFrameRegisters {
    return_address: u64,
    stack_pointer: u64,
    frame_pointer: u64,
}

/// A method and the index of the bytecode that it executes.
struct MethodPosition {
    method: u64,
    bytecode_index: i64,
}

/// Reads the Java frames of a process.
pub struct HotSpotFrames {
    tables: HotSpotTables,
}

impl HotSpotFrames {
    pub fn open(memory: ProcessMemory, object: &LoadedElfObject) -> Option<Self> {
        let tables = HotSpotTables::read(memory, object)?;
        // The tables are filled in when the library is initialised.
        tables.address("CodeCache::_heaps").filter(|&address| address != 0)?;
        Some(Self { tables })
    }
}

impl FrameSource for HotSpotFrames {
    fn read_frames(
        &mut self,
        memory: ProcessMemory,
        native: &[UnwoundFrame],
        frames: &mut Vec<ScriptFrame>,
    ) -> Option<()> {
        let first = native.iter().find(|frame| frame.location.object.is_none())?.registers;
        let java_version = memory.i32(self.tables.address("Abstract_VM_Version::_vm_major_version")?, 0)?;
        let machine = VirtualMachine { memory, tables: &self.tables, java_version };
        let mut registers = JavaFrameRegisters {
            return_address: first.address + 1,
            stack_pointer: first.stack_pointer,
            frame_pointer: first.frame_pointer,
        };
        for _ in 0..MAX_SCRIPT_FRAMES {
            let (positions, caller) = machine.step(&registers)?;
            frames.extend(positions.iter().filter_map(|position| machine.describe(position)));
            registers = caller;
        }
        Some(())
    }
}

/// The memory of a running virtual machine, with the tables that describe it.
struct VirtualMachine<'a> {
    memory: ProcessMemory<'a>,
    tables: &'a HotSpotTables,
    java_version: i32,
}

impl VirtualMachine<'_> {
    fn pointer(&self, object: u64, field: &str) -> Option<u64> {
        self.memory.pointer(object, self.tables.offset(field)?)
    }

    fn int(&self, object: u64, field: &str) -> Option<i64> {
        self.memory.i32(object, self.tables.offset(field)?).map(i64::from)
    }

    fn short(&self, object: u64, field: &str) -> Option<i64> {
        self.memory.u16(object, self.tables.offset(field)?).map(i64::from)
    }

    /// Returns the methods that one frame executes, innermost first, and the registers of its caller. Returns `None`
    /// at the frame through which Java was entered, whose stub has no size.
    fn step(&self, frame: &JavaFrameRegisters) -> Option<(Vec<MethodPosition>, JavaFrameRegisters)> {
        let memory = self.memory;
        let blob = self.code_blob(frame.return_address)?;
        let name = memory.c_string(self.pointer(blob, "CodeBlob::_name")?)?;
        if name == "Interpreter" {
            let slot = |offset| memory.word(frame.frame_pointer, offset);
            let method = slot(METHOD)?;
            let bytecode =
                self.pointer(method, "Method::_constMethod")?.wrapping_add_signed(self.tables.size("ConstMethod")?);
            let position =
                MethodPosition { method, bytecode_index: slot(BYTECODE_POINTER)?.wrapping_sub(bytecode) as i64 };
            let caller = JavaFrameRegisters {
                return_address: slot(RETURN_ADDRESS)?,
                stack_pointer: slot(SENDER_STACK_POINTER)?,
                frame_pointer: slot(0)?,
            };
            return Some((vec![position], caller));
        }
        let words = self.int(blob, "CodeBlob::_frame_size").filter(|&words| words > 0)?;
        let stack_pointer = frame.stack_pointer.wrapping_add_signed(8 * words);
        let caller = JavaFrameRegisters {
            return_address: memory.word(stack_pointer, -8)?,
            stack_pointer,
            frame_pointer: memory.word(stack_pointer, -16)?,
        };
        if !name.ends_with("nmethod") {
            return Some((Vec::new(), caller));
        }
        let whole_method = || {
            let method =
                self.pointer(blob, "CompiledMethod::_method").or_else(|| self.pointer(blob, "nmethod::_method"))?;
            Some(vec![MethodPosition { method, bytecode_index: 0 }])
        };
        Some((self.compiled_positions(blob, frame.return_address).or_else(whole_method)?, caller))
    }

    /// Finds the block of generated code that contains an address.
    fn code_blob(&self, address: u64) -> Option<u64> {
        let heaps = self.memory.pointer(self.tables.address("CodeCache::_heaps")?, 0)?;
        let count =
            self.int(heaps, "GrowableArrayBase::_len").or_else(|| self.int(heaps, "GenericGrowableArray::_len"))?;
        let list = self.pointer(heaps, "GrowableArray<int>::_data")?;
        let mut heaps = (0..count).map_while(|index| self.memory.pointer(list, 8 * index));
        heaps.find_map(|heap| self.blob_in_heap(heap, address))
    }

    fn blob_in_heap(&self, heap: u64, address: u64) -> Option<u64> {
        let bound = |space, end| self.pointer(heap.wrapping_add_signed(self.tables.offset(space)?), end);
        let start = bound("CodeHeap::_memory", "VirtualSpace::_low")?;
        if !(start..bound("CodeHeap::_memory", "VirtualSpace::_high")?).contains(&address) {
            return None;
        }
        let segment_map = bound("CodeHeap::_segmap", "VirtualSpace::_low")?;
        let shift = self.int(heap, "CodeHeap::_log2_segment_size").filter(|shift| (0..32).contains(shift))?;
        // Each segment's entry says how far to step back towards the first segment of its block.
        let mut segment = (address - start) >> shift;
        loop {
            match self.memory.u8(segment_map, segment as i64)? {
                0 => return Some((start + (segment << shift)).wrapping_add_signed(self.tables.size("HeapBlock")?)),
                FREE_SEGMENT => return None,
                distance => segment = segment.checked_sub(distance.into())?,
            }
        }
    }

    /// Returns the methods that compiled code executes at a call, innermost first, from the scopes that it keeps for
    /// deoptimisation. Returns `None` for a native method, and from Java 23 on, which keeps them elsewhere.
    fn compiled_positions(&self, code: u64, return_address: u64) -> Option<Vec<MethodPosition>> {
        let part = |field| Some(code.wrapping_add_signed(self.int(code, field)?));
        let scopes = self.pointer(code, "CompiledMethod::_scopes_data_begin")?;
        let call_offset = return_address.wrapping_sub(self.pointer(code, "CodeBlob::_code_begin")?) as i64;
        let descriptors = part("nmethod::_scopes_pcs_offset")?..part("nmethod::_dependencies_offset")?;
        let (descriptor, _) = descriptors
            .step_by(self.tables.size("PcDesc")?.max(1) as usize)
            .map_while(|descriptor| Some((descriptor, self.int(descriptor, "PcDesc::_pc_offset")?)))
            .find(|&(_, offset)| offset == call_offset)?;
        let methods = part("nmethod::_metadata_offset")?;
        let mut scope = self.int(descriptor, "PcDesc::_scope_decode_offset")?;
        let mut positions = Vec::new();
        while scope != 0 && positions.len() < MAX_SCRIPT_FRAMES {
            let header = self.memory.bytes(scopes, scope, SCOPE_HEADER_BYTES)?;
            let mut stream = CompressedStream::new(&header, self.java_version);
            let mut next = || stream.unsigned().map(i64::from);
            scope = next()?;
            // Both numbers count from 1.
            let method = self.memory.pointer(methods, 8 * (next()? - 1))?;
            positions.push(MethodPosition { method, bytecode_index: (next()? - 1).max(0) });
        }
        (!positions.is_empty()).then_some(positions)
    }

    fn symbol(&self, symbol: u64) -> Option<String> {
        let length = self.short(symbol, "Symbol::_length")? as u64;
        let bytes = self.memory.bytes(symbol, self.tables.offset("Symbol::_body")?, length)?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Names a method's class, source file and line. Returns `None` for the class that the virtual machine makes up for
    /// a lambda.
    fn describe(&self, position: &MethodPosition) -> Option<ScriptFrame> {
        let method = self.pointer(position.method, "Method::_constMethod")?;
        let pool = self.pointer(method, "ConstMethod::_constants")?;
        let class = self.pointer(pool, "ConstantPool::_pool_holder")?;
        let constant =
            |index: i64| self.symbol(self.memory.pointer(pool, self.tables.size("ConstantPool")? + 8 * index)?);
        let class_name = self.symbol(self.pointer(class, "Klass::_name")?).filter(|name| !name.contains("$$Lambda"))?;
        let method_name = constant(self.short(method, "ConstMethod::_name_index")?)?;
        let source_index = self
            .short(pool, "ConstantPool::_source_file_name_index")
            .or_else(|| self.short(class, "InstanceKlass::_source_file_name_index"));
        let package = &class_name[..class_name.rfind('/').map_or(0, |slash| slash + 1)];
        let file = match source_index.filter(|&index| index != 0).and_then(constant) {
            Some(name) => format!("{package}{name}"),
            None => format!("{class_name}.class"),
        };
        Some(ScriptFrame {
            language: ScriptLanguage::Java,
            function: format!("{}.{method_name}", class_name.replace('/', ".")).into(),
            file: file.into(),
            line: self.line(method, position.bytecode_index),
            bytecode_offset: None,
        })
    }

    /// Looks up a bytecode's line in the table that follows the bytecode of a `ConstMethod`.
    fn line(&self, method: u64, bytecode_index: i64) -> Option<u32> {
        let flags =
            self.tables.offset("ConstMethod::_flags").or_else(|| self.tables.offset("ConstMethod::_flags._flags"))?;
        self.memory.u8(method, flags).filter(|flags| flags & HAS_LINE_TABLE != 0)?;
        let start = self.tables.size("ConstMethod")? + self.short(method, "ConstMethod::_code_size")?;
        let end = 8 * self.int(method, "ConstMethod::_constMethod_size")?;
        let table = self.memory.bytes(method, start, u64::try_from(end - start).ok()?)?;
        CompressedStream::new(&table, self.java_version).line_at(bytecode_index)
    }
}
