//! Reads functions and strings from the heap of V8, by the offsets that Node.js exports as `v8dbg_` variables.
//!
//! Node.js builds V8 without pointer compression. A value is then either a pointer plus 1, or a 32-bit integer in the
//! upper half of a word.

use super::memory::{ProcessMemory, variable_address};
use std::ops::Range;
use tracer::backtrace::LoadedElfObject;

// These are parts of a string's instance type.
const FIRST_NON_STRING_TYPE: u16 = 0x80;
const ONE_BYTE_STRING: u16 = 8;
const REPRESENTATION_MASK: u16 = 7;
const SEQUENTIAL_STRING: u16 = 0;
const THIN_STRING: u16 = 5;
const CONS_STRING: u16 = 1;

/// The deepest nesting of concatenated strings that is followed.
const MAX_STRING_DEPTH: u32 = 8;
/// The number of a scope's variables from which a hash table takes the place of the list of their names.
const MAX_LISTED_VARIABLES: i64 = 75;
/// The number of optional words that can follow a scope's variables before its source range has been passed.
const OPTIONAL_SCOPE_WORDS: i64 = 7;

/// The offsets and instance types of the objects that lead from a stack frame to its source.
pub struct V8Layout {
    pub frame_function: i64,
    pub frame_bytecode_offset: i64,
    pub frame_arguments: i64,
    map_instance_type: i64,
    function_shared: i64,
    shared_scope: i64,
    shared_script: i64,
    script_name: i64,
    script_source: i64,
    string_length: i64,
    /// The offset of a string's characters, or of the first string that it refers to.
    string_data: i64,
    /// The offset of the number of variables in a `ScopeInfo`.
    scope_variable_count: i64,
    /// The offset at which the variables start in a `ScopeInfo`.
    scope_variables: i64,
    shared_type: u16,
    scope_type: u16,
}

impl V8Layout {
    pub fn read(memory: ProcessMemory, object: &LoadedElfObject) -> Option<Self> {
        let constant = |name: &str| memory.i32(variable_address(object, &format!("v8dbg_{name}"))?, 0).map(i64::from);
        // A field's variable has the field's C++ type in its name, which changes between versions.
        let shared_field =
            |names: &[&str]| names.iter().find_map(|name| constant(&format!("class_SharedFunctionInfo__{name}")));
        let scope_word = |name| Some(8 + 8 * constant(name)?);
        constant("SmiShiftSize").filter(|&shift| shift == 31)?;
        Some(Self {
            frame_function: constant("off_fp_function")?,
            frame_bytecode_offset: constant("off_fp_bytecode_offset")?,
            frame_arguments: constant("off_fp_args")?,
            map_instance_type: constant("class_Map__instance_type__uint16_t")?,
            function_shared: constant("class_JSFunction__shared__SharedFunctionInfo")?,
            shared_scope: shared_field(&[
                "name_or_scope_info__Object",
                "name_or_scope_info__Tagged_Object_",
                "name_or_scope_info__Tagged_NameOrScopeInfoT_",
            ])?,
            shared_script: shared_field(&[
                "script_or_debug_info__Object",
                "script_or_debug_info__HeapObject",
                "script__Tagged_HeapObject_",
            ])?,
            script_name: constant("class_Script__name__Object")?,
            script_source: constant("class_Script__source__Object")?,
            string_length: constant("class_String__length__int32_t")?,
            string_data: constant("class_SeqOneByteString__chars__char")?,
            scope_variable_count: scope_word("scopeinfo_idx_ncontextlocals")?,
            scope_variables: scope_word("scopeinfo_idx_first_vars")?,
            shared_type: constant("type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE")? as u16,
            scope_type: constant("type_ScopeInfo__SCOPE_INFO_TYPE")? as u16,
        })
    }
}

/// Decodes a value as a small integer, unless it is a pointer.
pub fn small_integer(value: u64) -> Option<i32> {
    (value as u32 == 0).then_some((value >> 32) as i32)
}

