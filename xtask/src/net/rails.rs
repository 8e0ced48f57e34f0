//! Two hosts with several links, each with a rate limit and a subnet of its own.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::Result;
use anyverbs_support::program;

use super::host::LIMIT;
use super::{Host, Machine, Veth};

pub(crate) struct Rails {
    /// The server's and the client's.
    pub(crate) hosts: [Host; 2],
}

impl Rails {
    /// Each rate is in Mbit/s.
    pub(crate) fn new(rates: &[u32]) -> Result<Self> {
        let first = Host::new()?;
        let hosts = [first.neighbour()?, first];
        for host in &hosts {
            // So that a packet is dropped if its source is on another link.
            let script = "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter";
            program::run(&host.enter(Command::new("sh").args(["-c", script])), LIMIT)?
                .check(|_| Ok(()))?;
        }
        for (link, mbits) in (0..).zip(rates) {
            let netdev = Self::netdev(link);
            let end = format!("name {netdev} mtu {}", Veth::MTU);
            hosts[1].need(
                "veth interfaces",
                &format!("ip link add {end} type veth peer {end} netns {}", hosts[0].pid()),
            )?;
            for (end, host) in (0..).zip(&hosts) {
                host.run(&format!("ip address add {}/30 dev {netdev}", Self::address(link, end)))?;
                host.run(&format!("ip link set {netdev} up"))?;
                let tbf = format!("tbf rate {mbits}mbit burst 256k latency 20ms");
                host.need("the tbf qdisc", &format!("tc qdisc add dev {netdev} root {tbf}"))?;
            }
        }
        for (link, host) in
            (0..rates.len() as u8).flat_map(|link| hosts.iter().map(move |it| (link, it)))
        {
            host.await_carrier_of(&Self::netdev(link))?;
        }
        Ok(Self { hosts })
    }

    pub(crate) fn netdev(link: u8) -> String {
        format!("rail{link}")
    }

    /// From a range that is kept for documentation.
    pub(crate) fn address(link: u8, end: u8) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 4 * link + end + 1)
    }
}
