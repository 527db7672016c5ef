//! The guard library's Rust interface.

use crate::support::TestEnvironment;

#[test]
fn the_optimiser_keeps_every_check_that_it_could_have_proved() {
    let (env, test_program) = (TestEnvironment::new(), std::env::current_exe().unwrap());
    let libraries = test_program.parent().unwrap().display();
    env.compile("provable.rs", &format!("-L {libraries} --extern faultload_guard={libraries}/libfaultload_guard.rlib"));
    let campaign = env.inject("--model bus --pins data --in 'provable::*' -n 400 -- ./provable");
    // A fault can also hit a mechanism's name, so there may be others.
    for mechanism in ["assertion", "control-flow", "re-execution", "vote"] {
        campaign.assert_some(&format!("mechanism = '{mechanism}'"));
    }
}
