//! Where the control API listens, and the token that it asks for.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use web::AuthToken;

/// It has to be opened before the run, whose network has no way out. Its file goes with it.
pub struct ControlListener {
    pub(super) listener: TcpListener,
    pub(super) token: AuthToken,
    control_file: PathBuf,
}

/// Whether a run that was killed has left the file.
fn is_stale(file: &Path) -> bool {
    let port = || {
        file.metadata().ok().filter(|found| found.is_file() && found.len() < 200)?;
        let old: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
        old.get("token").and(old["url"].as_str()?.strip_prefix("http://127.0.0.1:")?.parse().ok())
    };
    port().is_some_and(|port: u16| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err())
}

impl ControlListener {
    /// Writes the address and the token to a file that only its owner can read, and that appears whole.
    pub fn open(file: &Path) -> Result<Self> {
        let shown = file.display();
        ensure!(!file.exists() || is_stale(file), "--control: {shown} is there already; choose another name");
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (url, token) = (format!("http://{}", listener.local_addr()?), AuthToken::new()?);
        let write = || -> Result<PathBuf> {
            let file = std::path::absolute(file)?;
            let mut draft = tempfile::NamedTempFile::new_in(file.parent().context("it is no file")?)?;
            writeln!(draft, "{}", json!({ "url": url, "token": token.to_string() }))?;
            Ok(draft.persist(&file).map(|_| file)?)
        };
        let file = write().with_context(|| format!("--control: cannot write {shown}"))?;
        Ok(Self { listener, token, control_file: file })
    }
}

impl Drop for ControlListener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.control_file);
    }
}
