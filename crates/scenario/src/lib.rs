//! HTTP scenarios: steps whose requests use the values and cookies of earlier replies, and whose replies must meet
//! assertions. This crate builds requests and judges replies, and does no I/O.

#![forbid(unsafe_code)]

mod assertion;
mod capture;
mod config;
mod cookies;
mod reply;
mod request;
mod step;
mod steps;
mod template;
#[cfg(test)]
mod tests;

pub use config::ScenarioStepConfig;
pub use step::{ScenarioSession, ScenarioStep, ScenarioStepFailure};
pub use steps::{Scenario, WriteProof};
