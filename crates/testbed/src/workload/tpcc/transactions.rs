//! The five transactions. Rows are locked in one order, so that none waits for another in a circle.

use super::population::{DISTRICTS, Size, between, last_name, skewed, text};
use super::{Failure, Sql};
use dice::Dice;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    NewOrder,
    /// One new order in a hundred names an item that does not exist, and is rolled back.
    MistakenOrder,
    Payment,
    OrderStatus,
    Delivery,
    StockLevel,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["new_order", "new_order", "payment", "order_status", "delivery", "stock_level"][self as usize]
    }
}

pub struct Input {
    pub kind: Kind,
    number: i64,
    size: Size,
    dice: Dice,
    w: i64,
    d: i64,
}

type Done = Result<(), Failure>;

impl Input {
    pub fn new(size: Size, mut dice: Dice, number: i64) -> Self {
        let kind = match dice.below(100) {
            0..45 if dice.chance(0.01) => Kind::MistakenOrder,
            0..45 => Kind::NewOrder,
            45..88 => Kind::Payment,
            88..92 => Kind::OrderStatus,
            92..96 => Kind::Delivery,
            _ => Kind::StockLevel,
        };
        let (w, d) = (between(&mut dice, 1, size.warehouses), between(&mut dice, 1, DISTRICTS));
        Self { kind, number, size, dice, w, d }
    }

    /// One that changes data leaves its `mark`. After a failure the caller has to roll back.
    pub async fn carry_out(mut self, sql: &mut Sql, mark: Option<i64>) -> Done {
        sql.run("BEGIN").await?;
        match self.kind {
            Kind::MistakenOrder => return self.new_order(sql).await.and(sql.run("ROLLBACK").await),
            Kind::OrderStatus => return self.order_status(sql).await.and(sql.run("COMMIT").await),
            Kind::StockLevel => return self.stock_level(sql).await.and(sql.run("COMMIT").await),
            Kind::NewOrder => self.new_order(sql).await?,
            Kind::Payment => self.payment(sql).await?,
            Kind::Delivery => self.delivery(sql).await?,
        }
        if let Some(mark) = mark {
            sql.run(&format!("INSERT INTO acknowledged VALUES ({mark})")).await?;
        }
        sql.run("COMMIT").await
    }

    /// With this chance another warehouse, if there is one.
    fn maybe_remote(&mut self, chance: f64) -> i64 {
        let others = self.size.warehouses - 1;
        if others > 0 && self.dice.chance(chance) {
            (self.w + between(&mut self.dice, 0, others - 1)) % (others + 1) + 1
        } else {
            self.w
        }
    }

    /// Mostly by last name, and then the middle one of those who have it.
    async fn customer(&mut self, sql: &mut Sql, w: i64, d: i64) -> Result<i64, Failure> {
        if !self.dice.chance(0.6) {
            return Ok(skewed(&mut self.dice, 1023, 1, self.size.customers));
        }
        let name = last_name(skewed(&mut self.dice, 255, 0, self.size.last_names() - 1));
        let all = sql
            .numbers(&format!(
                "SELECT c FROM customer WHERE w = {w} AND d = {d} AND last_name = '{name}' ORDER BY first_name"
            ))
            .await?;
        all.get(all.len().saturating_sub(1) / 2).copied().ok_or(Failure::Wrong("a row of customer is missing".into()))
    }

    async fn new_order(&mut self, sql: &mut Sql) -> Done {
        let (w, d, c) = (self.w, self.d, skewed(&mut self.dice, 1023, 1, self.size.customers));
        let mut lines = BTreeMap::new();
        for _ in 0..between(&mut self.dice, 5, 15) {
            let item = skewed(&mut self.dice, 8191, 1, self.size.items);
            lines.insert((item, self.maybe_remote(0.01)), between(&mut self.dice, 1, 10));
        }
        lines.extend((self.kind == Kind::MistakenOrder).then_some(((self.size.items + 1, w), 1)));
        let here = format!("w = {w} AND d = {d}");
        sql.number(&format!("SELECT tax FROM warehouse WHERE w = {w}")).await?;
        let o = sql.number(&format!("SELECT next_order, tax FROM district WHERE {here} FOR UPDATE")).await?;
        sql.run(&format!("UPDATE district SET next_order = {o} + 1 WHERE {here}")).await?;
        sql.number(&format!("SELECT discount, last_name, credit FROM customer WHERE {here} AND c = {c}")).await?;
        sql.run(&format!("INSERT INTO orders VALUES ({w}, {d}, {o}, {c}, NULL, {})", lines.len())).await?;
        sql.run(&format!("INSERT INTO new_order VALUES ({w}, {d}, {o})")).await?;
        let mut rows = Vec::new();
        for (line, ((i, supplier), quantity)) in (1..).zip(lines) {
            let price = match sql.number(&format!("SELECT price, data FROM item WHERE i = {i}")).await {
                Err(Failure::Wrong(_)) if i > self.size.items => return Ok(()),
                price => price?,
            };
            sql.run(&format!(
                "UPDATE stock SET quantity = quantity - {quantity} + CASE WHEN quantity < {quantity} + 10 THEN 91 ELSE 0 END,
                ytd = ytd + {quantity}, order_count = order_count + 1, remote_count = remote_count + {} WHERE w = {supplier} AND i = {i}",
                u8::from(supplier != w)
            ))
            .await?;
            rows.push(format!(
                "({w}, {d}, {o}, {line}, {i}, {supplier}, NULL, {quantity}, {}, {})",
                quantity * price,
                text(&mut self.dice, 24, 24)
            ));
        }
        sql.run(&format!("INSERT INTO order_line VALUES {}", rows.join(", "))).await
    }

