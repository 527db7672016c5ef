//! Forks of an exact-mode run, which must behave exactly as a fresh run would.
//!
//! A fork is cheap while it shares its descriptors, its file tree and all processes but the running one with the run
//! that it was forked from, which must not advance meanwhile. Most forks that crash never need more. A fork gets its own
//! processes and descriptors before its first system call, and its own tree before it can change a file.

use super::descriptors::{DescriptorCopies, OpenDescriptor, list_descriptors};
use super::kernel_objects::EpollSetState;
use super::shared_memory::{SharedMappingSnapshot, mappings_to_copy};
use super::state::StateSharedWithParent;
use super::{ExactModeRun, MemoryDiff, SandboxedRunFiles};
use crate::kernel::fd_path;
use anyhow::{Context, Result};
use libc::*;
use linux::maps::{self, MemoryMapping};
use linux::tracee::{SCRATCH, Tracee};
use rustc_hash::FxHashMap;
use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

/// The error for a run with state that a fork cannot be given a copy of. The fault then needs a fresh run.
#[derive(Debug)]
pub struct UnforkableError;

impl fmt::Display for UnforkableError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the run cannot be forked here")
    }
}

impl std::error::Error for UnforkableError {}

/// Replaces the descriptors of one process with their copies, and moves it into a file tree if one is given.
fn install_copies(
    tracee: &mut Tracee,
    descriptors: &[OpenDescriptor],
    copies: &DescriptorCopies,
    new_files: Option<&SandboxedRunFiles>,
) -> Result<()> {
    let pid = tracee.pid();
    let own: Vec<_> = descriptors.iter().zip(&copies.sources).filter(|(descriptor, _)| descriptor.pid == pid).collect();
    let mut directories = Vec::new();
    if let Some(SandboxedRunFiles { tree, .. }) = new_files {
        directories = vec![File::open(tree.root())?, File::open(tree.outer_path(&fd_path(pid, AT_FDCWD)?))?];
    }
    let sent = own.iter().map(|(_, source)| &copies.files[**source]).chain(&directories);
    let received = tracee.send_descriptors(&sent.map(File::as_fd).collect::<Vec<_>>())?;
    for ((descriptor, _), &copy) in own.iter().zip(&received) {
        let arguments = [copy, descriptor.number, descriptor.flags & O_CLOEXEC];
        tracee.checked_syscall(SYS_dup3, &arguments.map(|argument| argument as u64))?;
    }
    if let [root, directory] = received[own.len()..] {
        tracee.write(SCRATCH, b".\0")?;
        tracee.checked_syscall(SYS_fchdir, &[root as u64])?;
        tracee.checked_syscall(SYS_chroot, &[SCRATCH])?;
        tracee.checked_syscall(SYS_fchdir, &[directory as u64])?;
    }
    tracee.close_all(&received)
}

impl ExactModeRun {
    /// Gets the run ready for [`fork`](Self::fork), given the current process's mappings. Returns false if a fork would
    /// not be independent of it, or would lose something: a signal that is about to be delivered, the memory that a
    /// child of `vfork` shares with its parent, or a mapping that cannot be copied.
    pub fn prepare_fork(&mut self, mappings: &[MemoryMapping]) -> Result<bool> {
        let Some(shared) = mappings_to_copy(mappings, &self.files.tree) else { return Ok(false) };
        let Ok(snapshots) = shared.iter().map(|mapping| SharedMappingSnapshot::read(&self.tracee, mapping)).collect()
        else {
            return Ok(false);
        };
        self.shared_mappings = snapshots;
        self.kernel.collect_pending_signals(&mut self.tracee)?;
        let tasks = &self.kernel.tasks;
        if tasks.deliverable_signal(tasks.current_thread(), self.tracee.signal_mask()?).is_some() {
            return self.kernel.queue_pending_signals(&mut self.tracee).map(|_| false);
        }
        Ok(!tasks.has_vfork_in_progress())
    }

