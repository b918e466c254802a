use super::*;

const CLEAN: &str = r#"[listener.rpc]
listen = "127.0.0.1:20880"
protocol = "dubbo"
pool = "orders"

[pool.orders]
backends = [
    "localhost:20881",
    { address = "[::1]:20882", weight = 3 },
]
warmup = "90s"
"#;

#[track_caller]
fn assert_refused(from: &str, to: &str, expected: &[&str]) {
    assert!(CLEAN.contains(from));
    let error = Config::parse(&CLEAN.replace(from, to))
        .unwrap_err()
        .to_string();
    assert!(expected.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn defaults_fill_what_is_left_out() {
    let config = Config::parse(CLEAN).unwrap();
    let backends = config.pools["orders"]
        .backends
        .iter()
        .map(|backend| (backend.address.to_string(), backend.weight));
    assert_eq!(
        backends.collect::<Vec<_>>(),
        [("127.0.0.1:20881".into(), 1), ("[::1]:20882".into(), 3)]
    );
    assert_eq!(config.protocol_of("orders"), PoolProtocol::Dubbo);
    assert_eq!(
        (config.drain.timeout, config.drain.quiet),
        (Duration::from_secs(10), Duration::from_millis(500))
    );
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("90s", "1m30s"),
        CLEAN.replace("90s", "1m 30s"),
        CLEAN.replace("90s", "90000 ms"),
        CLEAN.replace("90s", "1.5m"),
        CLEAN.replace("localhost", " LocalHost"),
        CLEAN.replace("127.0.0.1:20880", "[::ffff:127.0.0.1]:20880"),
    ];
    for variant in variants {
        assert_eq!(
            Config::parse(&variant).unwrap(),
            Config::parse(CLEAN).unwrap(),
            "{variant}"
        );
    }
}

#[test]
fn an_unknown_key_or_value_gets_its_line_and_the_nearest_valid_one() {
    assert_refused(
        "warmup",
        "warm_up",
        &["line 11", "unknown key `warm_up`", "did you mean `warmup`"],
    );
    assert_refused("weight", "wieght", &["line 9", "did you mean `weight`"]);
    assert_refused("[pool.", "[pools.", &["line 6", "did you mean `pool`"]);
    assert_refused("\"dubbo\"", "\"dubo\"", &["line 3", "did you mean `dubbo`"]);
}

#[test]
fn an_invisible_character_is_shown() {
    assert_refused(
        "warmup = ",
        "warmup =\u{a0}",
        &["line 11", r"warmup =\u{a0}"],
    );
}

#[test]
fn a_bare_number_is_not_a_duration() {
    assert_refused("\"90s\"", "90", &["line 11", "no unit", "\"90s\""]);
    assert_refused("\"90s\"", "\"90\"", &["line 11", "no unit"]);
    assert_refused("90s", "900years", &["line 11", "longer than a year"]);
}

#[test]
fn settings_that_contradict_each_other_name_the_line_and_the_cure() {
    assert_refused(
        "[::1]:20882",
        "127.0.0.1:20881",
        &["line 9", "listed twice", "remove"],
    );
    assert_refused(
        "pool = \"orders\"",
        "pool = \"order\"",
        &["line 4", "no pool `order`", "did you mean `orders`"],
    );
    assert_refused(
        "pool = \"orders\"",
        "\nroutes = [{ service = \"a\", pool = \"b\" }]",
        &["line 5", "add [pool.b]"],
    );
    assert_refused(
        "localhost:20881",
        "localhost:20880",
        &["line 8", "own listener rpc", "provider's address"],
    );
    assert_refused(
        "127.0.0.1:20880",
        "0.0.0.0:20881",
        &["line 8", "own listener rpc"],
    );
    assert_refused(
        "127.0.0.1:20880",
        "127.0.0.1:9900",
        &["line 2", "also used by admin.listen"],
    );
    assert_refused(
        "warmup = \"90s\"",
        "[admin]\nprobes = \"0.0.0.0:9900\"",
        &["line 12", "also used by admin.listen"],
    );
    assert_refused(
        "localhost:20881",
        "::1:20881",
        &["line 8", "\"[::1]:8080\""],
    );
    assert_refused(
        "warmup = \"90s\"",
        "protocol = \"http\"",
        &["line 4", "does not speak dubbo"],
    );
    assert_refused(
        "warmup = \"90s\"",
        "[admin]\nlisten = \"0.0.0.0:9900\"",
        &["line 12", "allow_plaintext"],
    );
}

#[test]
fn an_ipv4_wildcard_leaves_the_port_free_on_ipv6() {
    Config::parse(&CLEAN.replace("127.0.0.1:20880", "0.0.0.0:20882")).unwrap();
    assert_refused("127.0.0.1:20880", "[::]:20882", &["own listener rpc"]);
}

#[test]
fn paths_are_relative_to_the_file() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("ebbgate.toml");
    fs::write(&path, format!("state_dir = \"state\"\n{CLEAN}")).unwrap();
    assert_eq!(
        Config::load(&path).unwrap().state_dir().unwrap(),
        dir.path().join("state")
    );
}
