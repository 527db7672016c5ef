//! Records who changed each path of a tree that a program shares with its server, so that the server's files can be
//! left out of the program's results.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The side of a run to which a process that changes a file belongs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SandboxFileWriter {
    Program,
    Server,
}

/// The writer of each path that was created, changed or removed in a tree. A path that both sides changed is the
/// program's.
#[derive(Clone, Default)]
pub(crate) struct FileWriterLog(BTreeMap<PathBuf, SandboxFileWriter>);

impl FileWriterLog {
    pub fn record(&mut self, path: &Path, writer: SandboxFileWriter) {
        let known = self.0.entry(path.into()).or_insert(writer);
        if writer == SandboxFileWriter::Program {
            *known = writer;
        }
    }

    /// Whether only the server changed a path. One without a record has moved there with the nearest directory that has
    /// one.
    pub fn belongs_to_server(&self, path: &Path) -> bool {
        path.ancestors().find_map(|ancestor| self.0.get(ancestor)) == Some(&SandboxFileWriter::Server)
    }
}

#[cfg(test)]
mod tests {
    use super::SandboxFileWriter::{Program, Server};
    use super::*;

    #[test]
    fn what_the_program_changes_is_its_own_even_in_the_servers_directory() {
        let mut log = FileWriterLog::default();
        for (path, writer) in [("/data", Server), ("/data/dump", Program), ("/data/dump", Server), ("/log", Server)] {
            log.record(Path::new(path), writer);
        }
        let paths = ["/data", "/data/moved/file", "/log", "/data/dump", "/data/dump/part", "/other"];
        assert_eq!(paths.map(|path| log.belongs_to_server(Path::new(path))), [true, true, true, false, false, false]);
    }
}
