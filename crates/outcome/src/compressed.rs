//! Compares compressed outputs by what they decompress to. A compressor that cannot learn its input's size, or cannot
//! start a thread, rightly encodes the same data in other bytes.

use crate::comparison::OutputComparator;
use crate::shell::SandboxedShellCommand;
use anyhow::Result;
use linux::memory::proc_fd_path;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The first bytes of each compressed format, and the program that decompresses it.
const FORMATS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "unzip"),
    (b"\x1f\x8b\x08", "gzip"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\xfd7zXZ\0", "xz"),
    (b"BZh", "bzip2"),
    (b"\x04\x22\x4d\x18", "lz4"),
];

const DECOMPRESS_STREAM: &str = r#"exec "$1" -d -c < "$COMPRESSED""#;
/// Prints a zip archive's comment, the mode, size and name of each entry, and then their contents. Times and owners are
/// left out, as they are for files.
const DECOMPRESS_ZIP: &str = r#"unzip -qz "$COMPRESSED" &&
    unzip -Z "$COMPRESSED" '*' | sed -E 's/^([^ ]+)( +[^ ]+){2} +([^ ]+)( +[^ ]+){4} /\1 \3 /' &&
    unzip -p "$COMPRESSED""#;

/// Recognises the format of the content at `path`. Brotli has no magic number, so the output's `name` must tell.
fn decompressor_for(path: &Path, name: Option<&Path>) -> Result<Option<&'static str>> {
    if name.and_then(Path::extension).is_some_and(|extension| extension == "br") {
        return Ok(Some("brotli"));
    }
    let mut start = [0; 6];
    let length = File::open(path)?.read_at(&mut start, 0)?;
    Ok(FORMATS.iter().find(|(magic, _)| start[..length].starts_with(magic)).map(|&(_, program)| program))
}

/// Decompresses files inside the sandbox, with the programs that the machine has.
#[derive(Clone, Copy)]
pub struct SandboxedDecompressor<'a> {
    pub launcher: &'a ProgramLauncher,
    pub timeout: Duration,
}

impl SandboxedDecompressor<'_> {
    /// Whether two files are sound, are in the same compressed format, and hold the same data. They do not count as the
    /// same if the format's program is not installed. `name` is the path that the program wrote, or `None` for stdout.
    pub fn hold_same_data(
        self,
        actual: &Path,
        golden: &Path,
        name: Option<&Path>,
        comparator: &OutputComparator,
    ) -> Result<bool> {
        let Some(program) = decompressor_for(golden, name)? else { return Ok(false) };
        if decompressor_for(actual, name)? != Some(program) {
            return Ok(false);
        }
        let scratch = SandboxedRunFiles::new(self.launcher.new_tree()?)?;
        let Some(actual) = self.decompress(program, actual, &scratch)? else { return Ok(false) };
        let Some(golden) = self.decompress(program, golden, &scratch)? else { return Ok(false) };
        Ok(comparator.difference(&proc_fd_path(&actual), &proc_fd_path(&golden))?.is_none())
    }

    fn decompress(self, program: &str, path: &Path, scratch: &SandboxedRunFiles) -> Result<Option<File>> {
        let command = SandboxedShellCommand {
            script: if program == "unzip" { DECOMPRESS_ZIP } else { DECOMPRESS_STREAM },
            arguments: &[Path::new(program)],
            exposed_paths: &[("COMPRESSED", path.into())],
            reads_run_stdout: false,
            timeout: self.timeout,
        };
        let output = command.run(self.launcher, scratch)?;
        Ok(output.status.is_some_and(|status| status.success()).then_some(output.stdout))
    }
}
