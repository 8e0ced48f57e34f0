//! Two hosts with a router between them, which limits, delays or reorders their packets.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::process::{self, Command};

use anyhow::Result;
use anyverbs_support::program::{self, Program};

use super::host::{LIFETIME, LIMIT};
use super::{Host, Machine, NETDEV, Veth};
use crate::{cc, workspace};

/// The server's network and the client's, from the ranges that are kept for documentation.
const NETWORKS: [[u8; 3]; 2] = [[198, 51, 100], [203, 0, 113]];
/// The last byte of each host's address, and of the router's.
const HOST: u8 = 1;
const GATEWAY: u8 = 254;
/// The router's interface to each network.
const PORTS: [&str; 2] = ["port0", "port1"];
const TUN: &str = "delay0";

/// What the router does to the packets of both directions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Impairment {
    /// A rate limit with 20 ms of queue, beyond which packets are dropped.
    Bottleneck { mbits: u32 },
    /// A packet that is swapped changes places with the one before it.
    Delay { millis: u32, swaps_per_mille: u32 },
}

impl fmt::Display for Impairment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Bottleneck { mbits } => write!(f, "through {mbits} Mbit/s"),
            Self::Delay { millis, swaps_per_mille: 0 } => write!(f, "with {millis} ms each way"),
            Self::Delay { millis, swaps_per_mille } => {
                let percent = f64::from(swaps_per_mille) / 10.0;
                write!(f, "with {millis} ms each way and {percent}% of packets swapped")
            }
        }
    }
}

pub(crate) struct Router {
    /// The server's and the client's.
    pub(crate) hosts: [Host; 2],
    _relay: Option<Program>,
    _router: Host,
}

impl Router {
    pub(crate) const SERVER: IpAddr = IpAddr::V4(address(0, HOST));

    pub(crate) fn new(impairment: Impairment) -> Result<Self> {
        let router = Host::new()?;
        let hosts = [attach(&router, 0)?, attach(&router, 1)?];
        // These belong to the router's namespace. A reverse-path filter would drop relayed packets.
        let script = "cd /proc/sys/net/ipv4 && echo 1 >ip_forward \
            && echo 0 | tee conf/all/rp_filter conf/default/rp_filter";
        program::run(&router.enter(Command::new("sh").args(["-c", script])), LIMIT)?
            .check(|_| Ok(()))?;
        let relay = match impairment {
            Impairment::Bottleneck { mbits } => limit_rate(&router, mbits).map(|()| None)?,
            Impairment::Delay { millis, swaps_per_mille } => {
                Some(start_relay(&router, millis, swaps_per_mille)?)
            }
        };
        Ok(Self { hosts, _relay: relay, _router: router })
    }
}

const fn address(end: usize, last: u8) -> Ipv4Addr {
    let [a, b, c] = NETWORKS[end];
    Ipv4Addr::new(a, b, c, last)
}

/// A new host on one of the router's networks.
fn attach(router: &Host, end: usize) -> Result<Host> {
    let (host, port, gateway) = (router.neighbour()?, PORTS[end], address(end, GATEWAY));
    let (mtu, pid) = (Veth::MTU, host.pid());
    let peer = format!("name {NETDEV} mtu {mtu} netns {pid}");
    router
        .need("veth interfaces", &format!("ip link add {port} mtu {mtu} type veth peer {peer}"))?;
    let ends = [(router, port, gateway), (&host, NETDEV, address(end, HOST))];
    for (side, netdev, address) in ends {
        side.run(&format!("ip address add {address}/24 dev {netdev}"))?;
        side.run(&format!("ip link set {netdev} up"))?;
    }
    ends.iter().try_for_each(|(side, netdev, _)| side.await_carrier_of(netdev))?;
    host.run(&format!("ip route add default via {gateway}"))?;
    Ok(host)
}

fn limit_rate(router: &Host, mbits: u32) -> Result<()> {
    PORTS.iter().try_for_each(|port| {
        let tbf = format!("tbf rate {mbits}mbit burst 32k latency 20ms");
        router.need("the tbf qdisc", &format!("tc qdisc add dev {port} root {tbf}"))
    })
}

/// Routes what comes from either host through `delay.c`.
fn start_relay(router: &Host, millis: u32, swaps_per_mille: u32) -> Result<Program> {
    const TABLE: u32 = 9;
    router.need("tun interfaces", &format!("ip tuntap add {TUN} mode tun"))?;
    let mut relay = Command::new(cc::build_routed("delay", &[], &workspace::scratch()?)?);
    relay.arg(TUN).args([millis, swaps_per_mille, process::id()].map(|it| it.to_string()));
    let mut relay = Program::spawn(&router.enter(&relay), LIFETIME)?;
    relay.await_ready("attached to the tun", |output| output.starts_with("attached"))?;
    // The queue is long enough that a burst is not lost while the relay waits for a core.
    router.run(&format!("ip link set {TUN} up txqueuelen 20000"))?;
    router.run(&format!("ip route add default dev {TUN} table {TABLE}"))?;
    for port in PORTS {
        router.need("routing rules", &format!("ip rule add iif {port} table {TABLE}"))?;
    }
    Ok(relay)
}
