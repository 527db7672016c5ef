//! `tpcc`: order entry, derived from TPC-C, on PostgreSQL or MariaDB. It is an open loop, and no audited result.

mod conditions;
mod population;
mod transactions;

use super::postgres::{Postgres, Session};
use super::wire::Wire;
use super::{Driver, Reply, Setting, mysql};
use crate::file::types::System;
use anyhow::{Context, Result, anyhow};
use dice::Dice;
use population::Size;
use results::service::Action;
use std::io;
use std::time::Duration;
use transactions::{Input, Kind};

const STREAM: u64 = 1 << 58;

pub struct Tpcc {
    server: Postgres,
    size: Size,
    /// One target loads the data, and the others may share it.
    loading: tokio::sync::Mutex<()>,
}

pub enum Sql {
    Postgres(Session),
    Mariadb(Wire),
}

/// Why a transaction did not go through.
enum Failure {
    Connection(io::Error),
    Refused(String),
    /// The data is not as it has to be.
    Wrong(String),
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Connection(error) => error.into(),
            Failure::Refused(why) | Failure::Wrong(why) => anyhow!(why),
        }
    }
}

impl Sql {
    async fn rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>, Failure> {
        let answer = match self {
            Self::Postgres(session) => session.query(sql).await,
            Self::Mariadb(wire) => mysql::query(wire, sql).await,
        };
        answer.map_err(Failure::Connection)?.map_err(Failure::Refused)
    }

    async fn run(&mut self, sql: &str) -> Result<(), Failure> {
        self.rows(sql).await.map(drop)
    }

    /// The first cell of each row.
    async fn numbers(&mut self, sql: &str) -> Result<Vec<i64>, Failure> {
        Ok(self.rows(sql).await?.iter().filter_map(|row| row.first()?.parse().ok()).collect())
    }

    /// Of a query whose row has to be there.
    async fn number(&mut self, sql: &str) -> Result<i64, Failure> {
        let table = || sql.split(" FROM ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or_default();
        self.numbers(sql).await?.pop().ok_or_else(|| Failure::Wrong(format!("a row of {} is missing", table())))
    }
}

impl Tpcc {
    pub fn new(setting: Setting) -> Self {
        let size =
            Size::new(setting.workload.warehouses.unwrap_or(1), setting.workload.scale.map_or(1.0, |share| share.0));
        Self { server: Postgres(setting), size, loading: Default::default() }
    }

    fn input(&self, number: u64) -> Input {
        Input::new(self.size, Dice::new(self.server.0.seed, STREAM + number), number as i64)
    }
}

impl Driver for Tpcc {
    type Connection = Sql;
    /// As many as a warehouse has terminals.
    const CONNECTIONS: usize = 10;
    const PATIENCE: Duration = Duration::from_secs(3600);

    async fn connect(&self, node: usize) -> io::Result<Sql> {
        let setting @ Setting { workload, .. } = &self.server.0;
        if workload.system != Some(System::Mariadb) {
            return self.server.connect(node).await.map(Sql::Postgres);
        }
        let (user, database) =
            (workload.user.as_deref().unwrap_or("root"), workload.database.as_deref().unwrap_or("test"));
        let mut wire = mysql::connect(setting.address(node), user, database).await?;
        // As on PostgreSQL.
        mysql::query(&mut wire, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            .await?
            .map_err(io::Error::other)?;
        Ok(Sql::Mariadb(wire))
    }

    fn is_usable(sql: &Sql) -> bool {
        match sql {
            Sql::Postgres(session) => Postgres::is_usable(session),
            Sql::Mariadb(wire) => wire.is_usable(),
        }
    }

    async fn prepare(&self, sql: &mut Sql, _: usize) -> Result<Option<String>> {
        let _turn = self.loading.lock().await;
        if sql.run("SELECT count(*) FROM acknowledged").await.is_err() {
            population::load(sql, self.size, Dice::new(self.server.0.seed, STREAM - 1)).await?;
        }
        Ok(None)
    }

    fn action(&self, number: u64) -> Option<Action> {
        let Input { kind, .. } = self.input(number);
        let commits = matches!(kind, Kind::NewOrder | Kind::Payment | Kind::Delivery);
        Some(Action::Named { name: kind.name(), number, mark: commits.then_some(number as i64) })
    }

    async fn perform(&self, sql: &mut Sql, _: usize, action: Action) -> io::Result<Reply> {
        let Action::Named { number, mark, .. } = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let reply = match self.input(number).carry_out(sql, mark).await {
            Ok(()) => return Ok(Reply::Done),
            Err(Failure::Connection(error)) => return Err(error),
            Err(Failure::Refused(why)) => Reply::Refused(why),
            Err(Failure::Wrong(how)) => Reply::Wrong(how),
        };
        sql.run("ROLLBACK").await.map(|()| reply).map_err(|failure| io::Error::other(anyhow::Error::from(failure)))
    }

    async fn members(&self, sql: &mut Sql) -> Result<Vec<i64>> {
        Ok(sql.numbers("SELECT number FROM acknowledged").await?)
    }

    async fn violations(&self, sql: &mut Sql) -> Result<Option<Vec<(String, u64)>>> {
        let mut found = Vec::new();
        for (rule, query) in conditions::all(self.size) {
            let count = sql.number(&query).await.map_err(anyhow::Error::from).with_context(|| rule.clone())?;
            found.push((rule, count as u64));
        }
        Ok(Some(found))
    }
}
