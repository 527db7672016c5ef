//! Creates and fills the TPC-C tables. Money is in cents, and taxes and discounts are in ten-thousandths.
//!
//! As in the columns, `w`, `d`, `c`, `o` and `i` number a warehouse, a district, a customer, an order and an item.

use super::connection::{SqlConnection, TpccTransactionError};
use clients::sql::SqlDialect;
use rng::SeededRng;

/// The number of districts in each warehouse.
pub const DISTRICTS: i64 = 10;
/// What each customer has paid at the start, in cents.
const FIRST_PAYMENT: i64 = 1000;
const INSERT_BATCH_ROWS: usize = 500;

#[rustfmt::skip]
const TABLES: [(&str, &str); 9] = [
    ("warehouse", "w int PRIMARY KEY, tax int, ytd bigint, address varchar(80)"),
    ("district", "w int, d int, tax int, ytd bigint, next_order int, address varchar(80), PRIMARY KEY (w, d)"),
    ("customer", "w int, d int, c int, last_name varchar(16), first_name varchar(16), credit char(2), discount int, \
        balance bigint, paid bigint, payments int, deliveries int, data varchar(500), PRIMARY KEY (w, d, c)"),
    ("history", "customer_w int, customer_d int, c int, w int, d int, amount bigint"),
    ("orders", "w int, d int, o int, c int, carrier int, line_count int, PRIMARY KEY (w, d, o)"),
    ("new_order", "w int, d int, o int, PRIMARY KEY (w, d, o)"),
    ("order_line", "w int, d int, o int, line int, i int, supplier int, delivered int, quantity int, amount bigint, \
        note char(24), PRIMARY KEY (w, d, o, line)"),
    ("item", "i int PRIMARY KEY, price int, data varchar(74)"),
    ("stock", "w int, i int, quantity int, ytd int, order_count int, remote_count int, data varchar(290), PRIMARY KEY (w, i)"),
];

/// The numbers of warehouses, customers and items in a TPC-C database.
#[derive(Clone, Copy)]
pub struct TpccScale {
    pub warehouses: i64,
    /// The number of customers in each district. Each has one order at the start.
    pub customers: i64,
    pub items: i64,
}

impl TpccScale {
    pub fn new(warehouses: u32, scale: f64) -> Self {
        Self {
            warehouses: warehouses.into(),
            customers: (3000.0 * scale).round() as i64,
            items: (100_000.0 * scale).round() as i64,
        }
    }

    /// How many of a district's initial orders have been delivered already.
    pub fn delivered(self) -> i64 {
        self.customers * 7 / 10
    }

    /// How many different last names the customers of a district have.
    pub fn last_names(self) -> i64 {
        self.customers / 3
    }
}

/// Draws a number from `low` to `high`, both included.
pub fn uniform(rng: &mut SeededRng, low: i64, high: i64) -> i64 {
    low + rng.below((high - low + 1) as u64) as i64
}

/// Draws from TPC-C's non-uniform distribution NURand, which makes some rows far more popular than others.
pub fn nurand(rng: &mut SeededRng, spread: i64, low: i64, high: i64) -> i64 {
    (uniform(rng, 0, spread) | uniform(rng, low, high)) % (high - low + 1) + low
}

/// Builds a customer's last name from the three digits of `number`, as TPC-C prescribes.
pub fn last_name(number: i64) -> String {
    const SYLLABLES: [&str; 10] = ["BAR", "OUGHT", "ABLE", "PRI", "PRES", "ESE", "ANTI", "CALLY", "ATION", "EING"];
    [100, 10, 1].map(|place| SYLLABLES[(number / place % 10) as usize]).concat()
}

/// Draws a string of letters, and returns it as an SQL literal.
pub fn random_string(rng: &mut SeededRng, shortest: i64, longest: i64) -> String {
    let letters: String =
        (0..uniform(rng, shortest, longest)).map(|_| char::from(b'a' + rng.below(26) as u8)).collect();
    format!("'{letters}'")
}

async fn insert(sql: &mut SqlConnection, table: &str, rows: Vec<String>) -> Result<(), TpccTransactionError> {
    for batch in rows.chunks(INSERT_BATCH_ROWS) {
        sql.execute(&format!("INSERT INTO {table} VALUES ({})", batch.join("), ("))).await?;
    }
    Ok(())
}

