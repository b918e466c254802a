//! Replacing the gateway's process under live connections.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    time::Duration,
};

use ebbgate::demo::{Call, Load, Protocol, Provider};
use ebbgate::proxy::dubbo::codec::{Event, Serialization, error_reply, event_frame, status};
use ebbgate_tests::{
    Gateway, Rig, Signal, binary, config,
    dubbo::{Link, Puppet, request},
    eventually, for_protocols, free_address, provider, send_signal, skip_unless_root,
};

async fn upgrade(gateway: &Gateway) {
    let old = gateway.pid().await;
    gateway.post("/v1/upgrade").await.ok();
    assert_ne!(gateway.pid().await, old);
}

async fn await_processes(gateway: &mut Gateway, count: usize) {
    eventually("older processes to exit", async || {
        gateway.process().family().len() == count
    })
    .await;
}

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

for_protocols!(upgrades_under_load_fail_no_call_and_close_no_link: dubbo, tcp, http1);
async fn upgrades_under_load_fail_no_call_and_close_no_link(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 2, "").await;
    let small = Load {
        calls_per_link: None,
        delay: Duration::from_millis(15),
        ..rig.load()
    };
    let large = Load {
        links: 1,
        depth: 1,
        request_size: 300_000,
        reply_size: 700_000,
        ..small.clone()
    };
    let loads = [small.start(), large.start()];
    let mut open = Vec::new();
    for _ in 0..5 {
        upgrade(&rig.gateway).await;
        await_processes(&mut rig.gateway, 1).await;
        assert!(loads[0].advance(20).await && loads[1].advance(2).await);
        open.push(descriptors(rig.gateway.pid().await));
    }
    for load in loads {
        assert_eq!(rig.assert_unharmed(load).await.disconnects, 0);
    }
    // Checks, pipes and pooled links come and go; a leak would add every link each time.
    assert!(open[4] < open[0] + 16, "{open:?}");
}

#[tokio::test]
async fn a_dubbo_link_moves_in_the_middle_of_a_frame() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let mut link = Link::connect(rig.address).await;
    let frame = request(
        7,
        Serialization::HESSIAN2,
        Call {
            request_size: 100_000,
            ..Call::quick()
        },
        true,
    );
    for part in [&frame[..5], &frame[5..60_000]] {
        link.write(part).await;
        upgrade(&rig.gateway).await;
        await_processes(&mut rig.gateway, 1).await;
    }
    link.write(&frame[60_000..]).await;
    assert_eq!(link.expect().await.header.id, 7);
}

#[tokio::test]
async fn a_successor_that_runs_out_of_descriptors_answers_for_every_link() {
    const DESCRIPTORS: usize = 128;
    let (backend, address) = (provider(Protocol::Dubbo).await, free_address());
    let mut gateway = Gateway::prepare(&config(Protocol::Dubbo, address, &[backend.address()], ""));
    gateway.binary = gateway.path("ebbgate");
    symlink(binary(), &gateway.binary).unwrap();
    gateway.launch().await;
    let call = Call {
        request_size: 100_000,
        ..Call::quick()
    };
    let frame = request(7, Serialization::HESSIAN2, call, true);
    let mut links = Vec::new();
    // Half the parcels are too long for a packet.
    for sent in [5, 30_000].repeat(DESCRIPTORS) {
        let link = links.push_mut(Link::connect(address).await);
        link.write(&frame[..sent]).await;
    }
    eventually("the links to be accepted", async || {
        gateway.status().await["listeners"][0]["connections"] == links.len()
    })
    .await;

    let real = binary();
    let script = format!("#!/bin/sh\nulimit -n {DESCRIPTORS}\nexec {real:?} \"$@\"");
    fs::remove_file(&gateway.binary).unwrap();
    fs::write(&gateway.binary, script).unwrap();
    fs::set_permissions(&gateway.binary, fs::Permissions::from_mode(0o755)).unwrap();
    gateway.post("/v1/upgrade").await.ok();
    // The old process holds each link until it has the receipt.
    await_processes(&mut gateway, 1).await;
    let refused = gateway.log().matches("cannot move a link").count();
    let moved = &gateway.status().await["listeners"][0]["connections"];
    assert!(refused > 0);
    assert_eq!(*moved, links.len() - refused);
}