    async fn payment(&mut self, sql: &mut Sql) -> Done {
        let (w, d, amount, home) = (self.w, self.d, between(&mut self.dice, 100, 500_000), self.maybe_remote(0.15));
        let district = if home == w { d } else { between(&mut self.dice, 1, DISTRICTS) };
        sql.run(&format!("UPDATE warehouse SET ytd = ytd + {amount} WHERE w = {w}")).await?;
        sql.run(&format!("UPDATE district SET ytd = ytd + {amount} WHERE w = {w} AND d = {d}")).await?;
        let c = self.customer(sql, home, district).await?;
        let whose = format!("w = {home} AND d = {district} AND c = {c}");
        sql.run(&format!(
            "UPDATE customer SET balance = balance - {amount}, paid = paid + {amount}, payments = payments + 1,
            data = CASE WHEN credit = 'BC' THEN left(concat('{c} {district} {home} {d} {w} {amount} ', data), 500) ELSE data END WHERE {whose}"
        ))
        .await?;
        sql.number(&format!("SELECT balance, first_name, last_name FROM customer WHERE {whose}")).await?;
        sql.run(&format!("INSERT INTO history VALUES ({home}, {district}, {c}, {w}, {d}, {amount})")).await
    }

    async fn order_status(&mut self, sql: &mut Sql) -> Done {
        let (here, c) = (format!("w = {} AND d = {}", self.w, self.d), self.customer(sql, self.w, self.d).await?);
        sql.number(&format!("SELECT balance, first_name, last_name FROM customer WHERE {here} AND c = {c}")).await?;
        let o = sql
            .number(&format!("SELECT o, carrier FROM orders WHERE {here} AND c = {c} ORDER BY o DESC LIMIT 1"))
            .await?;
        sql.number(&format!("SELECT i, quantity, amount, delivered FROM order_line WHERE {here} AND o = {o}"))
            .await
            .map(drop)
    }

    async fn delivery(&mut self, sql: &mut Sql) -> Done {
        let carrier = between(&mut self.dice, 1, 10);
        for here in (1..=DISTRICTS).map(|d| format!("w = {} AND d = {d}", self.w)) {
            let oldest =
                sql.numbers(&format!("SELECT o FROM new_order WHERE {here} ORDER BY o LIMIT 1 FOR UPDATE")).await?;
            let Some(order) = oldest.first().map(|o| format!("{here} AND o = {o}")) else { continue };
            sql.run(&format!("DELETE FROM new_order WHERE {order}")).await?;
            let c = sql.number(&format!("SELECT c FROM orders WHERE {order}")).await?;
            sql.run(&format!("UPDATE orders SET carrier = {carrier} WHERE {order}")).await?;
            sql.run(&format!("UPDATE order_line SET delivered = {} WHERE {order}", self.number)).await?;
            let total = sql.number(&format!("SELECT sum(amount) FROM order_line WHERE {order}")).await?;
            sql.run(&format!(
                "UPDATE customer SET balance = balance + {total}, deliveries = deliveries + 1 WHERE {here} AND c = {c}"
            ))
            .await?;
        }
        Ok(())
    }

    async fn stock_level(&mut self, sql: &mut Sql) -> Done {
        let (w, d, threshold) = (self.w, self.d, between(&mut self.dice, 10, 20));
        let next = sql.number(&format!("SELECT next_order FROM district WHERE w = {w} AND d = {d}")).await?;
        sql.number(&format!(
            "SELECT count(DISTINCT s.i) FROM order_line l JOIN stock s ON s.w = l.w AND s.i = l.i
            WHERE l.w = {w} AND l.d = {d} AND l.o BETWEEN {next} - 20 AND {next} - 1 AND s.quantity < {threshold}"
        ))
        .await
        .map(drop)
    }
}
