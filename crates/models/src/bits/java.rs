//! Finds the heap of a HotSpot virtual machine, by the table of its own structures that it exports for debuggers.

use linux::elf::ElfFile;
use linux::tracee::Tracee;
use std::ops::Range;
use std::rc::Rc;

/// The symbol that points to HotSpot's table of its own data structures.
pub const VM_STRUCTS_SYMBOL: &str = "gHotSpotVMStructs";

/// Returns the address range that is reserved for the Java heap, or `None` if the virtual machine has not created it
/// yet.
pub fn find_heap(tracee: &Tracee, loaded: &[(Rc<ElfFile>, u64)]) -> Option<Range<u64>> {
    let word = |address: u64| tracee.read_words(address).ok().map(|[word]| word);
    let exported = |name: &str| {
        word(loaded.iter().find_map(|(elf, shift)| {
            elf.symbols
                .iter()
                .find(|symbol| symbol.raw_name == name)
                .map(|symbol| symbol.range.start.wrapping_add(*shift))
        })?)
    };
    // The virtual machine also exports the layout of the table: the offset of each column, and the size of an entry.
    let column_offset = |column: &str| exported(&format!("gHotSpotVMStructEntry{column}Offset"));
    let class = column_offset("TypeName")?;
    let field = column_offset("FieldName")?;
    let offset = column_offset("Offset")?;
    let address = column_offset("Address")?;
    let stride = exported("gHotSpotVMStructEntryArrayStride").filter(|&stride| stride > 0)?;
    let text = |pointer: u64| tracee.read_string(word(pointer)?).ok();
    let entries = (exported(VM_STRUCTS_SYMBOL)?..).step_by(stride as usize);
    let entries: Vec<_> = entries.map_while(|entry| Some((entry, text(entry + class)?))).collect();
    let look_up = |wanted_class: &str, wanted_field: &str, column: u64| {
        let mut of_class = entries.iter().filter(|(_, class)| class == wanted_class.as_bytes());
        let (entry, _) =
            of_class.find(|(entry, _)| text(entry + field).is_some_and(|name| name == wanted_field.as_bytes()))?;
        word(entry + column)
    };
    let heap = word(look_up("Universe", "_collectedHeap", address)?)?;
    let reserved = heap + look_up("CollectedHeap", "_reserved", offset)?;
    let start = word(reserved + look_up("MemRegion", "_start", offset)?)?;
    Some(start..start + 8 * word(reserved + look_up("MemRegion", "_word_size", offset)?)?)
}