async fn load_district(
    sql: &mut SqlConnection,
    size: TpccScale,
    w: i64,
    d: i64,
    rng: &mut SeededRng,
) -> Result<(), TpccTransactionError> {
    let customer_ids = 1..=size.customers;
    let ytd = size.customers * FIRST_PAYMENT;
    let tax = uniform(rng, 0, 2000);
    insert(
        sql,
        "district",
        vec![format!("{w}, {d}, {tax}, {ytd}, {}, {}", size.customers + 1, random_string(rng, 45, 80))],
    )
    .await?;
    let customer = |c| {
        let name = last_name(if c <= size.last_names() { c - 1 } else { nurand(rng, 255, 0, size.last_names() - 1) });
        let first = random_string(rng, 8, 16);
        let credit = if rng.chance(0.1) { "BC" } else { "GC" };
        let discount = uniform(rng, 0, 5000);
        format!(
            "{w}, {d}, {c}, '{name}', {first}, '{credit}', {discount}, -{FIRST_PAYMENT}, {FIRST_PAYMENT}, 1, 0, {}",
            random_string(rng, 300, 500)
        )
    };
    insert(sql, "customer", customer_ids.clone().map(customer).collect()).await?;
    insert(sql, "history", customer_ids.clone().map(|c| format!("{w}, {d}, {c}, {w}, {d}, {FIRST_PAYMENT}")).collect())
        .await?;
    let (mut orders, mut lines) = (Vec::new(), Vec::new());
    for (o, c) in customer_ids.clone().zip(rng.sample(customer_ids.clone().collect(), size.customers as usize)) {
        let count = uniform(rng, 5, 15);
        let is_delivered = o <= size.delivered();
        let carrier = if is_delivered { uniform(rng, 1, 10).to_string() } else { "NULL".into() };
        orders.push(format!("{w}, {d}, {o}, {c}, {carrier}, {count}"));
        for line in 1..=count {
            let (delivered, amount) = if is_delivered { ("0", 0) } else { ("NULL", uniform(rng, 1, 999_999)) };
            lines.push(format!(
                "{w}, {d}, {o}, {line}, {}, {w}, {delivered}, 5, {amount}, {}",
                uniform(rng, 1, size.items),
                random_string(rng, 24, 24)
            ));
        }
    }
    insert(sql, "orders", orders).await?;
    insert(sql, "order_line", lines).await?;
    insert(sql, "new_order", customer_ids.skip(size.delivered() as usize).map(|o| format!("{w}, {d}, {o}")).collect())
        .await
}

/// Drops any earlier TPC-C tables, and creates and fills new ones.
pub async fn load(sql: &mut SqlConnection, size: TpccScale, mut rng: SeededRng) -> Result<(), TpccTransactionError> {
    let rng = &mut rng;
    for (table, columns) in TABLES {
        sql.execute(&format!("DROP TABLE IF EXISTS {table}")).await?;
        sql.execute(&format!("CREATE TABLE {table} ({columns})")).await?;
    }
    sql.execute("CREATE INDEX by_name ON customer (w, d, last_name, first_name)").await?;
    sql.execute("CREATE INDEX by_customer ON orders (w, d, c, o)").await?;
    insert(
        sql,
        "item",
        (1..=size.items)
            .map(|i| format!("{i}, {}, {}", uniform(rng, 100, 10_000), random_string(rng, 40, 74)))
            .collect(),
    )
    .await?;
    for w in 1..=size.warehouses {
        let ytd = DISTRICTS * size.customers * FIRST_PAYMENT;
        insert(
            sql,
            "warehouse",
            vec![format!("{w}, {}, {ytd}, {}", uniform(rng, 0, 2000), random_string(rng, 45, 80))],
        )
        .await?;
        let stock = |i| format!("{w}, {i}, {}, 0, 0, 0, {}", uniform(rng, 10, 100), random_string(rng, 266, 290));
        insert(sql, "stock", (1..=size.items).map(stock).collect()).await?;
        for d in 1..=DISTRICTS {
            load_district(sql, size, w, d, rng).await?;
        }
    }
    for (table, _) in TABLES {
        sql.execute(&format!("ANALYZE {}{table}", if sql.dialect == SqlDialect::Mysql { "TABLE " } else { "" }))
            .await?;
    }
    // Each transaction that commits a change leaves its number in this table. It is created last, so that it also
    // shows that the load is complete.
    sql.execute("CREATE TABLE acknowledged (number bigint PRIMARY KEY)").await
}
