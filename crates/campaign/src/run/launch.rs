//! Starts the program so that it is contained, and so that it starts the same way every time.

use super::{Files, Run, Sharing};
use crate::Text;
use crate::kernel::{Cpuid, Date, Journal, Kernel, Limits, filter};
use anyhow::{Context, Result, anyhow};
use clock::Clock;
use linux::memory::path_of;
use linux::tracee::Tracee;
use linux::{privileges, process};
use nix::sys::stat::{Mode, umask};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, execve};
use sandbox::Sandbox;
use std::ffi::CString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub struct Launcher {
    pub sandbox: Sandbox,
    pub program: PathBuf,
    pub arguments: Vec<Text>,
    /// As `NAME=value`.
    pub environment: Vec<Text>,
    pub directory: PathBuf,
    pub stdin: Option<PathBuf>,
    pub cpuid: Cpuid,
    pub limits: Limits,
    /// See [`Launcher::wait_for_fresh_times`].
    pub started: SystemTime,
}

fn c_strings(texts: &[Text]) -> Result<Vec<CString>> {
    texts.iter().map(|text| Ok(CString::new(text.as_bytes())?)).collect()
}

impl Launcher {
    /// A time that is after that of every real file, and before that of any file changed from now on.
    pub fn wait_for_fresh_times() -> Result<SystemTime> {
        let now = SystemTime::now();
        // Files get their times from a clock that lags by a few milliseconds.
        while SystemTime::UNIX_EPOCH + Duration::from(clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?) <= now {
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(now)
    }

    pub fn fresh_tree(&self) -> Result<sandbox::Tree> {
        self.sandbox.tree(2 * self.limits.file_size)
    }

    /// A new run in a fresh tree, stopped at its first instruction.
    pub fn start(&self, clock: &mut Clock, journal: Option<Journal>) -> Result<Run> {
        let files = Files::new(self.fresh_tree()?)?;
        let kernel = self.kernel(None);
        let prepare = || {
            self.settle_in(&files)?;
            privileges::fix_addresses().context("cannot turn off address randomisation")?;
            kernel.apply_limits(Pid::this())
        };
        let mut run = Run {
            tracee: Tracee::launch(prepare, &filter::EXACT, || self.exec_program())?,
            reading: Default::default(),
            files,
            journal,
            stops: 0,
            most_stops: u64::MAX,
            signals: 0,
            has_leapt: false,
            stack_base: 0,
            images: 0,
            evidence: Default::default(),
            kernel,
            fault: None,
            wake: None,
            sharing: Sharing::Nothing,
            is_native: false,
        };
        run.prepare_image(clock)?;
        Ok(run)
    }

    pub fn kernel(&self, date: Option<Date>) -> Kernel {
        Kernel::new(self.cpuid.clone(), self.limits, self.started, date)
    }

    /// Gives this process the streams, the tree and the address space that the program is to start with.
    pub fn settle_in(&self, files: &Files) -> Result<()> {
        let stdin = self.stdin.as_deref().unwrap_or(Path::new("/dev/null"));
        dup2_stdin(File::open(files.tree.outer_path(stdin)).context("cannot open the input")?)?;
        dup2_stdout(File::options().write(true).open(path_of(&*files.stdout))?)?;
        dup2_stderr(File::options().write(true).open(path_of(&*files.stderr))?)?;
        process::close_others_on_exec()?;
        self.confine(&files.tree, true)?;
        // A fork copies a huge page whole at the first write to it.
        Ok(nix::sys::prctl::set_thp_disable(true)?)
    }

    pub fn exec_program(&self) -> anyhow::Error {
        self.exec(&self.program, &self.arguments, &self.environment)
    }

    /// Shuts this process, which is about to exec, into a tree.
    pub fn confine(&self, tree: &sandbox::Tree, is_traced: bool) -> Result<()> {
        tree.move_in(&self.directory, is_traced)
            .with_context(|| format!("cannot enter {} in the sandbox", self.directory.display()))?;
        umask(Mode::from_bits_truncate(0o022));
        Ok(privileges::keep_only(self.sandbox.capabilities())?)
    }

    /// Returns only if it fails.
    pub fn exec(&self, program: &Path, arguments: &[Text], environment: &[Text]) -> anyhow::Error {
        let exec = || -> Result<std::convert::Infallible> {
            let path = CString::new(program.as_os_str().as_bytes())?;
            execve(&path, &c_strings(arguments)?, &c_strings(environment)?).map_err(|errno| match errno {
                nix::Error::ENOENT => anyhow!("the interpreter or loader that it names is missing"),
                other => anyhow!(other.desc()),
            })
        };
        let Err(error) = exec();
        error.context(format!("cannot run {}", program.display()))
    }
}
