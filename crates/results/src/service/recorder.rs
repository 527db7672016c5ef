//! Records a service experiment on a thread of its own, so that a slow disk delays no fault.

use crate::file::ResultsFile;
use crate::query::QueryResult;
use crate::record::service::{NoteEffect, ServiceEventRecord};
use anyhow::{Result, anyhow, bail};
use secrets::SecretRedactor;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

/// A request to the thread that owns the results file.
enum ResultsRecorderCommand {
    /// Records of the workload with this name, if they belong to one of several.
    Records(Option<Arc<str>>, Vec<ServiceEventRecord>),
    Query(String, oneshot::Sender<Result<QueryResult>>),
    Close,
}

/// A handle through which any task of a running experiment sends records and queries to the results file's thread.
#[derive(Clone)]
pub struct ExperimentRecorderHandle {
    commands: mpsc::Sender<ResultsRecorderCommand>,
    /// Aborts the query that the thread is running.
    interrupt: Arc<Mutex<dyn Fn() + Send>>,
    redactor: SecretRedactor,
    /// The `[workloads.NAME]` whose records this handle sends.
    pub(super) workload: Option<Arc<str>>,
    /// A callback that sees each record before it is sent to be stored.
    pub observer: Option<RecordObserver>,
}

type RecordObserver = Arc<dyn Fn(&ServiceEventRecord) + Send + Sync>;

/// Stores records, answers queries and commits regularly, until the recorder is closed or a write fails.
fn serve(mut file: ResultsFile, commands: mpsc::Receiver<ResultsRecorderCommand>) -> Result<()> {
    let mut last_commit = Instant::now();
    loop {
        match commands.recv_timeout(COMMIT_INTERVAL) {
            Ok(ResultsRecorderCommand::Records(workload, records)) => {
                for record in records {
                    file.record_of_workload(workload.as_deref(), record)?;
                }
            }
            // The asker is gone if its query timed out, and has then reported that.
            Ok(ResultsRecorderCommand::Query(sql, reply)) => drop(reply.send(file.query(&sql))),
            Ok(ResultsRecorderCommand::Close) | Err(RecvTimeoutError::Disconnected) => return file.commit(),
            Err(RecvTimeoutError::Timeout) => {}
        }
        if last_commit.elapsed() >= COMMIT_INTERVAL {
            file.commit()?;
            last_commit = Instant::now();
        }
    }
}

impl ExperimentRecorderHandle {
    /// Starts the thread that owns the file. It ends before [`close`](Self::close) only if a write fails, and its
    /// handle then has the error.
    pub fn start(file: ResultsFile) -> Result<(Self, JoinHandle<Result<()>>)> {
        let (commands, receiver) = mpsc::channel();
        let interrupt = Arc::new(Mutex::new(file.interrupter()));
        let redactor = file.redactor.clone();
        let thread = thread::Builder::new().name("recorder".into()).spawn(move || serve(file, receiver))?;
        Ok((Self { commands, interrupt, redactor, workload: None, observer: None }, thread))
    }

    /// A handle whose records belong to the workload with this name, and whose history is that workload's.
    pub fn for_workload(&self, name: Option<&str>) -> Self {
        Self { workload: name.map(Arc::from), ..self.clone() }
    }

    fn send(&self, command: ResultsRecorderCommand) {
        // Sending fails only once the thread has ended, and whoever joins it gets the reason.
        let _ = self.commands.send(command);
    }

    /// Queues records to be stored, without waiting for the disk.
    pub fn record_all(&self, records: Vec<ServiceEventRecord>) {
        if let Some(observer) = &self.observer {
            for record in &records {
                observer(record);
            }
        }
        self.send(ResultsRecorderCommand::Records(self.workload.clone(), records));
    }

    /// Queues one record to be stored, without waiting for the disk.
    pub fn record(&self, record: ServiceEventRecord) {
        self.record_all(vec![record]);
    }

    /// Records a caveat for the reader of the results, which does not fail the run.
    pub fn note(&self, text: String) {
        self.record(ServiceEventRecord::Note { text, effect: NoteEffect::None });
    }

    /// Records a note that fails the run, whatever its expectations are.
    pub fn note_failure(&self, text: String) {
        self.record(ServiceEventRecord::Note { text, effect: NoteEffect::Fails });
    }

    /// Records why the run cannot pass, although nothing was seen to be wrong with the service.
    pub fn note_inconclusive(&self, text: String) {
        self.record(ServiceEventRecord::Note { text, effect: NoteEffect::Inconclusive });
    }

    /// Runs a read-only query that sees everything recorded so far, with the default timeout.
    pub async fn query(&self, sql: &str) -> Result<QueryResult> {
        self.query_with_timeout(sql, QUERY_TIMEOUT).await
    }

    /// Like [`query`](Self::query), for SQL from the experiment file. A secret in it is redacted as those in the records
    /// are, so that the two still match.
    pub async fn query_of_user(&self, sql: &str) -> Result<QueryResult> {
        self.query(&self.redactor.redact_sql_strings(sql)).await
    }

    /// Runs a read-only query that sees everything recorded so far, and aborts it after `timeout`.
    pub async fn query_with_timeout(&self, sql: &str, timeout: Duration) -> Result<QueryResult> {
        let (reply, answer) = oneshot::channel();
        self.send(ResultsRecorderCommand::Query(sql.into(), reply));
        let Ok(answer) = tokio::time::timeout(timeout, answer).await else {
            self.interrupt.lock().unwrap_or_else(PoisonError::into_inner)();
            bail!("this query takes over {timeout:?}: {sql}");
        };
        answer.map_err(|_| anyhow!("the results can no longer be written"))?
    }

    /// Tells the thread to commit what it has received and to end.
    pub fn close(&self) {
        self.send(ResultsRecorderCommand::Close);
    }
}
