//! `faultload ui`, which serves the web page.

use super::{CliExitStatus, print};
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;

/// Serves a web page on loopback, to write, run, watch and query experiments
#[derive(Args)]
pub struct WebUiArgs {
    /// The directory with the experiments and results to serve
    #[arg(value_name = "DIR", default_value = ".")]
    directory: PathBuf,
    /// The port to listen on; 0 takes a free one [default: 8470, or a free one if that is in use]
    #[arg(long, value_name = "P")]
    port: Option<u16>,
}

impl WebUiArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let server = ui::WebUiServer::start(&self.directory, self.port)?;
        print(format!("The page is at {}\n", server.url()?))?;
        server.serve().map(|()| CliExitStatus::Success)
    }
}
