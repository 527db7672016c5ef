//! Writes and reads the rows of a fault-injection campaign.
//!
//! Each variant numbers its faults from 1. In the file, its ids follow those of the earlier variants, so that an id
//! names one fault in the whole file.

use crate::file::ResultsFile;
use crate::provenance::FACTS;
use crate::record::campaign::{CampaignMetadata, FindingSeverity, InjectionRecord, MemoryRegionKind};
use crate::rows::{HexAddress, SqliteTypedQueryExt};
use crate::sqlite::quote_identifier;
use crate::{migration, schema};
use anyhow::{Context, Result, ensure};
use rusqlite::types::Value;
use rusqlite::{Connection, params, params_from_iter};
use serde::Deserialize;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

/// How far one variant of a campaign has come.
#[derive(Deserialize)]
pub(crate) struct CampaignProgress {
    pub planned: u64,
    /// The number of faults that have a row.
    pub recorded: u64,
    /// Whether any row has an outcome other than `not_injected`.
    pub has_injected: bool,
}

impl ResultsFile {
    /// Creates a campaign's file atomically and locks it. An existing file is an error unless `replace` is set.
    pub fn create(path: &Path, campaign: &CampaignMetadata, replace: bool) -> Result<Self> {
        let mut file = Self::create_with(path, replace, |connection| {
            schema::campaign::create(connection)?;
            Ok(insert_campaign(connection, campaign)?)
        })?;
        file.select_variant(&campaign.variant)?;
        Ok(file)
    }

