//! Makes one HTTP/1.1 request on a connection of its own.

use anyhow::{Result, anyhow};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

pub use hyper::{Request, Response};

const MAX_RESPONSE_BYTES: usize = 512 << 20;

/// Sends `request` on `stream`, and reads the whole response.
pub async fn send(stream: TcpStream, request: Request<String>) -> Result<Response<Bytes>> {
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    // If the connection fails, so does the request, with the same error.
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request.map(Full::<Bytes>::from)).await?.into_parts();
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

/// Returns whether an error from [`send`] means that the server closed the connection before it had answered.
pub fn is_closed_early(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(hyper::Error::is_incomplete_message)
}
