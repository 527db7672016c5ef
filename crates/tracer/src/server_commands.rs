//! The description of the server that a program's runs meet, and the error for one that does not start.

use crate::output_tail::quote_last_lines;
use std::fmt;
use std::fs::File;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

/// The shell commands that start a fresh server for each run.
#[derive(Clone)]
pub struct ServerCommands {
    pub start: String,
    /// The command that succeeds once the server is ready, if the user has given one.
    pub ready: Option<String>,
    /// The command whose output stands for the server's data, which is run when the program has ended.
    pub state: Option<String>,
    /// The longest time that the server may take to become ready, and that the command for its state may take.
    pub timeout: Duration,
}

/// How the command for a server's state ended, and what it printed.
pub struct ServerStateOutput {
    pub status: ExitStatus,
    pub stdout: Rc<File>,
    pub stderr: Rc<File>,
}

/// The error for a server that ended, or ran out of time, before it was ready.
#[derive(Clone, Debug)]
pub struct ServerStartError {
    /// What went wrong, in words that follow the option's name.
    pub problem: String,
    /// The end of the server's stdout and stderr.
    pub output: Option<String>,
}

impl fmt::Display for ServerStartError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "--server {}{}", self.problem, quote_last_lines(self.output.as_deref()))
    }
}

impl std::error::Error for ServerStartError {}
