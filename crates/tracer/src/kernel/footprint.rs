//! Which of the program's memory a system call reads and writes.

use libc::*;
use linux::tracee::Tracee;
use std::ops::Range;

/// The memory that a system call touches, and a hash of its inputs. Two processes with the same kernel state still have
/// the same state after calls with the same `digest`.
#[derive(Default)]
pub struct SyscallFootprint {
    /// All the address ranges that the call may read, write or unmap.
    pub memory: Vec<Range<u64>>,
    /// A hash of the call's number, its arguments and the bytes that it reads.
    pub digest: [u8; 16],
}

/// How a system call uses one of its arguments. Sizes are in bytes, and are upper bounds.
#[derive(Clone, Copy)]
enum SyscallArgumentUse {
    Value,
    Path,
    Reads(u64),
    Writes(u64),
    /// The argument points to this many `iovec`s, whose buffers the call reads.
    Gathers(u64),
    /// The argument points to this many `iovec`s, whose buffers the call writes.
    Scatters(u64),
}

const MAX_READ_BYTES: u64 = 64 << 20;
const STAT_SIZE: u64 = 256;
const TIMESPEC_SIZE: u64 = 16;
const EPOLL_EVENT_SIZE: u64 = size_of::<epoll_event>() as u64;

/// Lists how a call uses each of its arguments. Returns `None` for a call whose use of memory is not known.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn argument_uses(number: i64, [first, second, third, fourth, ..]: [u64; 6]) -> Option<Vec<SyscallArgumentUse>> {
    use SyscallArgumentUse::*;
    Some(match number {
        SYS_getpid | SYS_gettid | SYS_getppid | SYS_getuid | SYS_geteuid | SYS_getgid | SYS_getegid => vec![],
        SYS_sched_yield => vec![],
        SYS_close | SYS_fsync | SYS_fdatasync | SYS_dup | SYS_umask | SYS_exit_group | SYS_exit => vec![Value],
        SYS_brk | SYS_set_tid_address => vec![Value],
        SYS_dup2 | SYS_ftruncate | SYS_fchmod | SYS_flock | SYS_set_robust_list => vec![Value; 2],
        SYS_lseek | SYS_dup3 | SYS_fchown => vec![Value; 3],
        SYS_fadvise64 | SYS_fallocate | SYS_rseq => vec![Value; 4],
        SYS_arch_prctl => vec![Value, Writes(8)],
        SYS_futex => match second as i32 & FUTEX_CMD_MASK {
            FUTEX_WAKE => vec![Value; 3],
            FUTEX_WAIT => vec![Reads(4), Value, Value, Reads(TIMESPEC_SIZE)],
            FUTEX_WAIT_BITSET => vec![Reads(4), Value, Value, Reads(TIMESPEC_SIZE), Value, Value],
            _ => return None,
        },
        SYS_nanosleep => vec![Reads(TIMESPEC_SIZE), Writes(TIMESPEC_SIZE)],
        SYS_clock_nanosleep => vec![Value, Value, Reads(TIMESPEC_SIZE), Writes(TIMESPEC_SIZE)],
        SYS_tgkill => vec![Value; 3],
        SYS_epoll_wait => vec![Value, Writes(third.saturating_mul(EPOLL_EVENT_SIZE)), Value, Value],
        SYS_epoll_pwait => vec![Value, Writes(third.saturating_mul(EPOLL_EVENT_SIZE)), Value, Value, Reads(8)],
        SYS_epoll_ctl => vec![Value, Value, Value, Reads(EPOLL_EVENT_SIZE)],
        SYS_prctl if first as i32 == PR_SET_NAME => vec![Value, Path],
        SYS_read | SYS_getdents64 => vec![Value, Writes(third), Value],
        SYS_pread64 => vec![Value, Writes(third), Value, Value],
        SYS_write => vec![Value, Reads(third), Value],
        SYS_pwrite64 => vec![Value, Reads(third), Value, Value],
        SYS_readv => vec![Value, Scatters(third), Value],
        SYS_writev => vec![Value, Gathers(third), Value],
        SYS_mmap => vec![
            Writes(if fourth as i32 & MAP_FIXED == 0 { 0 } else { round_up_to_pages(second) }),
            Value,
            Value,
            Value,
            Value,
            Value,
        ],
        SYS_munmap => vec![Writes(round_up_to_pages(second)), Value],
        // Memory that cannot be read cannot be compared afterwards.
        SYS_mprotect if third as i32 & PROT_READ == 0 => return None,
        SYS_mprotect | SYS_madvise => vec![Writes(round_up_to_pages(second)), Value, Value],
        SYS_mremap if fourth as i32 & MREMAP_FIXED == 0 => vec![Writes(round_up_to_pages(second)), Value, Value, Value],
        SYS_unlink | SYS_rmdir | SYS_chdir => vec![Path],
        SYS_access | SYS_mkdir | SYS_chmod => vec![Path, Value],
        SYS_rename => vec![Path, Path],
        SYS_open => vec![Path, Value, Value],
        SYS_unlinkat | SYS_faccessat => vec![Value, Path, Value],
        SYS_openat | SYS_faccessat2 => vec![Value, Path, Value, Value],
        SYS_stat | SYS_lstat | SYS_statfs => vec![Path, Writes(STAT_SIZE)],
        SYS_fstat | SYS_fstatfs => vec![Value, Writes(STAT_SIZE)],
        SYS_newfstatat => vec![Value, Path, Writes(STAT_SIZE), Value],
        SYS_statx => vec![Value, Path, Value, Value, Writes(STAT_SIZE)],
        SYS_readlink => vec![Path, Writes(third), Value],
        SYS_utimensat => vec![Value, Path, Reads(2 * TIMESPEC_SIZE), Value],
        SYS_getcwd => vec![Writes(second), Value],
        SYS_getrandom => vec![Writes(second), Value, Value],
        SYS_pipe2 => vec![Writes(8), Value],
        SYS_uname | SYS_sysinfo => vec![Writes(size_of::<utsname>() as u64)],
        SYS_sched_getaffinity => vec![Value, Value, Writes(second)],
        SYS_time => vec![Writes(8)],
        SYS_times => vec![Writes(32)],
        SYS_clock_gettime => vec![Value, Writes(TIMESPEC_SIZE)],
        SYS_gettimeofday => vec![Writes(TIMESPEC_SIZE), Writes(8)],
        SYS_getrusage => vec![Value, Writes(STAT_SIZE)],
        SYS_prlimit64 => vec![Value, Value, Reads(16), Writes(16)],
        SYS_rt_sigaction => vec![Value, Reads(32), Writes(32), Value],
        SYS_rt_sigprocmask => vec![Value, Reads(8), Writes(8), Value],
        SYS_sigaltstack => vec![Reads(24), Writes(24)],
        SYS_ioctl if matches!(second, TCGETS | TIOCGWINSZ) => vec![Value; 2],
        SYS_fcntl => match second as i32 {
            F_GETFD | F_GETFL => vec![Value; 2],
            F_SETFD | F_SETFL | F_DUPFD | F_DUPFD_CLOEXEC => vec![Value; 3],
            F_GETLK | F_SETLK | F_SETLKW => vec![Value, Value, Reads(size_of::<flock>() as u64)],
            _ => return None,
        },
        _ => return None,
    })
}

