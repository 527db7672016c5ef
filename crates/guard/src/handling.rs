//! What happens when an error has been detected.

use crate::log::{self, GuardLogLine};
use crate::system;
use std::fmt::{self, Display};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The exit status of a program that its guard has stopped: `EX_SOFTWARE`.
pub const STOPPED: u8 = 70;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handling {
    /// Flush the log and exit with [`STOPPED`]. No destructor or exit handler runs, so no buffered output leaks.
    #[default]
    Stop = 0,
    // No flip of one bit turns stopping into going on.
    FlushAndGoOn = 3,
    /// Go on at once. The report is written at the next flush, and so is lost in a crash.
    GoOn = 5,
}

impl Handling {
    pub(crate) fn from_code(code: i32) -> Self {
        [Self::FlushAndGoOn, Self::GoOn].into_iter().find(|&known| known as i32 == code).unwrap_or(Self::Stop)
    }
}

/// A [`Handling`] that threads and signal handlers share.
pub(crate) struct AtomicHandlingPolicy(AtomicU8);

impl AtomicHandlingPolicy {
    pub const fn new() -> Self {
        Self(AtomicU8::new(Handling::Stop as u8))
    }

    pub fn set(&self, handling: Handling) {
        static FLUSH_AT_EXIT: Once = Once::new();
        if handling == Handling::GoOn {
            FLUSH_AT_EXIT.call_once(system::flush_at_exit);
        }
        self.0.store(handling as u8, Relaxed);
    }

    pub fn get(&self) -> Handling {
        Handling::from_code(self.0.load(Relaxed).into())
    }
}

static POLICY: AtomicHandlingPolicy = AtomicHandlingPolicy::new();

/// For every check of the process from now on.
pub fn set_handling(handling: Handling) {
    POLICY.set(handling);
}

/// An error that has been reported already, and after which the program is to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detected;

impl Display for Detected {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a guard has detected an error")
    }
}

impl std::error::Error for Detected {}

/// Reports an error that the program's own `mechanism` has found. Returns only if the handling is to go on.
#[cold]
pub fn detected(mechanism: &str, detail: impl Display) -> Detected {
    handle_detection(POLICY.get(), mechanism, format_args!("{detail}"))
}

/// For an error that has been put right, and so is no reason to stop.
#[cold]
pub(crate) fn report_masked(mechanism: &str, detail: fmt::Arguments) {
    handle_detection(
        if POLICY.get() == Handling::GoOn { Handling::GoOn } else { Handling::FlushAndGoOn },
        mechanism,
        detail,
    );
}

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
