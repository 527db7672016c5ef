//! The description of a machine's crash.

use std::fmt;

/// The way in which a machine crashed, such as a kernel panic, a reset or a locked-up processor.
#[derive(Clone, Debug, PartialEq)]
pub struct MachineCrash {
    /// A short phrase that is the same for all crashes of one kind. Reports group crashes by it.
    pub cause: String,
    /// The particulars of this one crash, such as the console line that reported it.
    pub detail: Option<String>,
}

impl MachineCrash {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), detail: None }
    }

    pub fn with_detail(cause: impl Into<String>, detail: String) -> Self {
        Self { cause: cause.into(), detail: Some(detail) }
    }

    /// The crash of a processor that stopped although the debugger had neither asked for that nor set a breakpoint.
    pub fn unexpected_halt() -> Self {
        Self::new("the processor halted by itself")
    }
}

impl fmt::Display for MachineCrash {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match &self.detail {
            Some(detail) => write!(output, "{}, {detail}", self.cause),
            None => self.cause.fmt(output),
        }
    }
}
