//! Fault models. Some strike at an instruction drawn at random, and choose the place when a run has come that far.
//! The others list their faults from what the golden run does.

mod bits;
pub(crate) mod calls;
mod mutate;
mod resource;
mod scope;

pub use bits::{Entry, Flip, Pin, Series, read_fault_list};
pub use calls::{Aftermath, CallFault, CallModel, Caller, Census, check_call_options};
pub use dice::Dice;
pub use resource::{Resource, Shortage, search};
pub use scope::{check_scope, ranges_of};

use crate::Spec;
use crate::objects::Objects;
use crate::run::{Ending, Fault, Run};
use anyhow::Result;
use clock::{Clock, Sites};
use linux::maps::Mapping;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelName {
    Reg,
    Mem,
    Code,
    Bus,
    Syscall,
    Param,
    Call,
    Mutate,
    Resource,
    /// The user's own list of bit faults.
    List,
}

impl ModelName {
    /// Those that `--model` takes.
    pub const NAMED: [Self; 9] = [
        Self::Reg,
        Self::Mem,
        Self::Code,
        Self::Bus,
        Self::Syscall,
        Self::Param,
        Self::Call,
        Self::Mutate,
        Self::Resource,
    ];

    pub fn name(self) -> &'static str {
        ["reg", "mem", "code", "bus", "syscall", "param", "call", "mutate", "resource", "listed"][self as usize]
    }

    /// Whether a campaign has all its faults by default.
    pub(crate) fn sweeps(self) -> bool {
        matches!(self, Self::Syscall | Self::Call | Self::Mutate | Self::Resource | Self::List)
    }

    pub(crate) fn build(self, tools: &Tools) -> Result<Model> {
        let tools = tools.clone();
        Ok(match self {
            Self::Reg => Model::Random(Rc::new(bits::Reg(tools))),
            Self::Mem => Model::Random(Rc::new(bits::Mem::new(tools))),
            Self::Code => Model::Random(Rc::new(bits::Code(tools))),
            Self::Bus => Model::Random(Rc::new(bits::Bus(tools))),
            Self::Syscall => Model::SystemCalls(Rc::new(calls::Syscall::new(tools)?)),
            Self::Param => Model::SystemCalls(Rc::new(calls::Param)),
            Self::Call => Model::Walk(Rc::new(calls::Functions::new(tools)?)),
            Self::Mutate => Model::Walk(Rc::new(mutate::Mutate(tools))),
            Self::Resource => Model::Shortages,
            Self::List => Model::Walk(Rc::new(bits::List(tools))),
        })
    }
}

/// What models are built from.
#[derive(Clone)]
pub struct Tools {
    pub spec: Rc<Spec>,
    pub objects: Objects,
    pub timed: bool,
    /// In timed mode, the last parts of the names that the first golden run made or changed.
    pub made_names: Rc<BTreeSet<OsString>>,
}

#[derive(Clone)]
pub enum Model {
    Random(Rc<dyn Aim>),
    /// Lists its faults from a [`Census`] of the system calls.
    SystemCalls(Rc<dyn CallModel>),
    Walk(Rc<dyn Walk>),
    /// Lists its faults from a search, in timed mode.
    Shortages,
}

/// The files that the golden run had code from.
pub type Files = BTreeSet<PathBuf>;

pub trait Aim {
    /// Whether faults come only at instructions that use a register.
    fn needs_operands(&self) -> bool {
        false
    }

    /// Finds what is wrong with the model's options, for a program made of these files.
    fn check(&self, _: &Files) -> Result<()> {
        Ok(())
    }

    /// Chooses what to hit in a thread that stands at the fault's moment. `None` if there is nothing.
    fn aim(&self, target: &Target, dice: &mut Dice) -> Result<Option<Shot>>;
}

pub trait Walk {
    /// What its clock is to count.
    fn sites(&self) -> Sites {
        Sites::default()
    }

    /// Takes a golden run to its end, and lists the faults that it has room for.
    fn list(&self, run: &mut Run, clock: &mut Clock, files: &Files) -> Result<(Listing, Ending)>;
}

pub struct Target<'a> {
    pub tracee: &'a Tracee,
    pub mappings: &'a [Mapping],
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
}

#[derive(Default)]
pub struct Listing {
    pub faults: Vec<Listed>,
    /// How many calls the golden run made that a lasting fault may have to stop for.
    pub calls: u64,
    pub note: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    /// The instructions before it. In timed mode, the calls before it that are like its own.
    pub moment: u64,
    pub shot: Shot,
}

/// One fault, and what its row says of it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shot {
    pub label: Label,
    pub blow: Blow,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Label {
    pub fault: String,
    /// Where that is not the one which listed it.
    pub model: Option<ModelName>,
    pub kind: Option<String>,
    pub odc: Option<String>,
    pub call: Option<String>,
    pub path: Option<String>,
    pub level: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Blow {
    Flip(Flip),
    Bus(bits::PinFault),
    SystemCall(CallFault),
    Return(calls::Return),
    Mutant(mutate::Mutant),
    Shortage(Shortage),
}

impl Model {
    pub fn sites(&self, tools: &Tools) -> Sites {
        match self {
            Self::Random(model) => Sites { with_operands: model.needs_operands(), scope: scope::of(tools) },
            Self::SystemCalls(_) | Self::Shortages => Sites::default(),
            Self::Walk(model) => model.sites(),
        }
    }
}

impl Blow {
    /// For a run under the clock, whose golden run has so many instructions.
    pub fn fault(&self, spec: &Spec, golden_length: u64) -> Result<Box<dyn Fault>> {
        Ok(match self.clone() {
            Self::Flip(flip) => bits::recurring(bits::Upset::new(flip, spec), spec, golden_length),
            Self::Bus(fault) => bits::recurring(bits::Glitch::new(fault, spec), spec, golden_length),
            Self::SystemCall(fault) => Box::new(fault.under_the_clock(spec)?),
            Self::Return(fault) => Box::new(fault),
            Self::Mutant(mutant) => Box::new(mutant),
            Self::Shortage(_) => anyhow::bail!("a shortage needs timed mode"),
        })
    }
}

/// What to try when a model has nothing to hit.
pub fn no_site(model: ModelName, spec: &Spec) -> anyhow::Error {
    let calls = &spec.calls;
    let narrowing =
        [("--in", &spec.scope), ("--calls", &calls.names), ("--path", &calls.paths), ("--errors", &calls.errors)];
    let given = narrowing.iter().filter(|(_, values)| !values.is_empty());
    let given: Vec<_> = given.map(|(option, values)| format!("{option} {}", values.join(","))).collect();
    let within = if given.is_empty() { String::new() } else { format!(" with {}", given.join(" ")) };
    let why = match model {
        ModelName::Syscall => "the golden run makes no such call that the kernel could fail in that way".into(),
        ModelName::Param => "the golden run makes no such call that has parameters".into(),
        ModelName::Call if calls.names.is_empty() => {
            "the golden run never calls malloc or its like by that name; name functions with --calls".into()
        }
        ModelName::Call => {
            "the golden run makes no such call; is the function inlined, or unused with this input?".into()
        }
        ModelName::Mutate => "the golden run executes no call, branch, assignment or constant there".into(),
        _ => format!(
            "the golden run executes no instruction of {} that a fault can hit; is it inlined, or unused with this input?",
            spec.scope.join(" or ")
        ),
    };
    anyhow::anyhow!("--model {} finds no site{within}: {why}", model.name())
}
