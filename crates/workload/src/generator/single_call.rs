//! Calls on one node outside the measured time, each with a time limit of its own.

use super::exchange::{self, WorkloadOperation};
use super::operation::OperationAttemptEnd;
use super::state::LoadGenerator;
use crate::driver::WorkloadProtocolDriver;
use anyhow::{Context, Result, anyhow};
use std::io;
use std::time::Duration;
use tokio::time::timeout;

/// Makes one attempt at `work` on a connection to the node.
pub async fn with_connection<D: WorkloadProtocolDriver, T>(
    generator: &LoadGenerator<D>,
    node: usize,
    limit: Duration,
    work: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
) -> Result<T> {
    let attempt = async {
        let connection = generator.take_connection(node).await;
        let mut connection =
            connection.with_context(|| format!("cannot connect to {}", generator.context.address(node)))?;
        let result = work(&mut connection).await?;
        generator.return_connection(node, connection);
        Ok(result)
    };
    timeout(limit, attempt).await.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:.0?}")))
}

/// Sends one operation to the node. The connection is used again only after a success, as a client program of the
/// user's may not get over an error.
pub async fn perform_once<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    node: usize,
    limit: Duration,
    operation: &WorkloadOperation,
) -> OperationAttemptEnd {
    let mut was_sent = false;
    let attempt = async {
        let mut connection = generator.take_connection(node).await?;
        was_sent = true;
        let result = exchange::send(generator, &mut connection, node, operation).await?;
        if result.is_success() {
            generator.return_connection(node, connection);
        }
        Ok::<_, io::Error>(result)
    };
    match timeout(limit, attempt).await {
        Ok(Ok(result)) => OperationAttemptEnd::Answered(result),
        Ok(Err(error)) => OperationAttemptEnd::Broken { error, was_sent },
        Err(_) if was_sent => OperationAttemptEnd::TimedOut { late_success: None },
        Err(_) => OperationAttemptEnd::NeverSent,
    }
}