#[tokio::test]
async fn a_drain_waits_for_a_call_two_upgrades_old() {
    let mut puppet = Puppet::start().await;
    let mut rig = Rig::around(Protocol::Dubbo, Vec::new(), &[puppet.address], "").await;
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(1, Call::quick()).await;
    let (mut backend, call) = puppet.called().await;
    rig.providers.push(provider(Protocol::Dubbo).await);
    rig.gateway.write_config(&config(
        rig.protocol,
        rig.address,
        &[puppet.address, rig.backend(0)],
        "",
    ));
    upgrade(&rig.gateway).await;
    upgrade(&rig.gateway).await;
    rig.gateway
        .await_backend(rig.backend(0), "state", "active")
        .await;

    let (api, address) = (rig.gateway.api.clone(), puppet.address);
    let drain = tokio::spawn(async move { api.drain(address, "timeout=60s").await });
    rig.gateway
        .await_backend(address, "state", "draining")
        .await;
    assert_eq!(rig.gateway.backend(address).await["in_flight"], 1);
    for id in 2..12 {
        consumer.send(id, Call::quick()).await;
        assert_eq!(
            consumer.expect().await.reply().provider,
            rig.backend(0).port()
        );
    }
    // The request that is waiting must outlast its own process too.
    upgrade(&rig.gateway).await;
    assert!(!drain.is_finished());

    backend.answer(&call).await;
    assert_eq!(consumer.expect().await.header.id, 1);
    assert_eq!(drain.await.unwrap().verdict("clean")["finished"], 1);
    assert!(backend.until_closed().await.is_empty());
    await_processes(&mut rig.gateway, 1).await;
}

#[tokio::test]
async fn a_deadline_reaches_an_older_process() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    upgrade(&rig.gateway).await;
    assert_eq!(
        rig.gateway
            .drain(rig.backend(call.provider), "timeout=200ms")
            .await
            .verdict("forced")["cut"],
        1
    );
    assert!(call.outcome().await.unwrap_err().contains("drained"));
}

#[tokio::test]
async fn an_older_process_gives_a_refused_call_to_the_current_one() {
    let (rig, mut puppet) = Puppet::behind_gateway("").await;
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(1, Call::quick()).await;
    let (mut old_link, call) = puppet.called().await;
    upgrade(&rig.gateway).await;
    old_link
        .write(&error_reply(
            call.header.id,
            Serialization::HESSIAN2,
            status::THREADPOOL_EXHAUSTED,
            "busy",
        ))
        .await;
    let (mut new_link, again) = puppet.called().await;
    new_link.answer(&again).await;
    assert_eq!(consumer.expect().await.reply().id, call.call().id);
}

#[tokio::test]
async fn a_paused_older_process_is_named_and_a_dead_one_fails_its_calls_at_once() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    let old = rig.gateway.pid().await;
    upgrade(&rig.gateway).await;
    let listener = async || rig.gateway.status().await["listeners"][0]["connections"].clone();
    eventually("the link to move", async || listener().await == 2).await;
    send_signal(old, Signal::STOP);
    let verdict = rig
        .gateway
        .drain(rig.backend(call.provider), "timeout=100ms")
        .await
        .verdict("unconfirmed");
    assert!(
        verdict["blockers"]
            .to_string()
            .contains(&format!("process {old}")),
        "{verdict}"
    );
    send_signal(old, Signal::KILL);
    assert!(call.outcome().await.unwrap_err().contains("has died"));
}

#[tokio::test]
async fn older_processes_do_not_outlive_a_crash() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "").await;
    let _call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    upgrade(&rig.gateway).await;
    rig.gateway.signal(Signal::KILL).await;
    rig.gateway.wait().await;
    rig.gateway.launch().await;
    assert_eq!(rig.call().await, 0);
}

#[tokio::test]
async fn queued_connections_are_served_by_fewer_workers() {
    let mut rig = Rig::start(Protocol::Dubbo, 1, "workers = 4").await;
    rig.gateway.write_config(&config(
        rig.protocol,
        rig.address,
        &[rig.backend(0)],
        "workers = 1",
    ));
    let old = rig.gateway.pid().await;
    send_signal(old, Signal::STOP);
    let mut links = Vec::new();
    for id in 0..100 {
        links
            .push_mut(Link::connect(rig.address).await)
            .send(id, Call::quick())
            .await;
    }
    send_signal(old, Signal::USR2);
    send_signal(old, Signal::CONT);
    assert!(rig.gateway.process().wait().await.success());
    for link in &mut links {
        link.expect().await.reply();
        link.send(0, Call::quick()).await;
        link.expect().await.reply();
    }
}

