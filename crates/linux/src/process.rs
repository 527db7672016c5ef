//! Processes as seen from outside: forking, waiting, signals and descriptors.

use crate::check_errno;
use crate::status::ProcStatus;
use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

pub use nix::unistd::Pid;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io, ptr};

/// Runs `child` in a copy of this process, which exits with the status that it returns.
pub fn fork(child: impl FnOnce() -> i32) -> Result<Pid> {
    fork_in_namespaces(0, child)
}

/// Forks a child that runs `child` in new namespaces, given as `CLONE_NEW*` flags. The caller must have one thread.
pub fn fork_in_namespaces(namespaces: i32, child: impl FnOnce() -> i32) -> Result<Pid> {
    ensure!(ProcStatus::for_pid("self")?.number("Threads", 10)? == 1, "cannot fork a process that has threads");
    crate::instruction_traps::turn_off();
    // SAFETY: there is one thread, so the child inherits no held lock. With no new stack, clone acts like fork.
    let pid = check_errno(unsafe { libc::syscall(libc::SYS_clone, namespaces | libc::SIGCHLD, 0, 0, 0, 0) })?;
    if pid == 0 {
        crate::tracee::ticks::forget_inherited_timer();
        let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(101);
        // SAFETY: `_exit` has no preconditions. It keeps the parent's destructors from running twice.
        unsafe { libc::_exit(status) }
    }
    Ok(Pid::from_raw(pid as i32))
}

/// Waits until the kernel counts one thread in this process. A thread that has been joined may still be counted for a
/// moment, which would make [`fork`] fail.
pub fn wait_until_single_threaded() -> Result<()> {
    let start = std::time::Instant::now();
    while ProcStatus::for_pid("self")?.number("Threads", 10)? > 1 && start.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Starts a program that Ctrl-C does not reach, and that is killed when the calling thread ends in any way.
pub fn spawn_dependent(command: &mut std::process::Command) -> io::Result<std::process::Child> {
    use std::os::unix::process::CommandExt;
    let prepare = || Ok(SigSet::empty().thread_set_mask()?);
    kill_on_parent_exit(command);
    // SAFETY: the closure makes a single system call, which allocates nothing and takes no lock.
    unsafe { command.pre_exec(prepare) }.process_group(0).spawn()
}

/// The process id that makes a wait return any child or tracee.
pub(crate) const ANY_CHILD: Pid = Pid::from_raw(-1);

/// Calls `waitpid`, and returns the process that changed with its raw status, or `None` if none has under `WNOHANG`.
/// nix's wrapper is not used because it loses real-time signals.
pub(crate) fn wait_for_change(pid: Pid, flags: i32) -> io::Result<Option<(Pid, i32)>> {
    let mut status = 0;
    loop {
        // SAFETY: `status` outlives the call.
        match check_errno(unsafe { libc::waitpid(pid.as_raw(), &mut status, flags | libc::__WALL) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) => return Ok(None),
            found => return Ok(Some((Pid::from_raw(found? as i32), status))),
        }
    }
}

pub(crate) fn wait_raw(pid: Pid) -> io::Result<i32> {
    Ok(wait_for_change(pid, 0)?.map_or(0, |(_, status)| status))
}

/// Waits for a child that is not traced to end.
pub fn wait(pid: Pid) -> io::Result<ExitStatus> {
    Ok(ExitStatus::from_raw(wait_raw(pid)?))
}

/// Waits for a process to change, and returns it with its raw status, or `None` if no `SIGCHLD` comes for `timeout`.
/// The caller must have called [`block_sigchld`].
pub(crate) fn wait_raw_timeout(pid: Pid, timeout: Duration) -> io::Result<Option<(Pid, i32)>> {
    let signals = SigSet::from(Signal::SIGCHLD);
    let timespec = libc::timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
    loop {
        if let Some(change) = wait_for_change(pid, libc::WNOHANG)? {
            return Ok(Some(change));
        }
        // SAFETY: both pointers refer to live values, and the details of the signal are not asked for.
        if unsafe { libc::sigtimedwait(signals.as_ref(), ptr::null_mut(), &timespec) } == -1 {
            return Ok(None);
        }
    }
}

/// Waits up to `timeout` for a child that is not traced to end. The caller must have called [`block_sigchld`].
pub fn wait_timeout(pid: Pid, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    Ok(wait_raw_timeout(pid, timeout)?.map(|(_, status)| ExitStatus::from_raw(status)))
}

/// Waits for a child that is not traced, and kills it if it outlasts `limit`.
pub fn wait_or_kill(pid: Pid, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let start = std::time::Instant::now();
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        if let Some(status) = wait_timeout(pid, left)? {
            return Ok(Some(status));
        }
    }
    send_signal(pid, libc::SIGKILL)?;
    wait(pid).map(|_| None)
}

