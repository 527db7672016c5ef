//! The manual's HTTP scenario, on a shop of nginx with TLS, an application and Redis.

use crate::experiments::{LONG_TIMEOUT, NGINX, crash, example_in_manual, redis, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Returns the shop and its scenario, or `None` if the test is skipped.
fn shop(env: &TestEnvironment, redis_options: &str, settle: &str) -> Option<String> {
    if skip_without(NGINX) || skip_without("redis-server") {
        return None;
    }
    env.create_certificate("shop", "web-1", "");
    env.copy_program("shop.py");
    let site = "listen 443 ssl; ssl_certificate $EXPERIMENT_DIR/shop.pem; ssl_certificate_key $EXPERIMENT_DIR/shop.key; \
        location / { proxy_pass http://app:8000; }";
    let front = web(1).replace("listen 80; root $NODE_DIR;", site).replace("port = 80", "port = 443");
    let app = "[nodes.app]\ncommand = 'exec /usr/bin/python3 $EXPERIMENT_DIR/shop.py'\nready.port = 8000";
    let keys = format!("rate = 30\nsettle = '{settle}'\n{LONG_TIMEOUT}target =");
    let scenario = example_in_manual("HTTP scenarios", "toml").replacen("target =", &keys, 1);
    Some(format!("{front}{app}{}{scenario}", redis(redis_options)))
}

#[test]
fn a_shop_without_persistence_fails_with_the_numbers_of_its_lost_orders() {
    let env = TestEnvironment::new();
    let Some(text) = shop(&env, "", "5s") else { return };
    let (run, results) = env.attempt(3.0, &(text + &crash("redis", 20)));
    assert_contains_all(&run.assert_exit_code(1).stdout, &["order 2,", "order 3,"]);
    let before = "(SELECT count(*) FROM operations WHERE outcome = 'ok' AND start_s + latency_ms / 1000 < (SELECT start_s FROM faults))";
    results.assert_each("summary", &format!("lost_writes >= {before} AND lost_writes > 20"));
    results.assert_each("operations WHERE mode = 'lost'", "sent_s < (SELECT end_s FROM faults)");
}

#[test]
fn a_shop_with_persistence_passes_and_a_false_assertion_fails_it() {
    let env = TestEnvironment::new();
    let Some(text) = shop(&env, "--appendonly yes --appendfsync always", "30s") else { return };
    let results = env.experiment(3.0, &(text.clone() + &crash("redis", 20)));
    results.assert_each("summary", "lost_writes = 0 AND ok > 20 AND faults = 1");

    let only_the_trial_is_right = text.replace("\"$.reference\" = \"{{number}}\"", "\"$.reference\" = { min = 5 }");
    let (run, results) = env.attempt(0.5, &only_the_trial_is_right.replace("settle = '30s'", "settle = '1s'"));
    run.assert_exit_code(1);
    results.assert_each("operations WHERE outcome = 'wrong'", "detail LIKE 'GET /orders/%$.reference is %'");
}

#[test]
fn an_order_that_cannot_be_found_after_it_was_placed_is_a_wrong_answer() {
    let env = TestEnvironment::new();
    let Some(text) = shop(&env, "", "30s") else { return };
    let app = std::fs::read_to_string(env.path("shop.py")).unwrap();
    let hides_once = "if order and (self.path != '/orders/9' or store.incr('seen') > 1) else";
    env.write("shop.py", app.replace("if order else", hides_once));
    let (run, results) = env.attempt(1.0, &text);
    run.assert_exit_code(1);
    results.assert_each("summary", "wrong = 1 AND lost_writes = 0");
}
