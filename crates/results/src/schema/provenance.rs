//! The tables and views of facts and expectations, which campaigns and service experiments both have.

/// Creates the tables of facts and expectations and their views, unless they exist. A format-1 file may lack them.
pub const CREATE_IF_MISSING: &str = "
CREATE TABLE IF NOT EXISTS fact (variant TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS expectation (variant TEXT NOT NULL, condition TEXT NOT NULL, held INTEGER NOT NULL);
CREATE VIEW IF NOT EXISTS facts AS SELECT name, value, variant FROM fact;
CREATE VIEW IF NOT EXISTS expectations AS SELECT condition, held, variant FROM expectation;
";
