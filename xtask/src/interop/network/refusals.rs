//! Settings that cannot work, and errors that must name the cause and the fix.

use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program::{self, Finished};

use super::rig::Rig;
use crate::interop::stage::{LIMIT, Way};
use crate::interop::tools::expect;
use crate::net::{Machine, NETDEV};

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

fn case(rig: &Rig, name: &str) -> Result<Command> {
    rig.case(Way::ON_LINK, rig.address(0), "refusals", &[name])
}

fn run(rig: &Rig, command: &Command) -> Result<Finished> {
    program::run(&rig.veth.hosts[0].enter(command), LIMIT)
}
