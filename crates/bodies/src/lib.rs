//! Judges the bodies of HTTP responses, of which some parts may vary without anything being wrong.
//!
//! A body is compared with one from before the run, field by field if it is JSON and otherwise word by word. A
//! difference is accepted for one of three reasons:
//!
//! - The part was seen to vary before the run ([`baseline`]).
//! - Its name or its form shows that it is a clock, a counter or the like ([`volatility`]).
//! - The way in which it changed during the run shows that it moves by itself ([`history`]).

#![forbid(unsafe_code)]

mod baseline;
mod conclusion;
mod difference;
mod history;
#[cfg(test)]
mod tests;
mod tokens;
mod volatility;

pub use baseline::{BodyBaseline, BodyObservation};
pub use conclusion::{BodyCheckConclusion, WrongAnswerSeries};
pub use history::FaultTimes;
