//! Copies of the pipes, socket pairs, event counters, timers and epoll sets of a run, for a fork.
//!
//! A copy has to behave exactly as the original would. Where that cannot be made sure of, the run is not forked.

use super::UnforkableError;
use super::descriptors::OpenDescriptor;
use crate::kernel::ChannelTable;
use anyhow::{Context, Result, bail, ensure};
use libc::*;
use linux::descriptors::{self, ready_events, send_buffer_usage};
use linux::tracee::{SCRATCH, SCRATCH_SIZE, Tracee};
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, tee};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, getsockopt, setsockopt, sockopt};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

const EPOLL_NAME: &str = "anon_inode:[eventpoll]";
const DO_NOT_WAIT: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;

fn new_pipe(capacity: i32) -> Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fcntl(&reader, FcntlArg::F_SETPIPE_SZ(capacity))?;
    Ok((reader, writer))
}

/// Creates a pipe with the capacity and the content of another, and returns its reading end.
///
/// A pipe is full when it has no buffer left, and a write can be appended only to a buffer that `write` has made. So
/// the copy refers to all buffers but the last, and gets the bytes of that one by a write.
pub(super) fn copy_pipe(old: &File) -> Result<File> {
    let capacity = fcntl(old, FcntlArg::F_GETPIPE_SZ)?;
    let (new, mut new_writer) = new_pipe(capacity)?;
    if ready_events(old, POLLIN)? & POLLIN != 0 {
        let (all, all_writer) = new_pipe(capacity)?;
        let (mut one, one_writer) = new_pipe(linux::PAGE_SIZE as i32)?;
        let length = tee(old, &all_writer, capacity as usize, DO_NOT_WAIT)?;
        let (mut moved, mut last) = (0, Vec::new());
        while moved < length {
            last.resize(splice(&all, None, &one_writer, None, length, DO_NOT_WAIT)?, 0);
            one.read_exact(&mut last)?;
            moved += last.len();
        }
        let before_last = length - last.len();
        ensure!(last.len() as u64 <= linux::PAGE_SIZE, UnforkableError);
        ensure!(before_last == 0 || tee(old, &new_writer, before_last, DO_NOT_WAIT)? == before_last, UnforkableError);
        new_writer.write_all(&last)?;
    }
    Ok(OwnedFd::from(new).into())
}

/// Copies an `eventfd` or a `timerfd`, or creates an empty epoll set.
pub(super) fn copy_event_source(descriptor: &OpenDescriptor) -> Result<File> {
    let info = &descriptor.info;
    Ok(match descriptor.name.to_str().unwrap_or_default() {
        "anon_inode:[eventfd]" => {
            // A kernel before 6.5 does not say whether it is a semaphore, which few programs ask for.
            let mut counter =
                descriptors::new_event_counter(info.field("eventfd-semaphore").is_ok_and(|is| is == "1"))?;
            counter.write_all(&info.number("eventfd-count", 16)?.to_ne_bytes())?;
            counter
        }
        "anon_inode:[timerfd]" => {
            let timer = descriptors::new_timer()?;
            if let expirations @ 1.. = info.number("ticks", 10)? {
                descriptors::set_timer_expirations(&timer, expirations)?;
            }
            timer
        }
        EPOLL_NAME => descriptors::new_epoll_set()?,
        _ => bail!(UnforkableError),
    })
}

/// Gives a new stream socket the unread bytes of `old`, by writing them to its peer. They must have been sent in one
/// write or one byte at a time, as by an event loop that wakes itself, so that they fill the peer's buffer as before.
fn copy_unread_bytes(old: &OpenDescriptor, old_peer: &OpenDescriptor, mut new_peer: &File) -> Result<()> {
    /// Every write takes at least this much of the sender's buffer.
    const MIN_USAGE_PER_WRITE: usize = 512;
    let socket = old.duplicate()?;
    let is_plain_stream = getsockopt(&socket, sockopt::SockType)? == SockType::Stream
        && !getsockopt(&socket, sockopt::PassCred)?
        && old.info.number("scm_fds", 10).is_ok_and(|count| count == 0);
    ensure!(is_plain_stream, UnforkableError);
    let mut bytes = [0; linux::PAGE_SIZE as usize];
    let length = socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)?;
    ensure!((1..bytes.len()).contains(&length), UnforkableError);
    let usage = send_buffer_usage(old_peer.duplicate()?)?;
    fcntl(new_peer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    for write in bytes[..length].chunks(if usage >= length * MIN_USAGE_PER_WRITE { 1 } else { length }) {
        new_peer.write_all(write)?;
    }
    ensure!(send_buffer_usage(new_peer)? == usage, UnforkableError);
    Ok(())
}

/// The copier of the sockets that `socketpair` has made. It holds the ends that it has not handed out yet, each
/// under the inode of the old one.
#[derive(Default)]
pub(super) struct SocketPairCopier(FxHashMap<u64, File>);

