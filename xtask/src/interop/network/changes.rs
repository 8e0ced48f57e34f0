//! Hosts whose addresses and links change, and hosts with two links.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Result, ensure};
use anyverbs_support::program::{self, Program};

use super::rig::Rig;
use crate::interop::stage::{LIMIT, Stage, Way};
use crate::interop::tally::Tally;
use crate::net::{Family, ListenPort, Machine, NETDEV, Pair, Route, next_port};

/// The cases of `changes.c` run `ip`, so they keep their privileges.
const ONE_LINK: Way = Way { unprivileged: false, ..Way::ON_LINK };
const TWO_LINKS: Way = Way { netdev: Some("wire0,wire1"), ..ONE_LINK };
const SECOND_NETDEV: &str = "wire1";
const WILDCARD: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

pub(super) fn check(stage: &Stage, tally: &mut Tally) {
    let v4 = || Rig::new(stage, Family::V4);
    let title = |case: &str| format!("changes.c {case}");
    for case in [
        "an_added_address_becomes_a_gid_and_can_be_bound",
        "a_removed_address_leaves_an_empty_entry",
        "the_port_follows_its_link_and_shared_memory_goes_on",
        "a_new_connection_can_use_a_new_mtu",
    ] {
        tally.check(&title(case), || {
            let rig = v4()?;
            let command = rig.case(ONE_LINK, rig.address(0), "changes", &[case])?;
            program::run(&rig.veth.hosts[0].enter(&command), LIMIT)?.check(|_| Ok(()))
        });
    }
    let case = "a_datagram_reaches_an_added_address";
    tally.check(&title(case), || {
        let rig = v4()?;
        on_both_hosts(&rig, ONE_LINK, [0, 1].map(|end| rig.address(end)), &[case, "UD"])
    });
    for case in [
        "a_connection_on_the_second_link_outlives_the_first",
        "a_wildcard_listener_answers_on_the_second_link",
    ] {
        tally.check(&title(case), || {
            let rig = v4()?;
            on_both_hosts(&rig, TWO_LINKS, add_second_link(&rig)?, &[case, "RC"])
        });
    }
    for (family, version) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        tally.check(&format!("a wildcard listener on an added {version} address"), || {
            dial_added_address(&Rig::new(stage, family)?)
        });
    }
    tally.check("a wildcard listener on each of two links", || dial_each_link(&v4()?));
    tally.check("four devices that share two links", || dial_each_device(&v4()?));
    tally.check("a listener on a second link, within its host", || dial_within_host(&v4()?));
    tally.check("a listener that was given no interface", || {
        let rig = v4()?;
        for own in [WILDCARD, rig.address(0)] {
            let (server, port) = listen(&rig, Way::DIRECT, own)?;
            dial(&rig, server, (1, ONE_LINK), (rig.address(0), port))?;
        }
        anyhow::Ok(())
    });
}

fn on_both_hosts(rig: &Rig, way: Way, addresses: [IpAddr; 2], arguments: &[&str]) -> Result<()> {
    let side = |end: usize| rig.case(way, addresses[end], "changes", arguments);
    let route = Route { address: addresses[0], ..Route::across(&rig.veth) };
    let sides = route.serve_and_call([side(0)?, side(1)?], LIMIT)?;
    sides.iter().try_for_each(|side| side.check(|_| Ok(())))
}

/// Returns the hosts' addresses on it.
fn add_second_link(rig: &Rig) -> Result<[IpAddr; 2]> {
    let [first, second] = &rig.veth.hosts;
    let (end, far) = (format!("name {SECOND_NETDEV}"), second.namespace());
    first.run(&format!("ip link add {end} type veth peer {end} netns {}", far.display()))?;
    let addresses = [1, 2].map(|last| IpAddr::from([198, 51, 100, last]));
    for (host, address) in rig.veth.hosts.iter().zip(addresses) {
        host.run(&format!("ip address add {address}/24 dev {SECOND_NETDEV}"))?;
        host.run(&format!("ip link set {SECOND_NETDEV} up"))?;
    }
    rig.veth.hosts.iter().try_for_each(|host| host.await_carrier_of(SECOND_NETDEV))?;
    Ok(addresses)
}

