//! The operations that make up the history of a register.

/// The contents of a register. `None` means that it is empty.
pub type RegisterValue = Option<i64>;

/// What one operation did to a register.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HistoryRegisterAction {
    /// A read that returned this value.
    Read(RegisterValue),
    Write(RegisterValue),
    /// A compare-and-set, which writes `to` only if the register holds `from`.
    Cas {
        from: RegisterValue,
        to: RegisterValue,
    },
}

/// One operation in the history of a register, with the times of its invocation and completion.
///
/// A history leaves out operations that are known to have failed, and reads without an answer. One operation precedes
/// another only if it completed strictly before the other was invoked.
#[derive(Clone, Copy, Debug)]
pub struct RegisterOperation {
    pub invoked: u64,
    /// When the operation completed. If this is `None`, it may take effect at any time after its invocation, or never.
    pub completed: Option<u64>,
    pub action: HistoryRegisterAction,
}
