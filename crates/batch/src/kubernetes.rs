//! Runs a campaign's shards as an Indexed Job on Kubernetes. The container image has faultload, the program and its
//! files, so no volume is needed.

use crate::client::{SchedulerCommandOutput, run_client};
use crate::job::BatchJob;
use crate::scheduler::{AssignmentBuilder, BatchJobStatus, ClusterScheduler, LogLineHandler, format_shards, job_name};
use anyhow::{Context, Result};
use campaign::format_ranges;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

const CAMPAIGN_LABEL: &str = "faultload/campaign";
/// The annotation on a Job and its pods that lists the shards for which the completion indices stand.
const SHARDS_ANNOTATION: &str = "faultload/shards";
const INDEX_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";
/// How long Kubernetes keeps a finished Job and its logs, in case the submitting command was killed.
const FINISHED_JOB_TTL_SECONDS: u64 = 7 * 24 * 3600;
/// The most characters in one argument of a task. Linux allows 128 KiB, and a character takes up to four bytes.
const MAX_ARGUMENT_CHARS: usize = 30_000;
/// The reasons for a waiting container which mean that it will never start.
const FATAL_WAITING_REASONS: [&str; 4] =
    ["ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"];

/// Submits and watches a campaign's tasks on Kubernetes, through `kubectl`.
pub struct KubernetesScheduler {
    job_name: String,
    task_command: &'static str,
    image: String,
    /// The number of workers in each task, and so of CPUs that each pod requests.
    workers: usize,
    /// The user's extra options for every call of `kubectl`.
    options: Vec<String>,
    /// The file with the user's changes to the Job, in the format of `kubectl patch`.
    patch: Option<PathBuf>,
    /// The pods that have started, by name.
    pods: BTreeMap<String, PodLogState>,
}

/// The state of one Kubernetes pod of a campaign, and how far its log has been read.
#[derive(Default)]
struct PodLogState {
    shard: u64,
    has_ended: bool,
    /// The cluster's reason for ending the pod, such as an eviction, which the pod's own log cannot show.
    termination_reason: Option<String>,
    /// The time stamp of the last line that has been read.
    last_timestamp: Option<String>,
    is_fully_read: bool,
}

/// Parses a list of numbers such as `1,3-5`, as [`format_ranges`] and Kubernetes write it.
fn parse_ranges(text: &Value) -> Vec<u64> {
    let span = |span: &str| {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.as_str().unwrap_or_default().split(',').filter_map(span).flatten().collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Returns the number of the shard that a pod runs.
fn shard_of(pod: &Value) -> Option<u64> {
    let annotations = &pod["metadata"]["annotations"];
    let index: usize = annotations[INDEX_ANNOTATION].as_str()?.parse().ok()?;
    parse_ranges(&annotations[SHARDS_ANNOTATION]).get(index).copied()
}

impl KubernetesScheduler {
    pub fn new<Job: BatchJob>(
        job: &Job,
        image: String,
        workers: usize,
        options: Vec<String>,
        patch: Option<PathBuf>,
    ) -> Self {
        Self {
            job_name: job_name(job, &image),
            task_command: Job::TASK_COMMAND,
            image,
            workers,
            options,
            patch,
            pods: BTreeMap::new(),
        }
    }

    fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(arguments).args(&self.options);
        command
    }

    /// Runs `kubectl get`, and returns its answer as JSON.
    fn get(&self, arguments: &[&str]) -> Result<Value> {
        let mut kubectl = self.kubectl(&["get", "--output=json", "--request-timeout=60s"]);
        let text = run_client(kubectl.args(arguments), b"")?.stdout;
        serde_json::from_str(&text).context("kubectl's answer is not JSON")
    }

    fn selector(&self) -> String {
        format!("--selector={CAMPAIGN_LABEL}={}", self.job_name)
    }

    /// Builds the Job that runs one pod for each of `shards`. The pods get the assignment in their arguments.
    fn job_manifest(&self, assignment: &str, shards: &[u64]) -> Value {
        // Kubernetes expands $(NAME) in a command, and reads $$ as $.
        let letters: Vec<_> = assignment.chars().collect();
        let words = letters.chunks(MAX_ARGUMENT_CHARS).map(|word| String::from_iter(word).replace('$', "$$"));
        let start = ["faultload", self.task_command, "$(JOB_COMPLETION_INDEX)", "--"].map(String::from);
        let labels = json!({CAMPAIGN_LABEL: self.job_name});
        let annotations = json!({SHARDS_ANNOTATION: format_ranges(shards)});
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"generateName": format!("{}-", self.job_name), "labels": labels, "annotations": annotations},
            "spec": {
                "completionMode": "Indexed",
                "completions": shards.len(),
                "parallelism": shards.len(),
                // A lost shard gets a new Job, which is told what is already done.
                "backoffLimitPerIndex": 0,
                "ttlSecondsAfterFinished": FINISHED_JOB_TTL_SECONDS,
                "template": {
                    "metadata": {"labels": labels, "annotations": annotations},
                    "spec": {
                        "restartPolicy": "Never",
                        "automountServiceAccountToken": false,
                        "enableServiceLinks": false,
                        "containers": [{
                            "name": "faultload",
                            "image": self.image,
                            "command": Vec::from_iter(start.into_iter().chain(words)),
                            "resources": {"requests": {"cpu": self.workers.to_string()}},
                            // The sandbox is made of namespaces and mounts, which the usual profiles forbid.
                            "securityContext": {
                                "capabilities": {"add": ["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE"]},
                                "seccompProfile": {"type": "Unconfined"},
                                "appArmorProfile": {"type": "Unconfined"},
                            },
                        }],
                    },
                },
            },
        })
    }

    /// Returns an error message if Pod Security admission rejects a Job's pods, which Kubernetes reports only in an
    /// event. A user who may not read events gets no message.
    fn pod_security_error(&self, job: &str) -> Option<String> {
        let events =
            self.get(&["events", &format!("--field-selector=reason=FailedCreate,involvedObject.name={job}")]).ok()?;
        let mut messages = items(&events["items"]).filter_map(|event| event["message"].as_str());
        let message = messages.find(|message| message.contains("violates PodSecurity"))?;
        Some(format!("the tasks need a namespace that allows privileged pods: {message}"))
    }

    /// Records the state of one pod, in `tasks` and for reading its log.
    fn update_pod(&mut self, pod: &Value, tasks: &mut BatchJobStatus) {
        let Some(shard) = shard_of(pod) else { return };
        let status = &pod["status"];
        let container = items(&status["containerStatuses"]).find(|container| container["name"] == "faultload");
        let state = container.map_or(&Value::Null, |container| &container["state"]);
        if let Some(reason) =
            state["waiting"]["reason"].as_str().filter(|reason| FATAL_WAITING_REASONS.contains(reason))
        {
            let message = state["waiting"]["message"].as_str().unwrap_or("check --image");
            tasks.fatal_error = Some(format!("the pod {} cannot start: {reason}: {message}", name_of(pod)));
        }
        let Some(phase) = status["phase"].as_str().filter(|phase| *phase != "Pending") else { return };
        tasks.running += usize::from(phase == "Running");
        let log_state = self.pods.entry(name_of(pod).into()).or_default();
        let ending = if status["reason"].is_string() { status } else { &state["terminated"] };
        let reason = ending["reason"].as_str().filter(|reason| !["Completed", "Error"].contains(reason));
        log_state.termination_reason =
            reason.map(|reason| format!("{reason} {}", ending["message"].as_str().unwrap_or_default()));
        log_state.shard = shard;
        log_state.has_ended = matches!(phase, "Succeeded" | "Failed");
    }
}