/// A JavaScript function that has been compiled.
pub struct V8Function {
    /// The function's name, which is empty if it has none.
    pub name: String,
    pub script_name: String,
    /// The value that holds the source of the whole script.
    pub script_source: u64,
    /// The function's place in that source, in UTF-16 units.
    pub source_range: Option<Range<usize>>,
}

/// The heap of a stopped process that runs V8.
#[derive(Clone, Copy)]
pub struct V8Heap<'a> {
    pub memory: ProcessMemory<'a>,
    pub layout: &'a V8Layout,
}

impl V8Heap<'_> {
    /// Returns the address of the object that a value points to.
    fn object(value: u64) -> Option<u64> {
        (value & 3 == 1).then(|| value - 1)
    }

    fn field(self, value: u64, offset: i64) -> Option<u64> {
        self.memory.word(Self::object(value)?, offset)
    }

    fn instance_type(self, value: u64) -> Option<u16> {
        self.memory.u16(Self::object(self.field(value, 0)?)?, self.layout.map_instance_type)
    }

    /// Reads a string as UTF-16. Returns `None` for another value, and for a string that is kept outside the heap, as
    /// the sources of Node.js's own modules are.
    pub fn string_units(self, value: u64) -> Option<Vec<u16>> {
        self.nested_string_units(value, MAX_STRING_DEPTH)
    }

    fn nested_string_units(self, value: u64, depth_left: u32) -> Option<Vec<u16>> {
        let kind = self.instance_type(value).filter(|&kind| kind < FIRST_NON_STRING_TYPE)?;
        let (string, data) = (Self::object(value)?, self.layout.string_data);
        let length = u64::try_from(self.memory.i32(string, self.layout.string_length)?).ok()?;
        let part = |offset| self.nested_string_units(self.field(value, offset)?, depth_left.checked_sub(1)?);
        match kind & REPRESENTATION_MASK {
            SEQUENTIAL_STRING if kind & ONE_BYTE_STRING != 0 => {
                Some(self.memory.bytes(string, data, length)?.into_iter().map(u16::from).collect())
            }
            SEQUENTIAL_STRING => {
                let bytes = self.memory.bytes(string, data, 2 * length)?;
                Some(bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit)).collect())
            }
            THIN_STRING => part(data),
            CONS_STRING => Some([part(data)?, part(data + 8)?].concat()),
            _ => None,
        }
    }

    pub fn string(self, value: u64) -> Option<String> {
        Some(String::from_utf16_lossy(&self.string_units(value)?))
    }

    /// Reads a value as a function. Returns `None` for another value, and for a function that is built into V8.
    pub fn function(self, value: u64) -> Option<V8Function> {
        let layout = self.layout;
        let typed_field =
            |value, offset, kind| self.field(value, offset).filter(|&field| self.instance_type(field) == Some(kind));
        let shared = typed_field(value, layout.function_shared, layout.shared_type)?;
        let scope = typed_field(shared, layout.shared_scope, layout.scope_type)?;
        let script = self.field(shared, layout.shared_script)?;
        // The variables have a word each for their names and their properties. The function's name follows them.
        let count = i64::from(small_integer(self.field(scope, layout.scope_variable_count)?)?);
        let variable_words = count + if count < MAX_LISTED_VARIABLES { count } else { 1 };
        let words_from =
            |start: i64| (0..OPTIONAL_SCOPE_WORDS).map_while(move |index| self.field(scope, start + 8 * index));
        let optional: Vec<_> = words_from(layout.scope_variables + 8 * variable_words).collect();
        let name = optional.iter().take(2).find_map(|&word| self.string(word)).unwrap_or_default();
        // The source range is before the variables from V8 12 on, and before that the last two integers after them.
        let range_start = layout.scope_variable_count + 8;
        let around_range =
            if range_start < layout.scope_variables { words_from(range_start).take(2).collect() } else { optional };
        let range_of = |pair: &[u64]| Some(small_integer(pair[0])? as usize..small_integer(pair[1])? as usize);
        Some(V8Function {
            name,
            script_name: self.string(self.field(script, layout.script_name)?)?,
            script_source: self.field(script, layout.script_source)?,
            source_range: around_range.windows(2).rev().find_map(range_of),
        })
    }
}
