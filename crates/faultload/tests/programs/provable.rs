//! A target whose guard checks an optimiser could prove needless, or merge with the work that they check.

use faultload_guard::{self as guard, Detected, Flow};

#[inline(never)]
fn checks() -> Result<u64, Detected> {
    let mut flow = Flow::new();
    flow.step(1, guard::assert("it is seven", &7, |&seven| seven == 7))?;
    let square = flow.step(2, guard::twice("square", &7, |number| number * number))?;
    let cube = flow.step(3, guard::thrice("cube", &7, |number| number * square))?;
    flow.verify(&[1, 2, 3]).map(|()| cube)
}

fn main() {
    println!("{:?}", checks());
}
