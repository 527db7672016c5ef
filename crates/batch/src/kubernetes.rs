//! An Indexed Job. The image has faultload, the program and its files, so no volume is needed.

use super::client::run_client;
use super::{BatchScheduler, BatchTaskStatus, TASK_COMMAND, format_shards, job_name};
use anyhow::{Context, Result};
use campaign::format_ranges;
use program::ShardCollector;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

const CAMPAIGN_LABEL: &str = "faultload/campaign";
/// On a Job and its pods: the shards that the indices stand for.
const SHARDS_ANNOTATION: &str = "faultload/shards";
const INDEX_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";
/// Linux takes no argument over 128 KiB, and a letter has up to four bytes.
const MAX_ARGUMENT_CHARS: usize = 30_000;
/// Why a container can be waiting for something that will not come.
const FATAL_WAITING_REASONS: [&str; 4] =
    ["ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"];

pub struct KubernetesScheduler {
    job_name: String,
    image: String,
    workers: usize,
    /// The user's, for every call of `kubectl`.
    options: Vec<String>,
    patch: Option<PathBuf>,
    /// By name, those that have started.
    pods: BTreeMap<String, PodLogState>,
}

#[derive(Default)]
struct PodLogState {
    shard: u64,
    has_ended: bool,
    /// What the cluster says of an end that the log cannot tell of.
    termination_reason: Option<String>,
    /// The time stamp of the last line that has been read.
    last_timestamp: Option<String>,
    is_fully_read: bool,
}

/// The inverse of [`spans`].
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

impl KubernetesScheduler {
    pub fn new(
        campaign: &ShardCollector,
        image: String,
        workers: usize,
        options: Vec<String>,
        patch: Option<PathBuf>,
    ) -> Self {
        Self { job_name: job_name(campaign, &image), image, workers, options, patch, pods: BTreeMap::new() }
    }

    fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(arguments).args(&self.options);
        command
    }

    fn get(&self, arguments: &[&str]) -> Result<Value> {
        let (text, _) =
            run_client(self.kubectl(&["get", "--output=json", "--request-timeout=60s"]).args(arguments), b"")?;
        serde_json::from_str(&text).context("kubectl's answer is not JSON")
    }

    fn selector(&self) -> String {
        format!("--selector={CAMPAIGN_LABEL}={}", self.job_name)
    }

    fn job_manifest(&self, assignment: &str, shards: &[u64]) -> Value {
        // Kubernetes expands $(NAME) in a command, and reads $$ as $.
        let letters: Vec<_> = assignment.chars().collect();
        let words = letters.chunks(MAX_ARGUMENT_CHARS).map(|word| String::from_iter(word).replace('$', "$$"));
        let start = ["faultload", TASK_COMMAND, "$(JOB_COMPLETION_INDEX)", "--"].map(String::from);
        let (labels, annotations) =
            (json!({CAMPAIGN_LABEL: self.job_name}), json!({SHARDS_ANNOTATION: format_ranges(shards)}));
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
                "ttlSecondsAfterFinished": 7 * 24 * 3600,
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

    /// The Job's controller tells only by an event that it may not make pods.
    fn pod_security_error(&self, job: &str) -> Option<String> {
        let events =
            self.get(&["events", &format!("--field-selector=reason=FailedCreate,involvedObject.name={job}")]).ok()?;
        let mut messages = items(&events["items"]).filter_map(|event| event["message"].as_str());
        let message = messages.find(|message| message.contains("violates PodSecurity"))?;
        Some(format!("the tasks need a namespace that allows privileged pods: {message}"))
    }

    fn update_pod(&mut self, pod: &Value, tasks: &mut BatchTaskStatus) -> Option<()> {
        let (annotations, status) = (&pod["metadata"]["annotations"], &pod["status"]);
        let shard = *parse_ranges(&annotations[SHARDS_ANNOTATION])
            .get(annotations[INDEX_ANNOTATION].as_str()?.parse::<usize>().ok()?)?;
        let own = items(&status["containerStatuses"]).find(|container| container["name"] == "faultload");
        let state = own.map_or(&Value::Null, |container| &container["state"]);
        if let Some(reason) =
            state["waiting"]["reason"].as_str().filter(|reason| FATAL_WAITING_REASONS.contains(reason))
        {
            let message = state["waiting"]["message"].as_str().unwrap_or("check --image");
            tasks.fatal_error = Some(format!("the pod {} cannot start: {reason}: {message}", name_of(pod)));
        }
        let phase = status["phase"].as_str().filter(|phase| *phase != "Pending")?;
        tasks.running += usize::from(phase == "Running");
        let known = self.pods.entry(name_of(pod).into()).or_default();
        let ending = if status["reason"].is_string() { status } else { &state["terminated"] };
        let reason = ending["reason"].as_str().filter(|reason| !["Completed", "Error"].contains(reason));
        known.termination_reason =
            reason.map(|reason| format!("{reason} {}", ending["message"].as_str().unwrap_or_default()));
        (known.shard, known.has_ended) = (shard, matches!(phase, "Succeeded" | "Failed"));
        Some(())
    }
}

