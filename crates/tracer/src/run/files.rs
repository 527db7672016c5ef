//! The files that receive a run's results.

use crate::ServerStateOutput;
use crate::output_tail::file_tail;
use anyhow::Result;
use linux::memory::{anonymous_file, proc_fd_path};
use sandbox::{OverlayTree, content};
use std::cell::OnceCell;
use std::fs::File;
use std::rc::Rc;

const STDOUT: &str = "/dev/stdout";
const STDERR: &str = "/dev/stderr";

/// A run's private file tree and its captured stdout and stderr. A clone refers to the same files.
#[derive(Clone)]
pub struct SandboxedRunFiles {
    pub tree: Rc<OverlayTree>,
    pub stdout: Rc<File>,
    pub stderr: Rc<File>,
    /// What the run's server held at the end, if that was asked for and answered in time. Copies share it.
    pub server_state: Rc<OnceCell<ServerStateOutput>>,
}

/// Copies a file's content and permissions to a new in-memory file.
pub(super) fn copy_to_memfd(name: &str, file: &File) -> Result<File> {
    let copy = anonymous_file(name)?;
    content::copy(&proc_fd_path(file), &copy)?;
    copy.set_permissions(file.metadata()?.permissions())?;
    Ok(copy)
}

impl SandboxedRunFiles {
    pub fn new(tree: OverlayTree) -> Result<Self> {
        Ok(Self {
            tree: tree.into(),
            stdout: anonymous_file(STDOUT)?.into(),
            stderr: anonymous_file(STDERR)?.into(),
            server_state: Rc::default(),
        })
    }

    /// Copies stdout and stderr as they are now. The file tree is copied `with_tree`, and otherwise shared.
    pub fn copy(&self, with_tree: bool) -> Result<Self> {
        Ok(Self {
            tree: if with_tree { self.tree.duplicate()?.into() } else { self.tree.clone() },
            stdout: copy_to_memfd(STDOUT, &self.stdout)?.into(),
            stderr: copy_to_memfd(STDERR, &self.stderr)?.into(),
            server_state: self.server_state.clone(),
        })
    }

    /// Returns the end of stderr, where a program says why it stopped, or `None` if stderr is empty.
    pub fn stderr_tail(&self) -> Result<Option<String>> {
        file_tail(&self.stderr)
    }
}