    /// Creates a campaign's file from the rows of its shards, which together must hold exactly the planned faults.
    /// The merged campaign takes the facts of the first shard and the duration of the slowest.
    pub fn create_from_shards<'a>(
        path: &Path,
        campaign: &CampaignMetadata,
        shards: impl Iterator<Item = &'a Path>,
        replace: bool,
    ) -> Result<Self> {
        Self::create_with(path, replace, |connection| {
            schema::campaign::create(connection)?;
            insert_campaign(connection, campaign)?;
            let mut facts = Vec::new();
            let mut shard_count = 0;
            for path in shards {
                let shard = Self::open(path)?;
                copy_shard(&shard, connection).with_context(|| format!("copying {}", path.display()))?;
                if shard_count == 0 {
                    facts = shard.facts(&campaign.variant)?;
                }
                shard_count += 1;
            }
            facts.push(("shards".into(), shard_count.to_string()));
            FACTS.store(connection, &campaign.variant, &facts)?;
            let sql = "SELECT ifnull(count(*) = ?1 AND min(id) = 1 AND max(id) = ?1, 0) FROM injection";
            let is_complete: bool = connection.row(sql, [campaign.planned as i64])?;
            ensure!(is_complete, "the shards do not hold just the faults 1 to {}", campaign.planned);
            Ok(())
        })
    }

    /// Adds another variant to a campaign's file, and selects it. An older file is upgraded first.
    pub fn add_campaign(&mut self, campaign: &CampaignMetadata) -> Result<()> {
        self.upgrade_campaign()?;
        let transaction = self.connection.transaction()?;
        insert_campaign(&transaction, campaign)?;
        transaction.commit()?;
        self.select_variant(&campaign.variant)
    }

    /// Selects the variant that contains the fault with this id, and returns the fault's number within it, from 1.
    pub fn select_variant_of_fault(&mut self, id: u64) -> Result<u64> {
        let name = self.path().display().to_string();
        ensure!(
            !self.is_service(),
            "{name} has a service experiment, whose faults cannot be replayed singly; run it again"
        );
        // A shard's ids are those of the whole campaign, and so can exceed the number of faults that it plans.
        let sql = "SELECT max(sum(planned), (SELECT ifnull(max(id), 0) FROM injection)) FROM campaign";
        let last_id: u64 = self.connection.row(sql, [])?;
        ensure!((1..=last_id).contains(&id), "{name} has faults 1 to {last_id}, and no {id}");
        let sql = "SELECT variant, ids_before FROM campaign WHERE ids_before < ? ORDER BY ids_before DESC";
        let (variant, ids_before): (String, u64) = self.connection.row(sql, [id as i64])?;
        self.select_variant(&variant)?;
        Ok(id - ids_before)
    }

    /// The number of ids that the variants before the selected one take up.
    fn id_offset(&self) -> Result<i64> {
        self.connection.row("SELECT ids_before FROM campaign WHERE variant = ?", [self.variant()])
    }

    /// Reads the serialised manifest from which the selected variant can be resumed or replayed.
    pub fn manifest(&self) -> Result<String> {
        let sql = "SELECT recipe FROM recipe WHERE variant = ?";
        let manifest = self.connection.optional_row(sql, [self.variant()])?;
        manifest.with_context(|| format!("{} has no such campaign", self.path().display()))
    }

    /// Whether a variant is one shard of a campaign, which in every format its manifest's `shard` key says. This parses
    /// the whole manifest, which can be large.
    pub(crate) fn is_shard(&self, variant: &str) -> Result<bool> {
        let sql = "SELECT EXISTS (
            SELECT 1 FROM recipe WHERE variant = ? AND iif(json_valid(recipe), recipe ->> 'shard', NULL) NOTNULL
        )";
        self.connection.row(sql, [variant])
    }

    /// Lists the fault numbers from 1 to `planned` for which the selected variant has no row yet, in order.
    pub fn missing_ids(&self, planned: u64) -> Result<Vec<Range<u64>>> {
        let mut gaps = Vec::new();
        let mut next = 1;
        let sql = "SELECT id - ? FROM injection WHERE variant = ? ORDER BY id";
        self.connection.for_each_row(sql, params![self.id_offset()?, self.variant()], |row| {
            let id: u64 = row.read()?;
            if next < id {
                gaps.push(next..id);
            }
            next = id + 1;
            Ok(())
        })?;
        if next <= planned {
            gaps.push(next..planned + 1);
        }
        Ok(gaps)
    }

    /// Counts a variant's rows. Only its own range of ids is read, so a file with many variants is read once in all.
    pub(crate) fn campaign_progress(&self, variant: &str) -> Result<CampaignProgress> {
        const OWN_ROWS: &str = "FROM injection WHERE id > own.ids_before AND id <= own.last_id";
        let sql = format!(
            "SELECT planned, (SELECT count(*) {OWN_ROWS}) AS recorded,
                EXISTS (SELECT 1 {OWN_ROWS} AND outcome != 'not_injected') AS has_injected
            FROM (SELECT *, lead(ids_before, 1, ?2) OVER (ORDER BY rowid) AS last_id FROM campaign) AS own
            WHERE variant = ?1"
        );
        self.connection.row(&sql, params![variant, i64::MAX])
    }

    /// Commits rows to the selected variant, and adds `spent` to its duration. An older file is upgraded first.
    pub fn add_injections(&mut self, rows: &[InjectionRecord], spent: Duration) -> Result<()> {
        if !rows.is_empty() {
            self.upgrade_campaign()?;
        }
        let id_offset = self.id_offset()?;
        let variant = self.variant().to_owned();
        let mut add = || {
            let transaction = self.connection.transaction()?;
            for row in rows {
                insert_injection(&transaction, row, id_offset, &variant)?;
            }
            transaction.execute(
                "UPDATE campaign SET seconds = seconds + ? WHERE variant = ?",
                params![spent.as_secs_f64(), variant],
            )?;
            transaction.commit()
        };
        add().with_context(|| self.write_error_message())
    }
}

