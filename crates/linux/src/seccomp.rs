//! Builds seccomp filters. The BPF is written by hand because rules must see the address that a call comes from, which
//! libraries do not offer.

use crate::check_errno;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

/// The ptrace event data that marks a call of the 32-bit ABI, whose numbers mean other calls.
pub(crate) const COMPAT_SYSCALL: u32 = 1;

/// What a seccomp filter does with a system call.
#[derive(Clone, Copy)]
pub enum SeccompAction {
    Allow,
    /// Stops the process for its tracer.
    Trace,
    /// Blocks the call until a [`SeccompListener`] answers it.
    Notify,
    /// Fails the call with this `errno`. With 0, the call succeeds without being made.
    Fail(i32),
}

/// A test that a seccomp rule makes on a system call.
#[derive(Clone, Copy)]
pub enum SeccompCondition {
    Syscall(i64),
    /// `ArgumentEquals(index, value)` holds if the low 32 bits of that system call argument equal `value`.
    ArgumentEquals(u32, u32),
    /// `ArgumentHasBits(index, bits)` holds if the low 32 bits of that system call argument have any of `bits` set.
    ArgumentHasBits(u32, u32),
    /// The instruction after the call is at this address.
    ReturnsTo(u64),
    /// The call comes from the same aligned 4 GiB of the address space as this address.
    CalledNear(u64),
}

/// A seccomp filter made of rules in order. The first rule whose conditions all hold decides.
#[derive(Clone)]
pub struct SeccompFilter(Vec<sock_filter>);

const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const IP_OFFSET: u32 = 8;
const ARGS_OFFSET: u32 = 16;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

fn statement(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

impl Default for SeccompFilter {
    fn default() -> Self {
        Self(vec![
            statement(BPF_LD | BPF_W | BPF_ABS, ARCH_OFFSET, 0, 0),
            statement(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
            statement(BPF_RET | BPF_K, libc::SECCOMP_RET_TRACE | COMPAT_SYSCALL, 0, 0),
        ])
    }
}

impl SeccompFilter {
    /// Appends a rule that takes `action` if all `conditions` hold.
    pub fn rule(mut self, conditions: &[SeccompCondition], action: SeccompAction) -> Self {
        let high = |address: u64| (IP_OFFSET + 4, BPF_JEQ, (address >> 32) as u32);
        let tests: Vec<_> = conditions
            .iter()
            .flat_map(|&condition| match condition {
                SeccompCondition::Syscall(number) => vec![(NUMBER_OFFSET, BPF_JEQ, number as u32)],
                SeccompCondition::ArgumentEquals(index, value) => vec![(ARGS_OFFSET + 8 * index, BPF_JEQ, value)],
                SeccompCondition::ArgumentHasBits(index, bits) => vec![(ARGS_OFFSET + 8 * index, BPF_JSET, bits)],
                SeccompCondition::ReturnsTo(address) => vec![high(address), (IP_OFFSET, BPF_JEQ, address as u32)],
                SeccompCondition::CalledNear(address) => vec![high(address)],
            })
            .collect();
        for (index, &(field, comparison, value)) in tests.iter().enumerate() {
            let past_rule = 2 * (tests.len() - index) - 1;
            self.0.push(statement(BPF_LD | BPF_W | BPF_ABS, field, 0, 0));
            self.0.push(statement(BPF_JMP | comparison | BPF_K, value, 0, past_rule as u8));
        }
        let verdict = match action {
            SeccompAction::Allow => libc::SECCOMP_RET_ALLOW,
            SeccompAction::Trace => libc::SECCOMP_RET_TRACE,
            SeccompAction::Notify => libc::SECCOMP_RET_USER_NOTIF,
            SeccompAction::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        };
        self.0.push(statement(BPF_RET | BPF_K, verdict, 0, 0));
        self
    }

    /// Appends the last rule, for the calls that no other rule matches.
    pub fn otherwise(self, action: SeccompAction) -> Self {
        self.rule(&[], action)
    }

    /// Applies the filter to this process and to all that it starts.
    pub fn install(&self) -> io::Result<()> {
        self.install_with(0).map(drop)
    }

    /// Applies the filter to this process and to all that it starts, and returns the listener for its `Notify` rules.
    pub fn install_with_listener(&self) -> io::Result<SeccompListener> {
        let descriptor = self.install_with(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(SeccompListener(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    fn install_with(&self, flags: u64) -> io::Result<i64> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: `program` points to `len` instructions, which the kernel only reads.
        check_errno(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, INSTALL_FLAGS | flags, &program)
        })
    }

    /// Starts a filter that lets calls of the 32-bit ABI through, for processes that no tracer contains.
    pub fn allowing_32_bit() -> Self {
        let mut filter = Self::default();
        filter.0[2].k = libc::SECCOMP_RET_ALLOW;
        filter
    }

    /// Encodes the filter as a `sock_fprog` and its instructions, to be placed at `address` in another process.
    pub(crate) fn serialize_at(&self, address: u64) -> Vec<u8> {
        let word =
            |i: &sock_filter| u64::from(i.code) | u64::from(i.jt) << 16 | u64::from(i.jf) << 24 | u64::from(i.k) << 32;
        [self.0.len() as u64, address + 16]
            .into_iter()
            .chain(self.0.iter().map(word))
            .flat_map(u64::to_ne_bytes)
            .collect()
    }
}

/// Receives and answers the system calls that a seccomp filter's `Notify` rules hold up.
pub struct SeccompListener(pub(crate) OwnedFd);

impl SeccompListener {
    /// Waits until a call is held up. Returns false once no process has the filter any more.
    pub fn wait_for_call(&self) -> io::Result<bool> {
        let mut entry = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        poll(&mut entry, PollTimeout::NONE)?;
        Ok(entry[0].revents().is_some_and(|events| !events.contains(PollFlags::POLLHUP)))
    }

    /// Waits for a call, and completes it with the `errno` that `answer` returns, where 0 is success.
    pub fn handle_next(&self, answer: impl FnOnce() -> i32) -> io::Result<()> {
        let mut call = [0u64; size_of::<libc::seccomp_notif>() / 8];
        // SAFETY: `call` is zeroed, as the kernel demands, and has the size of `seccomp_notif`.
        check_errno(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
        let response = libc::seccomp_notif_resp { id: call[0], val: 0, error: -answer(), flags: 0 };
        // SAFETY: the request only reads `response`.
        check_errno(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) }).map(drop)
    }
}

/// The flags for installing a filter. Without them, older kernels slow a filtered process down with a speculation
/// barrier.
pub(crate) const INSTALL_FLAGS: u64 = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
