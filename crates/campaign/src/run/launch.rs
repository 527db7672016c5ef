//! Starts the program so that it is contained, and so that it starts the same way every time.

use super::{Files, Run, Sharing};
use crate::kernel::{Cpuid, Journal, Kernel, Limits, filter};
use crate::{Text, objects};
use anyhow::{Context, Result, anyhow};
use clock::Clock;
use linux::memory::path_of;
use linux::privileges::{self, ARCH_SET_CPUID};
use linux::tracee::Tracee;
use linux::{maps, process};
use nix::sys::personality::{self, Persona};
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
        let kernel = Kernel::new(self.cpuid.clone(), self.limits, self.started);
        let prepare = || {
            let stdin = self.stdin.as_deref().unwrap_or(Path::new("/dev/null"));
            dup2_stdin(File::open(files.tree.outer_path(stdin)).context("cannot open the input")?)?;
            dup2_stdout(File::options().write(true).open(path_of(&*files.stdout))?)?;
            dup2_stderr(File::options().write(true).open(path_of(&*files.stderr))?)?;
            self.confine(&files.tree)?;
            kernel.apply_limits(Pid::this())?;
            personality::set(Persona::ADDR_NO_RANDOMIZE).context("cannot turn off address randomisation")?;
            // A fork copies a huge page whole at the first write to it.
            nix::sys::prctl::set_thp_disable(true)?;
            Ok(privileges::trap_timestamp_counter()?)
        };
        let exec = || self.exec(&self.program, &self.arguments, &self.environment);
        let tracee = Tracee::launch(prepare, &filter::FILTER, exec)?;
        let (reading, sharing) = (Default::default(), Sharing::Nothing);
        let mut run =
            Run { tracee, reading, files, journal, stops: 0, most_stops: u64::MAX, stack_base: 0, kernel, sharing };
        run.prepare_image(clock)?;
        Ok(run)
    }

    /// Shuts this process, which is about to exec, into a tree.
    pub fn confine(&self, tree: &sandbox::Tree) -> Result<()> {
        process::close_others_on_exec()?;
        tree.move_in(&self.directory)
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

impl Run {
    /// Takes from a program that has just been loaded all that would differ from run to run.
    pub(super) fn prepare_image(&mut self, clock: &mut Clock) -> Result<()> {
        self.stack_base = self.tracee.registers.rsp;
        self.tracee.install_gadget()?;
        self.tracee.call(libc::SYS_arch_prctl, &[ARCH_SET_CPUID, 0])?;
        let mappings = maps::of(self.tracee.pid())?;
        for mapping in &mappings {
            if ["[vdso]", "[vvar]", "[vvar_vclock]"].iter().any(|label| mapping.is_named(label)) {
                self.tracee.call(libc::SYS_munmap, &[mapping.range.start, mapping.size()])?;
            } else if let Some(journal) = self.journal.as_mut().filter(|_| mapping.executable) {
                journal.objects.extend(objects::file_of(mapping));
            }
        }
        let [count] = self.tracee.read_words(self.stack_base)?;
        let mut address = self.stack_base + 8 * (count + 2);
        while self.tracee.read_words(address)? != [0] {
            address += 8;
        }
        for entry in (address + 8..).step_by(16) {
            match self.tracee.read_words(entry)? {
                [libc::AT_NULL, _] => break,
                [libc::AT_SYSINFO_EHDR, _] => self.tracee.write_words(entry, &[libc::AT_IGNORE, 0])?,
                [libc::AT_RANDOM, bytes] => self.tracee.write(bytes, &self.kernel.random_bytes(16))?,
                _ => {}
            }
        }
        clock.attach(&mut self.tracee, &mut self.reading)
    }
}
