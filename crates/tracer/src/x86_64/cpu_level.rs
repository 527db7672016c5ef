//! Virtual processors, one for each microarchitecture level of the x86-64 ABI, which look the same on every machine
//! that supports the level. Each poses as an Intel processor of its time, because the C library reads no features from
//! a vendor that it does not know.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::arch::x86_64::__cpuid_count;

/// A microarchitecture level of x86-64, which fixes the processor features that a program is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CpuLevel {
    V2,
    V3,
    V4,
}

/// The features in `edx` of `cpuid` leaf 1: the x87, `rdtsc`, `cmpxchg8b`, `cmov`, `clflush`, MMX, `fxsave`, SSE and
/// SSE2.
const BASELINE_FEATURES: u32 = bit_mask(&[0, 4, 8, 15, 19, 23, 24, 25, 26]);
const EXTENDED_LEAF_BASE: u32 = 0x8000_0000;
/// The size of the XSAVE area that is reported. It suffices for any processor so far, since the real one decides how
/// much `xsave` stores.
const XSAVE_SIZE: u32 = 11_008;

const fn bit_mask(mut numbers: &[u32]) -> u32 {
    let mut word = 0;
    while let [first, rest @ ..] = numbers {
        word |= 1 << *first;
        numbers = rest;
    }
    word
}

fn text_to_words<const N: usize>(text: &[u8]) -> [u32; N] {
    let byte = |index: usize| text.get(index).copied().unwrap_or(0);
    std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|index| byte(4 * word + index))))
}

impl CpuLevel {
    pub const ALL: [Self; 3] = [Self::V2, Self::V3, Self::V4];

    pub fn name(self) -> &'static str {
        match self {
            Self::V2 => "x86-64-v2",
            Self::V3 => "x86-64-v3",
            Self::V4 => "x86-64-v4",
        }
    }

    /// The level's feature bits: those of `ecx` in `cpuid` leaf 1, of `ebx` in leaf 7, and of `ecx` in the first
    /// extended leaf.
    fn features(self) -> [u32; 3] {
        let mut features = [0; 3];
        for level in Self::ALL.into_iter().filter(|&level| level <= self) {
            let added = match level {
                // SSE3, SSSE3, cmpxchg16b, SSE4.1, SSE4.2, popcnt; lahf.
                Self::V2 => [bit_mask(&[0, 9, 13, 19, 20, 23]), 0, bit_mask(&[0])],
                // FMA, movbe, xsave and the kernel's use of it, AVX, F16C; BMI1, AVX2, BMI2; lzcnt.
                Self::V3 => [bit_mask(&[12, 22, 26, 27, 28, 29]), bit_mask(&[3, 5, 8]), bit_mask(&[5])],
                // AVX-512 F, DQ, CD, BW and VL.
                Self::V4 => [0, bit_mask(&[16, 17, 28, 30, 31]), 0],
            };
            features = std::array::from_fn(|word| features[word] | added[word]);
        }
        features
    }

    /// The family, model and stepping that `cpuid` reports: those of Nehalem, Haswell, or Skylake for servers.
    fn signature(self) -> u32 {
        match self {
            Self::V2 => 0x106a5,
            Self::V3 => 0x306c3,
            Self::V4 => 0x50654,
        }
    }

    /// The register sets that `xgetbv` reports as enabled at this level.
    pub fn xcr0(self) -> u32 {
        match self {
            Self::V2 => 0b11,
            Self::V3 => 0b111,
            Self::V4 => 0b1110_0111,
        }
    }

    /// Returns the highest level that this machine supports.
    pub fn detect() -> Option<Self> {
        let seventh = if __cpuid_count(0, 0).eax >= 7 { __cpuid_count(7, 0).ebx } else { 0 };
        let real = [__cpuid_count(1, 0).ecx, seventh, __cpuid_count(EXTENDED_LEAF_BASE + 1, 0).ecx];
        // These macros also check that the kernel saves the wider registers.
        let is_enabled = |level: Self| match level {
            Self::V2 => true,
            Self::V3 => is_x86_feature_detected!("avx"),
            Self::V4 => is_x86_feature_detected!("avx512f"),
        };
        let has = |level: &Self| level.features().iter().zip(real).all(|(&wanted, real)| real & wanted == wanted);
        Self::ALL.into_iter().rfind(|level| has(level) && is_enabled(*level))
    }

    /// Fails, with advice, if this machine's processor lacks any feature of the level.
    pub fn ensure_supported(self) -> Result<()> {
        match Self::detect() {
            Some(best) if best >= self => Ok(()),
            Some(best) => bail!("this machine's processor lacks some of {}; give --cpu {}", self.name(), best.name()),
            None => bail!("this machine's processor lacks some of {}; leave out --cpu", self.name()),
        }
    }

    /// The value that a virtual processor gives to an entry of the auxiliary vector, if that entry describes the
    /// processor.
    pub fn auxv_value(entry: u64) -> Option<u64> {
        match entry {
            libc::AT_HWCAP => Some(BASELINE_FEATURES.into()),
            libc::AT_HWCAP2 => Some(0),
            libc::AT_MINSIGSTKSZ => Some(u64::from(XSAVE_SIZE) + 1024),
            _ => None,
        }
    }

    /// The result of `cpuid` at this level, as `eax`, `ebx`, `ecx` and `edx`.
    pub fn cpuid(self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let [first, seventh, extended] = self.features();
        match (leaf, subleaf) {
            (0, _) => {
                let [ebx, edx, ecx] = text_to_words(b"GenuineIntel");
                [0xd, ebx, ecx, edx]
            }
            // Cache lines have 64 bytes.
            (1, _) => [self.signature(), 0x800, first, BASELINE_FEATURES],
            // Leaf 2 only refers to leaf 4, which lists 32 KiB each for data and code, then 256 KiB and 8 MiB.
            (2, _) => [0xff01, 0, 0, 0],
            (4, 0) => [0x121, 0x01c0_003f, 0x3f, 0],
            (4, 1) => [0x122, 0x01c0_003f, 0x3f, 0],
            (4, 2) => [0x143, 0x01c0_003f, 0x1ff, 0],
            (4, 3) => [0x163, 0x03c0_003f, 0x1fff, 0],
            (7, 0) => [0, seventh, 0, 0],
            (0xd, 0) if self > Self::V2 => [self.xcr0(), XSAVE_SIZE, XSAVE_SIZE, 0],
            (0xd, 2) if self > Self::V2 => [256, 576, 0, 0],
            (EXTENDED_LEAF_BASE, _) => [EXTENDED_LEAF_BASE + 8, 0, 0, 0],
            // The bits of `edx` are `syscall`, no-execute pages and 64-bit mode.
            (0x8000_0001, _) => [0, 0, extended, bit_mask(&[11, 20, 29])],
            (0x8000_0002, _) => text_to_words(self.name().as_bytes()),
            (0x8000_0006, _) => [0, 0, 0x0100_6040, 0],
            (0x8000_0008, _) => [0x3028, 0, 0, 0],
            _ => [0; 4],
        }
    }
}
