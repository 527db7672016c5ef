//! Chooses the events of a run. A real program shares far too much for all of it to be interleaved at once, so each run
//! takes a part, and the program's own code is preferred to that of its runtime.

use crate::SharingProfile;
use crate::decision::MAX_EVENTS;
use crate::sharing::{CountsByThread, SEVERAL_THREADS, SharedWord, WordUser};
use rng::SeededRng;

/// How much a word that is written while it is shared is preferred to one that is only read by then.
const REWRITTEN_WORD_WEIGHT: u64 = 8;
/// How much a word that the program's own code shares between threads is preferred to one that it shares only with its
/// runtime, such as a garbage collector.
const OWN_CONFLICT_WEIGHT: u64 = 32;
/// How much more if that code writes the word in several threads.
const OWN_WRITERS_WEIGHT: u64 = 4;

/// What an instruction that touches shared memory belongs to. The most telling comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SiteRole {
    /// The program's own code, or a library that it has chosen.
    Own,
    /// An atomic instruction of a lock, a condition variable or the like.
    Synchronisation,
    /// Any other code of a language's runtime, such as an allocator or an interpreter.
    Runtime,
}

/// The system calls that are events, besides the exit of a process.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FocusedCalls {
    #[default]
    None,
    All,
    /// The calls on the file with this number.
    OnFile(u64),
}

/// The accesses and system calls that are the events of one run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleFocus {
    pub sites: Vec<u32>,
    /// Whether the accesses of own code that the profile has never reached are events too.
    pub has_unprofiled_sites: bool,
    /// Limits the sites to their accesses to the word at this address.
    pub word: Option<u64>,
    pub calls: FocusedCalls,
    /// The number of events that the run passes first, if it has more than it can stop at.
    pub events_to_pass: u64,
    /// The number of events that each thread has had in an average run of the profile, from thread 1.
    pub expected_events: Vec<u32>,
}

#[derive(Clone, Copy)]
enum FocusKind {
    /// The program's own shared accesses, its synchronisation and its system calls.
    Everything,
    /// The same with all the program's own accesses. In the profile, one worker of a pool may have got all the tasks.
    AllOwnAccesses,
    /// One word whose most telling site has this role.
    Word(SiteRole),
    /// The program's own sites that touch one word, at any address. They serve objects that other runs allocate elsewhere.
    SitesOfWord,
    File,
    Calls,
}

/// The focuses that runs of a program can draw.
pub struct FocusCatalogue {
    profile: SharingProfile,
    /// The role of each site that touches shared memory.
    roles: Vec<Option<SiteRole>>,
    /// The program's own sites that could do so in another run.
    unshared_own_sites: Vec<u32>,
    /// The index and the weight of each shared word, by the role of its most telling site.
    words_by_role: [Vec<(usize, u64)>; 3],
    shared_files: Vec<u64>,
    kinds: Vec<(FocusKind, u64)>,
}

impl FocusCatalogue {
    pub fn new(profile: SharingProfile, mut role_of: impl FnMut(u32) -> SiteRole) -> Self {
        let roles: Vec<_> = (0..).zip(&profile.sites).map(|(id, site)| site.is_shared.then(|| role_of(id))).collect();
        let unshared = (0..).zip(&profile.sites).filter(|(_, site)| site.could_share && !site.is_shared);
        let unshared_own_sites = unshared.map(|(id, _)| id).filter(|&id| role_of(id) == SiteRole::Own).collect();
        let mut words_by_role = [const { Vec::new() }; 3];
        for (index, word) in profile.words.iter().enumerate() {
            let role = word.users.iter().filter_map(|user| roles[user.site as usize]).min();
            words_by_role[role.unwrap_or(SiteRole::Runtime) as usize].push((index, weight_of(word, &roles)));
        }
        let shared_files = profile.files.iter().filter(|(_, file)| file.is_changed && file.calls.threads() > 1);
        let shared_files: Vec<_> = shared_files.map(|(&number, _)| number).collect();
        let mut catalogue = Self { profile, roles, unshared_own_sites, words_by_role, shared_files, kinds: Vec::new() };
        catalogue.kinds = catalogue.weighted_kinds();
        catalogue
    }

    fn weighted_kinds(&self) -> Vec<(FocusKind, u64)> {
        let [has_own, has_synchronisation, has_runtime] = self.words_by_role.each_ref().map(|words| !words.is_empty());
        let fits_in_run = |focus: ScheduleFocus| total(&focus.expected_events) <= MAX_EVENTS.into();
        let is_small = fits_in_run(self.everything_with(&[]));
        let is_small_with_unshared = fits_in_run(self.everything_with(&self.unshared_own_sites));
        let kinds = [
            (FocusKind::Everything, true, if is_small && has_own { 20 } else { 3 }),
            (
                FocusKind::AllOwnAccesses,
                !self.unshared_own_sites.is_empty(),
                if is_small_with_unshared { 6 } else { 2 },
            ),
            (FocusKind::Word(SiteRole::Own), has_own, 6),
            (FocusKind::SitesOfWord, has_own, 2),
            (FocusKind::Word(SiteRole::Synchronisation), has_synchronisation, 2),
            // All accesses of an interpreted program are those of its runtime.
            (FocusKind::Word(SiteRole::Runtime), has_runtime, if has_own { 1 } else { 12 }),
            (FocusKind::File, !self.shared_files.is_empty(), 6),
            (FocusKind::Calls, self.profile.calls.threads() > 1, 1),
        ];
        kinds.into_iter().filter(|&(_, applies, _)| applies).map(|(kind, _, weight)| (kind, weight)).collect()
    }

