//! A network with no way out, for peers that refuse a loopback address.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Process, eventually, free_address};

/// Dubbo registers no loopback address. This one exists only on the island.
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// While it lives, this thread and all that it starts are on the island.
pub struct Island {
    home: File,
}

impl Island {
    pub async fn enter() -> Self {
        let script = format!(
            "ip link set lo up && ip link add eth0 type veth peer name eth1 && \
             ip address add {HOST}/24 dev eth0 && ip link set eth0 up && ip link set eth1 up && \
             exec sleep 60"
        );
        let maker = Process::spawn(Command::new("unshare").args(["--net", "sh", "-c", &script]));
        let proc = format!("/proc/{}", maker.pid());
        eventually("the network to be made", async || {
            fs::read_to_string(format!("{proc}/comm")).unwrap() == "sleep\n"
        })
        .await;
        let home = File::open("/proc/thread-self/ns/net").unwrap();
        move_to(&File::open(format!("{proc}/ns/net")).unwrap());
        Self { home }
    }

    pub fn free_address(&self) -> SocketAddr {
        (HOST, free_address().port()).into()
    }
}

impl Drop for Island {
    fn drop(&mut self) {
        move_to(&self.home);
    }
}

fn move_to(network: &File) {
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}
