//! The keys of one step of a scenario.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spec::values::StringList;

/// One request of a scenario, and what its reply must be. Its texts may use a parameter or a captured value, as in
/// "/orders/{{order}}".
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScenarioStepConfig {
    /// What messages call the step. The default is its method and its path.
    pub(crate) name: Option<String>,
    /// The method of the request. The default is GET, or POST if the request has a body.
    pub(crate) method: Option<String>,
    /// The path of the request, with its query.
    pub(crate) path: String,
    /// More headers for this request.
    #[serde(default)]
    pub(crate) headers: IndexMap<String, String>,
    /// The body of the request, as text.
    pub(crate) body: Option<String>,
    /// A value that is sent as the request's JSON body.
    pub(crate) json: Option<Value>,
    /// The fields of a form that is sent as the request's body.
    pub(crate) form: Option<IndexMap<String, spec::values::ScalarValue>>,
    /// The status of a right reply. The default is any from 200 to 299.
    pub(crate) status: Option<u32>,
    /// Texts that the reply's body must contain.
    #[serde(default)]
    pub(crate) contains: StringList,
    /// JSONPath queries on the reply, each with the value that it must find, or with a table of `exists`, `count`,
    /// `min`, `max`, `matches` and `equals`.
    #[serde(default)]
    pub(crate) assert: IndexMap<String, Value>,
    /// Values to take from the reply for later steps, by name.
    #[serde(default)]
    pub(crate) capture: IndexMap<String, CaptureConfig>,
    /// Whether the step is repeated at the end of the run for each acknowledged write. The last such step proves that
    /// the write is still there, and any earlier ones prepare for it, for example by logging in.
    #[serde(default)]
    pub(crate) repeat_at_end: bool,
}

impl ScenarioStepConfig {
    pub fn is_repeated_at_end(&self) -> bool {
        self.repeat_at_end
    }
}

/// Where in a reply a value is found.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a capture is a JSONPath such as \"$.id\", or a table with header, pattern or both"
)]
pub(crate) enum CaptureConfig {
    /// A JSONPath query on the body, such as "$.id".
    JsonPath(String),
    Text {
        /// The header that has the value. The default is the body.
        header: Option<String>,
        /// A regular expression whose first group is the value.
        pattern: Option<String>,
    },
}