impl SocketPairCopier {
    /// Copies one end of a pair. `all` are the descriptors of the whole run.
    pub fn copy(&mut self, end: &OpenDescriptor, all: &[OpenDescriptor], channels: &mut ChannelTable) -> Result<File> {
        let (old, inode) = (end.duplicate()?, end.metadata.ino());
        if !self.0.contains_key(&inode) {
            let peer = channels.peer_of(inode).context(UnforkableError)?;
            let kind = getsockopt(&old, sockopt::SockType)?;
            let pair = socket::socketpair(AddressFamily::Unix, kind, None, SockFlag::SOCK_CLOEXEC)?;
            let [copy, other] = [pair.0, pair.1].map(File::from);
            channels.add_pair([copy.metadata()?.ino(), other.metadata()?.ino()]);
            let old_peer =
                all.iter().find(|other| other.metadata.file_type().is_socket() && other.metadata.ino() == peer);
            match old_peer {
                Some(old_peer) => {
                    for (reader, writer, new_writer) in [(end, old_peer, &other), (old_peer, end, &copy)] {
                        match ready_events(reader.duplicate()?, POLLIN | POLLRDHUP)? {
                            0 => {}
                            POLLIN => copy_unread_bytes(reader, writer, new_writer)?,
                            _ => bail!(UnforkableError),
                        }
                    }
                }
                None => {
                    let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
                    let is_at_end = || socket::recv(old.as_raw_fd(), &mut [0], flags) == Ok(0);
                    let events = ready_events(&old, POLLIN | POLLRDHUP)?;
                    ensure!(events == 0 || (events & POLLERR == 0 && is_at_end()), UnforkableError);
                }
            }
            self.0.extend([(inode, copy), (peer, other)]);
        }
        let copy = self.0.remove(&inode).context(UnforkableError)?;
        // The kernel doubles the size that it is given.
        setsockopt(&copy, sockopt::SndBuf, &(getsockopt(&old, sockopt::SndBuf)? / 2))?;
        setsockopt(&copy, sockopt::RcvBuf, &(getsockopt(&old, sockopt::RcvBuf)? / 2))?;
        setsockopt(&copy, sockopt::SendTimeout, &getsockopt(&old, sockopt::SendTimeout)?)?;
        setsockopt(&copy, sockopt::ReceiveTimeout, &getsockopt(&old, sockopt::ReceiveTimeout)?)?;
        setsockopt(&copy, sockopt::PassCred, &getsockopt(&old, sockopt::PassCred)?)?;
        Ok(copy)
    }
}

/// A descriptor that an epoll set watches.
struct EpollInterest {
    descriptor: i32,
    events: u32,
    data: u64,
}

/// What an epoll set watches, and whether a copy has to forget the events that it finds when it is filled.
pub(super) struct EpollSetState {
    descriptor: i32,
    interests: Vec<EpollInterest>,
    has_reported_all: bool,
}

impl EpollSetState {
    /// Reads the state of a descriptor, if it is an epoll set. `all` are the descriptors of the whole run.
    pub fn read(set: &OpenDescriptor, all: &[OpenDescriptor]) -> Result<Option<Self>> {
        if set.name.as_os_str() != EPOLL_NAME {
            return Ok(None);
        }
        let (mut interests, mut ready) = (Vec::new(), Vec::new());
        for line in set.info.lines().filter(|line| line.starts_with("tfd:")) {
            let words: Vec<_> = line.split([' ', ':', '\t']).filter(|word| !word.is_empty()).collect();
            let ["tfd", number, "events", events, "data", data, "pos", _, "ino", inode, ..] = words[..] else {
                bail!(UnforkableError);
            };
            let (descriptor, inode) = (number.parse()?, u64::from_str_radix(inode, 16)?);
            let (events, data) = (u32::from_str_radix(events, 16)?, u64::from_str_radix(data, 16)?);
            // A set goes on watching a file whose descriptor was closed, for as long as it has a duplicate.
            let is_target =
                |open: &&OpenDescriptor| (open.pid, open.number, open.metadata.ino()) == (set.pid, descriptor, inode);
            if ready_events(all.iter().find(is_target).context(UnforkableError)?.duplicate()?, events as i16)? != 0 {
                ready.push(events);
            }
            interests.push(EpollInterest { descriptor, events, data });
        }
        let has_reported_all = ready_events(set.duplicate()?, POLLIN)? == 0;
        // The kernel does not tell which of several ready descriptors have an edge that is still to be reported.
        let is_triggered_once = |events: &u32| events & (EPOLLET | EPOLLONESHOT) as u32 != 0;
        ensure!(has_reported_all || ready.len() == 1 || !ready.iter().any(is_triggered_once), UnforkableError);
        Ok(Some(Self { descriptor: set.number, interests, has_reported_all }))
    }

    /// Fills the empty set that has replaced this one in a process, once its other descriptors have been replaced too.
    pub fn restore(&self, tracee: &mut Tracee) -> Result<()> {
        let set = self.descriptor as u64;
        for EpollInterest { descriptor, events, data } in &self.interests {
            tracee.write(SCRATCH, &[&events.to_ne_bytes()[..], &data.to_ne_bytes()].concat())?;
            tracee.checked_syscall(SYS_epoll_ctl, &[set, EPOLL_CTL_ADD as u64, *descriptor as u64, SCRATCH])?;
        }
        let capacity = SCRATCH_SIZE / size_of::<epoll_event>() as u64;
        if self.has_reported_all {
            ensure!(tracee.checked_syscall(SYS_epoll_wait, &[set, SCRATCH, capacity, 0])? < capacity, UnforkableError);
        }
        Ok(())
    }
}
