//! A macro that defines each C function together with its prototype, so that the header cannot disagree with the
//! library.

use crate::signals::CAttemptCallback;
use std::ffi::{c_char, c_void};

/// The C callback that `faultload_twice` runs twice, with a pointer to the input and one to the result.
pub type CWorkCallback = unsafe extern "C" fn(*const c_void, *mut c_void);

/// A Rust type that has a spelling in C declarations.
pub trait HasCTypeSpelling {
    /// The C type, followed by a space unless it ends in `*`.
    const IN_C: &str;
}

macro_rules! c_type_names {
    ($($type:ty => $text:literal,)*) => { $(impl HasCTypeSpelling for $type { const IN_C: &str = $text; })* };
}

c_type_names! {
    () => "void ",
    bool => "bool ",
    i32 => "int ",
    u32 => "uint32_t ",
    u64 => "uint64_t ",
    usize => "size_t ",
    *const c_char => "const char *",
    *const c_void => "const void *",
    *mut c_void => "void *",
    *const f64 => "const double *",
    *mut f64 => "double *",
    *const u32 => "const uint32_t *",
    *mut u64 => "uint64_t *",
    CAttemptCallback => "faultload_body *",
    CWorkCallback => "faultload_work *",
}

/// Formats one function's comment and prototype for the header.
pub fn prototype(comment: &[&str], result: &str, name: &str, parameters: &[String]) -> String {
    let comment: String = comment.iter().map(|line| format!("//{line}\n")).collect();
    let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
    format!("\n{comment}{result}{name}({parameters});\n")
}

/// Defines exported C functions, and a function `prototypes` that declares them. Their doc comments are copied into the
/// header, so they are written for C programmers.
macro_rules! functions {
    ($($(#[doc = $comment:literal])* fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {
        $(
            $(#[doc = $comment])*
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($parameter: $type),*) -> $result $body
        )*

        fn prototypes() -> String {
            use declare::HasCTypeSpelling;
            [$(declare::prototype(
                &[$($comment),*],
                <$result>::IN_C,
                stringify!($name),
                &[$(format!("{}{}", <$type>::IN_C, stringify!($parameter))),*],
            )),*].concat()
        }
    };
}
pub(super) use functions;
