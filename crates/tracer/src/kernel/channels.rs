//! What the tracer knows about a run's pipes and sockets, which have no names.

use super::SyscallHandlerContext;
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::os::unix::fs::MetadataExt;

/// The pipes and sockets of a run, by their real inode numbers.
#[derive(Clone, Default)]
pub(crate) struct ChannelTable {
    /// A number for each one that the program has asked about, which is the same in every run.
    numbers: FxHashMap<u64, u64>,
    /// The other end of each socket that `socketpair` has made.
    peers: FxHashMap<u64, u64>,
}

impl ChannelTable {
    pub(super) fn number_for(&mut self, inode: u64) -> u64 {
        let next = self.numbers.len() as u64 + 1;
        *self.numbers.entry(inode).or_insert(next)
    }

    pub fn peer_of(&self, inode: u64) -> Option<u64> {
        self.peers.get(&inode).copied()
    }

    pub fn add_pair(&mut self, [one, other]: [u64; 2]) {
        self.peers.extend([(one, other), (other, one)]);
    }

    /// Notes that a fork has replaced a pipe or a socket with a copy.
    pub fn replace(&mut self, old: u64, copy: u64) {
        self.peers.remove(&old);
        if let Some(number) = self.numbers.remove(&old) {
            self.numbers.insert(copy, number);
        }
    }
}

impl SyscallHandlerContext<'_> {
    pub(super) fn handle_socketpair(&mut self) -> Result<i64> {
        self.remote_syscall(self.number, &{ self.arguments })?;
        let [ends] = self.read_words(self.arguments[3])?;
        let inode = |descriptor| self.resolve_fd(descriptor).map(|found| found.metadata.ino());
        let pair = [inode(ends)?, inode(ends >> 32)?];
        self.kernel.channels.add_pair(pair);
        Ok(0)
    }
}
