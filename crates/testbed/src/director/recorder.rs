//! The thread that owns the results file, so that a slow disk holds up no fault.

use anyhow::{Result, anyhow, bail};
use results::service::Record;
use results::{ResultsFile, Table};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

const COMMIT_EVERY: Duration = Duration::from_millis(250);
const LONGEST_QUERY: Duration = Duration::from_secs(20);

enum Message {
    Records(Vec<Record>),
    Query(String, oneshot::Sender<Result<Table>>),
    Close,
}

#[derive(Clone)]
pub struct Recorder {
    messages: mpsc::Sender<Message>,
    interrupt: Arc<Mutex<dyn Fn() + Send>>,
    /// Is shown each record first.
    pub tap: Option<Tap>,
}

type Tap = Arc<dyn Fn(&Record) + Send + Sync>;

impl Recorder {
    /// The thread ends before [`close`](Self::close) only if it has failed.
    pub fn start(mut file: ResultsFile) -> Result<(Self, JoinHandle<Result<()>>)> {
        let ((messages, inbox), interrupt) = (mpsc::channel(), Arc::new(Mutex::new(file.interrupter())));
        let work = move || {
            let mut committed = Instant::now();
            loop {
                match inbox.recv_timeout(COMMIT_EVERY) {
                    Ok(Message::Records(records)) => records.into_iter().try_for_each(|record| file.record(record))?,
                    Ok(Message::Query(sql, reply)) => drop(reply.send(file.query(&sql))),
                    Ok(Message::Close) | Err(RecvTimeoutError::Disconnected) => return file.commit(),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if committed.elapsed() >= COMMIT_EVERY {
                    file.commit()?;
                    committed = Instant::now();
                }
            }
        };
        Ok((Self { messages, interrupt, tap: None }, thread::Builder::new().name("recorder".into()).spawn(work)?))
    }

    pub fn record_all(&self, records: Vec<Record>) {
        self.tap.iter().for_each(|tap| records.iter().for_each(&**tap));
        // If the thread has gone, the director is about to learn why.
        let _ = self.messages.send(Message::Records(records));
    }

    pub fn record(&self, record: Record) {
        self.record_all(vec![record]);
    }

    /// Something that a reader of the figures should know.
    pub fn note(&self, text: String) {
        self.record(Record::Note { text, fails: false });
    }

    /// Something for which the run fails.
    pub fn object(&self, text: String) {
        self.record(Record::Note { text, fails: true });
    }

    /// Sees all that has been recorded so far.
    pub async fn query(&self, sql: &str) -> Result<Table> {
        self.query_within(sql, LONGEST_QUERY).await
    }

    pub async fn query_within(&self, sql: &str, longest: Duration) -> Result<Table> {
        let (reply, answer) = oneshot::channel();
        let _ = self.messages.send(Message::Query(sql.into(), reply));
        let Ok(answer) = tokio::time::timeout(longest, answer).await else {
            self.interrupt.lock().unwrap_or_else(PoisonError::into_inner)();
            bail!("this query takes over {longest:?}: {sql}");
        };
        answer.map_err(|_| anyhow!("the results can no longer be written"))?
    }

    pub fn close(&self) {
        let _ = self.messages.send(Message::Close);
    }
}
