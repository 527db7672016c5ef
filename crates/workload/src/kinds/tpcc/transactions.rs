//! TPC-C's five transactions. All of them lock rows in the same order, so they cannot deadlock.
//!
//! As in the columns, `w`, `d`, `c`, `o` and `i` number a warehouse, a district, a customer, an order and an item.

use super::connection::{SqlConnection, TpccTransactionError};
use super::population::{DISTRICTS, TpccScale, last_name, nurand, random_string, uniform};
use rng::SeededRng;
use std::collections::BTreeMap;

/// The type of a TPC-C transaction.
#[derive(Clone, Copy, PartialEq)]
pub enum TpccTransactionKind {
    NewOrder,
    /// A new order that names an item which does not exist, and is rolled back. One new order in a hundred is such.
    InvalidItemOrder,
    Payment,
    OrderStatus,
    Delivery,
    StockLevel,
}

impl TpccTransactionKind {
    /// The name of the transaction in the `operations` view.
    pub fn name(self) -> &'static str {
        match self {
            Self::NewOrder | Self::InvalidItemOrder => "new_order",
            Self::Payment => "payment",
            Self::OrderStatus => "order_status",
            Self::Delivery => "delivery",
            Self::StockLevel => "stock_level",
        }
    }

    /// Whether a transaction of this type commits a change to the database.
    pub fn changes_data(self) -> bool {
        matches!(self, Self::NewOrder | Self::Payment | Self::Delivery)
    }
}

/// One TPC-C transaction, with its home warehouse and district and the random stream for its other inputs.
pub struct TpccTransaction {
    pub kind: TpccTransactionKind,
    number: i64,
    size: TpccScale,
    rng: SeededRng,
    w: i64,
    d: i64,
}

type TransactionResult = Result<(), TpccTransactionError>;

impl TpccTransaction {
    /// Draws a transaction from TPC-C's standard mix.
    pub fn new(size: TpccScale, mut rng: SeededRng, number: i64) -> Self {
        let kind = match rng.below(100) {
            0..45 if rng.chance(0.01) => TpccTransactionKind::InvalidItemOrder,
            0..45 => TpccTransactionKind::NewOrder,
            45..88 => TpccTransactionKind::Payment,
            88..92 => TpccTransactionKind::OrderStatus,
            92..96 => TpccTransactionKind::Delivery,
            _ => TpccTransactionKind::StockLevel,
        };
        let (w, d) = (uniform(&mut rng, 1, size.warehouses), uniform(&mut rng, 1, DISTRICTS));
        Self { kind, number, size, rng, w, d }
    }

    /// Runs the transaction, which adds `mark` to the table of acknowledged commits. After an error the caller must
    /// roll back.
    pub async fn execute(mut self, sql: &mut SqlConnection, mark: Option<i64>) -> TransactionResult {
        sql.execute("BEGIN").await?;
        match self.kind {
            TpccTransactionKind::InvalidItemOrder => {
                return self.new_order(sql).await.and(sql.execute("ROLLBACK").await);
            }
            TpccTransactionKind::OrderStatus => return self.order_status(sql).await.and(sql.execute("COMMIT").await),
            TpccTransactionKind::StockLevel => return self.stock_level(sql).await.and(sql.execute("COMMIT").await),
            TpccTransactionKind::NewOrder => self.new_order(sql).await?,
            TpccTransactionKind::Payment => self.payment(sql).await?,
            TpccTransactionKind::Delivery => self.delivery(sql).await?,
        }
        if let Some(mark) = mark {
            sql.execute(&format!("INSERT INTO acknowledged VALUES ({mark})")).await?;
        }
        sql.execute("COMMIT").await
    }

    /// Picks the home warehouse or, with probability `chance`, another one if there is any.
    fn pick_warehouse(&mut self, chance: f64) -> i64 {
        let others = self.size.warehouses - 1;
        if others > 0 && self.rng.chance(chance) {
            (self.w + uniform(&mut self.rng, 0, others - 1)) % (others + 1) + 1
        } else {
            self.w
        }
    }

    /// Picks a customer. In 60% of cases it draws a last name, and takes the middle one of the customers who have it.
    async fn pick_customer(&mut self, sql: &mut SqlConnection, w: i64, d: i64) -> Result<i64, TpccTransactionError> {
        if !self.rng.chance(0.6) {
            return Ok(nurand(&mut self.rng, 1023, 1, self.size.customers));
        }
        let name = last_name(nurand(&mut self.rng, 255, 0, self.size.last_names() - 1));
        let namesakes = sql
            .query_numbers(&format!(
                "SELECT c FROM customer WHERE w = {w} AND d = {d} AND last_name = '{name}' ORDER BY first_name"
            ))
            .await?;
        namesakes
            .get(namesakes.len().saturating_sub(1) / 2)
            .copied()
            .ok_or_else(|| TpccTransactionError::missing_row("customer"))
    }

