//! The socket of the control API, and the file that tells clients its address and token.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use web::HttpAuthToken;

/// A file of this size or more is not taken for a control file.
const MAX_CONTROL_FILE_BYTES: u64 = 200;

/// The listening socket of the control API. It has to be opened before the run, whose network has no way out. Dropping
/// it removes the control file.
pub struct ControlApiListener {
    pub(super) listener: TcpListener,
    pub(super) token: HttpAuthToken,
    control_file: PathBuf,
}

/// The JSON content of the file from which clients learn how to reach a run's control API.
#[derive(Serialize, Deserialize)]
struct ControlApiAccessFile {
    url: String,
    token: String,
}

/// The port that a file names, if the file is a control file.
fn port_in_control_file(path: &Path) -> Option<u16> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() < MAX_CONTROL_FILE_BYTES)?;
    let content: ControlApiAccessFile = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    content.url.strip_prefix("http://127.0.0.1:")?.parse().ok()
}

/// Whether the file is a control file that a killed run has left behind.
fn is_stale(path: &Path) -> bool {
    port_in_control_file(path).is_some_and(|port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err())
}

/// Writes a control file that only its owner can read, and that appears complete. Returns its absolute path.
fn write_control_file(path: &Path, content: &ControlApiAccessFile) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().context("it is no file")?)?;
    channel::send(&mut draft, content)?;
    draft.persist(&path)?;
    Ok(path)
}

impl ControlApiListener {
    /// Listens on a free port of the loopback interface, and writes its URL and a new token to the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(
            !path.exists() || is_stale(path),
            "--control: {} is there already; choose another name",
            path.display()
        );
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let token = HttpAuthToken::new()?;
        let content =
            ControlApiAccessFile { url: format!("http://{}", listener.local_addr()?), token: token.to_string() };
        let control_file = write_control_file(path, &content)
            .with_context(|| format!("--control: cannot write {}", path.display()))?;
        Ok(Self { listener, token, control_file })
    }
}

impl Drop for ControlApiListener {
    fn drop(&mut self) {
        // A file that stays behind is recognised as stale by the next run.
        let _ = fs::remove_file(&self.control_file);
    }
}