/// Whether programs may use `wrfsbase` and its relatives, which takes Linux 5.9 and a processor that has them.
pub fn can_set_segment_bases() -> bool {
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    // SAFETY: the function takes no pointers, and only reads this process's auxiliary vector.
    unsafe { libc::getauxval(libc::AT_HWCAP2) & HWCAP2_FSGSBASE != 0 }
}

/// Keeps `SIGCHLD` pending, so that a wait can have a time limit.
pub fn block_sigchld() -> Result<()> {
    Ok(SigSet::from(Signal::SIGCHLD).thread_block()?)
}

pub fn send_signal(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: kill takes no pointers.
    check_errno(unsafe { libc::kill(pid.as_raw(), signal) }).map(drop)
}

/// Sends a signal to one thread of a process.
pub fn signal_thread(process: Pid, thread: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: tgkill takes no pointers.
    check_errno(unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw(), thread.as_raw(), signal) }).map(drop)
}

/// Has the kernel kill the command's process when the thread that spawns it ends.
pub fn kill_on_parent_exit(command: &mut std::process::Command) {
    let parent = Pid::this();
    let set_death_signal = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if Pid::parent() == parent { Ok(()) } else { Err(nix::Error::ESRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, set_death_signal) };
}

/// Gives every signal its default action and unblocks it, as a program expects at its start.
pub fn reset_signals() -> Result<()> {
    let default_action = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: the zeroed kernel `sigaction` is SIG_DFL. The call fails harmlessly for SIGKILL and SIGSTOP.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0, 8) };
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Marks every descriptor past stderr to be closed by the next exec.
pub fn close_others_on_exec() -> io::Result<()> {
    // SAFETY: with this flag the call closes nothing that Rust code still owns.
    check_errno(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }).map(drop)
}

/// Turns the calling process into the init of its PID namespace: it closes all descriptors, reaps children, and exits
/// when none is left.
pub(crate) fn run_as_init() -> ! {
    // SAFETY: this process runs no more code that uses a descriptor, and no destructor.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
    while wait_raw(ANY_CHILD).is_ok() {}
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes Ctrl-C and `SIGTERM` set the returned flag, in place of ending the process.
pub fn catch_interrupts() -> Result<&'static AtomicBool> {
    extern "C" fn set_flag(_: i32) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    let action = SigAction::new(SigHandler::Handler(set_flag), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
        unsafe { sigaction(signal, &action) }?;
        SigSet::from(signal).thread_unblock()?;
    }
    Ok(&INTERRUPTED)
}

/// Lists the cores that this process may use, starting with the one that it is on, which the scheduler found free.
pub fn allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cores: Vec<_> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
    let here = sched_getcpu()?;
    let first = cores.iter().position(|&core| core == here).unwrap_or(0);
    cores.rotate_left(first);
    Ok(cores)
}

/// Keeps this process and its children on one core, where a ptrace stop is several times cheaper.
pub fn pin_to_core(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// Gives the calling thread the highest priority that an ordinary process can have, which takes `CAP_SYS_NICE`.
pub fn raise_priority() -> io::Result<()> {
    // SAFETY: setpriority takes no pointers.
    check_errno(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) }).map(drop)
}

pub fn cpu_time(pid: Pid) -> Result<Duration> {
    Ok(nix::time::clock_getcpuclockid(pid)?.now()?.into())
}

