//! Notices a program whose settings ask for more threads than the cores that it is shown let it use.

use tracer::SerializableOsString;

/// The environment variables with which libraries are told how many threads to use. Some of those libraries use no more
/// than one for each core.
const THREAD_COUNT_VARIABLES: [&str; 10] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TOKIO_WORKER_THREADS",
    "GOMAXPROCS",
];

/// Returns a note if a variable asks for more threads than there are `cores`, and than the golden run had at once.
pub fn unmet_thread_count(environment: &[SerializableOsString], cores: u32, peak_threads: usize) -> Option<String> {
    let threads = peak_threads.max(1);
    environment.iter().find_map(|assignment| {
        let assignment = assignment.to_string_lossy();
        let (name, value) = assignment.split_once('=')?;
        // OpenMP takes a list, with a number for each level of nesting.
        let wanted: usize = value.split(',').next()?.trim().parse().ok()?;
        (THREAD_COUNT_VARIABLES.contains(&name) && wanted > threads.max(cores as usize)).then(|| {
            format!(
                "{name} asks for {wanted} threads, but the program had at most {threads}, perhaps because it sees only \
                 {cores} of the cores; --cores {wanted} shows it more."
            )
        })
    })
}
