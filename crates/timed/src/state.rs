//! Starts a run in timed mode, and keeps track of its processes and threads.

use crate::TimedRunResourceUsage;
use crate::server::{TimedRunProcessRole, TimedRunServer};
use anyhow::{Context, Result, ensure};
use linux::memory_usage::MemoryFileMeter;
use linux::process::{Pid, signal_name};
use linux::tracee::{TracedProcessTree, Tracee, TraceeSet};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::{
    GoldenSandboxAccessLog, PID_TARGETING_SYSCALLS, SyscallOverride, TraceeRandomStream, VirtualKernel,
    VirtualWallClock, filter,
};
use tracer::run::{MemoryFaultSignals, ProgramLauncher, ProgramTermination, SandboxedRunFiles};
use tracer::{SerializableOsString, ServerStateOutput};

/// What the tracer knows about one process of a timed run.
#[derive(Clone, Default)]
pub(crate) struct TimedRunProcessState {
    /// The process's number, counted from 1 in order of creation among those of the program.
    pub number: u32,
    /// A number for the address space, which changes with each fork and exec.
    pub image_id: u64,
    /// The `image_id` of the process that this one was forked from, or 0 after an exec.
    pub parent_image_id: u64,
    /// The path of the executable. It is empty until the program has been loaded.
    pub program: PathBuf,
    /// The stack pointer at the program's first instruction.
    pub stack_base: u64,
    pub random: TraceeRandomStream,
    /// The latest signal that was delivered to the process.
    pub last_signal: i32,
    /// The `si_code` of `last_signal`, which a wait status does not carry.
    pub last_signal_code: i32,
    /// The CPU time that the process had used at the latest measurement.
    pub cpu_time: Duration,
    pub role: TimedRunProcessRole,
    /// Whether the process is the server's, and it or an ancestor has begun to accept clients.
    pub is_listener: bool,
    pub has_forked: bool,
}

impl TimedRunProcessState {
    /// Whether the process runs the user's program, as opposed to the code that sets up the sandbox before the exec.
    pub fn has_loaded_program(&self) -> bool {
        self.program.is_absolute()
    }

    /// Whether hooks see the process, which they do only for the program and its descendants.
    pub fn is_faultable(&self) -> bool {
        self.role == TimedRunProcessRole::Program && self.has_loaded_program()
    }

    /// Says how the process ended, given its wait status.
    fn termination(&self, status: ExitStatus) -> ProgramTermination {
        match status.signal() {
            Some(number) if number == self.last_signal => {
                ProgramTermination::Signal { number, code: self.last_signal_code }
            }
            Some(number) => ProgramTermination::Signal { number, code: libc::SI_USER },
            None => ProgramTermination::Exit(status.code().unwrap_or_default() as u8),
        }
    }

    /// Describes one of the process's threads as a hook sees it.
    pub fn calling_thread(&self, thread: &TracedThread) -> CallingThread<'_> {
        CallingThread {
            number: thread.number,
            process_number: self.number,
            image: self.image_id,
            parent_image: self.parent_image_id,
            program: &self.program,
            stack_base: self.stack_base,
        }
    }
}

/// What the tracer knows about one thread of a timed run.
pub(crate) struct TracedThread {
    /// The thread's number, counted from 1 in order of creation across all processes of the program.
    pub number: u32,
    pub role: TimedRunProcessRole,
    pub process: Pid,
    /// The change to the system call that the thread is in, to be undone when the call returns.
    pub syscall_override: Option<SyscallOverride>,
    /// The time until which a delay fault holds the thread at the entry of its system call.
    pub delayed_until: Option<Instant>,
    /// The instruction at which the thread was last paused for the hook.
    pub last_pause_address: u64,
    /// How many pauses in a row have found the thread still at that instruction.
    pub repeated_pauses: u32,
}

/// A stopped thread of a timed run, with the tracer's records of it and of its process.
pub(crate) struct TimedRunStoppedThread<'a> {
    pub tracee: &'a mut Tracee,
    pub thread: &'a mut TracedThread,
    pub process: &'a mut TimedRunProcessState,
}