    /// Lists the sites that a focus can have, with the most telling first.
    pub fn sites(&self) -> Vec<u32> {
        let mut sites: Vec<_> = (0..).zip(&self.roles).filter_map(|(site, &role)| Some((role?, site))).collect();
        sites.sort();
        sites.into_iter().map(|(_, site)| site).chain(self.unshared_own_sites.iter().copied()).collect()
    }

    /// Lists the sites that have been executed.
    pub fn profiled_sites(&self) -> Vec<u32> {
        (0..).zip(&self.profile.sites).filter(|(_, site)| site.accesses.threads() > 0).map(|(id, _)| id).collect()
    }

    /// Lists the sites in the program's own code.
    pub fn own_sites(&self) -> Vec<u32> {
        let shared = (0..).zip(&self.roles).filter(|(_, role)| **role == Some(SiteRole::Own));
        shared.map(|(id, _)| id).chain(self.unshared_own_sites.iter().copied()).collect()
    }

    /// Returns the focus that tells most about a run, unless it has more events than a run can.
    pub fn most_telling(&self) -> Option<ScheduleFocus> {
        Some(self.everything_with(&[])).filter(|focus| total(&focus.expected_events) <= MAX_EVENTS.into())
    }

    pub fn draw(&self, rng: &mut SeededRng) -> ScheduleFocus {
        let (&(kind, _), _) = rng.choose_weighted(&self.kinds, |&(_, weight)| weight).expect("a kind always applies");
        let mut focus = match kind {
            FocusKind::Everything => self.everything_with(&[]),
            FocusKind::AllOwnAccesses => self.everything_with(&self.unshared_own_sites),
            FocusKind::Word(role) => {
                let word = self.draw_word(role, rng);
                let expected_events = self.per_run(&word.accesses);
                let sites = word.users.iter().map(|user| user.site).collect();
                ScheduleFocus {
                    sites,
                    has_unprofiled_sites: word.address.is_some(),
                    word: word.address,
                    expected_events,
                    ..Default::default()
                }
            }
            FocusKind::SitesOfWord => {
                let sites = self.draw_word(SiteRole::Own, rng).users.iter().map(|user| user.site);
                self.of_sites(
                    sites.filter(|&site| self.roles[site as usize] == Some(SiteRole::Own)),
                    FocusedCalls::None,
                )
            }
            FocusKind::File => {
                let file = self.shared_files[rng.below(self.shared_files.len() as u64) as usize];
                let expected_events = self.per_run(&self.profile.files[&file].calls);
                ScheduleFocus { calls: FocusedCalls::OnFile(file), expected_events, ..Default::default() }
            }
            FocusKind::Calls => self.of_sites([], FocusedCalls::All),
        };
        // A third of the windows are at the start and a third at the end, where threads are set up and taken down.
        let events = total(&focus.expected_events);
        let excess = if events > MAX_EVENTS.into() { events - u64::from(MAX_EVENTS) / 2 } else { 0 };
        focus.events_to_pass = rng.below(3 * excess).saturating_sub(excess).min(excess);
        focus
    }

    fn draw_word(&self, role: SiteRole, rng: &mut SeededRng) -> &SharedWord {
        let drawn = rng.choose_weighted(&self.words_by_role[role as usize], |&(_, weight)| weight);
        let (&(index, _), _) = drawn.expect("the role has a word");
        &self.profile.words[index]
    }

    fn everything_with(&self, further_sites: &[u32]) -> ScheduleFocus {
        let sites = (0..).zip(&self.roles).filter(|(_, role)| role.is_some_and(|role| role != SiteRole::Runtime));
        let sites = sites.map(|(site, _)| site).chain(further_sites.iter().copied());
        ScheduleFocus { has_unprofiled_sites: true, ..self.of_sites(sites, FocusedCalls::All) }
    }

    fn of_sites(&self, sites: impl IntoIterator<Item = u32>, calls: FocusedCalls) -> ScheduleFocus {
        let sites = Vec::from_iter(sites);
        let mut counts =
            if calls == FocusedCalls::All { self.profile.calls.clone() } else { CountsByThread::default() };
        sites.iter().for_each(|&site| counts.add(&self.profile.sites[site as usize].accesses));
        ScheduleFocus { sites, calls, expected_events: self.per_run(&counts), ..Default::default() }
    }

    fn per_run(&self, counts: &CountsByThread) -> Vec<u32> {
        counts.0.iter().map(|count| count.div_ceil(self.profile.runs).try_into().unwrap_or(u32::MAX)).collect()
    }
}

fn weight_of(word: &SharedWord, roles: &[Option<SiteRole>]) -> u64 {
    let own = || word.users.iter().filter(|user| roles[user.site as usize] == Some(SiteRole::Own));
    let are_rivals = |one: &WordUser, other: &WordUser| one.thread != other.thread || one.thread == SEVERAL_THREADS;
    let conflicts = |both_write: bool| {
        let rivals = || own().filter(|other| other.writes || !both_write);
        own().any(|user| user.writes && rivals().any(|other| are_rivals(user, other)))
    };
    let factors = [
        (word.is_rewritten, REWRITTEN_WORD_WEIGHT),
        (conflicts(false), OWN_CONFLICT_WEIGHT),
        (conflicts(true), OWN_WRITERS_WEIGHT),
    ];
    factors.into_iter().filter(|&(applies, _)| applies).map(|(_, factor)| factor).product()
}

fn total(events: &[u32]) -> u64 {
    events.iter().copied().map(u64::from).sum()
}
