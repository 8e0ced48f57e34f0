//! Settings that cannot work, and errors that must name the cause and the fix.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program::{self, Finished, Program};

use super::rig::Rig;
use crate::interop::stage::{LIMIT, Way};
use crate::interop::tools::expect;
use crate::net::{ListenPort, Machine, NETDEV, next_port};

pub(super) fn taken_port(rig: &Rig) -> Result<()> {
    let cause = format!("UDP port 4791 on {} is taken", rig.address(0));
    let refused = run(rig, &case(rig, "a_taken_port_is_refused")?)?;
    refused.check(|output| expect(output, &[&cause, "ANYVERBS_UDP_PORT"], &[]))?;
    let mut moved = case(rig, "a_taken_port_can_be_avoided")?;
    run(rig, moved.env("ANYVERBS_UDP_PORT", "4792"))?.check(|_| Ok(()))
}

pub(super) fn unknown_interface(rig: &Rig) -> Result<()> {
    let way = Way { netdev: Some("absent0"), ..Way::DIRECT };
    let refused = run(rig, &rig.stage.command(way, "/usr/bin/ibv_devinfo"))?;
    let is_explained = expect(&refused.output, &["absent0", NETDEV], &[]).is_ok();
    let has_failed = refused.code().is_some_and(|code| code != 0);
    ensure!(has_failed && is_explained, refused.error("it did not refuse and list the interfaces"));
    Ok(())
}

pub(super) fn large_mtu(rig: &Rig) -> Result<()> {
    let refused = run(rig, &case(rig, "a_path_mtu_beyond_the_link_is_refused")?)?;
    refused.check(|output| expect(output, &["2048", NETDEV, "1500", "at most 1024"], &[]))
}

pub(super) fn no_route(rig: &Rig) -> Result<()> {
    let cause = format!("no route from {} to 203.0.113.9", rig.address(0));
    let refused = run(rig, &case(rig, "an_address_without_a_route_is_refused")?)?;
    refused.check(|output| expect(output, &[&cause], &[]))
}

pub(super) fn smaller_mtu(rig: &Rig) -> Result<()> {
    rig.veth.hosts[1].run(&format!("ip link set {NETDEV} mtu 9000"))?;
    let address @ (_, port) = (rig.address(0), next_port());
    let mut server = Program::spawn(&rig.connect((0, Way::ON_LINK), "listen", address)?, LIMIT)?;
    server.await_ready("listened", |_| rig.veth.hosts[0].is_listening(ListenPort::Cm(port)))?;
    expect_refused_dial(rig, address, "refused the MTU")
}

/// It dials often enough to meet the limit on the rate of a host's ICMP errors.
pub(super) fn closed_port(rig: &Rig) -> Result<()> {
    let address = (rig.address(0), next_port());
    (0..4).try_for_each(|_| expect_refused_dial(rig, address, "nothing listens there"))?;
    let mut rping = rig.stage.command(Way::ON_LINK, "/usr/bin/rping");
    rping.args(["-c", "-a", &rig.address(1).to_string()]);
    let refused = run(rig, &rping)?;
    let words = ["RDMA_CM_EVENT_REJECTED", "UDP port 4791 is closed"];
    expect(&refused.output, &words, &[]).map_err(|error| refused.error(&error.to_string()))
}

fn expect_refused_dial(rig: &Rig, address: (IpAddr, u16), reason: &str) -> Result<()> {
    let refused = program::run(&rig.connect((1, Way::ON_LINK), "dial", address)?, LIMIT)?;
    let words = [&*SocketAddr::from(address).to_string(), reason];
    expect(&refused.output, &words, &[]).map_err(|error| refused.error(&error.to_string()))
}

fn case(rig: &Rig, name: &str) -> Result<Command> {
    rig.case(Way::ON_LINK, rig.address(0), "refusals", &[name])
}

fn run(rig: &Rig, command: &Command) -> Result<Finished> {
    program::run(&rig.veth.hosts[0].enter(command), LIMIT)
}