    async fn new_order(&mut self, sql: &mut SqlConnection) -> TransactionResult {
        let Self { w, d, .. } = *self;
        let c = nurand(&mut self.rng, 1023, 1, self.size.customers);
        let mut lines = BTreeMap::new();
        for _ in 0..uniform(&mut self.rng, 5, 15) {
            let item = nurand(&mut self.rng, 8191, 1, self.size.items);
            lines.insert((item, self.pick_warehouse(0.01)), uniform(&mut self.rng, 1, 10));
        }
        if self.kind == TpccTransactionKind::InvalidItemOrder {
            lines.insert((self.size.items + 1, w), 1);
        }
        let in_district = format!("w = {w} AND d = {d}");
        sql.query_number(&format!("SELECT tax FROM warehouse WHERE w = {w}")).await?;
        let o =
            sql.query_number(&format!("SELECT next_order, tax FROM district WHERE {in_district} FOR UPDATE")).await?;
        sql.execute(&format!("UPDATE district SET next_order = {o} + 1 WHERE {in_district}")).await?;
        sql.query_number(&format!("SELECT discount, last_name, credit FROM customer WHERE {in_district} AND c = {c}"))
            .await?;
        sql.execute(&format!("INSERT INTO orders VALUES ({w}, {d}, {o}, {c}, NULL, {})", lines.len())).await?;
        sql.execute(&format!("INSERT INTO new_order VALUES ({w}, {d}, {o})")).await?;
        let mut rows = Vec::new();
        for (line, ((i, supplier), quantity)) in (1..).zip(lines) {
            let price = match sql.query_number(&format!("SELECT price, data FROM item WHERE i = {i}")).await {
                Err(TpccTransactionError::Wrong(_)) if i > self.size.items => return Ok(()),
                price => price?,
            };
            sql.execute(&format!(
                "UPDATE stock SET quantity = quantity - {quantity} + CASE WHEN quantity < {quantity} + 10 THEN 91 ELSE 0 END,
                ytd = ytd + {quantity}, order_count = order_count + 1, remote_count = remote_count + {} WHERE w = {supplier} AND i = {i}",
                u8::from(supplier != w)
            ))
            .await?;
            rows.push(format!(
                "({w}, {d}, {o}, {line}, {i}, {supplier}, NULL, {quantity}, {}, {})",
                quantity * price,
                random_string(&mut self.rng, 24, 24)
            ));
        }
        sql.execute(&format!("INSERT INTO order_line VALUES {}", rows.join(", "))).await
    }

    async fn payment(&mut self, sql: &mut SqlConnection) -> TransactionResult {
        let Self { w, d, .. } = *self;
        let amount = uniform(&mut self.rng, 100, 500_000);
        let home = self.pick_warehouse(0.15);
        let district = if home == w { d } else { uniform(&mut self.rng, 1, DISTRICTS) };
        sql.execute(&format!("UPDATE warehouse SET ytd = ytd + {amount} WHERE w = {w}")).await?;
        sql.execute(&format!("UPDATE district SET ytd = ytd + {amount} WHERE w = {w} AND d = {d}")).await?;
        let c = self.pick_customer(sql, home, district).await?;
        let customer_key = format!("w = {home} AND d = {district} AND c = {c}");
        sql.execute(&format!(
            "UPDATE customer SET balance = balance - {amount}, paid = paid + {amount}, payments = payments + 1,
            data = CASE WHEN credit = 'BC' THEN left(concat('{c} {district} {home} {d} {w} {amount} ', data), 500) ELSE data END WHERE {customer_key}"
        ))
        .await?;
        sql.query_number(&format!("SELECT balance, first_name, last_name FROM customer WHERE {customer_key}")).await?;
        sql.execute(&format!("INSERT INTO history VALUES ({home}, {district}, {c}, {w}, {d}, {amount})")).await
    }

    async fn order_status(&mut self, sql: &mut SqlConnection) -> TransactionResult {
        let in_district = format!("w = {} AND d = {}", self.w, self.d);
        let c = self.pick_customer(sql, self.w, self.d).await?;
        sql.query_number(&format!(
            "SELECT balance, first_name, last_name FROM customer WHERE {in_district} AND c = {c}"
        ))
        .await?;
        let o = sql
            .query_number(&format!(
                "SELECT o, carrier FROM orders WHERE {in_district} AND c = {c} ORDER BY o DESC LIMIT 1"
            ))
            .await?;
        sql.query_number(&format!(
            "SELECT i, quantity, amount, delivered FROM order_line WHERE {in_district} AND o = {o}"
        ))
        .await
        .map(drop)
    }

    async fn delivery(&mut self, sql: &mut SqlConnection) -> TransactionResult {
        let carrier = uniform(&mut self.rng, 1, 10);
        for in_district in (1..=DISTRICTS).map(|d| format!("w = {} AND d = {d}", self.w)) {
            let oldest = sql
                .query_numbers(&format!("SELECT o FROM new_order WHERE {in_district} ORDER BY o LIMIT 1 FOR UPDATE"))
                .await?;
            let Some(order) = oldest.first().map(|o| format!("{in_district} AND o = {o}")) else { continue };
            sql.execute(&format!("DELETE FROM new_order WHERE {order}")).await?;
            let c = sql.query_number(&format!("SELECT c FROM orders WHERE {order}")).await?;
            sql.execute(&format!("UPDATE orders SET carrier = {carrier} WHERE {order}")).await?;
            sql.execute(&format!("UPDATE order_line SET delivered = {} WHERE {order}", self.number)).await?;
            let total = sql.query_number(&format!("SELECT sum(amount) FROM order_line WHERE {order}")).await?;
            sql.execute(&format!(
                "UPDATE customer SET balance = balance + {total}, deliveries = deliveries + 1 WHERE {in_district} AND c = {c}"
            ))
            .await?;
        }
        Ok(())
    }

    async fn stock_level(&mut self, sql: &mut SqlConnection) -> TransactionResult {
        let Self { w, d, .. } = *self;
        let threshold = uniform(&mut self.rng, 10, 20);
        let next = sql.query_number(&format!("SELECT next_order FROM district WHERE w = {w} AND d = {d}")).await?;
        sql.query_number(&format!(
            "SELECT count(DISTINCT s.i) FROM order_line l JOIN stock s ON s.w = l.w AND s.i = l.i
            WHERE l.w = {w} AND l.d = {d} AND l.o BETWEEN {next} - 20 AND {next} - 1 AND s.quantity < {threshold}"
        ))
        .await
        .map(drop)
    }
}
