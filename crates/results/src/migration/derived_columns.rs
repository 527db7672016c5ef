//! SQL that computes the typed columns of `injections` from the sentences of a format-1 row.
//!
//! The same expressions serve reading, upgrading and merging. SQLite evaluates only those that a query uses.

use super::sentences::{self, LegacyFaultSentenceFields, ParsedEndingSentence};
use crate::record::campaign::RecordedFaultModelKind;
use crate::rows::HexAddress;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::{Connection, Result, ToSql};

/// Each column that format 2 adds, with its expression. The tests of `model` spare most rows a call of the parser.
const EXPRESSIONS: [(&str, &str); 14] = [
    ("register", "iif(model = 'reg', format_1_register(model, fault), NULL)"),
    ("bit", "format_1_bit(model, fault)"),
    ("memory_address", "iif(model = 'mem', format_1_memory_address(model, fault), NULL)"),
    ("variable", "iif(model = 'mem', format_1_variable(model, fault), NULL)"),
    ("opcode", "format_1_opcode(model, fault)"),
    // Only exact mode counts instructions, and it runs a single thread.
    ("thread", "iif(instruction NOTNULL, 1, NULL)"),
    ("signal", "format_1_signal(ending)"),
    ("exit_status", "format_1_exit_status(ending)"),
    ("region", "iif(model = 'mem', format_1_region(model, fault), NULL)"),
    ("variable_offset", "iif(model = 'mem', format_1_variable_offset(model, fault), NULL)"),
    ("time_s", "iif(instruction ISNULL, format_1_time_s(model, fault), NULL)"),
    ("cause", "iif(outcome = 'crash', format_1_cause(ending), NULL)"),
    ("denied", "format_1_denied(ending)"),
    ("level_text", "iif(model = 'resource', format_1_level_text(model, fault), NULL)"),
];

/// The SQL expression that computes a column from a format-1 row, if the column is one that format 1 lacks.
pub fn expression(column: &str) -> Option<&'static str> {
    EXPRESSIONS.iter().find(|(name, _)| *name == column).map(|(_, expression)| *expression)
}

/// The `UPDATE` statement that fills the typed columns once they have been added to a format-1 table.
pub fn fill_statement() -> String {
    let assignments = EXPRESSIONS.map(|(name, expression)| format!("{name} = {expression}"));
    format!("UPDATE injection SET {}", assignments.join(", "))
}

/// A query for every row of the `injection` table in a file of the given format, with the typed columns filled.
pub fn select_injection_rows(format: i32) -> String {
    let derived = EXPRESSIONS.map(|(name, expression)| format!(", {expression} AS {name}")).concat();
    format!("SELECT *{} FROM injection", if format == 1 { &derived } else { "" })
}

/// Registers the SQL functions that parse the sentences of a format-1 file.
pub fn register_functions(connection: &Connection) -> Result<()> {
    register_fault_field(connection, "register", |fault| fault.register.map(str::to_lowercase))?;
    register_fault_field(connection, "bit", |fault| fault.bit)?;
    register_fault_field(connection, "memory_address", |fault| fault.memory_address.map(HexAddress))?;
    register_fault_field(connection, "variable", |fault| fault.variable.map(str::to_owned))?;
    register_fault_field(connection, "opcode", |fault| fault.opcode.map(str::to_owned))?;
    register_fault_field(connection, "region", |fault| Some(fault.region?.name()))?;
    register_fault_field(connection, "variable_offset", |fault| i64::try_from(fault.variable_offset?).ok())?;
    register_fault_field(connection, "level_text", |fault| fault.level_text.map(str::to_owned))?;
    register_function(connection, "time_s", 2, |call| sentences::parse_time_s(model(call)?, text(call, 1)?))?;
    register_ending_field(connection, "signal", |ending| ending.signal.map(str::to_owned))?;
    register_ending_field(connection, "exit_status", |ending| ending.exit_status)?;
    register_ending_field(connection, "cause", |ending| Some(ending.cause.to_owned()))?;
    register_ending_field(connection, "denied", |ending| ending.denied.map(str::to_owned))
}

fn register_fault_field<T: ToSql + 'static>(
    connection: &Connection,
    column: &str,
    field: fn(LegacyFaultSentenceFields) -> Option<T>,
) -> Result<()> {
    register_function(connection, column, 2, move |call| {
        field(LegacyFaultSentenceFields::parse(model(call)?, text(call, 1)?))
    })
}

fn register_ending_field<T: ToSql + 'static>(
    connection: &Connection,
    column: &str,
    field: fn(ParsedEndingSentence) -> Option<T>,
) -> Result<()> {
    register_function(connection, column, 1, move |call| field(ParsedEndingSentence::parse(text(call, 0)?)))
}

fn register_function<T: ToSql>(
    connection: &Connection,
    column: &str,
    argument_count: i32,
    function: impl Fn(&Context) -> Option<T> + Send + 'static,
) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    let name = format!("format_1_{column}");
    connection.create_scalar_function(name.as_str(), argument_count, flags, move |call| Ok(function(call)))
}

/// Reads a text argument. Anything else, such as the NULL ending of a fault that was not injected, tells nothing.
fn text<'a>(call: &'a Context, index: usize) -> Option<&'a str> {
    call.get_raw(index).as_str().ok()
}

/// Reads the first argument as a model's name. The sentences of an unknown model tell nothing.
fn model(call: &Context) -> Option<RecordedFaultModelKind> {
    text(call, 0)?.parse().ok()
}
