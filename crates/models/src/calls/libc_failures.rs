//! How the functions of the C library report failure.

use crate::system_calls::signatures::families_named;
use libc::{EIO, EMFILE, ENOMEM};

/// The functions that allocate memory, which the `call` model faults unless others are named.
pub const ALLOCATORS: [&str; 7] =
    ["malloc", "calloc", "realloc", "aligned_alloc", "memalign", "posix_memalign", "valloc"];

/// Where a function of `stdio.h` gets the stream that it reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamParameter {
    /// The argument with this index is the stream.
    Argument(usize),
    /// The stream is the global variable with this name.
    Variable(&'static str),
}

/// The way in which a function of the C library reports failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LibcFailure {
    /// The return value, as `--returns` would give it.
    pub value: &'static str,
    pub errno: Option<i32>,
    /// The stream whose error indicator the failure sets, for `ferror` to report.
    pub stream: Option<StreamParameter>,
}

impl LibcFailure {
    /// Returns the usual failure of a function, if it is a known one.
    pub fn of(function: &str) -> Option<Self> {
        let plain = |value, errno| Some(Self { value, errno, stream: None });
        match function {
            "posix_memalign" => plain("ENOMEM", None),
            "reallocarray" | "strdup" | "strndup" => plain("NULL", Some(ENOMEM)),
            name if ALLOCATORS.contains(&name) => plain("NULL", Some(ENOMEM)),
            "mmap" | "mmap64" | "asprintf" | "vasprintf" => plain("-1", Some(ENOMEM)),
            "fopen" | "fopen64" | "freopen" | "tmpfile" | "opendir" | "popen" => plain("NULL", Some(EMFILE)),
            "readdir" | "readdir64" | "realpath" | "getcwd" => plain("NULL", Some(EIO)),
            "fclose" | "fseek" | "fseeko" | "mkstemp" => plain("-1", Some(EIO)),
            name if !families_named(name).is_empty() => plain("-1", Some(EIO)),
            name => Self::of_stream_function(name),
        }
    }

    fn of_stream_function(function: &str) -> Option<Self> {
        use StreamParameter::{Argument, Variable};
        // The headers replace many of these functions with variants, such as `__fprintf_chk` and `__isoc99_fscanf`.
        let name = ["__isoc99_", "__isoc23_", "_IO_", "__"]
            .iter()
            .find_map(|prefix| function.strip_prefix(prefix))
            .unwrap_or(function);
        let (name, is_checked) = name.strip_suffix("_chk").map_or((name, false), |name| (name, true));
        // A checked variant that reads takes the size of its buffer as a further argument.
        let extra = usize::from(is_checked);
        let (value, stream) = match name.strip_suffix("_unlocked").unwrap_or(name) {
            "fread" | "fwrite" => ("0", Argument(3 + extra)),
            "fgets" | "fgetws" => ("NULL", Argument(2 + extra)),
            "getdelim" => ("-1", Argument(3)),
            "getline" => ("-1", Argument(2)),
            "fputs" | "fputc" | "putc" | "fputws" | "fputwc" | "putwc" => ("-1", Argument(1)),
            "fflush" | "fgetc" | "getc" | "fgetwc" | "getwc" | "uflow" | "overflow" => ("-1", Argument(0)),
            "fprintf" | "vfprintf" | "fwprintf" | "fscanf" | "vfscanf" => ("-1", Argument(0)),
            "puts" | "putchar" | "printf" | "vprintf" | "wprintf" => ("-1", Variable("stdout")),
            "getchar" | "scanf" | "vscanf" => ("-1", Variable("stdin")),
            _ => return None,
        };
        Some(Self { value, errno: Some(EIO), stream: Some(stream) })
    }
}

#[cfg(test)]
mod tests {
    use super::StreamParameter::{Argument, Variable};
    use super::*;

    #[test]
    fn the_variants_of_a_stream_function_find_their_stream() {
        for (function, stream) in [
            ("fwrite_unlocked", Some(Argument(3))),
            ("__fread_chk", Some(Argument(4))),
            ("__fgets_unlocked_chk", Some(Argument(3))),
            ("__fprintf_chk", Some(Argument(0))),
            ("__isoc99_scanf", Some(Variable("stdin"))),
            ("fclose", None),
        ] {
            assert_eq!(LibcFailure::of(function).unwrap().stream, stream, "{function}");
        }
        assert_eq!(LibcFailure::of("load_config"), None);
    }
}
