//! The table of a run's threads and processes, and their creation.

use crate::schedule::ScheduleState;
use crate::{
    FileLockTable, INIT_PID, MAIN_PID, ProcessImage, ProcessRunState, TaskId, VirtualProcess, VirtualThread,
    VirtualTimerId,
};
use std::collections::BTreeMap;

/// All threads and processes of a run, of which one thread is the current one.
#[derive(Clone, Debug, PartialEq)]
pub struct VirtualTaskTable {
    pub(crate) threads: BTreeMap<TaskId, VirtualThread>,
    pub(crate) processes: BTreeMap<TaskId, VirtualProcess>,
    /// The thread that runs or that ran last. It may have exited.
    pub(crate) current_thread: TaskId,
    pub(crate) current_process: TaskId,
    pub(crate) schedule: ScheduleState,
    pub locks: FileLockTable,
    threads_created: u32,
    processes_created: u32,
    images_created: u64,
}

impl VirtualTaskTable {
    /// Creates the table of a program that has just started. `seed` decides the schedule.
    pub fn new(seed: u64) -> Self {
        let thread = VirtualThread { id: MAIN_PID, process: MAIN_PID, ..VirtualThread::default() };
        let process = VirtualProcess {
            id: MAIN_PID,
            number: 1,
            parent: INIT_PID,
            group: MAIN_PID,
            session: MAIN_PID,
            ..VirtualProcess::default()
        };
        Self {
            threads: [(MAIN_PID, thread)].into(),
            processes: [(MAIN_PID, process)].into(),
            current_thread: MAIN_PID,
            current_process: MAIN_PID,
            schedule: ScheduleState::new(seed),
            locks: FileLockTable::default(),
            threads_created: 1,
            processes_created: 1,
            images_created: 0,
        }
    }

    pub fn current_thread_id(&self) -> TaskId {
        self.current_thread
    }

    pub fn current_process_id(&self) -> TaskId {
        self.current_process
    }

    /// The current thread. It must not have exited.
    pub fn current_thread(&self) -> &VirtualThread {
        &self.threads[&self.current_thread]
    }

    pub fn current_thread_mut(&mut self) -> &mut VirtualThread {
        self.threads.get_mut(&self.current_thread).expect("the current thread has not exited")
    }

    /// The current thread's process. It must not have ended.
    pub fn current_process(&self) -> &VirtualProcess {
        &self.processes[&self.current_process]
    }

    pub fn current_process_mut(&mut self) -> &mut VirtualProcess {
        self.processes.get_mut(&self.current_process).expect("the current process has not ended")
    }

    pub fn thread(&self, id: TaskId) -> Option<&VirtualThread> {
        self.threads.get(&id)
    }

    /// Looks up a process, which may be a zombie.
    pub fn process(&self, id: TaskId) -> Option<&VirtualProcess> {
        self.processes.get(&id)
    }

    pub fn process_mut(&mut self, id: TaskId) -> Option<&mut VirtualProcess> {
        self.processes.get_mut(&id)
    }

    /// The threads that have not exited, in order of creation.
    pub fn threads(&self) -> impl Iterator<Item = &VirtualThread> {
        self.threads.values()
    }

    pub fn threads_of(&self, process: TaskId) -> impl Iterator<Item = &VirtualThread> {
        self.threads().filter(move |thread| thread.process == process)
    }

    /// The processes, zombies included, in order of creation.
    pub fn processes(&self) -> impl Iterator<Item = &VirtualProcess> {
        self.processes.values()
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    /// The number of threads that the run has had in all, in any process.
    pub fn threads_created(&self) -> u32 {
        self.threads_created
    }

    pub fn processes_created(&self) -> u32 {
        self.processes_created
    }

    /// The number of forks and execs so far.
    pub fn images_created(&self) -> u64 {
        self.images_created
    }

    fn next_id(&mut self) -> TaskId {
        self.threads_created += 1;
        MAIN_PID + self.threads_created - 1
    }

    /// Adds a thread to the current process. It inherits the current thread's signal mask.
    pub fn add_thread(&mut self) -> &mut VirtualThread {
        let id = self.next_id();
        let VirtualThread { process, signal_mask, .. } = *self.current_thread();
        self.threads.entry(id).or_insert(VirtualThread { id, process, signal_mask, ..VirtualThread::default() })
    }

    /// Adds a child of the current process, and returns its only thread. If it `shares_memory`, the parent is suspended
    /// until the child loads a program or ends.
    pub fn add_process(&mut self, exit_signal: i32, shares_memory: bool) -> &mut VirtualThread {
        let id = self.next_id();
        self.processes_created += 1;
        self.images_created += 1;
        let VirtualThread { signal_mask, signal_stack, .. } = *self.current_thread();
        // The real kernel drops the signal stack of a child that shares memory.
        let signal_stack = signal_stack.filter(|_| !shares_memory);
        let parent = self.current_process();
        let child = VirtualProcess {
            id,
            number: self.processes_created,
            parent: parent.id,
            group: parent.group,
            session: parent.session,
            image: ProcessImage { id: self.images_created, parent_id: parent.image.id, ..parent.image },
            exit_signal,
            has_signal_descriptor: parent.has_signal_descriptor,
            loaded_signal_stack: signal_stack,
            ..VirtualProcess::default()
        };
        self.locks.inherit(self.current_process, id);
        self.processes.insert(id, child);
        if shares_memory {
            self.current_process_mut().state = ProcessRunState::InVfork(id);
        }
        let thread = VirtualThread { id, process: id, signal_mask, signal_stack, ..VirtualThread::default() };
        self.threads.entry(id).or_insert(thread)
    }

    /// Removes the current thread, which has exited. Its process has other threads.
    pub fn remove_current_thread(&mut self) {
        self.threads.remove(&self.current_thread);
    }

    /// Records that the current process has loaded a program. Its other threads vanish, and the current one takes over
    /// the id of the process.
    pub fn load_image(&mut self, stack_base: u64) {
        let id = self.current_process;
        let VirtualThread { signal_mask, pending, .. } = std::mem::take(self.current_thread_mut());
        self.threads.remove(&self.current_thread);
        self.threads.retain(|_, thread| thread.process != id);
        self.threads.insert(id, VirtualThread { id, process: id, signal_mask, pending, ..VirtualThread::default() });
        self.current_thread = id;
        self.images_created += 1;
        let image = ProcessImage { id: self.images_created, parent_id: 0, stack_base };
        let process = self.current_process_mut();
        process.image = image;
        process.loaded_signal_stack = None;
        process.timers.retain(|timer, _| !matches!(timer, VirtualTimerId::Posix(_)));
        self.release_vfork_parent(id);
    }

    pub(crate) fn release_vfork_parent(&mut self, child: TaskId) {
        for process in self.processes.values_mut().filter(|process| process.state == ProcessRunState::InVfork(child)) {
            process.state = ProcessRunState::Running;
        }
    }

    /// Whether any process shares its memory with a child.
    pub fn has_vfork_in_progress(&self) -> bool {
        self.processes().any(|process| matches!(process.state, ProcessRunState::InVfork(_)))
    }
}
