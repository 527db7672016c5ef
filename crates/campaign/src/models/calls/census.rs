//! Looks at each system call of a golden run, before and after it is made.

use super::failures::Handlers;
use super::signatures::{self, Family, Signature};
use super::subject::{Loss, Request};
use super::tally::Tally;
use super::{CallModel, paths};
use crate::globs::Globs;
use crate::models::{Blow, Listed, Listing, Tools};
use crate::run::{Ending, Progress, Run};
use crate::stacks::Stacks;
use anyhow::Result;
use clock::{Clock, Until};
use linux::process::Pid;
use linux::tracee::Tracee;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// A call of the golden run that succeeded.
pub struct Seen {
    pub request: Request,
    pub result: i64,
    pub handlers: Handlers,
    /// For a call that flushes a file, the latest write to it since the last such call.
    pub unflushed: Option<Loss>,
    /// Its files, as rows name them.
    pub shown: Option<String>,
    moment: u64,
    likeness: u64,
}

/// The process that makes a call.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// Differs after each fork and exec.
    pub image: u64,
    /// The image that it is a fork of.
    pub parent_image: u64,
    pub program: &'a Path,
}

struct Image {
    stacks: Stacks,
    /// Signals with a handler, and with one that does not restart calls.
    handled: [u64; 2],
}

/// What becomes of a call if it succeeds.
struct Pending {
    wanted: Option<(u64, Seen)>,
    /// A file, and the write to it that is then unflushed, if any.
    file: Option<((u64, u64), Option<Loss>)>,
}

pub struct Census {
    tools: Tools,
    families: Vec<Family>,
    paths: Globs,
    images: FxHashMap<u64, Image>,
    unflushed: FxHashMap<(u64, u64), Loss>,
    pending: FxHashMap<Pid, Pending>,
    /// How many calls there have been of each likeness.
    counts: FxHashMap<u64, u64>,
    tally: Tally<Seen>,
    calls: u64,
}

impl Census {
    pub fn new(tools: &Tools) -> Result<Self> {
        let names = &tools.spec.calls.names;
        let families = match names.is_empty() {
            true => signatures::all().map(|call| call.family).collect(),
            false => names.iter().flat_map(|name| signatures::families_named(name)).collect(),
        };
        let (images, unflushed, pending, counts, calls) = Default::default();
        let (paths, tally) = (paths(&tools.spec)?, Tally::new(tools));
        Ok(Self { tools: tools.clone(), families, paths, images, unflushed, pending, counts, tally, calls })
    }

    fn follows_writes(&self) -> bool {
        self.families.contains(&Family::Close) || self.families.contains(&Family::Sync)
    }

    fn needs(&self, family: Family) -> bool {
        self.families.contains(&family)
            || (self.follows_writes() && matches!(family, Family::Write | Family::Close | Family::Sync))
    }

    pub fn traced_calls(&self) -> Vec<i64> {
        let needed = signatures::all().filter(|call| self.needs(call.family));
        needed.map(|call| call.number).chain([libc::SYS_rt_sigaction]).collect()
    }

    fn image(&mut self, caller: Caller) -> &mut Image {
        let handled = self.images.get(&caller.parent_image).map_or([0; 2], |parent| parent.handled);
        self.images.entry(caller.image).or_insert_with(|| Image { stacks: Stacks::new(&self.tools.objects), handled })
    }

    /// A name with only the lengths of its temporary parts, which the C library draws from the real clock.
    fn steady(&self, name: &Path) -> PathBuf {
        if !self.tools.timed || !name.is_absolute() || name.starts_with("/proc") || name.exists() {
            return name.into();
        }
        let part = name.file_name().unwrap_or_default();
        let above = name.parent().map(|above| self.steady(above)).unwrap_or_default();
        if self.tools.made_names.contains(part) { above.join(part) } else { above.join("X".repeat(part.len())) }
    }

    /// The call that a thread is about to make, unless it is the loader's, with what it has in common with the calls
    /// like it and how many of those came before. That is all by which a call is known again in timed mode.
    pub fn identify(&mut self, tracee: &Tracee, caller: Caller, number: i64) -> Result<Option<(Request, u64, u64)>> {
        let Some(signature) = Signature::of(number).filter(|call| self.needs(call.family)) else { return Ok(None) };
        let with_loader = self.tools.spec.calls.loader;
        if !with_loader && self.image(caller).stacks.locate(tracee, tracee.registers.rip)?.is_in_loader() {
            return Ok(None);
        }
        let request = Request::of(tracee, signature);
        let names = request.names.iter().map(PathBuf::as_path).chain([caller.program]);
        let likeness = FxBuildHasher.hash_one((number, names.map(|name| self.steady(name)).collect::<Vec<_>>()));
        let earlier = *self.counts.entry(likeness).and_modify(|count| *count += 1).or_insert(0);
        Ok(Some((request, likeness, earlier)))
    }

