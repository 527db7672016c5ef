//! The typed columns of `injections` agree with the `fault` and `ending` sentences, in every model and in both modes.

use crate::support::{TestEnvironment, TestResultsFile};

const PLACE_IS_NULL: &str = "coalesce(register, memory_address, region, variable, variable_offset) ISNULL";
/// The text names `bit` as its only or its first bit.
const BIT_IS_NAMED: &str = "(fault || ' ' LIKE '% bit ' || bit || ' %' OR fault LIKE '% bits ' || bit || ',%')";
/// The text quotes an instruction with this mnemonic, which prefixes may precede.
const OPCODE_IS_QUOTED: &str =
    "replace(fault, '`', ' ') LIKE '% ' || opcode || ' %' AND opcode NOT IN ('rep', 'lock', '')";

fn compiled(source: &str, flags: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile(source, flags);
    env
}

#[track_caller]
fn assert_endings_agree(campaign: &TestResultsFile) {
    campaign.assert_all(
        "CASE WHEN ending LIKE 'exit %' THEN ending || ',' LIKE 'exit ' || exit_status || ',%' AND signal ISNULL
            WHEN ending LIKE 'SIG%' THEN ending LIKE signal || '%' AND exit_status ISNULL
            ELSE signal ISNULL AND exit_status ISNULL END",
    );
    campaign.assert_all("iif(outcome = 'crash', ending || ',' LIKE cause || ',%', cause ISNULL)");
}

#[test]
fn bit_faults_name_their_register_memory_and_instruction() {
    let env = compiled("tally.c", "");
    let campaign = env.inject("-n 120 --model reg,mem,code,bus --bits 2 -- ./tally");
    assert_endings_agree(&campaign);
    campaign.assert_some("signal = 'SIGSEGV'");
    campaign.assert_some("exit_status = 0");
    campaign.assert_all("thread = 1 AND time_s ISNULL");
    campaign.assert_implies("model != 'bus' OR kind IN ('data', 'address', 'fetch')", BIT_IS_NAMED);
    campaign.assert_implies("kind IN ('lost-write', 'stale-read', 'width')", "bit ISNULL");
    campaign.assert_implies("model != 'mem'", OPCODE_IS_QUOTED);
    campaign.assert_implies("model = 'reg'", "fault LIKE register || ' bit%' AND memory_address ISNULL");
    campaign.assert_implies("model IN ('code', 'bus')", PLACE_IS_NULL);
    campaign.assert_implies(
        "model = 'mem'",
        "fault LIKE region || ' ' || memory_address || ' bit%' AND bit < 8 AND register ISNULL AND opcode ISNULL",
    );
    env.inject("-n 10 --model mem --region histogram --in weigh -- ./tally").assert_all(
        "region = 'static' AND variable = 'histogram' AND fault LIKE '%(histogram+' || variable_offset || ')'",
    );
}

#[test]
fn listed_faults_are_normalised_to_their_lowest_bit() {
    let env = compiled("tally.c", "");
    env.write(
        "list.csv",
        "function,fault\nweigh,\"ESI bits 9,2\"\nweigh,static histogram+8 bit 70\nweigh,code bit 3\n",
    );
    let campaign = env.inject("--faults list.csv -- ./tally");
    campaign.assert_implies("id = 1", "register = 'esi' AND bit = 2 AND opcode NOTNULL");
    campaign.assert_implies(
        "id = 2",
        "region = 'static' AND variable = 'histogram' AND variable_offset = 16 AND bit = 6 AND memory_address NOTNULL",
    );
    campaign.assert_implies("id = 3", &format!("bit = 3 AND opcode NOTNULL AND {PLACE_IS_NULL}"));
}

#[test]
fn faults_of_calls_and_mutants_have_only_the_columns_that_apply() {
    let env = compiled("words.c", "");
    let campaign = env.inject("-n 80 --model syscall,param,call,mutate -- ./words");
    assert_endings_agree(&campaign);
    campaign.assert_all(&format!("thread = 1 AND {PLACE_IS_NULL}"));
    campaign.assert_implies("model = 'mutate'", OPCODE_IS_QUOTED);
    campaign.assert_implies("model != 'mutate'", "opcode ISNULL");
    campaign.assert_implies("kind = 'bit flip'", BIT_IS_NAMED);
    campaign.assert_implies("kind != 'bit flip'", "bit ISNULL");

    let limited = env.inject("--model resource --resources descriptors -- ./words");
    assert_endings_agree(&limited);
    limited.assert_all("fault = 'descriptors limited to ' || level_text");
    limited.assert_all(&format!("coalesce(thread, bit, opcode) ISNULL AND {PLACE_IS_NULL}"));
}

#[test]
fn timed_mode_numbers_threads_across_processes_and_gives_the_time() {
    let env = TestEnvironment::new();
    env.write("script", "echo shell\n/bin/echo first\n/bin/echo second\necho end\n");
    let calls = env.inject("--model syscall --calls write --errors EIO --persistence transient -- sh script");
    assert_endings_agree(&calls);
    assert_eq!(calls.query_column("SELECT thread FROM injections WHERE time_s ISNULL ORDER BY thread"), "1 1 2 3");

    let flips = env.inject("-n 6 --timed --model reg -- sh -c 'i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done'");
    assert_endings_agree(&flips);
    flips.assert_implies(
        "outcome != 'not_injected'",
        &format!(
            "thread = 1 AND time_s > 0 AND fault LIKE register || ' bit%' AND {BIT_IS_NAMED} AND {OPCODE_IS_QUOTED}"
        ),
    );
}
