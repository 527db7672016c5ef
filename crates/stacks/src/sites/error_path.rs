//! Follows a failed call's error outwards through the program's own frames, as far as their source shows its way.

use super::source_text::{SourceFiles, SourceLanguage};
use crate::symbolized::{SymbolizedFrame, SymbolizedStack};

/// The place at which a failed call's error ends. A frame is given by its position among the stack's own frames.
#[derive(Clone, Copy)]
pub enum ErrorEnd {
    /// A `try` statement swallows the exception. `line` is the first line of the code that it guards.
    Swallowed { frame: usize, line: u32 },
    /// The frame ignores the error that another of the program's functions returns to it.
    Ignored { frame: usize },
    /// The error gets no further than this frame, which either ignores it or has no way to return it.
    Contained { frame: usize },
    /// The error may reach the program's end, or the source is missing.
    Unknown,
}

/// The last word of a frame's function, which is how its header and its callers spell it.
fn spelled_name(frame: &SymbolizedFrame) -> Option<String> {
    Some(frame.function_identity().name?.rsplit([':', '.']).next()?.to_owned())
}

impl ErrorEnd {
    pub fn find(stack: &SymbolizedStack, sources: &mut SourceFiles) -> Self {
        Self::follow(stack, sources).unwrap_or(Self::Unknown)
    }

    fn follow(stack: &SymbolizedStack, sources: &mut SourceFiles) -> Option<Self> {
        let mut is_exception = false;
        let mut callee = None;
        for (frame, own) in stack.own_frames().enumerate() {
            let source =
                sources.open(own.file.as_deref()?).filter(|source| source.language != SourceLanguage::Other)?;
            let index = source.index_of(own.line?)?;
            is_exception |= match source.language {
                SourceLanguage::Python | SourceLanguage::Java | SourceLanguage::JavaScript => true,
                SourceLanguage::C => frame == 0 && source.throws_near(index),
                _ => false,
            };
            if is_exception {
                match source.swallowing_try(index) {
                    Some(start) => return Some(Self::Swallowed { frame, line: start as u32 + 1 }),
                    None => continue,
                }
            }
            if source.ignores_result(index, callee.as_deref()) {
                return Some(if frame == 0 { Self::Contained { frame } } else { Self::Ignored { frame } });
            }
            let name = spelled_name(own)?;
            if !source.can_return_error(index, &name)? {
                return Some(Self::Contained { frame });
            }
            callee = Some(name);
        }
        None
    }
}
