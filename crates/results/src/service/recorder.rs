//! The thread that owns the results file, so that a slow disk holds up no fault.

use crate::service::ExperimentRecord;
use crate::{QueryResult, ResultsFile};
use anyhow::{Result, anyhow, bail};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

enum RecorderCommand {
    Records(Vec<ExperimentRecord>),
    Query(String, oneshot::Sender<Result<QueryResult>>),
    Close,
}

#[derive(Clone)]
pub struct ResultsRecorder {
    commands: mpsc::Sender<RecorderCommand>,
    interrupt: Arc<Mutex<dyn Fn() + Send>>,
    /// Is shown each record first.
    pub observer: Option<RecordObserver>,
}

type RecordObserver = Arc<dyn Fn(&ExperimentRecord) + Send + Sync>;

impl ResultsRecorder {
    /// The thread ends before [`close`](Self::close) only if it has failed.
    pub fn start(mut file: ResultsFile) -> Result<(Self, JoinHandle<Result<()>>)> {
        let ((messages, inbox), interrupt) = (mpsc::channel(), Arc::new(Mutex::new(file.interrupter())));
        let work = move || {
            let mut committed = Instant::now();
            loop {
                match inbox.recv_timeout(COMMIT_INTERVAL) {
                    Ok(RecorderCommand::Records(records)) => {
                        records.into_iter().try_for_each(|record| file.record(record))?
                    }
                    Ok(RecorderCommand::Query(sql, reply)) => drop(reply.send(file.query(&sql))),
                    Ok(RecorderCommand::Close) | Err(RecvTimeoutError::Disconnected) => return file.commit(),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if committed.elapsed() >= COMMIT_INTERVAL {
                    file.commit()?;
                    committed = Instant::now();
                }
            }
        };
        Ok((
            Self { commands: messages, interrupt, observer: None },
            thread::Builder::new().name("recorder".into()).spawn(work)?,
        ))
    }

    pub fn record_all(&self, records: Vec<ExperimentRecord>) {
        self.observer.iter().for_each(|tap| records.iter().for_each(&**tap));
        // If the thread has gone, the director is about to learn why.
        let _ = self.commands.send(RecorderCommand::Records(records));
    }

    pub fn record(&self, record: ExperimentRecord) {
        self.record_all(vec![record]);
    }

    /// Something that a reader of the figures should know.
    pub fn note(&self, text: String) {
        self.record(ExperimentRecord::Note { text, fails: false });
    }

    /// Something for which the run fails.
    pub fn note_failure(&self, text: String) {
        self.record(ExperimentRecord::Note { text, fails: true });
    }

    /// Sees all that has been recorded so far.
    pub async fn query(&self, sql: &str) -> Result<QueryResult> {
        self.query_with_timeout(sql, QUERY_TIMEOUT).await
    }

    pub async fn query_with_timeout(&self, sql: &str, timeout: Duration) -> Result<QueryResult> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(RecorderCommand::Query(sql.into(), reply));
        let Ok(answer) = tokio::time::timeout(timeout, answer).await else {
            self.interrupt.lock().unwrap_or_else(PoisonError::into_inner)();
            bail!("this query takes over {timeout:?}: {sql}");
        };
        answer.map_err(|_| anyhow!("the results can no longer be written"))?
    }

    pub fn close(&self) {
        let _ = self.commands.send(RecorderCommand::Close);
    }
}
