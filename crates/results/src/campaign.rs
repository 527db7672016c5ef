//! Adds to the results of a campaign. Each variant has a run of ids of its own, so that an id is unique in its file.

use crate::{CampaignMetadata, InjectionRecord, ResultsFile, Value, schema};
use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, params, params_from_iter};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

impl ResultsFile {
    /// See [`create_with`](Self::create_with).
    pub fn create(path: &Path, campaign: &CampaignMetadata, replace: bool) -> Result<Self> {
        let mut file = Self::create_with(path, replace, |connection| {
            schema::create(connection)?;
            Ok(insert_campaign(connection, campaign)?)
        })?;
        file.select_variant(&campaign.variant).map(|()| file)
    }

    /// With the rows of other files, which must be just those that are planned. It took as long as the slowest of them.
    pub fn create_from_shards<'a>(
        path: &Path,
        campaign: &CampaignMetadata,
        parts: impl Iterator<Item = &'a Path>,
        replace: bool,
    ) -> Result<Self> {
        Self::create_with(path, replace, |connection| {
            schema::create(connection)?;
            insert_campaign(connection, campaign)?;
            let (mut facts, mut count) = (None, 0);
            for path in parts {
                let part = Self::open(path)?;
                copy_rows(&part.connection, connection).with_context(|| format!("copying {}", path.display()))?;
                (facts, count) = (facts.or(Some(part.facts(&campaign.variant)?)), count + 1);
            }
            let facts = [facts.unwrap_or_default(), vec![("shards".into(), count.to_string())]].concat();
            crate::provenance::store_pairs(connection, "fact", &campaign.variant, &facts)?;
            let sql = "SELECT count(*) = ?1 AND min(id) = 1 AND max(id) = ?1 FROM injection";
            let is_whole: bool = connection.query_row(sql, [campaign.planned as i64], |row| row.get(0))?;
            ensure!(is_whole, "the shards do not hold just the faults 1 to {}", campaign.planned);
            Ok(())
        })
    }

    /// Begins another variant, and focuses on it.
    pub fn add_campaign(&mut self, campaign: &CampaignMetadata) -> Result<()> {
        let transaction = self.connection.transaction()?;
        insert_campaign(&transaction, campaign)?;
        transaction.commit()?;
        self.select_variant(&campaign.variant)
    }

    /// Focuses on the variant that has this id, and returns the fault's number within it, from 1.
    pub fn select_variant_of_fault(&mut self, id: u64) -> Result<u64> {
        let name = self.path().display().to_string();
        ensure!(
            !self.is_service(),
            "{name} has a service experiment, whose faults cannot be replayed singly; run it again"
        );
        let sql = "SELECT variant, ids_before,
            (SELECT max(sum(planned), (SELECT ifnull(max(id), 0) FROM injection)) FROM campaign) FROM campaign
            WHERE ids_before < max(?, 1) ORDER BY ids_before DESC";
        let (variant, before, total): (String, i64, i64) =
            self.connection.query_row(sql, [id as i64], |row| row.try_into())?;
        ensure!((1..=total as u64).contains(&id), "{name} has faults 1 to {total}, and no {id}");
        self.select_variant(&variant).map(|()| id - before as u64)
    }

    fn id_offset(&self) -> Result<i64> {
        Ok(self
            .connection
            .query_row("SELECT ids_before FROM campaign WHERE variant = ?", [self.variant()], |row| row.get(0))?)
    }

    pub fn manifest(&self) -> Result<String> {
        let found = self
            .connection
            .query_row("SELECT recipe FROM recipe WHERE variant = ?", [self.variant()], |row| row.get(0));
        found.with_context(|| format!("{} has no such campaign", self.path().display()))
    }

    /// The numbers from 1 to `planned` that have no row yet, in order.
    pub fn missing_ids(&self, planned: u64) -> Result<Vec<Range<u64>>> {
        let mut statement = self.connection.prepare("SELECT id - ? FROM injection WHERE variant = ? ORDER BY id")?;
        let (mut gaps, mut next) = (Vec::new(), 1);
        let done = statement.query_map(params![self.id_offset()?, self.variant()], |row| row.get::<_, i64>(0))?;
        for id in done.chain([Ok(planned as i64 + 1)]) {
            let id = id? as u64;
            gaps.extend((next < id).then_some(next..id));
            next = id + 1;
        }
        Ok(gaps)
    }

    /// Commits `rows`, which took `spent` since the last commit.
    pub fn add_injections(&mut self, rows: &[InjectionRecord], spent: Duration) -> Result<()> {
        let (id_offset, variant) = (self.id_offset()?, self.variant().to_owned());
        let mut add = || {
            let transaction = self.connection.transaction()?;
            rows.iter().try_for_each(|row| insert_injection(&transaction, row, id_offset, &variant))?;
            transaction.execute(
                "UPDATE campaign SET seconds = seconds + ? WHERE variant = ?",
                params![spent.as_secs_f64(), variant],
            )?;
            transaction.commit()
        };
        add().with_context(|| format!("cannot write to {}", self.path().display()))
    }
}

