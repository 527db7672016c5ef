//! A whole scenario, and the way in which its repeated step proves a write.

use crate::capture::ReplyCapture;
use crate::config::ScenarioStepConfig;
use crate::step::{ScenarioSession, ScenarioStep};
use crate::template::{self, as_text};
use indexmap::{IndexMap, IndexSet};
use spec::{ConfigKeyValidationError, ValidationResult, require, suggest_name};

/// The steps of a scenario, in order.
pub struct Scenario {
    pub steps: Vec<ScenarioStep>,
    /// How writes are proved at the end of the run, if a step has `repeat_at_end`.
    pub proof: Option<WriteProof>,
}

/// The steps that make a scenario's write, and those that show at the end that it is still there.
pub struct WriteProof {
    /// The index of the step whose success acknowledges the write.
    pub acknowledging_step: usize,
    /// The indices of the repeated steps that only prepare for the proving one.
    pub preparing_steps: Vec<usize>,
    /// The index of the last repeated step.
    pub proving_step: usize,
    /// The values by which the proving step tells one write from another. Those in headers are left out, as they are
    /// usually credentials.
    identifying_names: IndexSet<String>,
    /// The one of those names by which users know a write, such as that of an order's number.
    label_name: Option<String>,
}

/// Fails if the step uses a name that is not `known` yet, and then adds the names that it captures.
fn bind_names(step: &ScenarioStep, known: &mut Vec<String>) -> ValidationResult {
    let in_request = step.names_in_request();
    let in_captures = step.captures.iter().flat_map(|(_, capture)| match capture {
        ReplyCapture::Json(query) => template::names_in(&query.text).collect(),
        ReplyCapture::Text { .. } => Vec::new(),
    });
    let mut used = in_request
        .iter()
        .map(String::as_str)
        .chain(step.names_in_headers())
        .chain(step.names_in_checks())
        .chain(in_captures);
    if let Some(name) = used.find(|name| !known.iter().any(|known| known == name)) {
        let suggestion = suggest_name(name, known.iter().map(String::as_str));
        return require(false, "", format!("{name} is no parameter, and no earlier step captures it; {suggestion}"));
    }
    known.extend(step.captures.iter().map(|(name, _)| name.clone()));
    Ok(())
}

impl Scenario {
    /// Checks the steps. `headers` go with each of their requests. An error has the path of its key, from `steps` on.
    pub fn compile(
        configs: &[ScenarioStepConfig],
        headers: &IndexMap<String, String>,
        mut known_names: Vec<String>,
    ) -> Result<Self, ConfigKeyValidationError> {
        require(!configs.is_empty(), "steps", "a scenario needs at least one step")?;
        let mut steps = Vec::new();
        for (index, config) in configs.iter().enumerate() {
            let within_step = |error: ConfigKeyValidationError| error.within(&format!("steps/{index}"));
            let step = ScenarioStep::compile(config, headers).map_err(within_step)?;
            bind_names(&step, &mut known_names).map_err(within_step)?;
            steps.push(step);
        }
        Ok(Self { proof: WriteProof::find(&steps)?, steps })
    }

    /// Whether the step with this index asks for something that the service itself has named in an earlier reply.
    pub fn uses_capture(&self, index: usize) -> bool {
        let names = self.steps[index].names_in_request();
        self.steps[..index].iter().flat_map(|step| &step.captures).any(|(name, _)| names.contains(name))
    }
}

impl WriteProof {
    fn find(steps: &[ScenarioStep]) -> Result<Option<Self>, ConfigKeyValidationError> {
        let mut preparing_steps: Vec<_> = (0..steps.len()).filter(|&index| steps[index].config.repeat_at_end).collect();
        let Some(proving_step) = preparing_steps.pop() else { return Ok(None) };
        let (proving, earlier) = (&steps[proving_step], &steps[..proving_step]);
        let identifying_names: IndexSet<_> =
            proving.names_in_request().into_iter().chain(proving.names_in_checks().map(String::from)).collect();
        let captures = |step: &ScenarioStep, name: &str| step.captures.iter().any(|capture| capture.0 == name);
        // The write cannot be looked for until every value of the proving step is known.
        let is_needed = |step: &ScenarioStep| {
            let mut names = identifying_names.iter().map(String::as_str).chain(proving.names_in_headers());
            !step.config.repeat_at_end && (!step.is_safe() || names.any(|name| captures(step, name)))
        };
        let acknowledging_step =
            earlier.iter().rposition(is_needed).or(earlier.iter().rposition(|step| !step.config.repeat_at_end));
        let Some(acknowledging_step) = acknowledging_step else {
            let message =
                "the last step with repeat_at_end looks for a write, so a step without it must make one first";
            return Err(ConfigKeyValidationError {
                key: format!("steps/{proving_step}/repeat_at_end"),
                message: message.into(),
            });
        };
        let public_names = || identifying_names.iter().filter(|name| !secrets::is_secret_name(name));
        let writes_again = |&index: &usize| {
            let step = &steps[index];
            let concerns_write = |name: &String| captures(step, name) || step.names_in_request().contains(name);
            index > acknowledging_step && !step.is_safe() && public_names().any(concerns_write)
        };
        if let Some(index) = preparing_steps.iter().copied().find(writes_again) {
            let message = "repeating this step would make the write again, and so hide its loss; leave out \
                repeat_at_end here, or if the step only logs in, put it before the write";
            return Err(ConfigKeyValidationError {
                key: format!("steps/{index}/repeat_at_end"),
                message: message.into(),
            });
        }
        let label_name = (public_names().find(|name| captures(&steps[acknowledging_step], name)))
            .or_else(|| public_names().find(|name| earlier.iter().any(|step| captures(step, name))))
            .or(public_names().next())
            .cloned();
        Ok(Some(Self { acknowledging_step, preparing_steps, proving_step, identifying_names, label_name }))
    }

    /// Whether the step with this index reads the write back, so that a reply without the write shows its loss.
    pub fn reads_write(&self, scenario: &Scenario, index: usize) -> bool {
        let step = &scenario.steps[index];
        let names_write = self.label_name.as_ref().is_some_and(|name| step.names_in_request().contains(name));
        index == self.proving_step
            || ((self.acknowledging_step + 1..self.proving_step).contains(&index)
                && step.config.repeat_at_end
                && step.is_safe()
                && names_write)
    }

    /// What users know the session's write by, as in `order 17`.
    pub fn label(&self, session: &ScenarioSession) -> Option<String> {
        let name = self.label_name.as_ref()?;
        Some(format!("{name} {}", as_text(session.values.get(name)?)))
    }

    /// All that the proving step knows of the session's write. It cannot tell apart two writes for which this is equal.
    pub fn identity(&self, scenario: &Scenario, session: &ScenarioSession) -> Vec<u8> {
        if self.identifying_names.is_empty() {
            // Only the cookies and the headers say whose data is meant.
            return scenario.steps[self.proving_step].request(session, "").unwrap_or_default();
        }
        let values = self.identifying_names.iter().map(|name| session.values.get(name).cloned().unwrap_or_default());
        serde_json::Value::from_iter(values).to_string().into()
    }
}