    /// Forks a run that has been [prepared](Self::prepare_fork). This run must not advance while the fork exists.
    pub fn fork(&mut self) -> Result<Self> {
        let mut tracee = self.tracee.fork().context(UnforkableError)?;
        self.shared_mappings.iter().try_for_each(|shared| shared.make_private(&mut tracee)).context(UnforkableError)?;
        let mut kernel = self.kernel.clone();
        kernel.real_pids.insert(kernel.tasks.current_process_id(), tracee.pid());
        Ok(Self {
            tracee,
            translator_state: self.translator_state.clone(),
            files: self.files.clone(),
            access_log: None,
            kernel,
            effects: Default::default(),
            memory_faults: self.memory_faults.clone(),
            killed_children: self.killed_children.clone(),
            fault: None,
            thread_order: None,
            awaited_returns: Default::default(),
            switched_out: self.switched_out.clone(),
            contexts: self.contexts.clone(),
            process_switches: 0,
            own_usage: Default::default(),
            cpu_time_elsewhere: Duration::ZERO,
            shared_mappings: self.shared_mappings.clone(),
            sharing: StateSharedWithParent::Everything,
            ..*self
        })
    }

    /// Continues the run in a fork, and returns the original process as a checkpoint. Returns `None` if the run cannot
    /// be forked here.
    pub fn take_checkpoint(&mut self) -> Result<Option<Self>> {
        if !self.prepare_fork(&maps::read(self.tracee.pid())?)? {
            return Ok(None);
        }
        match self.fork().and_then(|mut fork| fork.unshare_descriptors().map(|()| fork)) {
            Err(error) if error.is::<UnforkableError>() => Ok(None),
            fork => Ok(Some(std::mem::replace(self, fork?))),
        }
    }

    /// Replaces this run with a fork of the checkpoint `golden` that has `words` written to its memory. `lag` is how
    /// many more instructions than the checkpoint this run counts as having executed.
    pub fn resume_from_checkpoint(&mut self, golden: &mut Self, words: &MemoryDiff, lag: i64) -> Result<()> {
        let mut fork = golden.fork()?;
        for &(address, word) in words {
            fork.tracee.poke(address, &word.to_ne_bytes())?;
        }
        fork.translator_state.count.instructions = golden.instructions().saturating_add_signed(lag);
        fork.slice_end = golden.slice_end.saturating_add_signed(lag);
        fork.preemptive_from = self.preemptive_from;
        fork.max_threads = self.max_threads;
        fork.max_stops = self.max_stops;
        fork.max_cpu_queries = self.max_cpu_queries;
        fork.tracee.watchdog.resident_limit = self.tracee.watchdog.resident_limit;
        fork.effects = std::mem::take(&mut self.effects);
        fork.tracee.watchdog.deadline = self.tracee.watchdog.deadline;
        fork.tracee.watchdog.cpu_limit = self.tracee.watchdog.cpu_limit;
        *self = Self { fast_forwarded: true, ..fork };
        Ok(())
    }

    /// Gives a fork its own processes and descriptors, unless it has them already.
    pub fn unshare_descriptors(&mut self) -> Result<()> {
        if self.sharing == StateSharedWithParent::Everything {
            self.unshare(false).context(UnforkableError)
        } else {
            Ok(())
        }
    }

    /// Gives a fork its own file tree and descriptors, unless it has them already. Under Landlock no file can change,
    /// so the tree stays shared.
    pub(super) fn unshare_tree(&mut self) -> Result<()> {
        if self.files.tree.uses_landlock() {
            return self.unshare_descriptors();
        }
        if self.sharing == StateSharedWithParent::Nothing {
            Ok(())
        } else {
            self.unshare(true).context(UnforkableError)
        }
    }