#[tokio::test]
async fn a_successor_that_dies_at_any_step_leaves_the_old_process_serving() {
    let (address, providers) = (
        free_address(),
        vec![
            provider(Protocol::Dubbo).await,
            provider(Protocol::Dubbo).await,
        ],
    );
    let backends: Vec<_> = providers.iter().map(Provider::address).collect();
    let mut gateway = Gateway::prepare(&config(Protocol::Dubbo, address, &backends, ""));
    gateway.binary = gateway.path("ebbgate");
    symlink(binary(), &gateway.binary).unwrap();
    gateway.launch().await;
    let rig = Rig {
        protocol: Protocol::Dubbo,
        address,
        gateway,
        providers,
    };
    let (load, installed) = (rig.load().start(), &rig.gateway.binary);
    // An older process is alive throughout, so that its channel is passed on each time too.
    let slow = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    upgrade(&rig.gateway).await;
    let pid = rig.gateway.pid().await;
    let fails = async |cause: &str| {
        let response = rig.gateway.post("/v1/upgrade").await;
        assert!(
            response.status >= 400 && response.text.contains(cause),
            "{response:?}"
        );
        assert_eq!(rig.gateway.pid().await, pid);
        assert!(load.advance(20).await);
    };

    rig.gateway.write_config(&config(
        rig.protocol,
        address,
        &backends,
        "drain.timout = '1s'",
    ));
    fails("did you mean `timeout`").await;
    rig.gateway
        .write_config(&config(rig.protocol, address, &backends, ""));
    fs::remove_file(installed).unwrap();
    fails("cannot start").await;
    let read = |word| format!("until dd bs=64k count=1 2>/dev/null | grep -aq {word}; do :; done");
    let steps = [
        ":".to_owned(),
        read("Offer"),
        "printf '\\245Ready' >&0".to_owned(),
        read("Elder"),
        read("Intent"),
    ];
    for count in 1..=steps.len() {
        fs::write(
            installed,
            format!("#!/bin/sh\n{}\nkill -9 $$", steps[..count].join("\n")),
        )
        .unwrap();
        fs::set_permissions(installed, fs::Permissions::from_mode(0o755)).unwrap();
        fails("SIGKILL").await;
    }

    fs::remove_file(installed).unwrap();
    symlink(binary(), installed).unwrap();
    upgrade(&rig.gateway).await;
    assert_eq!(rig.assert_unharmed(load).await.disconnects, 0);
    assert_eq!(
        rig.gateway
            .drain(rig.backend(slow.provider), "timeout=200ms")
            .await
            .verdict("forced")["cut"],
        1
    );
}

#[tokio::test]
async fn a_read_only_backend_a_ramp_and_a_drained_listener_carry_over() {
    let mut puppet = Puppet::start().await;
    let other = free_address();
    let settings = format!(
        "pool.back.warmup = '1h'\nlistener.other = {{ listen = '{other}', protocol = 'dubbo', pool = 'back' }}"
    );
    let rig = Rig::around(
        Protocol::Dubbo,
        vec![provider(Protocol::Dubbo).await],
        &[puppet.address],
        &settings,
    )
    .await;
    rig.gateway.drain(rig.backend(0), "").await.verdict("clean");
    let mut consumer = Link::connect(rig.address).await;
    consumer.send(1, Call::quick()).await;
    let (mut backend, _) = puppet.called().await;
    backend
        .write(&event_frame(Event::ReadOnly, Serialization::HESSIAN2, 0))
        .await;
    rig.gateway.resume(rig.backend(0)).await;
    rig.gateway
        .await_backend(puppet.address, "state", "draining")
        .await;
    rig.gateway
        .post("/v1/listeners/other/drain")
        .await
        .verdict("clean");

    upgrade(&rig.gateway).await;
    assert_eq!(
        rig.gateway.backend(puppet.address).await["state"],
        "draining"
    );
    assert_eq!(
        rig.gateway.backend(rig.backend(0)).await["state"],
        "warming"
    );
    assert!(tokio::net::TcpStream::connect(other).await.is_err());
    rig.gateway.post("/v1/listeners/other/resume").await.ok();
    assert!(tokio::net::TcpStream::connect(other).await.is_ok());
    drop(backend);
}

#[tokio::test]
async fn a_containers_first_process_stays_to_forward_signals() {
    if skip_unless_root() {
        return;
    }
    let backend = provider(Protocol::Dubbo).await;
    let address = free_address();
    let mut gateway = Gateway::prepare(&config(Protocol::Dubbo, address, &[backend.address()], ""));
    gateway.wrapper = ["unshare", "--pid", "--fork", "--mount-proc"]
        .map(String::from)
        .into();
    gateway.launch().await;
    assert_eq!(gateway.pid().await, 1);
    let wrapper = gateway.process().pid();
    let first = gateway
        .process()
        .family()
        .into_iter()
        .find(|pid| *pid != wrapper)
        .unwrap();
    let load = Load::new(Protocol::Dubbo, address).start();
    for _ in 0..3 {
        let old = gateway.pid().await;
        send_signal(first, Signal::USR2);
        eventually("the upgrade", async || gateway.pid().await != old).await;
        await_processes(&mut gateway, 3).await;
    }
    load.stop().await.audit([&backend]).assert_clean();
    gateway
        .drain(backend.address(), "force=true")
        .await
        .verdict("clean");
    send_signal(first, Signal::TERM);
    assert!(gateway.wait().await.success());
}
