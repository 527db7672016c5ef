//! Where a client connects to, and how it secures the connection.

use std::io;
use std::net::SocketAddr;
use tls::{TlsClient, TlsHandshakeRefusal};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// A server that a client connects to.
#[derive(Clone, Copy)]
pub struct ServerEndpoint<'a> {
    pub address: SocketAddr,
    /// The name that the server's certificate must have, unless the TLS settings give another.
    pub host: &'a str,
    pub tls: Option<&'a TlsClient>,
}

impl ServerEndpoint<'_> {
    /// A server that is reached without TLS.
    pub fn plain(address: SocketAddr) -> Self {
        Self { address, host: "", tls: None }
    }

    pub(crate) async fn connect_tcp(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub(crate) async fn handshake(&self, tls: &TlsClient, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let secured = TlsConnector::from(tls.config.clone()).connect(tls.server_name_for(self.host)?, stream).await;
        // An error of the handshake must not have the kind of a malformed answer.
        secured.map_err(|error| TlsHandshakeRefusal::explain(&error).unwrap_or_else(|| io::Error::other(error)))
    }
}
