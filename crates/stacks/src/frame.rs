//! The frames of a call stack as they are read from a process, before any symbol is looked up.

use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tracer::objects::CodeLocation;

/// One frame of a call stack. It does not depend on where the process has loaded its code.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StackFrame {
    /// A frame of machine code.
    Native(CodeLocation),
    /// A frame of a program that an interpreter or a virtual machine runs.
    Script(ScriptFrame),
}

/// A language whose frames are read from the memory of its interpreter or virtual machine.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ScriptLanguage {
    Python,
    Java,
    JavaScript,
}

/// A frame of a program that an interpreter or a virtual machine runs.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ScriptFrame {
    pub language: ScriptLanguage,
    pub function: Arc<str>,
    /// The source file, as the interpreter names it.
    pub file: Arc<str>,
    pub line: Option<u32>,
    /// The position in the function's bytecode, if `line` is only that of the function's start. It tells the
    /// function's calls apart.
    pub bytecode_offset: Option<u32>,
}

impl StackFrame {
    /// The location of the frame's machine code, unless it is a frame of a script.
    pub fn native(&self) -> Option<&CodeLocation> {
        match self {
            Self::Native(location) => Some(location),
            Self::Script(_) => None,
        }
    }
}
