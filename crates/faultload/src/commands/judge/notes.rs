//! The notes that tell the user what to know about a history before trusting the verdict on it.

use checkers::jepsen::JepsenFileContext;

/// The notes that any kind of history may need.
pub fn file_notes(context: &JepsenFileContext) -> Vec<String> {
    let mut notes = Vec::new();
    if !context.unread_fields.is_empty() {
        let names = Vec::from_iter(context.unread_fields.iter().map(|name| format!(":{name}"))).join(", ");
        notes.push(format!(
            "the entries have fields that are not read ({names}); only :key or the :value can name a register"
        ));
    }
    if context.lacks_invocations {
        notes.push("the history has no invocations, so all transactions count as concurrent in real time".into());
    }
    notes
}

pub fn print_notes(notes: &[String]) {
    for note in notes {
        eprintln!("note: {}", report::escape_control(note));
    }
}
