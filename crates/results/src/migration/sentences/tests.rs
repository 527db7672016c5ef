//! Tests the parser on the sentences of every fault model, on generated ones, and on noise.

use super::*;
use RecordedFaultModelKind::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Lists the parsed fields in the order of their declaration, with `-` for one that is absent.
fn fields(model: RecordedFaultModelKind, fault: &str) -> String {
    let fault = LegacyFaultSentenceFields::parse(model, fault);
    let fields = [
        fault.register.map(String::from),
        fault.bit.map(|bit| bit.to_string()),
        fault.memory_address.map(|address| format!("{address:#x}")),
        fault.region.map(|region| region.to_string()),
        fault.variable.map(String::from),
        fault.variable_offset.map(|offset| offset.to_string()),
        fault.opcode.map(String::from),
    ];
    fields.map(|field| field.unwrap_or("-".into())).join(" ")
}

#[test]
fn each_model_tells_where_its_fault_was() {
    for (model, fault, expected) in [
        (Reg, "rax bits 3,17 before `add rax, rcx`, stuck at 1, permanent", "rax 3 - - - - add"),
        (Reg, "rcx bit 2 before `rep stosb [rdi]`; at 96, rax bit 1 after `inc eax`", "rcx 2 - - - - stosb"),
        (Reg, "ecx bit 16 after `shr ecx, 8`, in crc at 13.6ms", "ecx 16 - - - - shr"),
        (Mem, "static 0x4040 bits 3,9 (table+12), stuck at 1", "- 3 0x4040 static table 12 -"),
        (Mem, "heap 0xff bit 0; at 76, static 0x40 bit 5 (table+8)", "- 0 0xff heap - - -"),
        (Mem, "java-heap 0xf00 bit 7, in java at 2.0s", "- 7 0xf00 java-heap - - -"),
        (Mem, "static 0x10 bit 1 (f<(1+2)>(int)::n+4)", "- 1 0x10 static f<(1+2)>(int)::n 4 -"),
        (Code, "code bits 6,19 of `lock cmpxchg [rdi], edx`", "- 6 - - - - cmpxchg"),
        (Bus, "data bits 3,9 for 2 accesses from `add rdi, 1`", "- 3 - - - - add"),
        (Bus, "lost-write for 1 access from `ret`", "- - - - - - ret"),
        (Mutate, "wrong branch condition: `jle short 0x51ab` becomes `jg short 0x51ab`", "- - - - - - jle"),
        (Param, "openat(in) dirfd bit 6, in copier", "- 6 - - - - -"),
        (Param, "openat(a bit 6) path is NULL", "- - - - - - -"),
        (Syscall, "read(rax bit 3) fails with EIO", "- - - - - - -"),
        (Reg, "no thread was caught where a fault could hit it", "- - - - - - -"),
    ] {
        assert_eq!(fields(model, fault), expected, "{fault}");
    }
}

#[test]
fn the_entries_of_a_fault_list_are_read_as_they_were_typed() {
    for (model, fault, expected) in [
        (Reg, "ESI BITS 2 , 1 after, stuck at 1", "ESI 1 - - - - -"),
        (Code, "code bit 3", "- 3 - - - - -"),
        (Mem, "table + 0x8 bit 70", "- 6 - - table 16 -"),
        (Mem, "4096+2 bit 9", "- 1 0x1003 - - - -"),
        (Mem, "heap bit 1", "- 1 - - heap 0 -"),
        (Mem, "heap + 4 bit 1", "- 1 - - heap 4 -"),
        (Mem, "bits bit 1", "- 1 - - bits 0 -"),
    ] {
        assert_eq!(fields(model, fault), expected, "{fault}");
    }
}

#[test]
fn a_machine_has_its_own_wording() {
    for (model, fault, expected) in [
        (Reg, "bits 6, 5 of r9, at sum+0x6 (hit 2)", "r9 5 - - - - -"),
        (Mem, "bits 1, 2 of 0x20, after 1.000s", "- 1 0x20 physical - - -"),
        (Mem, "bit 1 of table+0xc, at main+0x4", "- 1 - - table 12 -"),
        (Mutate, "wrong constant: `movs r0, #0` gets #1, at sum+0x2", "- - - - - - movs"),
        (Disk, "bad block at byte 4096", "- - - - - - -"),
    ] {
        assert_eq!(fields(model, fault), expected, "{fault}");
    }
}

