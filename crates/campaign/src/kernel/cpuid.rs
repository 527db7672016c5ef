//! One fixed processor core, without the instructions whose results vary.

use serde::{Deserialize, Serialize};
use std::arch::x86_64::__cpuid_count;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

/// The answers given so far, by leaf and subleaf. Copies share them, and a campaign stores its golden run's.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cpuid(Arc<Mutex<BTreeMap<u64, [u32; 4]>>>);

impl Cpuid {
    pub fn answer(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        *self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(u64::from(leaf) << 32 | u64::from(subleaf))
            .or_insert_with(|| {
                let real = __cpuid_count(leaf, subleaf);
                steady(leaf, subleaf, [real.eax, real.ebx, real.ecx, real.edx])
            })
    }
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
