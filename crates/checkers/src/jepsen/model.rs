//! The kinds of Jepsen history, and how one is recognised by its operations.

use super::entries::JepsenEntryReader;
use super::fields::{JepsenEntry, keyword_name};
use rustc_hash::FxHashSet;
use serde_json::Value as Json;

/// What the operations of a Jepsen history are about. The names are those of elle-cli.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum JepsenModel {
    #[strum(to_string = "cas-register", serialize = "register")]
    CasRegister,
    Mutex,
    #[strum(to_string = "list-append", serialize = "append")]
    ListAppend,
    RwRegister,
    #[strum(to_string = "set", serialize = "set-full")]
    Set,
    Counter,
    Bank,
    Queue,
}

/// What the entries so far have shown, of a history whose kind is not yet certain.
#[derive(Default)]
struct ModelEvidence {
    has_transactions: bool,
    /// The text of each value that was added.
    added: FxHashSet<String>,
    has_repeated_add: bool,
    /// Whether the latest addition had a pair, which may be a key and a value.
    adds_pairs: bool,
    /// The first value that a read returned.
    read: Option<Json>,
}

impl JepsenModel {
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Recognises the kind of a history by the first entries that show it. It ends at an entry that cannot be read,
    /// which the parser of the likeliest kind then reports.
    pub fn recognize(text: &str) -> Self {
        let mut entries = JepsenEntryReader::new(text);
        let mut evidence = ModelEvidence::default();
        while let Ok(Some(entry)) = entries.next() {
            let entry = JepsenEntry(entry);
            if let Some(model) = Some(&entry).filter(|it| !it.is_of_nemesis()).and_then(|entry| evidence.add(entry)) {
                return model;
            }
        }
        match evidence {
            ModelEvidence { has_transactions: true, .. } => Self::ListAppend,
            ModelEvidence { has_repeated_add: true, .. } => Self::Counter,
            ModelEvidence { added, .. } if !added.is_empty() => Self::Set,
            ModelEvidence { read: Some(Json::Array(elements)), .. } if elements.len() != 2 => Self::Set,
            _ => Self::CasRegister,
        }
    }
}

impl ModelEvidence {
    /// Takes the next entry of a client, and returns the kind if it is now certain.
    fn add(&mut self, entry: &JepsenEntry) -> Option<JepsenModel> {
        let value = entry.get(":value").unwrap_or(&Json::Null);
        let is_step = |step: &Json| step.as_array().is_some_and(|step| step.len() == 3 && step[0].is_string());
        if let Some(steps) = value.as_array().filter(|steps| steps.first().is_some_and(is_step)) {
            self.has_transactions = true;
            return steps.iter().find_map(|step| match (keyword_name(&step[0])?, &step[2]) {
                ("append", _) | (_, Json::Array(_)) => Some(JepsenModel::ListAppend),
                (_, Json::Null) => None,
                _ => Some(JepsenModel::RwRegister),
            });
        }
        match (entry.name_in(":f")?, entry.name_in(":type")?) {
            ("write" | "cas", _) => return Some(JepsenModel::CasRegister),
            ("acquire" | "release", _) => return Some(JepsenModel::Mutex),
            ("transfer", _) => return Some(JepsenModel::Bank),
            ("enqueue" | "dequeue" | "drain", _) => return Some(JepsenModel::Queue),
            ("read", "ok") if value.is_object() => return Some(JepsenModel::Bank),
            ("read", "ok") if self.read.is_none() && !value.is_null() => self.read = Some(value.clone()),
            ("add", "invoke") => {
                self.has_repeated_add |= !self.added.insert(value.to_string());
                self.adds_pairs = value.as_array().is_some_and(|pair| pair.len() == 2);
            }
            _ => {}
        }
        let read = self.read.as_ref().filter(|_| !self.added.is_empty())?;
        match read.as_array().map(Vec::as_slice) {
            None => Some(JepsenModel::Counter),
            Some([_, Json::Number(_)]) if self.adds_pairs => Some(JepsenModel::Counter),
            Some([_, Json::Null]) if self.adds_pairs => self.read.take().and(None),
            Some(_) => Some(JepsenModel::Set),
        }
    }
}
