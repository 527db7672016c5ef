//! Tests the power-loss model in both directions: what was synced survives, and what was not can be lost or torn.

mod examples;
mod properties;
mod reference;
mod support;