/// One run of a program in timed mode, with all its processes and threads. Dropping it kills them.
pub struct TimedModeRun {
    pub(crate) tracees: TracedProcessTree,
    pub files: SandboxedRunFiles,
    /// The record of what the program accesses, which only a golden run keeps.
    pub access_log: Option<GoldenSandboxAccessLog>,
    pub usage: TimedRunResourceUsage,
    /// A description of the first process, other than the main one, that a signal killed.
    pub first_killed_child: Option<String>,
    pub memory_faults: MemoryFaultSignals,
    pub(crate) kernel: VirtualKernel,
    pub(crate) memory_files: MemoryFileMeter,
    pub(crate) processes: FxHashMap<Pid, TimedRunProcessState>,
    pub(crate) threads: FxHashMap<Pid, TracedThread>,
    main_pid: Option<Pid>,
    pub(crate) server: Option<TimedRunServer>,
    /// The process that runs the server's command.
    server_pid: Option<Pid>,
    /// The process that repeats the command of `--server-ready`.
    ready_check_pid: Option<Pid>,
    /// The process that runs the command of `--state`.
    state_query_pid: Option<Pid>,
    /// The roles of the processes that the init process has yet to fork, in order.
    pub(crate) roles_to_assign: VecDeque<TimedRunProcessRole>,
    /// Whether the program has been loaded.
    pub(crate) has_started: bool,
    /// The number of forks and execs so far.
    pub(crate) image_count: u64,
    /// The number of threads that the program has created so far, including those that have exited.
    thread_count: u32,
    /// The same for its processes.
    process_count: u32,
    /// The time at which the program was loaded or, until then, at which the run was created.
    pub(crate) started: Instant,
    /// How the main process ended, once it has.
    pub(crate) termination: Option<ProgramTermination>,
}

impl TimedModeRun {
    pub fn has_had_several_threads(&self) -> bool {
        self.thread_count > 1
    }

    /// Starts the program in a fresh file tree. It makes progress only during [`finish`](Self::finish).
    pub fn start(
        launcher: &ProgramLauncher,
        wall_clock: VirtualWallClock,
        access_log: Option<GoldenSandboxAccessLog>,
        hook: &dyn InjectionHook,
    ) -> Result<Self> {
        Self::start_in(SandboxedRunFiles::new(launcher.new_tree()?)?, &[], launcher, wall_clock, access_log, hook)
    }

    /// Starts the program in the given files. It can also read each of the `exposed` files and directories, at the path
    /// in the environment variable of that name.
    pub fn start_in(
        files: SandboxedRunFiles,
        exposed: &[(&str, PathBuf)],
        launcher: &ProgramLauncher,
        wall_clock: VirtualWallClock,
        access_log: Option<GoldenSandboxAccessLog>,
        hook: &dyn InjectionHook,
    ) -> Result<Self> {
        let kernel = launcher.new_kernel(Some(wall_clock));
        let server =
            launcher.server.clone().map(|commands| TimedRunServer::new(commands, access_log.is_some())).transpose()?;
        let exposed_variables = RefCell::new(Vec::new());
        let prepare = || {
            for ((name, _), path) in exposed.iter().zip(files.tree.expose_files(exposed)?) {
                let assignment = OsString::from_iter([name.as_ref(), "=".as_ref(), path.as_os_str()]);
                exposed_variables.borrow_mut().push(SerializableOsString::new(assignment));
            }
            launcher.set_up_child(&files)?;
            // Timed mode does not depend on fixed addresses, so it also works where this is forbidden.
            let _ = linux::privileges::disable_aslr();
            kernel.limits.cap_this_process()?;
            server.iter().try_for_each(|server| server.fork_processes(launcher))
        };
        let exec = || {
            let mut traced = hook.traced_syscalls();
            if access_log.is_some() {
                // Each process of a golden run is inspected once more before it exits.
                traced.push(libc::SYS_exit_group);
            }
            if launcher.shape.cores.is_some_and(|cores| cores > 1) {
                traced.push(libc::SYS_sched_getaffinity);
            }
            if files.tree.uses_landlock() {
                traced.extend(PID_TARGETING_SYSCALLS);
            }
            let confine = || {
                server.iter().try_for_each(|server| server.program_gate.wait())?;
                nix::unistd::setsid()?;
                filter::tracing(&traced).install()?;
                filter::TIMED.install()
            };
            confine().context("seccomp filters are not allowed").err().unwrap_or_else(|| {
                let environment = [launcher.environment.clone(), exposed_variables.take()].concat();
                launcher.exec(&launcher.program, &launcher.arguments, &environment)
            })
        };
        Ok(Self {
            tracees: TracedProcessTree::launch(files.tree.clone_flags(), prepare, exec)?,
            files,
            access_log,
            usage: TimedRunResourceUsage::default(),
            first_killed_child: None,
            memory_faults: MemoryFaultSignals::default(),
            kernel,
            memory_files: MemoryFileMeter::default(),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            main_pid: None,
            roles_to_assign: server
                .iter()
                .flat_map(TimedRunServer::roles)
                .chain([TimedRunProcessRole::Program])
                .collect(),
            server,
            server_pid: None,
            ready_check_pid: None,
            state_query_pid: None,
            has_started: false,
            image_count: 0,
            thread_count: 0,
            process_count: 0,
            started: Instant::now(),
            termination: None,
        })
    }

