//! Prepares the C library's heap for a process that forks many long-lived children.

/// The size of glibc's smallest heap chunk on a 64-bit machine.
const MIN_CHUNK_BYTES: usize = 32;

/// Leaks the free chunks that lie between the heap's live allocations, so that later allocations come from its end.
///
/// A forked child gets its own copy of each page that it writes. If it reused these chunks, a few small allocations would
/// copy most of the parent's heap. The leak costs little, since the chunks are in pages that are resident anyway.
pub fn leak_free_chunks() {
    // SAFETY: neither function has preconditions. Trimming also merges the small free chunks, so that all are counted.
    let heap = unsafe {
        libc::malloc_trim(0);
        libc::mallinfo()
    };
    let free_bytes = usize::try_from(heap.fordblks - heap.keepcost).unwrap_or(0);
    for _ in 0..free_bytes / MIN_CHUNK_BYTES {
        std::hint::black_box(Box::leak(Box::new(0u8)));
    }
}
