use crate::config::Config;

const ZOOKEEPER: &str = "zookeeper = ['127.0.0.1:2181']";
const ETCD: &str = "etcd = ['http://127.0.0.1:2379']";

fn parse(listen: &str, tables: &str) -> Result<Config, String> {
    let tables = tables.replace("ZK", ZOOKEEPER).replace("ETCD", ETCD);
    let text = format!(
        "listener.rpc.listen = '{listen}'\nlistener.rpc.protocol = 'dubbo'\n\
         listener.rpc.pool = 'p'\npool.p.warmup = '1s'\n{tables}"
    );
    Config::parse(&text).map_err(|error| error.to_string())
}

#[test]
fn a_mistake_is_refused_with_its_cure() {
    for (tables, cure) in [
        ("fleet = {}", "give one of zookeeper"),
        ("fleet = { ZK, ETCD }", "give one of zookeeper"),
        ("fleet = { etcd = ['127.0.0.1:2379'] }", "is not a URL"),
        ("fleet = { zookeeper = ['zk'] }", "is not a host and port"),
        ("fleet = { ZK, nmae = 'a' }", "did you mean `name`"),
        ("fleet = { ZK, name = 'a/b' }", "only letters"),
        ("fleet = { ZK, username = 'a' }", "a password"),
        ("fleet = { ETCD, tls = {} }", "https://"),
        ("pool.p.discovery = { ZK }", "add root"),
        ("pool.p.discovery = { ZK, prefix = '/a' }", "use `root`"),
        ("pool.p.discovery = { ETCD }", "add a prefix"),
        ("pool.p.discovery = { dns = 'orders' }", "HOST:PORT"),
        ("pool.p.discovery = { dns = 'a:1', ZK }", "no meaning"),
        ("listener.rpc.publish = { ZK }", "no service to publish"),
        (
            "pool.p.discovery = { ETCD, prefix = '/a/' }\n\
             listener.rpc.publish = { ETCD, prefix = '/a/gateways' }",
            "would call each other",
        ),
    ] {
        let error = parse("127.0.0.1:1", tables).unwrap_err();
        assert!(error.contains(cure), "{tables}: {error}");
    }
}

#[test]
fn a_wildcard_listener_needs_an_address_to_publish() {
    let publish = |more| format!("listener.rpc.publish = {{ ETCD, prefix = '/a'{more} }}");
    let error = parse("0.0.0.0:1", &publish("")).unwrap_err();
    assert!(error.contains("add address"), "{error}");
    parse("0.0.0.0:1", &publish(", address = '127.0.0.1:1'")).unwrap();
}

#[test]
fn a_password_is_never_printed() {
    let fleet = "fleet = { ZK, username = 'a', password = 'hunter2' }";
    let config = format!("{:?}", parse("127.0.0.1:1", fleet).unwrap());
    let error = parse("127.0.0.1:1", &fleet.replace("ZK", "ZK, ETCD")).unwrap_err();
    assert!(!(config + &error).contains("hunter2"));
}