    /// Lets the files of a fork that has ended show what it wrote to its private copies of shared mappings.
    pub(super) fn keep_shared_memory(&mut self) -> Result<()> {
        if self.sharing == StateSharedWithParent::Everything {
            for shared in self.shared_mappings.clone().iter().filter(|shared| shared.is_file()) {
                if shared.has_changed_in(&self.tracee).context(UnforkableError)? {
                    return self.unshare_descriptors();
                }
            }
        }
        Ok(())
    }

    fn unshare(&mut self, needs_tree: bool) -> Result<()> {
        let is_first = self.sharing == StateSharedWithParent::Everything;
        if is_first {
            self.fork_other_processes()?;
        }
        let others: Vec<_> = self.switched_out.values().map(|process| process.tracee.clone()).collect();
        let mut others: Vec<_> = others.iter().map(|tracee| tracee.borrow_mut()).collect();
        let current = self.tracee.pid();
        // The running process comes last, since only it can have written to shared memory since the fork.
        let mut tracees: Vec<&mut Tracee> =
            others.iter_mut().map(|other| &mut **other).chain([&mut self.tracee]).collect();
        let (mut descriptors, mut shared) = (Vec::new(), Vec::new());
        for (index, tracee) in tracees.iter().enumerate() {
            // The pipes and sockets of a fork that has had its first copies are its own, whatever its tree.
            descriptors.extend(
                list_descriptors(tracee.pid())?.into_iter().filter(|open| is_first || !open.is_kernel_object()),
            );
            let mappings = match is_first && tracee.pid() == current {
                true => self.shared_mappings.iter().map(|snapshot| snapshot.mapping.clone()).collect(),
                false => mappings_to_copy(&maps::read(tracee.pid())?, &self.files.tree).context(UnforkableError)?,
            };
            for mapping in mappings.iter().filter(|_| is_first) {
                shared.push((index, SharedMappingSnapshot::read(tracee, mapping)?));
            }
        }
        let needs_tree = needs_tree
            || descriptors.iter().any(OpenDescriptor::can_modify_tree)
            || shared.iter().any(|(_, snapshot)| snapshot.is_file());
        let files = self.files.copy(needs_tree)?;
        let copies = DescriptorCopies::new(&descriptors, [&self.files, &files], &mut self.kernel.channels)?;
        let mut epoll_sets = Vec::new();
        for source in 0..copies.files.len() {
            // A child that has inherited a set may have closed what it watches, so the oldest process is asked first.
            let mut holders: Vec<_> =
                descriptors.iter().zip(&copies.sources).filter(|(_, other)| **other == source).collect();
            holders.sort_by_key(|(holder, _)| self.kernel.real_pids.values().position(|&pid| pid == holder.pid));
            let (holder, _) = holders[0];
            epoll_sets.extend(EpollSetState::read(holder, &descriptors)?.map(|state| (holder.pid, state)));
        }
        for tracee in &mut tracees {
            install_copies(tracee, &descriptors, &copies, needs_tree.then_some(&files))?;
            let pid = tracee.pid();
            epoll_sets.iter().filter(|(holder, _)| *holder == pid).try_for_each(|(_, state)| state.restore(tracee))?;
        }
        let mut shared_copies = FxHashMap::default();
        for (index, snapshot) in shared {
            snapshot.share_again(tracees[index], &files.tree, &mut shared_copies)?;
        }
        self.files = files;
        self.sharing = if needs_tree { StateSharedWithParent::Nothing } else { StateSharedWithParent::Tree };
        Ok(())
    }

    /// Replaces the processes that the fork still shares with the original run by forks of them.
    fn fork_other_processes(&mut self) -> Result<()> {
        for (&id, process) in &mut self.switched_out {
            let fork = process.tracee.borrow_mut().fork()?;
            self.kernel.real_pids.insert(id, fork.pid());
            process.tracee = Rc::new(fork.into());
            process.usage = Default::default();
        }
        Ok(())
    }
}