impl BatchScheduler for KubernetesScheduler {
    fn submit(&mut self, campaign: &ShardCollector, shards: &[u64]) -> Result<String> {
        let mut job = self.job_manifest(&campaign.assignment(shards)?, shards).to_string();
        if let Some(patch) = &self.patch {
            let mut kubectl = self.kubectl(&["patch", "--local", "--filename=-", "--output=json"]);
            job = run_client(kubectl.arg("--patch-file").arg(patch), job.as_bytes()).context("--job-patch")?.0;
        }
        let (name, warning) =
            run_client(&mut self.kubectl(&["create", "--filename=-", "--output=name"]), job.as_bytes())?;
        Ok(format!("submitted {} as {} {warning}", format_shards(shards), name.trim()).trim_end().into())
    }

    fn poll(&mut self) -> Result<BatchTaskStatus> {
        let (all, mut tasks) = (self.get(&["jobs,pods", &self.selector()])?, BatchTaskStatus::default());
        let of_kind = |kind| items(&all["items"]).filter(move |object| object["kind"] == kind);
        let pods: BTreeSet<_> = of_kind("Pod").map(name_of).collect();
        self.pods.retain(|name, _| pods.contains(name.as_str()));
        for pod in of_kind("Pod") {
            self.update_pod(pod, &mut tasks);
        }
        for job in of_kind("Job") {
            let status = &job["status"];
            let is_end = |it: &Value| it["status"] == "True" && (it["type"] == "Complete" || it["type"] == "Failed");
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

    fn read_logs(&mut self, take: &mut dyn FnMut(u64, &str) -> Result<()>) -> Result<()> {
        let mut pods = std::mem::take(&mut self.pods);
        for (name, pod) in pods.iter_mut().filter(|(_, pod)| !pod.is_fully_read) {
            let mut kubectl =
                self.kubectl(&["logs", name, "--container=faultload", "--timestamps", "--request-timeout=60s"]);
            kubectl.args(pod.last_timestamp.iter().map(|time| format!("--since-time={time}")));
            // A log that is out of reach is a shard that is lost, if it stays so.
            let mut read = || run_client(&mut kubectl, b"");
            match read().or_else(|error| if pod.has_ended { read() } else { Err(error) }) {
                Ok((log, _)) => {
                    for (time, line) in log.lines().filter_map(|line| line.split_once(' ')) {
                        pod.last_timestamp = time.ends_with('Z').then(|| time.into()).or(pod.last_timestamp.take());
                        take(pod.shard, line)?;
                    }
                }
                Err(error) => take(pod.shard, &error.to_string())?,
            }
            pod.termination_reason.iter().try_for_each(|termination_reason| take(pod.shard, termination_reason))?;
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
