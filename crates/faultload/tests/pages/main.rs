//! Tests of the reports and the web page, read as a user would: in a real browser, or by the programs they are for.

#[path = "../support/mod.rs"]
mod support;

mod browser;
mod looks;

mod anomalies;
mod campaigns;
mod formats;
mod origins;
mod services;
mod ui;
mod verdicts;
mod writing;
