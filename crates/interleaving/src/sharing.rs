//! Learns which words of memory and which files are shared: used by two threads, of which at least one writes.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

const WORDS_PER_PAGE: usize = 512;
const PAGE_BYTES: u64 = 8 * WORDS_PER_PAGE as u64;
/// The most pages that are followed, which take 160 MiB.
const MAX_PAGES: usize = 16 << 10;
/// The most shared words that are described for one site. Those of a large buffer are all alike.
const MAX_WORDS_PER_SITE: u32 = 64;
/// The most sites that are kept for one word.
const MAX_SITES_PER_WORD: usize = 512;

/// One access to memory.
#[derive(Clone, Copy)]
pub struct ProfiledAccess {
    pub thread: u32,
    /// A small number for the instruction.
    pub site: u32,
    /// A number for the address space, or for the file of a shared mapping.
    pub space: u64,
    /// The position in that.
    pub offset: u64,
    /// The address at which the thread has it.
    pub address: u64,
    pub writes: bool,
    /// Whether the instruction addresses its own stack frame.
    pub is_in_frame: bool,
}

/// The number of times that each thread has done something, from thread 1.
#[derive(Clone, Default)]
pub(crate) struct CountsByThread(pub Vec<u64>);

/// A word of memory that threads share.
#[derive(Default)]
pub(crate) struct SharedWord {
    /// The word's address, unless processes have it at different ones.
    pub address: Option<u64>,
    pub users: Vec<WordUser>,
    pub accesses: CountsByThread,
    /// Whether the word was written once it was shared. One that was not may only have been initialised for others.
    pub is_rewritten: bool,
}

/// An instruction that accesses a shared word.
#[derive(Clone, Copy)]
pub(crate) struct WordUser {
    pub site: u32,
    /// The thread that does so, or [`SEVERAL_THREADS`].
    pub thread: u32,
    pub writes: bool,
}

pub(crate) const SEVERAL_THREADS: u32 = 0;

/// What is known of the accesses of one instruction.
#[derive(Default)]
pub(crate) struct ProfiledSite {
    pub is_shared: bool,
    /// Whether the instruction has been executed, and addresses other memory than its own stack frame.
    pub could_share: bool,
    pub accesses: CountsByThread,
    shared_words: u32,
}

/// What is known of the system calls on one file.
#[derive(Default)]
pub(crate) struct ProfiledFile {
    pub calls: CountsByThread,
    pub is_changed: bool,
}

/// What is known of one word of memory.
#[derive(Clone, Copy, Default)]
enum WordState {
    #[default]
    Untouched,
    /// No access has conflicted with another yet.
    Unshared(UnsharedWord),
    /// Holds the word's index among those that are described, if it is one of them.
    Shared(Option<u32>),
}

#[derive(Clone, Copy)]
struct UnsharedWord {
    /// The only thread that has used the word, or [`SEVERAL_THREADS`] if they have only read it.
    owner: u32,
    /// The latest site that has read the word, and the latest that has written it, or [`NO_SITE`].
    sites: [u32; 2],
    is_in_frame: bool,
}

const NO_SITE: u32 = u32::MAX;

/// What the threads of a program have shared in the runs so far.
#[derive(Default)]
pub struct SharingProfile {
    pub(crate) runs: u64,
    pub(crate) words: Vec<SharedWord>,
    pub(crate) sites: Vec<ProfiledSite>,
    pub(crate) files: IndexMap<u64, ProfiledFile, FxBuildHasher>,
    pub(crate) calls: CountsByThread,
    pages: FxHashMap<(u64, u64), Box<[WordState; WORDS_PER_PAGE]>>,
}

impl CountsByThread {
    fn count(&mut self, thread: u32) {
        self.0.resize(self.0.len().max(thread as usize), 0);
        self.0[thread as usize - 1] += 1;
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own += other);
    }

    pub fn threads(&self) -> usize {
        self.0.iter().filter(|&&count| count > 0).count()
    }
}

