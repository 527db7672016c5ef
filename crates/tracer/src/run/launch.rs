//! Starts a program in the sandbox, in the same state every time.

use super::state::StateSharedWithParent;
use super::{ExactModeRun, SandboxedRunFiles};
use crate::kernel::{
    ContainmentLimits, GoldenSandboxAccessLog, VirtualCpuid, VirtualKernel, VirtualMachineShape, VirtualWallClock,
    filter,
};
use crate::{SerializableOsString, ServerCommands};
use anyhow::{Context, Result, anyhow};
use linux::memory::proc_fd_path;
use linux::tracee::Tracee;
use linux::{privileges, process};
use nix::sys::stat::{Mode, umask};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, execve};
use sandbox::SandboxFileViewFactory;
use scheduler::{MAIN_PID, SchedulingPolicy};
use std::ffi::CString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};
use translator::Translator;

/// The most threads that a run without a fault may have at once, in all its processes.
pub const MAX_THREADS: usize = 4096;

/// Everything that is needed to start a campaign's program in the sandbox, identically for each run.
#[derive(Clone)]
pub struct ProgramLauncher {
    pub sandbox: SandboxFileViewFactory,
    pub program: PathBuf,
    pub arguments: Vec<SerializableOsString>,
    /// The environment variables, each as `NAME=value`.
    pub environment: Vec<SerializableOsString>,
    pub directory: PathBuf,
    pub stdin: Option<PathBuf>,
    /// A file in memory that runs read as their standard input, in place of `stdin`.
    pub stdin_in_memory: Option<Rc<File>>,
    /// The server that each run in timed mode gets for itself.
    pub server: Option<ServerCommands>,
    pub cpuid: VirtualCpuid,
    pub shape: VirtualMachineShape,
    /// What ends a thread's time slice in exact mode.
    pub policy: SchedulingPolicy,
    pub limits: ContainmentLimits,
    /// The time that separates existing files from those that runs change. See [`Self::wait_for_mtime_boundary`].
    pub started: SystemTime,
}

fn c_strings(texts: &[SerializableOsString]) -> Result<Vec<CString>> {
    texts.iter().map(|text| Ok(CString::new(text.as_bytes())?)).collect()
}

impl ProgramLauncher {
    /// Returns a time that is later than the modification time of every existing file, and earlier than that of any
    /// file changed from now on.
    pub fn wait_for_mtime_boundary() -> Result<SystemTime> {
        let now = SystemTime::now();
        // Files get their times from a clock that lags by a few milliseconds.
        while SystemTime::UNIX_EPOCH + Duration::from(clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?) <= now {
            std::thread::sleep(Duration::from_micros(500));
        }
        Ok(now)
    }

    /// Creates a private file tree that no run has changed.
    pub fn new_tree(&self) -> Result<sandbox::OverlayTree> {
        self.sandbox.new_tree(2 * self.limits.file_size)
    }

    /// Starts an exact-mode run in a fresh file tree, stopped at its first instruction.
    pub fn start(
        &self,
        translator: &mut Translator,
        access_log: Option<GoldenSandboxAccessLog>,
    ) -> Result<ExactModeRun> {
        let files = SandboxedRunFiles::new(self.new_tree()?)?;
        let kernel = self.new_kernel(None);
        let prepare = || {
            self.set_up_child(&files)?;
            privileges::disable_aslr().context("cannot turn off address randomisation")?;
            kernel.limits.apply(Pid::this())
        };
        let mut run = ExactModeRun {
            tracee: Tracee::launch(prepare, &filter::EXACT, || self.exec_program())?,
            translator_state: Default::default(),
            files,
            access_log,
            stops: 0,
            max_stops: u64::MAX,
            cpu_queries: 0,
            max_cpu_queries: u64::MAX,
            signals_handled: 0,
            memory_faults: Default::default(),
            fast_forwarded: false,
            killed_children: Vec::new(),
            has_cut_off_processes: false,
            spare_stops_while_sleeping: 0,
            max_credited_images: 0,
            max_threads: MAX_THREADS,
            policy: self.policy,
            preemptive_from: u64::MAX,
            cpu_time_once_scheduled: None,
            debugged_process: None,
            effects: Default::default(),
            kernel,
            fault: None,
            next_trigger: None,
            trigger_thread: None,
            awaited_returns: Default::default(),
            switched_out: Default::default(),
            contexts: Default::default(),
            setup: Default::default(),
            thread_order: None,
            must_switch: false,
            slice_end: u64::MAX,
            process_switches: 0,
            main_end: None,
            usage: Default::default(),
            own_usage: Default::default(),
            cpu_time_elsewhere: Duration::ZERO,
            shared_mappings: Rc::new([]),
            sharing: StateSharedWithParent::Nothing,
            is_native: false,
            may_delegate: false,
            has_just_spun: false,
            just_written: None,
        };
        run.kernel.real_pids.insert(MAIN_PID, run.tracee.pid());
        run.limit_first_slice();
        run.prepare_image(translator)?;
        Ok(run)
    }

    /// Creates the virtual kernel for a run. Giving a `wall_clock` selects timed mode.
    pub fn new_kernel(&self, wall_clock: Option<VirtualWallClock>) -> VirtualKernel {
        let mut kernel = VirtualKernel::new(self.cpuid.clone(), self.shape, self.limits, self.started, wall_clock);
        kernel.share_inode_numbers(self.sandbox.hard_links());
        kernel
    }

    /// Gives this process the standard streams, the file tree and the memory settings that the program is to start
    /// with.
    pub fn set_up_child(&self, files: &SandboxedRunFiles) -> Result<()> {
        let stdin = match &self.stdin_in_memory {
            Some(file) => proc_fd_path(&**file),
            None => files.tree.outer_path(self.stdin.as_deref().unwrap_or(Path::new("/dev/null"))),
        };
        dup2_stdin(File::open(stdin).context("cannot open the input")?)?;
        dup2_stdout(File::options().write(true).open(proc_fd_path(&*files.stdout))?)?;
        dup2_stderr(File::options().write(true).open(proc_fd_path(&*files.stderr))?)?;
        process::close_others_on_exec()?;
        self.confine(&files.tree, true)?;
        // A fork would copy a whole huge page at the first write to it.
        Ok(nix::sys::prctl::set_thp_disable(true)?)
    }

    /// Replaces this process with the campaign's program. It returns only if that fails.
    pub fn exec_program(&self) -> anyhow::Error {
        self.exec(&self.program, &self.arguments, &self.environment)
    }

    /// Confines this process, which is about to exec, to a file tree, and drops its capabilities.
    pub fn confine(&self, tree: &sandbox::OverlayTree, is_traced: bool) -> Result<()> {
        tree.enter(&self.directory, is_traced)
            .with_context(|| format!("cannot enter {} in the sandbox", self.directory.display()))?;
        umask(Mode::from_bits_truncate(0o022));
        Ok(privileges::drop_capabilities_except(self.sandbox.capabilities())?)
    }

    /// Replaces this process with any program. It returns only if that fails.
    pub fn exec(
        &self,
        program: &Path,
        arguments: &[SerializableOsString],
        environment: &[SerializableOsString],
    ) -> anyhow::Error {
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