/// Copies a shard's rows into the merged file, and extends the merged campaign's duration to the shard's.
fn copy_shard(shard: &ResultsFile, merged: &Connection) -> Result<()> {
    let mut select = shard.connection.prepare(&migration::select_injection_rows(shard.format()))?;
    let columns: Vec<_> = select.column_names().map(quote_identifier).collect();
    let placeholders = vec!["?"; columns.len()].join(", ");
    let mut insert =
        merged.prepare(&format!("INSERT INTO injection ({}) VALUES ({placeholders})", columns.join(", ")))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let values = (0..columns.len()).map(|index| row.get(index)).collect::<Result<Vec<Value>, _>>()?;
        insert.execute(params_from_iter(values))?;
    }
    let seconds: f64 = shard.connection.row("SELECT seconds FROM campaign", [])?;
    merged.execute("UPDATE campaign SET seconds = max(seconds, ?)", [seconds])?;
    Ok(())
}

/// Converts a count to one of SQLite's integers, which are signed.
fn signed(count: Option<u64>) -> Option<i64> {
    count.map(|count| count as i64)
}

fn insert_campaign(connection: &Connection, campaign: &CampaignMetadata) -> rusqlite::Result<()> {
    connection.execute(
        "INSERT INTO campaign (variant, command, seed, planned, instructions, shortcuts, repeatable, notes, tool_version,
            run_length, golden_s, golden_memory, full_latency, ids_before)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, (SELECT ifnull(sum(planned), 0) FROM campaign))",
        params![
            campaign.variant,
            campaign.command,
            campaign.seed.to_string(),
            campaign.planned as i64,
            signed(campaign.instructions),
            campaign.shortcuts,
            campaign.repeatable,
            campaign.notes,
            env!("CARGO_PKG_VERSION"),
            signed(campaign.cost.run_length),
            campaign.cost.time.as_secs_f64(),
            campaign.cost.memory as i64,
            campaign.full_latency,
        ],
    )?;
    connection
        .execute("INSERT INTO recipe (variant, recipe) VALUES (?, ?)", [&campaign.variant, &campaign.manifest])?;
    Ok(())
}

fn insert_injection(
    connection: &Connection,
    row: &InjectionRecord,
    id_offset: i64,
    variant: &str,
) -> rusqlite::Result<()> {
    let mut statement = connection.prepare_cached(
        "INSERT INTO injection (id, variant, model, fault, instruction, object, address, function, file, line,
            outcome, leaked, damaged, latency, ending, stderr, route, kind, odc, call,
            path, backtrace, difference, no_effect, level, mechanism, register, bit, memory_address, variable,
            opcode, thread, signal, exit_status, region, variable_offset, time_s, cause, denied, level_text,
            site, severity, spreads, lost_file, absolute_error, relative_error, wrong_numbers, file_systems, calls,
            process, program, interleaving)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
            ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
            ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
            ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
            ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
            ?, ?)",
    )?;
    statement.insert(params![
        id_offset + row.id as i64,
        variant,
        row.model.name(),
        row.fault,
        signed(row.instruction),
        row.object,
        row.address.map(HexAddress),
        row.function,
        row.file,
        row.line,
        row.outcome.name(),
        row.leaked,
        row.damaged,
        signed(row.latency),
        row.ending,
        row.stderr,
        row.route.name(),
        row.kind,
        row.odc,
        row.call,
        row.path,
        row.backtrace,
        row.difference,
        row.no_effect,
        row.level,
        row.mechanism,
        row.register,
        row.bit,
        row.memory_address.map(HexAddress),
        row.variable,
        row.opcode,
        row.thread,
        row.signal,
        row.exit_status,
        row.region.map(MemoryRegionKind::name),
        signed(row.variable_offset),
        row.time_s,
        row.cause,
        row.denied,
        row.level_text,
        row.site,
        row.severity.map(FindingSeverity::name),
        row.spreads,
        row.lost_file,
        row.absolute_error,
        row.relative_error,
        signed(row.wrong_numbers),
        row.file_systems,
        row.calls.as_ref().map(|calls| serde_json::json!(calls).to_string()),
        row.process,
        row.program,
        row.interleaving.as_ref().map(|interleaving| serde_json::json!(interleaving).to_string()),
    ])?;
    Ok(())
}