#[test]
fn a_resource_fault_tells_its_level() {
    assert_eq!(
        LegacyFaultSentenceFields::parse(Resource, "cpu limited to 2.5% of a core").level_text,
        Some("2.5% of a core")
    );
    assert_eq!(LegacyFaultSentenceFields::parse(Syscall, "read(a limited to b) fails with EIO").level_text, None);
}

#[test]
fn only_a_fault_that_was_triggered_by_time_has_a_time() {
    for (model, fault, expected) in [
        (Mem, "heap 0xff bit 0, in crc at 2.5ms", Some(0.0025)),
        (Reg, "bit 1 of r9, after 1.500s", Some(1.5)),
        (Reg, "bit 1 of r9, after 80.000µs", Some(80e-6)),
        (Disk, "bad block at byte 0, after 5.000ns", Some(5e-9)),
        (Mem, "heap 0xff bit 0, stuck at 1", None),
        (Reg, "bit 1 of r9, at sum+0x6, after 1.500s", None),
        (Syscall, "read(in) is delayed by 10s, in sleep at 5s", None),
    ] {
        assert_eq!(parse_time_s(model, fault), expected, "{fault}");
    }
}

#[test]
fn an_ending_tells_the_signal_or_the_exit_status() {
    let only = |cause| ParsedEndingSentence { cause, ..ParsedEndingSentence::default() };
    for (ending, expected) in [
        ("exit 0", ParsedEndingSentence { exit_status: Some(0), ..only("exit 0") }),
        ("exit 1, after SIGSEGV in cc1", ParsedEndingSentence { exit_status: Some(1), ..only("exit 1") }),
        ("SIGFPE (divide error)", ParsedEndingSentence { signal: Some("SIGFPE"), ..only("SIGFPE (divide error)") }),
        ("signal 40", ParsedEndingSentence { signal: Some("signal 40"), ..only("signal 40") }),
        (
            "SIGABRT, after it was denied threads",
            ParsedEndingSentence { signal: Some("SIGABRT"), denied: Some("threads"), ..only("SIGABRT") },
        ),
        ("passed its budget of time", only("passed its budget of time")),
        ("SIGSEGV, in: init got SIGSEGV", only("SIGSEGV")),
    ] {
        assert_eq!(ParsedEndingSentence::parse(ending), expected, "{ending}");
    }
}

/// Generates text from the words that the parser looks for, so that it gets deep into every branch.
fn noise() -> impl Strategy<Value = String> {
    let word = "bits? | bit | of |, at |, after | at |0x|heap | \\(|[-+,;()` ]|[0-9]{1,21}|f{16}|µs|exit |SIG|\\PC";
    prop::collection::vec(prop::string::string_regex(word).unwrap(), 0..12).prop_map(|words| words.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn a_memory_fault_is_read_back_whatever_follows_it(
        address: u64,
        bit in 0u32..8,
        name in "[a-z_][a-z0-9_:<>(), .+]{0,12}[a-z]",
        offset in 0u64..1 << 40,
        suffix in "(,63)?",
        rest in "(, stuck at 0)?(, intermittent)?(; at 5, stack 0x1 bit 2 \\(x\\+1\\)|, in a bit 3 at 1\\.0s)?",
    ) {
        prop_assume!(!name.contains(['+']) || !name.contains(')'));
        let plural = if suffix.is_empty() { "" } else { "s" };
        let fault = format!("static {address:#x} bit{plural} {bit}{suffix} ({name}+{offset}){rest}");
        prop_assert_eq!(fields(Mem, &fault), format!("- {bit} {address:#x} static {name} {offset} -"));
    }

    #[test]
    fn no_text_makes_the_parser_panic(text in noise()) {
        for model in [Reg, Mem, Code, Bus, Param, Mutate] {
            let fault = LegacyFaultSentenceFields::parse(model, &text);
            prop_assert!(fault.register.is_none() || model == Reg);
            prop_assert!(parse_time_s(model, &text).is_none_or(|seconds| seconds >= 0.0));
        }
        let ending = ParsedEndingSentence::parse(&text);
        prop_assert!(ending.signal.is_none() || ending.exit_status.is_none());
    }
}
