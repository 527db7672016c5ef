//! The web page of `faultload ui`, on which users write, run, watch and query experiments.
//!
//! The server renders every page. Each run is a separate `faultload run` process, which takes manual faults through
//! its control API. An experiment can run any command, so anyone who passes the checks in the `auth` module can too.

#![forbid(unsafe_code)]

mod auth;
mod blocking;
mod cli;
mod control_client;
mod pages;
mod routes;
mod server;
mod state;
mod subprocess;
mod validation;
mod workspace;

pub use server::WebUiServer;
pub use validation::EditorValidationResult;
