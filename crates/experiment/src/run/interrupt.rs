//! Lets a run end in good order when the user interrupts it. The process that gets the signal writes to a pipe.

use anyhow::Result;
use std::io::{PipeReader, Read};
use tokio::sync::oneshot;

/// The error with which a run ends when the user interrupts it.
#[derive(Debug)]
pub struct RunInterrupted;

impl std::fmt::Display for RunInterrupted {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        output.write_str("the run was interrupted")
    }
}

impl std::error::Error for RunInterrupted {}

/// Runs `work`, or fails with [`RunInterrupted`] as soon as `pipe` can be read.
pub async fn unless_interrupted(pipe: &PipeReader, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut pipe = pipe.try_clone()?;
    let (notify, interrupted) = oneshot::channel();
    std::thread::Builder::new().spawn(move || pipe.read(&mut [0]).map(|_| notify.send(())))?;
    tokio::select! {
        outcome = work => outcome,
        _ = interrupted => Err(RunInterrupted.into()),
    }
}
