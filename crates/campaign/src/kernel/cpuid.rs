//! One fixed processor core, without the instructions whose results vary.

use super::Level;
use serde::{Deserialize, Serialize};
use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cpuid {
    /// Those given so far, by leaf and subleaf. Copies share them, and a campaign stores its golden run's.
    answers: Arc<Mutex<BTreeMap<u64, [u32; 4]>>>,
    /// In place of the real processor.
    #[serde(skip)]
    pub level: Option<Level>,
}

impl Cpuid {
    pub fn at(self, level: Option<Level>) -> Self {
        Self { level, ..self }
    }

    fn answers(&self) -> MutexGuard<'_, BTreeMap<u64, [u32; 4]>> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn answer(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        match self.level {
            Some(level) => level.cpuid(leaf, subleaf),
            None => {
                *self.answers().entry(u64::from(leaf) << 32 | u64::from(subleaf)).or_insert_with(|| real(leaf, subleaf))
            }
        }
    }

    /// Whether this machine has the very features that were shown. With more or fewer, the stored answers would
    /// mislead a program about what it may execute, or about how much room its registers need.
    pub fn has_these_features(&self) -> bool {
        let is_about_features = |key: u64| matches!(key >> 32, 1 | 7 | 0xd | 0x8000_0001);
        // The first word of leaf 1 has the stepping, and the second counts cores.
        let from = |key: u64| if key >> 32 == 1 { 2 } else { 0 };
        let is_same =
            |(&key, shown): (&u64, &[u32; 4])| real((key >> 32) as u32, key as u32)[from(key)..] == shown[from(key)..];
        self.answers().iter().filter(|(key, _)| is_about_features(**key)).all(is_same)
    }
}

fn real(leaf: u32, subleaf: u32) -> [u32; 4] {
    let real = __cpuid_count(leaf, subleaf);
    steady(leaf, subleaf, [real.eax, real.ebx, real.ecx, real.edx])
}

fn steady(leaf: u32, subleaf: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> [u32; 4] {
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
