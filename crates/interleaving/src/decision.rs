//! What an [`Interleaver`](crate::Interleaver) is told of a run, and what it answers. Threads are given by their numbers,
//! from 1, and times in virtual nanoseconds.

/// The most events in a run. Its threads then simply take turns, which bounds its cost and makes every schedule fair.
pub(crate) const MAX_EVENTS: u32 = 1000;
/// The longest that a thread which could run is kept waiting so that a timeout expires. A busy machine does as much.
pub(crate) const MAX_STALL: u64 = 20_000_000;

/// A memory access or a system call that a thread is about to make.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SwitchEvent {
    /// A number for the instruction.
    pub site: u64,
    /// A number for the word of memory or the file.
    pub object: u64,
    pub writes: bool,
    /// Whether the event ends the thread's whole process.
    pub is_exit: bool,
    /// A hash of the thread's registers, which comes again and again in a spin loop.
    pub state_hash: u64,
}

/// Why a thread has stopped running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TurnEnd {
    /// The thread has blocked or ended, or time has passed in which no thread ran.
    Blocked,
    Yielded,
    SliceUsedUp,
    Event(SwitchEvent),
}

/// The state of a run in which the next thread has to be chosen.
#[derive(Clone, Copy)]
pub struct DecisionPoint<'a> {
    /// The thread that has run last.
    pub thread: u32,
    pub end: TurnEnd,
    /// The threads that can run, in ascending order.
    pub runnable: &'a [u32],
    pub now: u64,
    /// The time of the next timeout or timer.
    pub next_deadline: Option<u64>,
}

/// What happens next in a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SchedulingDecision {
    Run(u32),
    /// No thread runs until the next deadline.
    Wait,
}

/// Identifies one event of a thread in a way that seldom depends on what the other threads do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EventPosition {
    pub site: u64,
    /// How often the thread has come to the site, including this time.
    pub occurrence: u32,
}

/// One stretch of a schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadTurn {
    pub decision: SchedulingDecision,
    /// The event before which a switch is forced. Without one, the thread runs until it blocks, yields, ends or has used
    /// up its slice.
    pub until: Option<EventPosition>,
}

impl DecisionPoint<'_> {
    /// The next runnable thread in round-robin order. There has to be one.
    pub(crate) fn next_in_rotation(&self) -> u32 {
        self.runnable.iter().copied().find(|&thread| thread > self.thread).unwrap_or(self.runnable[0])
    }
}

impl SchedulingDecision {
    /// The thread that runs next, if one does.
    pub fn thread(self) -> Option<u32> {
        match self {
            Self::Run(thread) => Some(thread),
            Self::Wait => None,
        }
    }
}

impl ThreadTurn {
    pub(crate) fn unlimited(decision: SchedulingDecision) -> Self {
        Self { decision, until: None }
    }
}
