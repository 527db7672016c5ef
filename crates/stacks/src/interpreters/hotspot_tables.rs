//! Reads the tables in which the HotSpot virtual machine describes its own data structures for debuggers.

use super::memory::{ProcessMemory, variable_address};
use rustc_hash::FxHashMap;
use tracer::backtrace::LoadedElfObject;

const MAX_TABLE_ENTRIES: u64 = 10_000;

/// The offsets, addresses and sizes from `gHotSpotVMStructs` and `gHotSpotVMTypes`.
pub struct HotSpotTables {
    /// The offset of each field, or the address of a static one, by its name in the form `Type::field`.
    fields: FxHashMap<String, u64>,
    sizes: FxHashMap<String, u64>,
}

impl HotSpotTables {
    pub fn read(memory: ProcessMemory, object: &LoadedElfObject) -> Option<Self> {
        let exported = |name: String| memory.word(variable_address(object, &name)?, 0);
        let column = |table: &str, name: &str| Some(exported(format!("gHotSpotVM{table}Entry{name}Offset"))? as i64);
        // Lists a table's entries, each with the name of its type. An entry without that name ends the table.
        let entries = |table: &str| {
            let start = exported(format!("gHotSpotVM{table}s"))?;
            let stride = exported(format!("gHotSpotVM{table}EntryArrayStride"))?;
            let type_name = column(table, "TypeName")?;
            let addresses = (0..MAX_TABLE_ENTRIES).map(move |index| start.wrapping_add(index.wrapping_mul(stride)));
            Some(addresses.map_while(move |entry| Some((entry, memory.c_string(memory.pointer(entry, type_name)?)?))))
        };
        let (field_name, is_static) = (column("Struct", "FieldName")?, column("Struct", "IsStatic")?);
        let (offset, address) = (column("Struct", "Offset")?, column("Struct", "Address")?);
        let field = |(entry, type_name)| {
            let name = memory.c_string(memory.pointer(entry, field_name)?)?;
            let value = memory.word(entry, if memory.i32(entry, is_static)? == 0 { offset } else { address })?;
            Some((format!("{type_name}::{name}"), value))
        };
        let size = column("Type", "Size")?;
        Some(Self {
            fields: entries("Struct")?.filter_map(field).collect(),
            sizes: entries("Type")?.filter_map(|(entry, name)| Some((name, memory.word(entry, size)?))).collect(),
        })
    }

    /// The offset of a field, such as `Method::_constMethod`.
    pub fn offset(&self, field: &str) -> Option<i64> {
        self.fields.get(field).map(|&offset| offset as i64)
    }

    /// The address of a static field, such as `CodeCache::_heaps`.
    pub fn address(&self, field: &str) -> Option<u64> {
        self.fields.get(field).copied()
    }

    pub fn size(&self, type_name: &str) -> Option<i64> {
        self.sizes.get(type_name).map(|&size| size as i64)
    }
}
