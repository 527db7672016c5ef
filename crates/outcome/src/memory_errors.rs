//! Recognises a memory error in a faulted run, however it shows: as a signal, or as a report of the C library, of a
//! sanitizer or of a language's runtime.

use regex::bytes::Regex;
use std::sync::LazyLock;

/// The most of a report that a row keeps. A report begins with what matters, and its end is of little use.
const MAX_REPORT_BYTES: usize = 1000;

/// Patterns for the line that begins each kind of report. The group in each is the part that names the error.
const REPORT_PATTERNS: [&str; 9] = [
    // The checks of glibc's allocator. A program's own `perror("malloc()")` goes on with a capital letter.
    r"((?:free|malloc|realloc|munmap_chunk|mremap_chunk|malloc_consolidate|tcache_thread_shutdown|int_mallinfo)\(\): (?:invalid|corrupt|double free|unaligned|unsorted|smallbin|largebin|memory corruption|mismatching|too many chunks).*)",
    r"(double free or corruption \(.*\)|corrupted (?:size vs\. prev_size|double-linked list).*|invalid fastbin entry \(free\))",
    r"(?:Fatal glibc error: malloc|malloc\.c:\d+: ).*?((?:sysmalloc|_int_malloc|_int_free)\b)",
    r"\*\*\* (stack smashing detected|buffer overflow detected|longjmp causes uninitialized stack frame) \*\*\*",
    r"(?:ERROR|WARNING): ((?:Address|HWAddress|Memory|Thread|UndefinedBehavior)Sanitizer: (?:attempting (?:double-)?free|SEGV|BUS|[a-z]+(?:-[a-z]+)+))",
    r"(?::\d+:\d+|<unknown>): (runtime error: [^0-9\n]*[^0-9\s])",
    // Go.
    r"(?:panic.*runtime error: (invalid memory address or nil pointer dereference)|^(unexpected fault address|SIGSEGV: segmentation violation))",
    // The Java virtual machine, which prints this on stdout.
    r"^# +(SIGSEGV|SIGBUS) \(0x",
    // Rust.
    r"^thread .* (has overflowed its stack)",
];

/// The kinds of a sanitizer's reports that tell of a shortage or of its own set-up, and not of the program's mistake.
const OTHER_SANITIZER_REPORTS: [&str; 4] =
    ["out-of-memory", "rss-limit-exceeded", "lock-order-inversion", "signal-unsafe"];

static REPORT_START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("(?m-u){}", REPORT_PATTERNS.join("|"))).expect("the patterns are valid"));

/// A report of a memory error that the program, its C library or a sanitizer has printed.
#[derive(Debug, PartialEq)]
pub struct MemoryErrorReport {
    /// The kind of error, without the addresses that differ between two errors of one kind.
    pub cause: String,
    /// The start of the report.
    pub text: String,
}

impl MemoryErrorReport {
    /// Finds the first report in the lines that a faulted run printed and the golden run did not.
    pub fn find(new_lines: &[u8]) -> Option<Self> {
        if new_lines.is_empty() {
            return None;
        }
        REPORT_START.captures_iter(new_lines).find_map(|groups| {
            let name = groups.iter().skip(1).flatten().next()?;
            let cause = String::from_utf8_lossy(name.as_bytes()).into_owned();
            let start = new_lines[..name.start()].iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            let report = &new_lines[start..new_lines.len().min(start + MAX_REPORT_BYTES)];
            let text = String::from_utf8_lossy(report).replace('\0', "\u{fffd}");
            (!OTHER_SANITIZER_REPORTS.iter().any(|other| cause.ends_with(other))).then_some(Self { cause, text })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(text: &str) -> Option<String> {
        MemoryErrorReport::find(format!("opening\n{text}\nmore").as_bytes()).map(|report| report.cause)
    }

    #[test]
    fn each_kind_of_report_is_named() {
        for (text, expected) in [
            ("free(): double free detected in tcache 2", "free(): double free detected in tcache 2"),
            ("double free or corruption (!prev)", "double free or corruption (!prev)"),
            ("*** stack smashing detected ***: terminated", "stack smashing detected"),
            (
                "==2==ERROR: AddressSanitizer: heap-use-after-free on address 0x6",
                "AddressSanitizer: heap-use-after-free",
            ),
            ("==2==ERROR: AddressSanitizer: attempting double-free on 0x6", "AddressSanitizer: attempting double-free"),
            (
                "a.c:7:9: runtime error: load of null pointer of type 'int'",
                "runtime error: load of null pointer of type 'int'",
            ),
            (
                "panic: runtime error: invalid memory address or nil pointer dereference",
                "invalid memory address or nil pointer dereference",
            ),
            ("#  SIGSEGV (0xb) at pc=0x00007f, pid=2", "SIGSEGV"),
        ] {
            assert_eq!(cause(text).as_deref(), Some(expected));
        }
    }

    #[test]
    fn assertions_aborts_and_shortages_are_no_memory_errors() {
        for text in [
            "a: a.c:5: main: Assertion `in' failed.",
            "malloc(): Cannot allocate memory",
            "realloc(): Invalid argument",
            "terminate called after throwing an instance of 'std::bad_alloc'",
            "==2==ERROR: AddressSanitizer failed to allocate 0x2000 (8192) bytes",
            "==2==ERROR: AddressSanitizer: out-of-memory",
            "==2==ERROR: AddressSanitizer: allocator is out of memory trying to allocate 0x40 bytes",
            "WARNING: ThreadSanitizer: data race (pid=2)",
            "panic: runtime error: index out of range [3] with length 0",
            "fatal error: runtime: out of memory",
        ] {
            assert_eq!(cause(text), None, "{text}");
        }
    }
}
