//! One fixed processor core, without the instructions whose results vary.

use super::CpuLevel;
use serde::{Deserialize, Serialize};
use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct VirtualCpuid {
    /// Those given so far, by leaf and subleaf. Copies share them, and a campaign stores its golden run's.
    answers: Arc<Mutex<BTreeMap<u64, [u32; 4]>>>,
    /// In place of the real processor.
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

    pub fn query(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        match self.level {
            Some(level) => level.cpuid(leaf, subleaf),
            None => *self
                .answers()
                .entry(u64::from(leaf) << 32 | u64::from(subleaf))
                .or_insert_with(|| host_cpuid(leaf, subleaf)),
        }
    }

    /// Whether this machine has the very features that were shown. With more or fewer, the stored answers would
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

fn mask_nondeterministic(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> [u32; 4] {
    const RDRAND: u32 = 1 << 30;
    const HLE_RTM_RDSEED: u32 = 1 << 4 | 1 << 11 | 1 << 18;
    const RDPID: u32 = 1 << 22;
    match (leaf, subleaf) {
        // The rest of these holds the numbers of the core.
        (1, _) => [eax, ebx & 0x00ff_ffff, ecx & !RDRAND, edx],
        (7, 0) => [eax, ebx & !HLE_RTM_RDSEED, ecx & !RDPID, edx],
        (0xb | 0x1f | 0x8000_0026, _) => [eax, ebx, ecx, 0],
        (0x8000_001e, _) => [0, ebx & 0xff00, 0, edx],
        _ => [eax, ebx, ecx, edx],
    }
}
