//! What this machine allows, found by trying it.

use super::workers::WorkerHandle;
use crate::worker::protocol::{WorkerReply, WorkerRequest};
use sandbox::DoctorFinding;

pub fn diagnose() -> Vec<DoctorFinding> {
    let finding = |subject, required, tried: Result<String, (String, String)>| match tried {
        Ok(detail) => DoctorFinding { subject, works: true, required, detail, fix: None },
        Err((detail, fix)) => DoctorFinding { subject, works: false, required, detail, fix: Some(fix) },
    };
    let fix = sandbox::suggested_fix();
    let without_fix = |text: String| text.replace(&format!("; {fix}"), "");
    let sandbox =
        match WorkerHandle::start(None).and_then(|mut worker| worker.connection.request(&WorkerRequest::Probe)) {
            Ok(WorkerReply::Probed(lacks)) if !lacks.is_empty() => {
                finding("sandbox", false, Err((without_fix(lacks.join("; ")), fix.clone())))
            }
            Ok(_) => finding("sandbox", true, Ok("a traced program ran, forked and wrote to a private layer".into())),
            Err(error) => finding("sandbox", true, Err((without_fix(error.to_string()), fix.clone()))),
        };
    let cpuid = if linux::privileges::can_trap_cpuid() {
        Ok("it can be trapped at any time".into())
    } else {
        Err((
            "it is answered only under the clock, which covers a program's start-up".into(),
            "none is needed unless a golden run differs from itself".into(),
        ))
    };
    let gdb = which::which("gdb").map(|path| path.display().to_string());
    let gdb = gdb.map_err(|_| ("it is not installed, and replay --gdb needs it".into(), "sudo apt install gdb".into()));
    vec![sandbox, finding("cpuid", false, cpuid), finding("gdb", false, gdb)]
}
