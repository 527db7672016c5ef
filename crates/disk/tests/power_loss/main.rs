//! Tests the power-loss model in both directions: what was synced survives, and what was not can be lost or torn.

mod calls;
mod exploration;
mod kernel;
mod reference;
mod support;
mod volume_examples;
mod volume_properties;
