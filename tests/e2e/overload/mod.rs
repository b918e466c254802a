//! More connections than the gateway may, or can, hold.

mod memory_cap;

use std::time::Duration;

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{Api, Rig, eventually, for_protocols, soon};
use procfs::process::Process;
use tokio::net::TcpStream;

for_protocols!(connections_past_the_limit_are_refused_at_once: tcp, dubbo);
async fn connections_past_the_limit_are_refused_at_once(protocol: Protocol) {
    let rig = Rig::start(protocol, 1, "workers = 1\nlimits.connections = 4").await;
    let mut clients = Vec::new();
    for index in 0..4 {
        clients.push(rig.client().await);
        clients[index].call(Call::quick()).await.unwrap();
    }
    assert!(!rig.serves().await);
    clients[0].call(Call::quick()).await.unwrap();

    clients.pop();
    eventually("room for another", async || rig.serves().await).await;
}

for_protocols!(running_out_of_descriptors_neither_spins_nor_silences_the_api: tcp, dubbo);
async fn running_out_of_descriptors_neither_spins_nor_silences_the_api(protocol: Protocol) {
    let mut rig = Rig::start(protocol, 2, "").await;
    rig.gateway.stop().await;
    rig.gateway.wrapper = vec!["prlimit".into(), "--nofile=160:160".into()];
    rig.gateway.launch().await;
    let process = Process::new(rig.gateway.pid().await as i32).unwrap();
    let mut early = rig.client().await;
    let used = rig.index_of(early.call(Call::quick()).await.unwrap().provider);

    let mut flood = Vec::new();
    for _ in 0..250 {
        flood.extend(TcpStream::connect(rig.address).await);
    }
    let ticks = || process.stat().map(|stat| stat.utime + stat.stime).unwrap();
    eventually("the gateway to be at rest", async || {
        let before = ticks();
        tokio::time::sleep(Duration::from_millis(300)).await;
        ticks() - before <= 3
    })
    .await;

    let newcomer = Api::new(rig.gateway.address);
    let backend = soon("the API", newcomer.backend(rig.backend(used))).await;
    assert_eq!(backend["healthy"], true, "the backend took the blame");
    let spare = rig.backend(1 - used);
    let drain = soon("a drain", newcomer.drain(spare, "timeout=100ms")).await;
    assert_eq!(drain.status, 200, "{drain:?}");
    soon("a reply", early.call(Call::quick())).await.unwrap();

    drop(flood);
    eventually("service to return", async || rig.serves().await).await;
}
