//! An Indexed Job. The image has faultload, the program and its files, so no volume is needed.

use super::client::call;
use super::{Scheduler, TASK_COMMAND, Tasks, job_name, named};
use anyhow::{Context, Result};
use campaign::{Collector, spans};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

const LABEL: &str = "faultload/campaign";
/// On a Job and its pods: the shards that the indices stand for.
const SHARDS: &str = "faultload/shards";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
/// Linux takes no argument over 128 KiB, and a letter has up to four bytes.
const LETTERS_IN_A_WORD: usize = 30_000;
/// Why a container can be waiting for something that will not come.
const HOPELESS: [&str; 4] = ["ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"];

pub struct Kubernetes {
    name: String,
    image: String,
    workers: usize,
    /// The user's, for every call of `kubectl`.
    options: Vec<String>,
    patch: Option<PathBuf>,
    /// By name, those that have started.
    pods: BTreeMap<String, Pod>,
}

#[derive(Default)]
struct Pod {
    shard: u64,
    has_ended: bool,
    /// What the cluster says of an end that the log cannot tell of.
    fate: Option<String>,
    /// The time stamp of the last line that has been read.
    read_to: Option<String>,
    is_read: bool,
}

/// The inverse of [`spans`].
fn numbers(text: &Value) -> Vec<u64> {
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

impl Kubernetes {
    pub fn new(
        campaign: &Collector,
        image: String,
        workers: usize,
        options: Vec<String>,
        patch: Option<PathBuf>,
    ) -> Self {
        Self { name: job_name(campaign, &image), image, workers, options, patch, pods: BTreeMap::new() }
    }

    fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(arguments).args(&self.options);
        command
    }

    fn get(&self, arguments: &[&str]) -> Result<Value> {
        let (text, _) = call(self.kubectl(&["get", "--output=json", "--request-timeout=60s"]).args(arguments), b"")?;
        serde_json::from_str(&text).context("kubectl's answer is not JSON")
    }

    fn selector(&self) -> String {
        format!("--selector={LABEL}={}", self.name)
    }

    fn job(&self, assignment: &str, shards: &[u64]) -> Value {
        // Kubernetes expands $(NAME) in a command, and reads $$ as $.
        let letters: Vec<_> = assignment.chars().collect();
        let words = letters.chunks(LETTERS_IN_A_WORD).map(|word| String::from_iter(word).replace('$', "$$"));
        let start = ["faultload", TASK_COMMAND, "$(JOB_COMPLETION_INDEX)", "--"].map(String::from);
        let (labels, annotations) = (json!({LABEL: self.name}), json!({SHARDS: spans(shards)}));
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"generateName": format!("{}-", self.name), "labels": labels, "annotations": annotations},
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
    fn refusal_of(&self, job: &str) -> Option<String> {
        let events =
            self.get(&["events", &format!("--field-selector=reason=FailedCreate,involvedObject.name={job}")]).ok()?;
        let mut messages = items(&events["items"]).filter_map(|event| event["message"].as_str());
        let message = messages.find(|message| message.contains("violates PodSecurity"))?;
        Some(format!("the tasks need a namespace that allows privileged pods: {message}"))
    }

    fn note_pod(&mut self, pod: &Value, tasks: &mut Tasks) -> Option<()> {
        let (annotations, status) = (&pod["metadata"]["annotations"], &pod["status"]);
        let shard = *numbers(&annotations[SHARDS]).get(annotations[INDEX].as_str()?.parse::<usize>().ok()?)?;
        let own = items(&status["containerStatuses"]).find(|container| container["name"] == "faultload");
        let state = own.map_or(&Value::Null, |container| &container["state"]);
        if let Some(reason) = state["waiting"]["reason"].as_str().filter(|reason| HOPELESS.contains(reason)) {
            let message = state["waiting"]["message"].as_str().unwrap_or("check --image");
            tasks.obstacle = Some(format!("the pod {} cannot start: {reason}: {message}", name_of(pod)));
        }
        let phase = status["phase"].as_str().filter(|phase| *phase != "Pending")?;
        tasks.running += usize::from(phase == "Running");
        let known = self.pods.entry(name_of(pod).into()).or_default();
        let ending = if status["reason"].is_string() { status } else { &state["terminated"] };
        let reason = ending["reason"].as_str().filter(|reason| !["Completed", "Error"].contains(reason));
        known.fate = reason.map(|reason| format!("{reason} {}", ending["message"].as_str().unwrap_or_default()));
        (known.shard, known.has_ended) = (shard, matches!(phase, "Succeeded" | "Failed"));
        Some(())
    }
}

