//! Finds out, by trying, whether this machine can run campaigns on programs.

use super::workers::WorkerHandle;
use crate::worker::protocol::{WorkerReply, WorkerRequest};
use sandbox::{DoctorFinding, MissingPrerequisiteError};

/// Checks the sandbox, the trapping of `cpuid`, and gdb, for `faultload doctor`.
pub fn diagnose() -> Vec<DoctorFinding> {
    vec![diagnose_sandbox(), diagnose_cpuid(), diagnose_gdb()]
}

fn working(subject: &'static str, detail: String) -> DoctorFinding {
    DoctorFinding { subject, works: true, required: false, detail, fix: None }
}

fn lacking(subject: &'static str, detail: String, fix: String) -> DoctorFinding {
    DoctorFinding { subject, works: false, required: false, detail, fix: Some(fix) }
}

fn diagnose_sandbox() -> DoctorFinding {
    let problem = |cause: String| lacking("sandbox", cause, sandbox::suggested_fix());
    match WorkerHandle::start(None).and_then(|mut worker| worker.connection.request(&WorkerRequest::Probe)) {
        Ok(WorkerReply::Probed(limitations)) if !limitations.is_empty() => problem(limitations.join("; ")),
        Ok(_) => DoctorFinding {
            required: true,
            ..working("sandbox", "a traced program ran, forked and wrote to a private layer".into())
        },
        Err(error) => {
            let cause = error
                .downcast::<MissingPrerequisiteError>()
                .map_or_else(|other| other.to_string(), |error| error.cause);
            DoctorFinding { required: true, ..problem(cause) }
        }
    }
}

fn diagnose_cpuid() -> DoctorFinding {
    if linux::privileges::can_trap_cpuid() {
        return working("cpuid", "it can be trapped at any time".into());
    }
    lacking(
        "cpuid",
        "it is answered only while the program runs under the translator, which covers its start-up".into(),
        "none is needed unless a golden run differs from itself".into(),
    )
}

fn diagnose_gdb() -> DoctorFinding {
    match which::which("gdb") {
        Ok(path) => working("gdb", path.display().to_string()),
        Err(_) => {
            lacking("gdb", "it is not installed, and replay --gdb needs it".into(), "sudo apt install gdb".into())
        }
    }
}
