//! The reporting of a detected error, and the policy for what the program does next.

use crate::log::{self, GuardLogLine};
use crate::system;
use std::fmt::{self, Display};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The exit status of a program that was stopped because it detected an error. It is `EX_SOFTWARE`.
pub const STOPPED: u8 = 70;

/// What a program does after it has detected an error. The values are chosen so that no single bit flip turns stopping
/// into continuing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handling {
    /// Flush the log and exit with [`STOPPED`]. No destructor or exit handler runs, so no buffered output escapes.
    #[default]
    Stop = 0,
    /// Write the report to stderr, and then continue.
    FlushAndGoOn = 3,
    /// Continue at once. The report is written at the next flush, so a crash before then loses it.
    GoOn = 5,
}

impl Handling {
    /// Converts a number from C or from memory. Any unknown value means [`Self::Stop`].
    pub(crate) fn from_code(code: i32) -> Self {
        [Self::FlushAndGoOn, Self::GoOn].into_iter().find(|&known| known as i32 == code).unwrap_or(Self::Stop)
    }
}

/// A [`Handling`] that threads and signal handlers share.
pub(crate) struct AtomicGuardHandling(AtomicU8);

impl AtomicGuardHandling {
    pub const fn new() -> Self {
        Self(AtomicU8::new(Handling::Stop as u8))
    }

    pub fn set(&self, handling: Handling) {
        extern "C" fn flush_log() {
            log::flush();
        }
        static FLUSH_AT_EXIT: Once = Once::new();
        if handling == Handling::GoOn {
            FLUSH_AT_EXIT.call_once(|| system::run_at_exit(flush_log));
        }
        self.0.store(handling as u8, Relaxed);
    }

    pub fn get(&self) -> Handling {
        Handling::from_code(self.0.load(Relaxed).into())
    }
}

static POLICY: AtomicGuardHandling = AtomicGuardHandling::new();

/// Sets what the process does after each error that a check detects from this point on.
pub fn set_handling(handling: Handling) {
    POLICY.set(handling);
}

/// The error that a failed check returns when the program is to continue. It has already been reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detected;

impl Display for Detected {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a guard has detected an error")
    }
}

impl std::error::Error for Detected {}

/// Reports an error that the program's own `mechanism` has found. Returns only if the handling is to continue.
#[cold]
pub fn detected(mechanism: &str, detail: impl Display) -> Detected {
    handle_detection(POLICY.get(), mechanism, format_args!("{detail}"))
}

/// Reports an error that has been corrected, and so never stops the program.
#[cold]
pub(crate) fn report_masked(mechanism: &str, detail: fmt::Arguments) {
    let handling = if POLICY.get() == Handling::GoOn { Handling::GoOn } else { Handling::FlushAndGoOn };
    handle_detection(handling, mechanism, detail);
}

/// Logs a detected error, and exits if `handling` says so.
pub(crate) fn handle_detection(handling: Handling, mechanism: &str, detail: fmt::Arguments) -> Detected {
    let line = GuardLogLine::new("detected", mechanism, detail);
    if handling == Handling::GoOn {
        line.defer();
    } else {
        log::flush();
        line.emit();
    }
    if handling == Handling::Stop { system::exit_now(STOPPED) } else { Detected }
}
