//! What a remote agent has recorded and not yet sent. Records that the controller's triggers read go out with the next
//! batch. The rest are spooled to a temporary file until the end of the run, so that they do not load the network.

use crate::file::ExperimentVariant;
use crate::trigger_placement::AgentImmediateSendFilter;
use crate::wire::AgentToControllerMessage;
use anyhow::{Context, Result};
use results::service::ServiceEventRecord;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The size at which a page of spooled records is complete.
const PAGE_BYTES: usize = 256 << 10;
const SPOOL_ERROR: &str = "cannot keep samples and logs in the temporary directory";

/// A remote agent's queue of reports for the controller. It can be cloned, and filled from any thread.
#[derive(Clone)]
pub struct RemoteAgentOutbox(Arc<Mutex<AgentOutboxQueues>>);

/// The reports that a remote agent holds: those for the next batch, and those in its spool file.
struct AgentOutboxQueues {
    filter: AgentImmediateSendFilter,
    host_indices: FxHashMap<String, usize>,
    pending: Vec<AgentToControllerMessage>,
    spool_writer: BufWriter<File>,
    spool_reader: BufReader<File>,
}

/// Some of the records that a remote agent has spooled, to be sent in one batch.
pub struct SpooledAgentReportBatch {
    pub reports: Vec<AgentToControllerMessage>,
    /// Whether more records may follow in the spool.
    pub is_full: bool,
}

impl RemoteAgentOutbox {
    pub fn new(variant: &ExperimentVariant) -> Result<Self> {
        let spool = tempfile::NamedTempFile::new()?;
        Ok(Self(Arc::new(Mutex::new(AgentOutboxQueues {
            filter: AgentImmediateSendFilter::for_variant(variant)?,
            host_indices: variant.layout.hosts.iter().map(|host| host.name.clone()).zip(0..).collect(),
            pending: Vec::new(),
            spool_writer: BufWriter::new(spool.reopen()?),
            spool_reader: BufReader::new(spool.into_file()),
        }))))
    }

    fn lock(&self) -> MutexGuard<'_, AgentOutboxQueues> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// OutboxQueues or spools a record of the run. If it cannot be spooled, the controller is told that the run has
    /// failed.
    pub fn add_record(&self, record: &ServiceEventRecord) {
        let mut queues = self.lock();
        if let Err(error) = queues.add_record(record) {
            queues.pending.push(AgentToControllerMessage::Failed(format!("{error:#}")));
        }
    }

    /// OutboxQueues a line of a node's log if one of the controller's triggers is waiting for it.
    pub fn add_if_awaited(&self, node: usize, line: &str) {
        let mut queues = self.lock();
        if queues.filter.log_patterns.is_match(line) {
            queues.pending.push(AgentToControllerMessage::MatchedLogLine(node, line.into()));
        }
    }

    /// Removes and returns the reports for the next batch.
    pub fn take_pending(&self) -> Vec<AgentToControllerMessage> {
        std::mem::take(&mut self.lock().pending)
    }

    /// Reads the next page from the spool.
    pub fn next_spooled_page(&self) -> Result<SpooledAgentReportBatch> {
        self.lock().next_spooled_page().context(SPOOL_ERROR)
    }
}

impl AgentOutboxQueues {
    fn add_record(&mut self, record: &ServiceEventRecord) -> Result<()> {
        // Times are rounded to microseconds, which are shorter in JSON.
        let round = |seconds: f64| (seconds * 1e6).round() / 1e6;
        let (report, is_urgent) = match record {
            ServiceEventRecord::Sample { time_s, node, sensor, value } => (
                AgentToControllerMessage::Sample(
                    round(*time_s),
                    self.host_indices[&**node],
                    sensor.to_string(),
                    *value,
                ),
                self.filter.sensors.iter().any(|name| *name == **sensor),
            ),
            ServiceEventRecord::Log { time_s, node, line } => (
                AgentToControllerMessage::Log(round(*time_s), self.host_indices[&**node], line.clone()),
                self.filter.forwards_all_logs,
            ),
            ServiceEventRecord::Fault(row) => (AgentToControllerMessage::FaultRow(row.clone().into()), true),
            ServiceEventRecord::Note { text, effect } => {
                (AgentToControllerMessage::Note { text: text.clone(), effect: *effect }, true)
            }
            // All other records are the controller's own to make.
            _ => return Ok(()),
        };
        if is_urgent {
            self.pending.push(report);
            return Ok(());
        }
        channel::send(&mut self.spool_writer, &report).context(SPOOL_ERROR)
    }

    fn next_spooled_page(&mut self) -> io::Result<SpooledAgentReportBatch> {
        self.spool_writer.flush()?;
        let mut reports = Vec::new();
        let mut page_bytes = 0;
        let mut line = Vec::new();
        while page_bytes < PAGE_BYTES {
            line.clear();
            page_bytes += self.spool_reader.read_until(b'\n', &mut line)?;
            let Some(report) = channel::decode(&line)? else { break };
            reports.push(report);
        }
        Ok(SpooledAgentReportBatch { reports, is_full: page_bytes >= PAGE_BYTES })
    }
}