/// Starts the example `connect` on the first host, and returns its port too.
fn listen(rig: &Rig, way: Way, own: IpAddr) -> Result<(Program, u16)> {
    let (host, port) = (&rig.veth.hosts[0], next_port());
    let mut server = Program::spawn(&rig.connect((0, way), "listen", (own, port))?, LIMIT)?;
    server.await_ready("listened", |_| host.is_listening(ListenPort::Cm(port)))?;
    Ok((server, port))
}

/// Has the example check its bytes, and returns what the server prints.
fn dial(rig: &Rig, server: Program, from: (usize, Way), to: (IpAddr, u16)) -> Result<String> {
    let client = Program::spawn(&rig.connect(from, "dial", to)?, LIMIT)?;
    let [server, _] = Pair { server, client }.finish()?;
    server.check(|output| Ok(output.to_owned()))
}

/// An IPv6 address cannot be bound until the kernel has checked it for duplicates.
fn dial_added_address(rig: &Rig) -> Result<()> {
    let (host, added) = (&rig.veth.hosts[0], rig.address(2));
    let (any, prefix) =
        if added.is_ipv4() { (WILDCARD, 24) } else { (Ipv6Addr::UNSPECIFIED.into(), 64) };
    let (server, port) = listen(rig, ONE_LINK, any)?;
    host.run(&format!("ip address add {added}/{prefix} dev {NETDEV}"))?;
    host.await_output("ss --udp --all --numeric", &SocketAddr::new(added, 4791).to_string())?;
    dial(rig, server, (1, ONE_LINK), (added, port)).map(drop)
}

fn dial_each_link(rig: &Rig) -> Result<()> {
    for [theirs, ours] in [[rig.address(0), rig.address(1)], add_second_link(rig)?] {
        let (server, port) = listen(rig, TWO_LINKS, WILDCARD)?;
        let output = dial(rig, server, (1, TWO_LINKS), (theirs, port))?;
        ensure!(output.contains(&format!("from {ours}:")), "it was not from {ours}: {output}");
    }
    Ok(())
}

/// Each device dials the other device of its link on the first host.
fn dial_each_device(rig: &Rig) -> Result<()> {
    let links = [[rig.address(0), rig.address(1)], add_second_link(rig)?];
    for device in 0..4 {
        let ([theirs, ours], port) = (links[device % 2], next_port());
        let side = |end, verb, device: usize| {
            let mut command = rig.connect((end, TWO_LINKS), verb, (theirs, port))?;
            command.env("ANYVERBS_DEVICES", "4").env("ANYVERBS_DEVICE", format!("soft{device}"));
            Program::spawn(&command, LIMIT)
        };
        let mut server = side(0, "listen", (device + 2) % 4)?;
        server.await_ready("listened", |_| rig.veth.hosts[0].is_listening(ListenPort::Cm(port)))?;
        let [server, _] = Pair { server, client: side(1, "dial", device)? }.finish()?;
        server.check(|output| {
            ensure!(output.contains(&format!("from {ours}:")), "it was not from {ours}");
            Ok(())
        })?;
    }
    Ok(())
}

/// A process with one port has the second link's addresses on that one.
fn dial_within_host(rig: &Rig) -> Result<()> {
    let [own, _] = add_second_link(rig)?;
    for ways in [[TWO_LINKS; 2], [TWO_LINKS, Way::DIRECT], [Way::DIRECT, TWO_LINKS]] {
        let (server, port) = listen(rig, ways[0], own)?;
        dial(rig, server, (0, ways[1]), (own, port))?;
    }
    Ok(())
}
