//! Checks that secrets go in every spelling, and that ordinary text stays.

use crate::{KnownSecrets, SecretRedactor, is_secret, is_secret_name};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

fn redactor_of(name: &str, value: &str) -> SecretRedactor {
    let mut known = KnownSecrets::default();
    known.add_variable(name, value.as_bytes());
    known.into_redactor()
}

#[test]
fn names_and_values_tell_secrets_from_settings() {
    for name in
        ["PGPASSWORD", "MYSQL_PWD", "db.passwd", "apiKey", "API_TOKEN", "AWS_SECRET_ACCESS_KEY", "REDISCLI_AUTH"]
    {
        assert!(is_secret_name(name), "{name}");
    }
    for name in ["PWD", "OLDPWD", "SSH_AUTH_SOCK", "PASSWORD_FILE", "AUTHOR", "KEYBOARD", "TOKENIZER", "PASSES", "PATH"]
    {
        assert!(!is_secret_name(name), "{name}");
    }
    assert!(is_secret("DATABASE_URL", b"postgres://app:s3cr3t@db/app"));
    assert!(is_secret("DSN", b"host=db password=s3cr3t"));
    assert!(is_secret("X", format!("ghp_{}", "a1".repeat(18)).as_bytes()));
    assert!(!is_secret("DATABASE_URL", b"postgres://app@db:5432/app"));
    assert!(!is_secret("USE_AUTH", b"true") && !is_secret("SSH_KEY", b"/dev/null"));
}

#[test]
fn a_secret_goes_however_it_is_escaped_or_encoded() {
    let secret = "p@ss \"wörd'/7\\x";
    let redactor = redactor_of("PASSWORD", secret);
    let json = serde_json::to_string(secret).unwrap();
    for spelling in [
        secret,
        "p%40ss%20%22w%C3%B6rd%27%2F7%5Cx",
        "p%40ss+%22w%c3%b6rd'/7%5cx",
        &json[1..json.len() - 1],
        r#"p@ss \"w\u00f6rd'\/7\\x"#,
        r#"p@ss \\\"wörd'/7\\\\x"#,
        &STANDARD.encode(secret),
    ] {
        assert_eq!(redactor.redact(&format!("<{spelling}>")), "<[redacted]>", "{spelling}");
    }
    for user in ["a:", "ab:", "abc:"] {
        let left = redactor.redact(&STANDARD.encode(format!("{user}{secret}!"))).replace("[redacted]", "");
        assert!(left.len() <= 12, "{left}");
    }
}

#[test]
fn a_secret_that_is_cut_off_goes_too() {
    let redactor = redactor_of("API_TOKEN", "Zq81-not-for-sharing-77fK");
    assert_eq!(redactor.redact("got Zq81-n"), "got [redacted]");
    assert_eq!(redactor.redact("g-77fK and more"), "[redacted] and more");
    assert_eq!(redactor.redact("wrote \"API_TOKEN=Zq81\"..."), "wrote \"API_TOKEN=[redacted]\"...");
    assert_eq!(redactor.redact("a 1-not-for-sh b"), "a [redacted] b");
    assert_eq!(redactor.redact("not sharing this"), "not sharing this");
}

#[test]
fn a_common_password_goes_only_where_it_stands_as_one() {
    let redactor = redactor_of("PASSWORD", "postgres");
    let prose = "postgres-1: /usr/lib/postgresql/bin/postgres: password authentication failed for user \"postgres\"";
    assert_eq!(redactor.redact(prose), prose);
    for place in
        ["PGPASSWORD=@ psql", "password = \"@\"", "{\"PASSWORD\":\"@\"}", "--password @", "redis-cli -a @ ping"]
    {
        assert_eq!(redactor.redact(&place.replace('@', "postgres")), place.replace('@', "[redacted]"));
    }
    assert_eq!(redactor.redact("postgres://postgres:postgres@db"), "postgres://postgres:[redacted]@db");
    assert_eq!(redactor_of("PASSWORD", "x").redact("x = 1, PASSWORD=x, exit"), "x = 1, PASSWORD=[redacted], exit");
    assert_eq!(redactor_of("PASSWORD", "lion").redact("a million, a lion"), "a million, a [redacted]");
    assert_eq!(redactor_of("KEY", "orders").redact("KEY=orders has orders"), "KEY=[redacted] has orders");

    let mut known = KnownSecrets::default();
    known.add_secret(b"shop-db1");
    known.add_public_text("shop-db1");
    assert_eq!(known.into_redactor().redact("shop-db1 has pw=shop-db1"), "shop-db1 has pw=[redacted]");
}

#[test]
fn passwords_are_found_in_commands_and_code_is_left_alone() {
    for command in [
        "PGPASSWORD=@ psql",
        "OPTIONS=\"password=@\"",
        "redis-server --requirepass @ --port 1",
        "redis-cli -h db -a '@' ping",
        "mysql -uroot -p@ shop",
        "curl -s -u admin:@ http://web/",
        "psql -c \"ALTER ROLE app PASSWORD '@'\"",
        "curl -H 'X-Api-Key: @' web",
        "curl 'http://web/?a=1&access_token=@&b=2'",
        "db:\n  password: @\n",
        "Authorization: Bearer @",
        "amqp://app:@@queue/",
    ] {
        let mut known = KnownSecrets::default();
        known.add_text(&command.replacen('@', "hunter2", 1));
        assert_eq!(known.into_redactor().redact("it is hunter2."), "it is [redacted].", "{command}");
    }
    let code = "key = line.split()\ntoken = words[1]\nsort --key=2,2 --password $PASSWORD\npassword = \"${PW}\"\n\
        url = \"redis://:$PASSWORD@db\"\nheaders = { Authorization = \"Bearer $TOKEN\" }\nmysql --port=3306";
    let mut known = KnownSecrets::default();
    known.add_text(code);
    assert_eq!(known.into_redactor().redact(code), code);
}

#[test]
fn random_secrets_leave_no_long_piece_in_random_text() {
    let mut rng = rng::SeededRng::new(1, 0);
    let alphabet: Vec<char> = "abXY019%\\u{}x+'\"= é😀\n".chars().collect();
    let mut random_text = |length: usize| -> String {
        (0..length).map(|_| alphabet[rng.below(alphabet.len() as u64) as usize]).collect()
    };
    for round in 0..300 {
        let secret = format!("k7{}", random_text(12 + round % 20));
        let redactor = redactor_of("TOKEN", &secret);
        let text = [random_text(round % 40), secret.clone(), random_text(round % 7)].concat();
        let redacted = redactor.redact(&text);
        assert!(
            !redacted.contains(&secret[..secret.ceil_char_boundary(8)]) && !redacted.contains('\u{fffd}'),
            "{text}"
        );
        let mut masked = text.clone().into_bytes();
        redactor.mask_bytes(&mut masked);
        assert!(masked.iter().filter(|&&byte| byte == b'*').count() >= secret.len(), "{text}");
    }
}
