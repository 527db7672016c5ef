//! A dynamic binary translator that counts the instructions of a traced x86-64 process exactly, without hardware
//! performance counters.
//!
//! The process runs copies of its code from a code cache, and the copies count instructions as they go. Registers, the
//! stack and return addresses keep their native values. Whenever [`Translator::run`] returns, the process is at an
//! address in its own code, so it can be forked, corrupted or left to run natively at any instruction.
//!
//! The translator can also force stuck bits, record coverage, hash the control-flow path, track memory accesses, and
//! stop a thread before the accesses that it shares with others.
//! This crate also decodes x86-64 for the fault models: register operands, memory transfers and code mutations.

#![forbid(unsafe_code)]

mod access_tracking;
mod branch_profile;
mod cache;
mod counter;
mod coverage;
mod delegation;
mod dispatch;
mod emit;
mod generated_code;
mod inline_calls;
mod inline_switches;
mod instruction;
mod layout;
mod lookup_table;
mod mutations;
mod operands;
mod regions;
mod register_loop;
mod skipped_loop;
mod step;
mod stop;
mod string_log;
mod stuck_bits;
mod switch_points;
mod trace;
mod transfers;
mod translate;
mod translator;
mod word;

pub use access_tracking::AccessedWordSet;
pub use counter::InstructionAndSiteCounts;
pub use coverage::{CoveredInstruction, CoveredMapping, InstructionCoverage};
pub use delegation::DelegatedWork;
pub use inline_calls::{InlineCallAllowance, MAX_INLINE_WRITE};
pub use inline_switches::{InlineSwitchPlan, MAX_INLINE_SWITCHES};
pub use instruction::{DecodedX86Instruction, EmulatedInstruction};
pub use mutations::CodeMutation;
pub use operands::{OperandAccess, RegisterId, RegisterOperand};
pub use regions::{FaultSiteFilter, MappedCode, ScopeResolver};
pub use skipped_loop::SkippedLoop;
pub use stop::{TranslatorStopCondition, TranslatorStopReason};
pub use stuck_bits::StuckBits;
pub use switch_points::{AccessSite, AccessSiteId, MAX_SWITCH_SITES, SwitchPoint, SwitchPointFilter};
pub use trace::GoldenComparisonPoint;
pub use transfers::InstructionMemoryAccess;
pub use translator::{Translator, TranslatorState};
pub use word::RegisterOrMemoryWord;