    /// `instructions` is the count so far, unless the run is timed. True if [`after`](Self::after) has to follow.
    pub fn before(&mut self, tracee: &Tracee, caller: Caller, number: i64, instructions: Option<u64>) -> Result<bool> {
        self.calls += 1;
        if number == libc::SYS_rt_sigaction {
            self.image(caller).note_handler(tracee);
        }
        let Some((request, likeness, earlier)) = self.identify(tracee, caller, number)? else { return Ok(false) };
        let (family, mut file, mut unflushed) = (request.family(), None, None);
        if self.follows_writes()
            && matches!(family, Family::Write | Family::Close | Family::Sync)
            && (family == Family::Sync || request.flags & libc::O_ACCMODE != libc::O_RDONLY)
            && let Some(identity) = request.identity(tracee)
        {
            let is_buffered = family == Family::Write && request.flags & (libc::O_DSYNC | libc::O_DIRECT) == 0;
            file = Some((identity, is_buffered.then(|| request.loss(tracee)).flatten()));
            unflushed = self.unflushed.get(&identity).filter(|_| family != Family::Write).cloned();
        }
        let mut wanted = None;
        if self.families.contains(&family) && request.is_among(&self.paths) {
            let image = self.image(caller);
            let (frames, [any, interrupting]) = (image.stacks.backtrace(tracee)?, image.handled.map(|set| set != 0));
            let names = request.names.iter().map(|name| self.paths.relative(name).to_string_lossy());
            let shown = Some(names.collect::<Vec<_>>().join(", ")).filter(|shown| !shown.is_empty());
            let site = self.tally.site_of(&frames, (number, request.medium, unflushed.is_some()));
            let (handlers, moment) = (Handlers { any, interrupting }, instructions.unwrap_or(earlier));
            wanted = site.map(|site| (site, Seen { request, result: 0, handlers, unflushed, shown, moment, likeness }));
        }
        self.pending.insert(tracee.pid(), Pending { wanted, file });
        Ok(true)
    }

    pub fn after(&mut self, thread: Pid, result: i64) {
        let Some(Pending { wanted, file }) = self.pending.remove(&thread).filter(|_| !(-4095..0).contains(&result))
        else {
            return;
        };
        match file {
            Some((identity, Some(loss))) if result > 0 => drop(self.unflushed.insert(identity, loss)),
            Some((identity, None)) => drop(self.unflushed.remove(&identity)),
            _ => {}
        }
        if let Some((site, seen)) = wanted {
            self.tally.add(site, Seen { result, ..seen });
        }
    }

    pub fn list(self, model: &Rc<dyn CallModel>) -> Listing {
        let faults_of = |seen: &Seen| {
            let mut shots = model.faults(seen);
            for shot in &mut shots {
                (shot.label.call, shot.label.path) = (Some(seen.request.signature.name().into()), seen.shown.clone());
                if let Blow::SystemCall(fault) = &mut shot.blow {
                    fault.likeness = seen.likeness;
                }
            }
            shots.into_iter().map(|shot| Listed { moment: seen.moment, shot }).collect()
        };
        Listing { calls: self.calls, ..self.tally.list(faults_of) }
    }

    /// Takes a golden run under the clock to its end.
    pub fn follow(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Ending> {
        loop {
            if let Progress::Ended(ending) = run.advance(clock, Until { next_call: true, ..Until::END })? {
                return Ok(ending);
            }
            let number = i64::from(run.tracee.registers.rax as i32);
            let caller = Caller { image: run.images, parent_image: 0, program: Path::new("") };
            self.before(&run.tracee, caller, number, Some(run.instructions()))?;
            let returns_to = run.tracee.registers.rip + 2;
            if let Progress::Ended(ending) = run.advance(clock, Until::instructions(run.instructions() + 1))? {
                return Ok(ending);
            }
            let result = match run.tracee.registers {
                _ if run.images != caller.image => 0,
                registers if registers.rip == returns_to => registers.rax as i64,
                _ => -i64::from(libc::EINTR),
            };
            self.after(run.tracee.pid(), result);
        }
    }
}

impl Image {
    fn note_handler(&mut self, tracee: &Tracee) {
        let [signal, action, ..] = tracee.registers.call_arguments();
        // Nothing sends these while a call waits. The last two are the C library's own.
        let is_synchronous = matches!(
            signal as i32,
            libc::SIGILL | libc::SIGTRAP | libc::SIGABRT | libc::SIGBUS | libc::SIGFPE | libc::SIGSEGV | 32 | 33
        );
        if let (Ok([handler, flags]), 1..=64, false) = (tracee.read_words(action), signal, is_synchronous) {
            let is_handled = handler > libc::SIG_IGN as u64;
            for (set, has) in
                self.handled.iter_mut().zip([is_handled, is_handled && flags & libc::SA_RESTART as u64 == 0])
            {
                *set = *set & !(1 << (signal - 1)) | u64::from(has) << (signal - 1);
            }
        }
    }
}

impl Seen {
    /// As in `write(out.txt)`.
    pub fn title(&self) -> String {
        let name = self.request.signature.name();
        self.shown.as_ref().map_or(name.into(), |files| format!("{name}({files})"))
    }
}
