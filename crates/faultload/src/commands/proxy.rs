//! `faultload proxy`, which runs the fault proxy on its own.

use super::{CliExitStatus, print};
use anyhow::Result;
use clap::Args;
use proxy::ProxyApiServer;
use std::path::PathBuf;

/// Runs the fault proxy, with Toxiproxy's HTTP API
#[derive(Args)]
pub struct ProxyArgs {
    /// The address that the API listens on. The API has no authentication
    #[arg(long, default_value = "localhost")]
    host: String,
    /// The API's port; 0 takes a free one
    #[arg(long, default_value_t = 8474)]
    port: u16,
    /// A file with a JSON array of the proxies to create at the start
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The random seed for the toxics' toxicity, jitter, slices, shares and corruption
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl ProxyArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let server = ProxyApiServer::start(&self.host, self.port, self.config.as_deref(), self.seed)?;
        let address = server.address()?;
        if !address.ip().is_loopback() {
            eprintln!("faultload: whoever can reach {address} can have the proxy connect to any other address");
        }
        print(format!("The API is at http://{address}\n"))?;
        server.serve().map(|()| CliExitStatus::Success)
    }
}