fn round_up_to_pages(length: u64) -> u64 {
    length.checked_next_multiple_of(linux::PAGE_SIZE).unwrap_or(u64::MAX)
}

/// Collects the address ranges and the hash of a [`SyscallFootprint`], one argument at a time.
struct SyscallFootprintBuilder<'a> {
    tracee: &'a Tracee,
    memory: Vec<Range<u64>>,
    hasher: blake3::Hasher,
}

impl SyscallFootprintBuilder<'_> {
    fn add_argument(&mut self, address: u64, how: SyscallArgumentUse) -> Option<()> {
        self.hasher.update(&address.to_ne_bytes());
        let length = match how {
            SyscallArgumentUse::Value => 0,
            _ if address == 0 => 0,
            SyscallArgumentUse::Writes(length) => length,
            SyscallArgumentUse::Reads(length) => self.read(address, length)?.len() as u64,
            SyscallArgumentUse::Path => {
                let path = self.tracee.read_string(address).ok()?;
                self.hasher.update(&path).update(&[0]);
                path.len() as u64 + 1
            }
            SyscallArgumentUse::Gathers(count) | SyscallArgumentUse::Scatters(count) => {
                let vectors = self.read(address, count.checked_mul(16)?)?;
                for &[start, length] in vectors.as_chunks().0.as_chunks().0 {
                    let each = if matches!(how, SyscallArgumentUse::Gathers(_)) {
                        SyscallArgumentUse::Reads
                    } else {
                        SyscallArgumentUse::Writes
                    };
                    self.add_argument(u64::from_ne_bytes(start), each(u64::from_ne_bytes(length)))?;
                }
                vectors.len() as u64
            }
        };
        self.memory.push(address..address.checked_add(length)?);
        Some(())
    }

    fn read(&mut self, address: u64, length: u64) -> Option<Vec<u8>> {
        if length > MAX_READ_BYTES {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        self.tracee.read(address, &mut bytes).ok()?;
        self.hasher.update(&bytes);
        Some(bytes)
    }
}

impl SyscallFootprint {
    /// Computes the footprint of the system call that the tracee's next instruction makes. Returns `None` if it is not
    /// known.
    pub fn for_next_syscall(tracee: &Tracee) -> Option<Self> {
        let number = crate::x86_64::next_syscall_number(&tracee.registers);
        let arguments = tracee.registers.syscall_arguments();
        let mut builder = SyscallFootprintBuilder { tracee, memory: Vec::new(), hasher: blake3::Hasher::new() };
        builder.hasher.update(&number.to_ne_bytes());
        for (how, value) in argument_uses(number, arguments)?.into_iter().zip(arguments) {
            builder.add_argument(value, how)?;
        }
        if number == SYS_brk && arguments[0] != 0 {
            let heap = linux::maps::read(tracee.pid()).ok()?.into_iter().rfind(|mapping| mapping.is_named("[heap]"));
            builder.memory.extend(heap.map(|heap| arguments[0]..heap.range.end));
        }
        Some(Self { memory: builder.memory, digest: *builder.hasher.finalize().as_bytes().first_chunk()? })
    }
}