fn copy_rows(from: &Connection, to: &Connection) -> Result<()> {
    let mut select = from.prepare("SELECT * FROM injection")?;
    let columns: Vec<_> = select.column_names().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).collect();
    let marks = vec!["?"; columns.len()].join(", ");
    let mut insert = to.prepare(&format!("INSERT INTO injection ({}) VALUES ({marks})", columns.join(", ")))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let values = (0..columns.len()).map(|index| row.get(index)).collect::<Result<Vec<Value>, _>>()?;
        insert.execute(params_from_iter(values))?;
    }
    let seconds: f64 = from.query_row("SELECT seconds FROM campaign", [], |row| row.get(0))?;
    Ok(to.execute("UPDATE campaign SET seconds = max(seconds, ?)", [seconds]).map(drop)?)
}

fn insert_campaign(connection: &Connection, campaign: &CampaignMetadata) -> rusqlite::Result<()> {
    let CampaignMetadata {
        variant,
        command,
        seed,
        planned,
        instructions,
        cost,
        shortcuts,
        full_latency,
        repeatable,
        notes,
        manifest,
    } = campaign;
    let (planned, instructions, version) =
        (*planned as i64, instructions.map(|count| count as i64), env!("CARGO_PKG_VERSION"));
    connection.execute(
        "INSERT INTO campaign (variant, command, seed, planned, instructions, shortcuts, repeatable, notes, tool_version, ids_before)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, (SELECT ifnull(sum(planned), 0) FROM campaign))",
        params![variant, command, seed.to_string(), planned, instructions, shortcuts, repeatable, notes, version],
    )?;
    connection.execute(
        "UPDATE campaign SET run_length = ?, golden_s = ?, golden_memory = ?, full_latency = ? WHERE variant = ?",
        params![
            cost.run_length.map(|count| count as i64),
            cost.time.as_secs_f64(),
            cost.memory as i64,
            full_latency,
            variant
        ],
    )?;
    connection.execute("INSERT INTO recipe (variant, recipe) VALUES (?, ?)", [variant, manifest]).map(drop)
}

fn insert_injection(
    connection: &Connection,
    row: &InjectionRecord,
    id_offset: i64,
    variant: &str,
) -> rusqlite::Result<()> {
    let signed = |number: Option<u64>| number.map(|number| number as i64);
    let mut statement = connection.prepare_cached(
        "INSERT INTO injection (id, model, fault, instruction, object, address, function, file, line,
            outcome, leaked, damaged, latency, ending, stderr, route, kind, odc, call, path, backtrace, difference, no_effect,
            level, mechanism, variant)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    )?;
    statement.insert(params![
        id_offset + row.id as i64,
        row.model,
        row.fault,
        signed(row.instruction),
        row.object,
        row.address.map(|address| format!("{address:#x}")),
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
        variant,
    ])?;
    Ok(())
}
