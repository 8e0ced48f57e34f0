//! Links that lose packets, garble them or are cut.

use anyhow::{Result, ensure};
use anyverbs_support::program;

use super::rig::{LIMIT, MIB, Rig, await_flow, check_intact};
use crate::interop::stage::Way;
use crate::interop::tally::Outcome;
use crate::interop::tools::expect;
use crate::net::{Machine, NETDEV, Route, Veth};
use crate::workspace;

/// The payload of a packet on the veth.
const PATH_MTU: u64 = 1024;

const BYTES: u64 = 8 * MIB;

/// What is done to one packet in 200 each, in nft's words. Offsets count bits from the UDP header.
const CORRUPTIONS: [&str; 7] = [
    // The opcode, the queue pair, the sequence number, and a WRITE's or READ's address.
    "@th,64,8 set 0x0a",
    "@th,120,8 set 0x5a",
    "@th,152,8 set 0x5a",
    "@th,208,8 set 0x5a",
    "udp length > 600 @th,4000,32 set 0x5a5a5a5a",
    // The kernel cuts a datagram to the length that its header gives.
    "@th,32,16 set 17",
    "udp length > 600 @th,32,16 set 600",
];

pub(super) fn lose(rig: &Rig, kind: &str, bytes: u64, percent: u64) -> Result<Outcome> {
    rig.veth.split_batches()?;
    rig.veth.lose(percent)?;
    rig.stream(kind, bytes)?;
    check_loss(rig, usize::from(kind == "reads"), bytes, percent)
}

/// The same through an `aio::Stream`, which is optimized unless the run is `quick`.
pub(super) fn lose_in_stream(rig: &Rig, bytes: u64, percent: u64, quick: bool) -> Result<Outcome> {
    let profile = if quick { "--profile=dev" } else { "--release" };
    let program = workspace::executable(&[
        "build",
        profile,
        "--package",
        "xtask",
        "--example",
        "aio_stream",
    ])?;
    rig.veth.split_batches()?;
    rig.veth.lose(percent)?;
    rig.stage.serve_and_dial(
        &program,
        Route::across(&rig.veth),
        (bytes, "bytes are intact"),
        LIMIT,
    )?;
    check_loss(rig, 0, bytes, percent)
}

/// Checks that the `bytes` which came to one end did meet that loss.
fn check_loss(rig: &Rig, end: usize, bytes: u64, percent: u64) -> Result<Outcome> {
    let [seen, dropped] = rig.veth.counters(end)?;
    let needed = bytes / PATH_MTU;
    ensure!(
        seen.packets >= needed && dropped.bytes <= dropped.packets * Veth::MTU,
        "the firewall saw whole batches: {seen:?}, and dropped {dropped:?}"
    );
    let share = dropped.packets as f64 / seen.packets as f64 * 100.0;
    // By chance the share is outside this range less than once in a million runs.
    ensure!((0.4..1.7).contains(&(share / percent as f64)), "{share:.2}% of packets were dropped");
    let cost = seen.packets as f64 / needed as f64;
    Ok(Outcome::Passed(format!("{} dropped, and {cost:.2} sent for each needed", dropped.packets)))
}

pub(super) fn send_junk(rig: &Rig, kind: &str) -> Result<()> {
    let mut stream = rig.start_stream(kind, BYTES)?;
    for (end, side) in [&mut stream.server, &mut stream.client].into_iter().enumerate() {
        let flow = await_flow(side)?;
        let mut junk = rig.case(Way::ON_LINK, rig.address(end), "junk", &["junk"])?;
        junk.env("CASE_QPS", flow.trim_start_matches(|it: char| !it.is_ascii_digit()));
        program::run(&rig.veth.hosts[1 - end].enter(&junk), LIMIT)?.check(|_| Ok(()))?;
    }
    rig.release()?;
    check_intact(stream, BYTES)
}

pub(super) fn garble(rig: &Rig, kind: &str) -> Result<Outcome> {
    rig.veth.split_batches()?;
    let rules = CORRUPTIONS.map(|damage| format!("numgen random mod 200 < 1 {damage} counter"));
    // The kernel lets nobody in a user namespace change packets.
    rig.veth.filter("nftables, and root to alter packets", &rules)?;
    rig.stream(kind, BYTES)?;
    let end = usize::from(kind == "reads");
    let damaged = rig.veth.counters::<{ CORRUPTIONS.len() }>(end)?.map(|counter| counter.packets);
    ensure!(!damaged.contains(&0), "some kind of damage was never done: {damaged:?}");
    let (damaged, caught) = (damaged.iter().sum::<u64>(), rig.veth.hosts[end].bad_checksums()?);
    ensure!(
        caught < damaged / 2,
        "the kernel kept {caught} of {damaged} damaged packets from soft0"
    );
    Ok(Outcome::Passed(format!("{damaged} damaged, of which the kernel caught {caught}")))
}

/// Takes down the server's end of the link, which is 0, or the client's.
pub(super) fn cut(rig: &Rig, end: usize) -> Result<Outcome> {
    let mut pair = rig.start("links", &["a_cut_link_exhausts_the_retries_on_time", "RC"])?;
    await_flow(&mut pair.client)?;
    rig.veth.hosts[end].run(&format!("ip link set {NETDEV} down"))?;
    let client = pair.client.finish()?;
    client.check(|output| {
        expect(output, &[&format!("whose peer is {}", rig.address(0))], &[])?;
        Ok(Outcome::Passed(output.lines().last().unwrap_or_default().into()))
    })
}

/// Gives each host a second address, and blocks the first while data flows.
pub(super) fn block_primary_path(rig: &Rig) -> Result<()> {
    for (end, host) in rig.veth.hosts.iter().enumerate() {
        host.run(&format!("ip address add {}/24 dev {NETDEV}", rig.address(end + 2)))?;
    }
    let mut pair =
        rig.start("links", &["a_blocked_path_migrates_without_loss_or_doubling", "RC"])?;
    await_flow(&mut pair.client)?;
    // Only the answers are lost, so the request that is sent again has been carried out.
    rig.veth.filter("nftables", &[format!("ip daddr {} drop", rig.address(1))])?;
    pair.finish()?.iter().try_for_each(|side| side.check(|_| Ok(())))
}
