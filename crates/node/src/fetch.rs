//! Reads the page behind an HTTP sensor.

use anyhow::{Result, ensure};
use std::net::{Ipv4Addr, SocketAddr};
use tokio::net::TcpStream;
use web::client::{self, Request};

/// Returns the body of a GET request. This runs on the node, so it also finds a port that is bound only to loopback.
pub fn fetch(address: SocketAddr, path: &str) -> Result<String> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let stream = match TcpStream::connect(address).await {
            Ok(stream) => stream,
            Err(_) => TcpStream::connect((Ipv4Addr::LOCALHOST, address.port())).await?,
        };
        let request = Request::get(path).header("Host", address.to_string()).body(String::new())?;
        let response = client::send(stream, request).await?;
        let status = response.status().as_u16();
        ensure!(status < 300, "status {status}");
        Ok(String::from_utf8_lossy(response.body()).into_owned())
    })
}