impl Scheduler for Kubernetes {
    fn submit(&mut self, campaign: &Collector, shards: &[u64]) -> Result<String> {
        let mut job = self.job(&campaign.assignment(shards)?, shards).to_string();
        if let Some(patch) = &self.patch {
            let mut kubectl = self.kubectl(&["patch", "--local", "--filename=-", "--output=json"]);
            job = call(kubectl.arg("--patch-file").arg(patch), job.as_bytes()).context("--job-patch")?.0;
        }
        let (name, warning) = call(&mut self.kubectl(&["create", "--filename=-", "--output=name"]), job.as_bytes())?;
        Ok(format!("submitted {} as {} {warning}", named(shards), name.trim()).trim_end().into())
    }

    fn look(&mut self) -> Result<Tasks> {
        let (all, mut tasks) = (self.get(&["jobs,pods", &self.selector()])?, Tasks::default());
        let of_kind = |kind| items(&all["items"]).filter(move |object| object["kind"] == kind);
        let pods: BTreeSet<_> = of_kind("Pod").map(name_of).collect();
        self.pods.retain(|name, _| pods.contains(name.as_str()));
        for pod in of_kind("Pod") {
            self.note_pod(pod, &mut tasks);
        }
        for job in of_kind("Job") {
            let status = &job["status"];
            let is_end = |it: &Value| it["status"] == "True" && (it["type"] == "Complete" || it["type"] == "Failed");
            if items(&status["conditions"]).any(is_end) || job["metadata"]["deletionTimestamp"].is_string() {
                continue;
            }
            let ended = [numbers(&status["completedIndexes"]), numbers(&status["failedIndexes"])].concat();
            let shards = (0..).zip(numbers(&job["metadata"]["annotations"][SHARDS]));
            tasks.alive.extend(shards.filter(|(index, _)| !ended.contains(index)).map(|(_, shard)| shard));
            if pods.is_empty() {
                tasks.obstacle = self.refusal_of(name_of(job));
            }
        }
        Ok(tasks)
    }

    fn read_logs(&mut self, take: &mut dyn FnMut(u64, &str) -> Result<()>) -> Result<()> {
        let mut pods = std::mem::take(&mut self.pods);
        for (name, pod) in pods.iter_mut().filter(|(_, pod)| !pod.is_read) {
            let mut kubectl =
                self.kubectl(&["logs", name, "--container=faultload", "--timestamps", "--request-timeout=60s"]);
            kubectl.args(pod.read_to.iter().map(|time| format!("--since-time={time}")));
            // A log that is out of reach is a shard that is lost, if it stays so.
            let mut read = || call(&mut kubectl, b"");
            match read().or_else(|error| if pod.has_ended { read() } else { Err(error) }) {
                Ok((log, _)) => {
                    for (time, line) in log.lines().filter_map(|line| line.split_once(' ')) {
                        pod.read_to = time.ends_with('Z').then(|| time.into()).or(pod.read_to.take());
                        take(pod.shard, line)?;
                    }
                }
                Err(error) => take(pod.shard, &error.to_string())?,
            }
            pod.fate.iter().try_for_each(|fate| take(pod.shard, fate))?;
            pod.is_read = pod.has_ended;
        }
        self.pods = pods;
        Ok(())
    }

    fn withdraw(&mut self) -> Result<()> {
        call(&mut self.kubectl(&["delete", "jobs", &self.selector(), "--wait=false", "--request-timeout=60s"]), b"")
            .map(drop)
    }
}
