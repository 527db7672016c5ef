//! Answers to `cpuid` that describe one fixed processor core, without the instructions whose results vary.

use super::CpuLevel;
use serde::{Deserialize, Serialize};
use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The source of a program's `cpuid` results, which are the same in every run of a campaign.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct VirtualCpuid {
    /// The answers given so far, with the leaf in the high half of the key and the subleaf in the low half. Clones
    /// share them, and a campaign stores those of its golden run.
    answers: Arc<Mutex<BTreeMap<u64, [u32; 4]>>>,
    /// The virtual processor that is shown in place of the real one, if any.
    #[serde(skip)]
    pub level: Option<CpuLevel>,
}

impl VirtualCpuid {
    pub fn with_level(self, level: Option<CpuLevel>) -> Self {
        Self { level, ..self }
    }

    fn answers(&self) -> MutexGuard<'_, BTreeMap<u64, [u32; 4]>> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The result of `cpuid` for a leaf and subleaf, as `eax`, `ebx`, `ecx` and `edx`.
    pub fn query(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        match self.level {
            Some(level) => level.cpuid(leaf, subleaf),
            None => *self
                .answers()
                .entry(u64::from(leaf) << 32 | u64::from(subleaf))
                .or_insert_with(|| host_cpuid(leaf, subleaf)),
        }
    }

    /// Whether this machine has exactly the features in the stored answers. With more or fewer, those answers would
    /// mislead a program about what it may execute, or about how much room its registers need.
    pub fn matches_host_features(&self) -> bool {
        let is_about_features = |key: u64| matches!(key >> 32, 1 | 7 | 0xd | 0x8000_0001);
        // The first word of leaf 1 has the stepping, and the second counts cores.
        let from = |key: u64| if key >> 32 == 1 { 2 } else { 0 };
        let is_same = |(&key, shown): (&u64, &[u32; 4])| {
            host_cpuid((key >> 32) as u32, key as u32)[from(key)..] == shown[from(key)..]
        };
        self.answers().iter().filter(|(key, _)| is_about_features(**key)).all(is_same)
    }
}

fn host_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let real = __cpuid_count(leaf, subleaf);
    mask_nondeterministic(leaf, subleaf, [real.eax, real.ebx, real.ecx, real.edx])
}

/// Hides the core's id, and the instructions for random numbers, transactional memory and reading that id.
fn mask_nondeterministic(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> [u32; 4] {
    const RDRAND: u32 = 1 << 30;
    const HLE_RTM_RDSEED: u32 = 1 << 4 | 1 << 11 | 1 << 18;
    const RDPID: u32 = 1 << 22;
    match (leaf, subleaf) {
        // The bits that are cleared hold either the core's id or one of the features above.
        (1, _) => [eax, ebx & 0x00ff_ffff, ecx & !RDRAND, edx],
        (7, 0) => [eax, ebx & !HLE_RTM_RDSEED, ecx & !RDPID, edx],
        (0xb | 0x1f | 0x8000_0026, _) => [eax, ebx, ecx, 0],
        (0x8000_001e, _) => [0, ebx & 0xff00, 0, edx],
        _ => [eax, ebx, ecx, edx],
    }
}
