//! Where a run's results go.

use anyhow::Result;
use linux::memory::{anonymous_file, proc_fd_path};
use sandbox::{OverlayTree, content};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

const STDOUT: &str = "/dev/stdout";
const STDERR: &str = "/dev/stderr";

/// A clone refers to the same files.
#[derive(Clone)]
pub struct RunFiles {
    pub tree: Rc<OverlayTree>,
    pub stdout: Rc<File>,
    pub stderr: Rc<File>,
}

pub(super) fn copy_to_memfd(name: &str, file: &File) -> Result<File> {
    let copy = anonymous_file(name)?;
    content::copy(&proc_fd_path(file), &copy)?;
    copy.set_permissions(file.metadata()?.permissions())?;
    Ok(copy)
}

impl RunFiles {
    pub fn new(tree: OverlayTree) -> Result<Self> {
        Ok(Self { tree: tree.into(), stdout: anonymous_file(STDOUT)?.into(), stderr: anonymous_file(STDERR)?.into() })
    }

    /// Copies of the streams as they are now, and of the tree if that is asked for.
    pub fn copy(&self, with_tree: bool) -> Result<Self> {
        Ok(Self {
            tree: if with_tree { self.tree.duplicate()?.into() } else { self.tree.clone() },
            stdout: copy_to_memfd(STDOUT, &self.stdout)?.into(),
            stderr: copy_to_memfd(STDERR, &self.stderr)?.into(),
        })
    }

    /// The end of stderr, where a program says why it stopped.
    pub fn stderr_tail(&self) -> Result<Option<String>> {
        const KEPT: u64 = 1000;
        let length = self.stderr.metadata()?.len();
        let mut end = vec![0; length.min(KEPT) as usize];
        self.stderr.read_exact_at(&mut end, length.saturating_sub(KEPT))?;
        Ok((length > 0).then(|| String::from_utf8_lossy(&end).replace('\0', "\u{fffd}")))
    }
}
