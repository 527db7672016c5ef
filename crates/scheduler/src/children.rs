//! The end of a process, job control, and how a parent learns of them.

use crate::{INIT_PID, ProcessRunState, TaskId, VirtualProcess, VirtualTaskTable, WakeCondition};
use libc::*;
use linux::tracee::SignalInfo;

/// A change in the state of a process, which its parent can wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChildStatusChange {
    Exited(u8),
    /// This signal has killed the process.
    Killed(i32),
    /// This signal has stopped the process.
    Stopped(i32),
    Continued,
}

impl ChildStatusChange {
    /// The status as `wait4` stores it.
    pub fn wait_status(self) -> i32 {
        match self {
            Self::Exited(status) => i32::from(status) << 8,
            Self::Killed(signal) => signal,
            Self::Stopped(signal) => signal << 8 | 0x7f,
            Self::Continued => 0xffff,
        }
    }

    /// The details of `signal` when it reports this change of a child, which `waitid` also stores.
    pub fn signal_info(self, signal: i32, child: TaskId) -> SignalInfo {
        let (code, status) = match self {
            Self::Exited(status) => (CLD_EXITED, status.into()),
            Self::Killed(signal) => (CLD_KILLED, signal),
            Self::Stopped(signal) => (CLD_STOPPED, signal),
            Self::Continued => (CLD_CONTINUED, SIGCONT),
        };
        SignalInfo::new(signal, code, [child.into(), status as u64])
    }

    /// The option of `waitid` that asks for this kind of change.
    fn wait_option(self) -> i32 {
        match self {
            Self::Exited(_) | Self::Killed(_) => WEXITED,
            Self::Stopped(_) => WSTOPPED,
            Self::Continued => WCONTINUED,
        }
    }
}

/// The children that a call waits for.
#[derive(Clone, Copy)]
pub enum ChildSelector {
    Any,
    Process(TaskId),
    Group(TaskId),
}

impl VirtualTaskTable {
    fn selected_children(&self, selector: ChildSelector) -> impl Iterator<Item = &VirtualProcess> {
        self.processes().filter(|child| child.parent == self.current_process).filter(move |child| match selector {
            ChildSelector::Any => true,
            ChildSelector::Process(id) => child.id == id,
            ChildSelector::Group(group) => child.group == group,
        })
    }

    /// Whether the current process has any such child, alive or not.
    pub fn has_child(&self, selector: ChildSelector) -> bool {
        self.selected_children(selector).next().is_some()
    }

    /// Returns a child of the current process with a change that `waitid` would report with these options. Unless they
    /// include `WNOWAIT`, the change is consumed, and a child that has ended is removed.
    pub fn wait_for_child(&mut self, selector: ChildSelector, options: i32) -> Option<(TaskId, ChildStatusChange)> {
        let (id, change) = self.selected_children(selector).find_map(|child| {
            Some((child.id, child.unreported.filter(|change| change.wait_option() & options != 0)?))
        })?;
        if options & WNOWAIT == 0 {
            self.processes.get_mut(&id)?.unreported = None;
            self.processes.retain(|_, process| process.id != id || process.state != ProcessRunState::Zombie);
        }
        Some((id, change))
    }

    /// Ends the current process. If its parent `ignores_children`, it leaves no zombie.
    pub fn end_current_process(&mut self, change: ChildStatusChange, ignores_children: bool) {
        let id = self.current_process;
        self.threads.retain(|_, thread| thread.process != id);
        self.locks.release_process(id);
        self.release_vfork_parent(id);
        self.hand_over_children(id);
        let process = self.current_process_mut();
        process.state = ProcessRunState::Zombie;
        process.timers.clear();
        self.report_to_parent(id, change);
        if ignores_children || self.current_process().parent == INIT_PID {
            self.processes.remove(&id);
        }
    }

    /// Gives the children of a process that ends to the nearest subreaper, or else to init, which reaps them.
    fn hand_over_children(&mut self, parent: TaskId) {
        let mut ancestors = std::iter::successors(self.process(parent), |process| self.process(process.parent)).skip(1);
        let adopter = ancestors.find(|ancestor| ancestor.is_subreaper).map_or(INIT_PID, |ancestor| ancestor.id);
        let children: Vec<_> = self.processes().filter(|child| child.parent == parent).map(|child| child.id).collect();
        for id in children {
            let Some(child) = self.processes.get_mut(&id) else { continue };
            child.parent = adopter;
            match (child.state, child.unreported, child.parent_death_signal) {
                (ProcessRunState::Zombie, Some(change), _) if adopter != INIT_PID => self.report_to_parent(id, change),
                (ProcessRunState::Zombie, ..) => drop(self.processes.remove(&id)),
                (.., 0) => {}
                (.., signal) => self.signal_process(id, SignalInfo::new(signal, SI_USER, [parent.into(), 0])),
            }
        }
    }

    /// Stops the current process because of a signal.
    pub fn stop_current_process(&mut self, signal: i32) {
        self.current_process_mut().state = ProcessRunState::Stopped;
        self.report_to_parent(self.current_process, ChildStatusChange::Stopped(signal));
    }

    pub(crate) fn report_to_parent(&mut self, id: TaskId, change: ChildStatusChange) {
        let Some(child) = self.processes.get_mut(&id) else { return };
        child.unreported = Some(change);
        let signal = if child.state == ProcessRunState::Zombie { child.exit_signal } else { SIGCHLD };
        let parent = child.parent;
        let waiting = self.threads.values_mut().filter(|thread| thread.process == parent);
        for call in
            waiting.filter_map(|thread| thread.blocked.as_mut()).filter(|call| call.until == WakeCondition::Child)
        {
            call.until = WakeCondition::Woken;
        }
        if signal != 0 {
            self.signal_process(parent, change.signal_info(signal, id));
        }
    }
}
