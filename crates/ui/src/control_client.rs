//! A client of a running experiment's control API.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Between two variants nobody answers. A fault, though, may take as long as a node takes to start.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const ACTION_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
pub struct ControlApiClient {
    url: String,
    token: String,
}

impl ControlApiClient {
    pub fn from_control_file(control_file: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(control_file)?)?)
    }

    /// In HTTP/1.0, whose answer ends with its connection.
    async fn exchange(&self, request: &str, body: &str) -> Result<Vec<u8>> {
        let (mut stream, mut answer) = (TcpStream::connect(self.url.trim_start_matches("http://")).await?, Vec::new());
        let headers = format!("Authorization: Bearer {}\r\nContent-Length: {}", self.token, body.len());
        stream.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
        stream.read_to_end(&mut answer).await?;
        Ok(answer)
    }

    /// `request` is a method and a path. A refusal is an error in the run's own words.
    pub async fn request(&self, request: &str, body: Value) -> Result<Value> {
        let timeout = if request.starts_with("GET") { READ_TIMEOUT } else { ACTION_TIMEOUT };
        let answer = tokio::time::timeout(timeout, self.exchange(request, &body.to_string())).await;
        let answer = answer.map_err(Into::into).flatten().context("the run does not answer")?;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(length) = head.parse(&answer)? else { bail!("the run has ended") };
        let value: Value = serde_json::from_slice(&answer[length..])?;
        match head.code {
            Some(200) => Ok(value),
            _ => bail!("{}", value["error"].as_str().unwrap_or("the run has refused")),
        }
    }
}