impl SharingProfile {
    /// Begins another run. What is known to be shared stays so.
    pub fn begin_run(&mut self) {
        self.runs += 1;
        let words = self.pages.values_mut().flat_map(|page| page.iter_mut());
        words.filter(|word| matches!(word, WordState::Unshared(_))).for_each(|word| *word = WordState::Untouched);
    }

    /// Records a system call that another thread or process could notice, and the files that it is on.
    pub fn record_call(&mut self, thread: u32, files: &[u64], writes: bool) {
        self.calls.count(thread);
        for &file in files {
            let file = self.files.entry(file).or_default();
            file.calls.count(thread);
            file.is_changed |= writes;
        }
    }

    pub fn record_access(&mut self, access: ProfiledAccess) {
        let ProfiledAccess { thread, site, space, offset, address, writes, is_in_frame } = access;
        let Self { words, sites, pages, .. } = self;
        sites.resize_with(sites.len().max(site as usize + 1), ProfiledSite::default);
        sites[site as usize].accesses.count(thread);
        sites[site as usize].could_share = !is_in_frame;
        let key = (space, offset / PAGE_BYTES);
        if pages.len() >= MAX_PAGES && !pages.contains_key(&key) {
            return;
        }
        let page = pages.entry(key).or_insert_with(|| Box::new([WordState::Untouched; WORDS_PER_PAGE]));
        let state = &mut page[(offset % PAGE_BYTES / 8) as usize];
        let index = match *state {
            WordState::Shared(index) => index,
            WordState::Unshared(earlier) if earlier.conflicts_with(access) => {
                let user = |(site, writes)| WordUser { site, thread: earlier.owner, writes };
                let mut users = Vec::from_iter(earlier.sites.into_iter().zip([false, true]).map(user));
                users.retain(|user| user.site != NO_SITE);
                users.iter().for_each(|user| sites[user.site as usize].is_shared = true);
                let shared_words = &mut sites[site as usize].shared_words;
                *shared_words += 1;
                let index = (*shared_words <= MAX_WORDS_PER_SITE).then_some(words.len() as u32);
                let word = SharedWord { address: Some(address & !7), users, ..SharedWord::default() };
                words.extend(index.map(|_| word));
                *state = WordState::Shared(index);
                index
            }
            _ => {
                let mut word = match *state {
                    WordState::Unshared(word) if word.owner == thread => word,
                    WordState::Unshared(word) if !word.is_reused_by(access) => {
                        UnsharedWord { owner: SEVERAL_THREADS, ..word }
                    }
                    _ => UnsharedWord { owner: thread, sites: [NO_SITE; 2], is_in_frame },
                };
                word.sites[usize::from(writes)] = site;
                word.is_in_frame |= is_in_frame;
                *state = WordState::Unshared(word);
                return;
            }
        };
        sites[site as usize].is_shared = true;
        if let Some(word) = index.map(|index| &mut words[index as usize]) {
            word.accesses.count(thread);
            word.is_rewritten |= writes;
            word.address = word.address.filter(|&known| known == address & !7);
            let has_room = word.users.len() < MAX_SITES_PER_WORD;
            match word.users.iter_mut().find(|user| user.site == site) {
                Some(user) if user.thread != thread => user.thread = SEVERAL_THREADS,
                None if has_room => word.users.push(WordUser { site, thread, writes }),
                _ => {}
            }
        }
    }
}

impl UnsharedWord {
    /// Whether the word is on a stack that has passed to another thread, as that of a goroutine or of an ended thread does.
    fn is_reused_by(self, access: ProfiledAccess) -> bool {
        self.is_in_frame && access.is_in_frame
    }

    fn conflicts_with(self, access: ProfiledAccess) -> bool {
        self.owner != access.thread && (access.writes || self.sites[1] != NO_SITE) && !self.is_reused_by(access)
    }
}
