//! Campaigns on a small Cortex-M program, whose outcomes are known by construction.

use crate::support::{TestEnvironment, assert_contains_all, skip_without, wait_until};
use std::net::TcpListener;

pub const QEMU: &str = "qemu = ['qemu-system-arm', '-M', 'mps2-an385', '-kernel', 'firm ware']\n";
pub const PROGRAM: &str = "symbols = 'firm ware'\nstart_at = 'main'\nend = '^done'\ndetected = 'ERROR'\ntimeout = '1s'
    crash_at = 'HardFault_Handler'\n";

/// Creates a test environment with the firmware built in it, or returns `None` if the tools are missing.
pub fn firmware_environment() -> Option<TestEnvironment> {
    if skip_without("qemu-system-arm") || skip_without("arm-none-eabi-as") {
        return None;
    }
    let (env, source) = (TestEnvironment::new(), TestEnvironment::program_source("firmware.S"));
    env.run(&format!(
        "arm-none-eabi-as -g -mcpu=cortex-m3 '{}' -o it.o && arm-none-eabi-ld -e 0 -Ttext 0 -Tbss 0x20000000 it.o -o 'firm ware'",
        source.display()
    ))
    .assert_success();
    Some(env)
}

#[test]
fn a_flip_in_memory_has_the_outcome_that_its_place_calls_for() {
    let Some(env) = firmware_environment() else { return };
    let keys =
        "model = 'mem'\nn = 12\nat = '0s'\nregion = ['0x20000000..0x20000004', 'guard', '0x20000044..0x20000048']";
    let results = env.machine("mem", &format!("{QEMU}{PROGRAM}{keys}"));
    results
        .assert_implies("fault LIKE '% of 0x2000000_'", "outcome = 'silent' AND difference LIKE '%not \"00000010\"'");
    results.assert_implies("fault LIKE '% of 0x%'", "region = 'physical' AND fault LIKE '% of ' || memory_address");
    results.assert_implies("fault LIKE '% of guard+%'", "outcome = 'detected' AND NOT leaked");
    results.assert_implies("fault LIKE '% of 0x2000004_'", "outcome = 'correct'");

    let row = &results.rows_where("outcome = 'silent'")[0];
    assert_eq!(results.replay(&row["id"])["difference"], row["difference"]);
    // The same campaign is finished already, and another is refused.
    assert_eq!(env.machine("mem", &format!("{QEMU}{PROGRAM}{keys}")).rows().len(), 12);
    assert_contains_all(
        &env.run("faultload run machine.toml --seed 2 --out ../results/mem.db").assert_exit_code(2).stderr,
        &["--overwrite"],
    );
}

#[test]
fn flips_of_registers_and_mistakes_in_a_function_are_injected_at_breakpoints() {
    let Some(env) = firmware_environment() else { return };
    let results = env.machine("mutate", &format!("{QEMU}{PROGRAM}model = 'mutate'\nin = 'sum'"));
    // From 1, one more entry (the guard), every second one, and only the first.
    assert_eq!(results.query_column("SELECT outcome FROM injections ORDER BY id"), "silent correct silent silent");
    results.assert_all("function = 'sum' AND file LIKE '%firmware.S' AND line > 50");

    let results = env.machine("reg", &format!("{QEMU}{PROGRAM}registers = ['lr', 'r9']\nin = 'sum'\nn = 12"));
    results.assert_implies("fault LIKE '% of r9,%'", "outcome = 'correct'");
    results.assert_implies("outcome = 'crash'", "fault LIKE '% of lr,%'");
    results.assert_some("ending = 'came to HardFault_Handler' AND cause = ending");

    // Only the four instructions of the loop are executed twice.
    let results = env.machine("hit", &format!("{QEMU}{PROGRAM}registers = 'r9'\nin = 'sum'\nhit = 2\nn = 8"));
    results.assert_implies("fault GLOB '*sum+0x[6ace] *'", "outcome = 'correct'");
    results.assert_implies("fault NOT GLOB '*sum+0x[6ace] *'", "outcome = 'not_injected'");
}

/// QEMU stands in for a board and its debug server. It is started before the campaign, gets no snapshot, and outlives
/// it.
#[test]
fn a_board_is_reset_for_each_fault_and_left_as_it_was() {
    let Some(env) = firmware_environment() else { return };
    let ports =
        [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|listener| listener.local_addr().unwrap());
    let [gdb, serial] = ports;
    let mut board = env.spawn(&format!(
        "qemu-system-arm -M mps2-an385 -kernel 'firm ware' -nodefaults -display none -S \
        -gdb tcp:{gdb} -serial tcp:{serial},server=on,wait=off"
    ));
    // A trial connection will not do: a halted QEMU does not see it close, and sends it the console's first output.
    wait_until("it listens", || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        ports.iter().all(|address| sockets.contains(&format!(":{:04X} 00000000:0000 0A", address.port())))
    });
    let keys =
        format!("gdb = '{gdb}'\nserial = '{serial}'\nreset = 'system_reset'\n{PROGRAM}model = 'mutate'\nin = 'sum'");
    let results = env.machine("board", &keys);
    assert_eq!(results.query_column("SELECT outcome FROM injections ORDER BY id"), "silent correct silent silent");
    assert!(board.is_alive());
}

#[test]
fn mistakes_are_told_with_their_line_and_a_machine_that_is_no_use_with_its_console() {
    let Some(env) = firmware_environment() else { return };
    for (keys, pieces) in [
        (PROGRAM.into(), &["line 1", "either qemu"][..]),
        (format!("{QEMU}{PROGRAM}modle = 'reg'"), &["line 9", "model"]),
        (format!("{QEMU}{PROGRAM}model = 'mutate'"), &["line 9", "needs in"]),
        (format!("{QEMU}{PROGRAM}mask = '('"), &["line 9", "regular expression"]),
        (format!("{}{PROGRAM}", QEMU.replace("]", ", '-hda', 'x']")), &["line 2", "leave out -hda"]),
        (format!("{}{PROGRAM}", "qemu = ['qemu-system-x86_64', 'it.o']\n"), &["could write to it.o"]),
        (format!("{QEMU}{PROGRAM}in = 'summ'"), &["no symbol summ", "sum"]),
        (format!("{QEMU}{PROGRAM}in = 'HardFault_Handler'"), &["never calls"]),
        (format!("{QEMU}{PROGRAM}registers = 'rax'"), &["no register rax"]),
        (format!("{}{PROGRAM}", QEMU.replace("an385", "none")), &["unsupported machine type"]),
    ] {
        env.write("machine.toml", format!("[machine]\n{keys}"));
        env.assert_rejected("faultload run machine.toml", pieces);
    }
    env.write("machine.toml", format!("[machine]\n{QEMU}end = 'never'\ngolden_timeout = '1s'"));
    assert_contains_all(
        &env.run("faultload run machine.toml").assert_exit_code(2).stderr,
        &["does not print end", "\n    00000010"],
    );
}