    /// Registers a new thread, and also its process unless `is_thread` says that it shares its parent's.
    pub(crate) fn add_thread(&mut self, parent: Option<Pid>, child: Pid, is_thread: bool) {
        let parent_process = parent.and_then(|parent| self.threads.get(&parent)).map(|thread| thread.process);
        let process = parent_process.filter(|_| is_thread).unwrap_or(child);
        if process == child {
            self.image_count += 1;
            let forked = match parent_process.and_then(|pid| self.processes.get_mut(&pid)) {
                Some(parent) => {
                    parent.has_forked = true;
                    TimedRunProcessState {
                        image_id: self.image_count,
                        parent_image_id: parent.image_id,
                        random: parent.random.for_child(),
                        cpu_time: Duration::ZERO,
                        has_forked: false,
                        ..parent.clone()
                    }
                }
                None => self.first_process_state(child),
            };
            self.process_count += u32::from(forked.role == TimedRunProcessRole::Program);
            self.processes.insert(child, TimedRunProcessState { number: self.process_count, ..forked });
        }
        let role = self.processes.get(&process).map(|process| process.role).unwrap_or_default();
        self.thread_count += u32::from(role == TimedRunProcessRole::Program);
        let thread = TracedThread {
            number: self.thread_count,
            role,
            process,
            syscall_override: None,
            delayed_until: None,
            last_pause_address: 0,
            repeated_pauses: 0,
        };
        self.threads.insert(child, thread);
        self.usage.peak_threads = self.usage.peak_threads.max(self.threads.len());
    }

    /// Gives a process that the init process has forked the next role, and returns its state.
    fn first_process_state(&mut self, pid: Pid) -> TimedRunProcessState {
        let mut state =
            TimedRunProcessState { role: self.roles_to_assign.pop_front().unwrap_or_default(), ..Default::default() };
        let first_of_role = match state.role {
            TimedRunProcessRole::Program => &mut self.main_pid,
            TimedRunProcessRole::Server => &mut self.server_pid,
            TimedRunProcessRole::ReadinessCheck => &mut self.ready_check_pid,
            TimedRunProcessRole::StateQuery => &mut self.state_query_pid,
        };
        first_of_role.get_or_insert(pid);
        if state.role != TimedRunProcessRole::Program {
            state.random = TraceeRandomStream::for_server();
        }
        state
    }

    /// Whether any thread of the program, as opposed to its server, is left.
    pub(crate) fn has_program_threads(&self) -> bool {
        self.threads.values().any(|thread| thread.role == TimedRunProcessRole::Program)
    }

    /// Forgets a thread that has exited. If it was the main thread of a process, records how that process ended.
    pub(crate) fn remove_thread(&mut self, thread: Pid, status: ExitStatus) -> Result<()> {
        self.threads.remove(&thread);
        let Some(process) = self.processes.remove(&thread) else { return Ok(()) };
        if let Some(server) = self.server.as_mut().filter(|_| process.role != TimedRunProcessRole::Program) {
            if Some(thread) == self.server_pid {
                server.command_ending = Some(process.termination(status));
            }
            server.has_passed_ready_check |= Some(thread) == self.ready_check_pid && status.success();
            if Some(thread) == self.state_query_pid {
                let (stdout, stderr) = (server.state_stdout.clone(), server.state_stderr.clone());
                self.files.server_state.get_or_init(|| ServerStateOutput { status, stdout, stderr });
            }
        } else if self.is_querying_state() {
            // The tracer itself has killed what was left of the program.
        } else if Some(thread) == self.main_pid {
            ensure!(process.has_loaded_program(), self.tracees.launch_error());
            self.usage.wall_time = self.started.elapsed();
            self.termination = Some(process.termination(status));
        } else if let Some(signal) = status.signal().filter(|&signal| signal != libc::SIGPIPE) {
            let name = process.program.file_name().unwrap_or_default().display();
            self.memory_faults.record_child_death(signal);
            self.first_killed_child.get_or_insert(format!("{name} was killed by {}", signal_name(signal)));
        }
        Ok(())
    }

    pub(crate) fn stopped_thread(&mut self, id: Pid) -> Result<TimedRunStoppedThread<'_>> {
        let thread = self.threads.get_mut(&id).context("a thread of the run went unnoticed")?;
        let process = self.processes.get_mut(&thread.process).context("a process of the run went unnoticed")?;
        Ok(TimedRunStoppedThread { tracee: self.tracees.tracee_mut(id)?, thread, process })
    }
}