/// Opens a descriptor that names the process even if its id is reused, and that becomes readable when the process ends.
pub fn open_pidfd(pid: Pid) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(check_errno(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0))? as RawFd) })
}

/// Moves the calling thread into a network namespace, or into that of the process which the descriptor stands for.
pub fn enter_network_namespace(namespace: impl std::os::fd::AsFd) -> Result<()> {
    Ok(nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET)?)
}

/// Opens the network namespace of a process, given as `self` or by its id in the mounted `/proc`.
pub fn open_network_namespace(pid: impl std::fmt::Display) -> io::Result<fs::File> {
    fs::File::open(format!("/proc/{pid}/ns/net"))
}

/// Reaps the next child to end. Returns `None` if there are no children or, unless `wait` is set, if none has ended.
pub fn reap(wait: bool) -> Option<(Pid, ExitStatus)> {
    let (pid, status) = wait_for_change(ANY_CHILD, if wait { 0 } else { libc::WNOHANG }).ok()??;
    Some((pid, ExitStatus::from_raw(status)))
}

/// Lists every process that `/proc` shows.
pub fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// Lists the ancestors of a process, starting with its parent.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    let parent = |pid: &Pid| Some(Pid::from_raw(ProcStatus::for_pid(pid).ok()?.number("PPid", 10).ok()? as i32));
    std::iter::successors(Some(pid), parent).skip(1)
}

/// Kills and reaps all descendants of the calling process, which must be a subreaper so that orphans become its
/// children.
pub fn kill_descendants() {
    while wait_for_change(ANY_CHILD, libc::WNOHANG).is_ok() {
        for child in all_pids().filter(|&pid| ancestors(pid).next() == Some(Pid::this())).collect::<Vec<_>>() {
            // The child may just have ended, and the outer loop goes on until none is left.
            let _ = send_signal(child, libc::SIGKILL).and_then(|()| wait(child));
        }
    }
}

/// Kills and reaps what is left of the process group of one of the caller's children. The caller must be a subreaper.
pub fn kill_group(leader: Pid) {
    let group = Pid::from_raw(-leader.as_raw());
    while send_signal(group, libc::SIGKILL).is_ok() && wait_raw(group).is_ok() {}
}

/// Returns a descriptor in the calling process for the same open file as descriptor `fd` of the process `pid`.
pub fn duplicate_descriptor(pid: Pid, fd: RawFd) -> io::Result<OwnedFd> {
    let new_descriptor = |call, first: i32, second: i32| {
        // SAFETY: neither call takes a pointer, and each returns a new descriptor that nothing else owns.
        unsafe { check_errno(libc::syscall(call, first, second, 0)).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
    };
    // Only the first thread of a process has a pidfd.
    let process = new_descriptor(libc::SYS_pidfd_open, pid.as_raw(), 0).or_else(|error| {
        let leader = ProcStatus::for_pid(pid).and_then(|status| status.number("Tgid", 10)).map_err(|_| error)?;
        new_descriptor(libc::SYS_pidfd_open, leader as i32, 0)
    })?;
    new_descriptor(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd)
}

/// Whether two descriptors, each given with its process, are duplicates with one offset between them.
pub fn same_open_file(first: (Pid, RawFd), second: (Pid, RawFd)) -> io::Result<bool> {
    const KCMP_FILE: i64 = 0;
    let [first_pid, second_pid, first_fd, second_fd] =
        [first.0.as_raw(), second.0.as_raw(), first.1, second.1].map(i64::from);
    // SAFETY: kcmp takes no pointers for this comparison.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, first_pid, second_pid, KCMP_FILE, first_fd, second_fd) };
    Ok(check_errno(order)? == 0)
}

/// Returns the size of the machine's memory in bytes.
pub fn total_memory() -> Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()?.ram_total())
}

/// Returns a signal's name, such as `SIGSEGV` for 11, or `signal 40` for one that has no name.
pub fn signal_name(signal: i32) -> String {
    Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |known| known.as_str().to_owned())
}