impl ClusterScheduler for KubernetesScheduler {
    fn submit(&mut self, shards: &[u64], assignment: AssignmentBuilder) -> Result<String> {
        let mut job = self.job_manifest(&assignment(shards)?, shards).to_string();
        if let Some(patch) = &self.patch {
            let mut kubectl = self.kubectl(&["patch", "--local", "--filename=-", "--output=json"]);
            job = run_client(kubectl.arg("--patch-file").arg(patch), job.as_bytes()).context("--job-patch")?.stdout;
        }
        let SchedulerCommandOutput { stdout: name, warning } =
            run_client(&mut self.kubectl(&["create", "--filename=-", "--output=name"]), job.as_bytes())?;
        Ok(format!("submitted {} as {} {warning}", format_shards(shards), name.trim()).trim_end().into())
    }

    fn poll(&mut self) -> Result<BatchJobStatus> {
        let objects = self.get(&["jobs,pods", &self.selector()])?;
        let mut tasks = BatchJobStatus::default();
        let of_kind = |kind| items(&objects["items"]).filter(move |object| object["kind"] == kind);
        let pods: BTreeSet<_> = of_kind("Pod").map(name_of).collect();
        self.pods.retain(|name, _| pods.contains(name.as_str()));
        for pod in of_kind("Pod") {
            self.update_pod(pod, &mut tasks);
        }
        for job in of_kind("Job") {
            let status = &job["status"];
            let is_end = |condition: &Value| {
                condition["status"] == "True" && (condition["type"] == "Complete" || condition["type"] == "Failed")
            };
            if items(&status["conditions"]).any(is_end) || job["metadata"]["deletionTimestamp"].is_string() {
                continue;
            }
            let ended = [parse_ranges(&status["completedIndexes"]), parse_ranges(&status["failedIndexes"])].concat();
            let shards = (0..).zip(parse_ranges(&job["metadata"]["annotations"][SHARDS_ANNOTATION]));
            tasks.active_shards.extend(shards.filter(|(index, _)| !ended.contains(index)).map(|(_, shard)| shard));
            if pods.is_empty() {
                tasks.fatal_error = self.pod_security_error(name_of(job));
            }
        }
        Ok(tasks)
    }

    fn read_logs(&mut self, on_line: LogLineHandler) -> Result<()> {
        let mut pods = std::mem::take(&mut self.pods);
        for (name, pod) in pods.iter_mut().filter(|(_, pod)| !pod.is_fully_read) {
            let mut kubectl =
                self.kubectl(&["logs", name, "--container=faultload", "--timestamps", "--request-timeout=60s"]);
            kubectl.args(pod.last_timestamp.iter().map(|time| format!("--since-time={time}")));
            // The log of a pod that has ended is not read again later, so it gets a second try. If that fails too, the
            // shard lacks rows and is submitted again.
            let mut read = || run_client(&mut kubectl, b"");
            match read().or_else(|error| if pod.has_ended { read() } else { Err(error) }) {
                Ok(SchedulerCommandOutput { stdout: log, .. }) => {
                    for (time, line) in log.lines().filter_map(|line| line.split_once(' ')) {
                        if time.ends_with('Z') {
                            pod.last_timestamp = Some(time.into());
                        }
                        on_line(pod.shard, line)?;
                    }
                }
                Err(error) => on_line(pod.shard, &error.to_string())?,
            }
            if let Some(reason) = &pod.termination_reason {
                on_line(pod.shard, reason)?;
            }
            pod.is_fully_read = pod.has_ended;
        }
        self.pods = pods;
        Ok(())
    }

    fn cancel(&mut self) -> Result<()> {
        run_client(
            &mut self.kubectl(&["delete", "jobs", &self.selector(), "--wait=false", "--request-timeout=60s"]),
            b"",
        )
        .map(drop)
    }
}
