//! Keeps slow work off the server's single async thread.

use anyhow::Result;

/// Runs blocking work on a thread pool, so that other requests are answered meanwhile.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
