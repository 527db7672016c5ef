//! Mechanisms with which a program detects its own errors before they reach its output, and its interface to faultload.
//!
//! A check that fails writes a line to stderr, from which faultload learns which mechanism detected the error. It then
//! does what [`set_handling`] says, which by default is to stop the program. Each check reads its data through an
//! optimisation barrier, since the compiler assumes faultless hardware and would otherwise remove the check.
//!
//! ```
//! use faultload_guard::{self as guard, Detected, Flow};
//!
//! fn total(prices: &[u32]) -> Result<u32, Detected> {
//!     let mut flow = Flow::new();
//!     flow.step(1, guard::assert("prices are positive", prices, |all| all.iter().all(|&price| price > 0)))?;
//!     let total = flow.step(2, guard::twice("total", prices, |all| all.iter().sum()))?;
//!     flow.verify(&[1, 2]).map(|()| total)
//! }
//! assert_eq!(total(&[3, 4]), Ok(7));
//! ```

#![deny(unsafe_code)]

mod abft;
#[allow(unsafe_code, reason = "functions that C calls")]
mod c;
mod checks;
mod faults;
mod flow;
mod handling;
mod log;
mod marks;
#[allow(unsafe_code, reason = "page protection")]
mod pages;
mod regions;
#[allow(unsafe_code, reason = "signal handlers and recovery points")]
mod signals;
#[allow(unsafe_code, reason = "calls of the C library")]
mod system;
mod watchdog;

pub use abft::{Element, Matrix};
#[doc(hidden)]
pub use c::header;
pub use checks::{assert, thrice, twice, vote};
pub use faults::{Flipped, flip, flip_at, flip_in, init};
pub use flow::Flow;
pub use handling::{Detected, Handling, STOPPED, detected, set_handling};
pub use log::flush;
pub use marks::{is_in_experiment, mark};
pub use pages::{Locked, Protected};
pub use regions::Region;
pub use signals::{attempt, catch_fatal_signals, release_fatal_signals};
pub use watchdog::Watchdog;
