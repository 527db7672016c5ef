//! TPC-C's twelve consistency conditions, each as a query that counts the rows that break it.

use super::population::TpccScale;

/// Builds a query that counts the groups of `keys` whose amounts do not sum to zero, or include NULL. Each of `parts`
/// is an SQL expression for an amount, and the FROM clause that it is taken from.
fn unbalanced_query(keys: &str, parts: &[(&str, &str)]) -> String {
    let part = |(amount, source): &(&str, &str)| format!("SELECT {keys}, {amount} AS amount FROM {source}");
    let all = parts.iter().map(part).collect::<Vec<_>>().join(" UNION ALL ");
    format!(
        "SELECT count(*) FROM (SELECT 1 AS one FROM ({all}) parts GROUP BY {keys} HAVING sum(amount) <> 0 OR count(amount) < count(*)) broken"
    )
}

/// The description and the query of each consistency condition.
pub fn conditions(size: TpccScale) -> impl Iterator<Item = (String, String)> {
    let delivered = ("-amount", "order_line JOIN orders USING (w, d, o) WHERE delivered IS NOT NULL");
    let paid = ("amount", "(SELECT customer_w AS w, customer_d AS d, c, amount FROM history) payments");
    let latest = |table: &str| format!("(SELECT max(o) FROM {table} t WHERE t.w = district.w AND t.d = district.d)");
    let (order, new_order) = (latest("orders"), latest("new_order"));
    let delivered_at_start = format!("-{}", size.delivered());
    let rules = [
        ("a warehouse's takings are its districts'", unbalanced_query("w", &[("ytd", "warehouse"), ("-ytd", "district")])),
        (
            "a district's next order follows its latest",
            format!("SELECT count(*) FROM district WHERE next_order - 1 <> coalesce({order}, 0) OR next_order - 1 <> {new_order}"),
        ),
        (
            "a district's new orders have no gap",
            "SELECT count(*) FROM (SELECT 1 AS one FROM new_order GROUP BY w, d HAVING max(o) - min(o) + 1 <> count(*)) broken".into(),
        ),
        ("a district has the lines that its orders count", unbalanced_query("w, d", &[("line_count", "orders"), ("-1", "order_line")])),
        ("an order is new just if it has no carrier", unbalanced_query("w, d, o", &[("1", "orders WHERE carrier IS NULL"), ("-1", "new_order")])),
        ("an order has the lines that it counts", unbalanced_query("w, d, o", &[("line_count", "orders"), ("-1", "order_line")])),
        (
            "a line is delivered just if its order has a carrier",
            "SELECT count(*) FROM order_line JOIN orders USING (w, d, o) WHERE (delivered IS NULL) <> (carrier IS NULL)".into(),
        ),
        ("a warehouse's takings are its payments", unbalanced_query("w", &[("ytd", "warehouse"), ("-amount", "history")])),
        ("a district's takings are its payments", unbalanced_query("w, d", &[("ytd", "district"), ("-amount", "history")])),
        ("a customer owes what was delivered less the payments", unbalanced_query("w, d, c", &[("balance", "customer"), delivered, paid])),
        (
            "a district's orders are new or delivered",
            unbalanced_query("w, d", &[("1", "orders"), ("-1", "new_order"), ("-deliveries", "customer"), (&delivered_at_start, "district")]),
        ),
        ("a customer has paid or owes what was delivered", unbalanced_query("w, d, c", &[("balance + paid", "customer"), delivered])),
    ];
    (1..).zip(rules).map(|(number, (rule, query))| (format!("condition {number}, that {rule}"), query))
}
