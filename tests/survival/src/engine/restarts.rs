//! A peer that is killed in the middle of transfers both ways, and comes back at the same address.

use anyhow::{Context, Result, ensure};
use anyverbs_engine::{Access, ErrorKind, Layout, Ticket};
use anyverbs_support::{SocketExt, try_wait_until};

use super::{PAGE, Way, expect_filled, fill, holds, recv_ticket, send_ticket};
use crate::Plan;
use crate::role::Role;
use crate::usage::{MIB, Usage};

const PAGES: usize = 64;
/// The survivor is measured after this many, by when its buffers have grown.
const WARM_UP: u64 = 5;

/// Of a memory that has twice `PAGES`.
fn half(index: usize) -> Layout {
    Layout::pages(PAGE, (0..PAGES).map(|page| 2 * page + index))
}

/// Lends one half of its memory, and keeps writing the other to the survivor.
pub(crate) const PEER: Role = Role("restarter", |socket| {
    let [way, port, word] = socket.recv_array()?;
    let way = Way::ALL[way as usize];
    let engine = way.builder().listen(format_args!("127.0.0.1:{port}")).build()?;
    let memory = way.memory(&engine, 2 * PAGES)?;
    let lease = memory.lease(half(0), Access::WRITE | Access::READ)?;
    fill(&memory, &half(1), word)?;
    send_ticket(socket, &lease.ticket())?;
    let ticket = recv_ticket(socket)?;
    loop {
        engine.write(memory.view(half(1)), &ticket).wait()?;
    }
});

fn survive(way: Way, restarts: u64) -> Result<String> {
    let engine = way.builder().build()?;
    let (memory, mut old, mut first) = (way.memory(&engine, 2 * PAGES)?, None::<Ticket>, None);
    let write = |ticket: &Ticket| engine.write(memory.view(half(1)), ticket);
    let settled = |is_flat: &dyn Fn(&Usage) -> bool| {
        let is_alone =
            || matches!(engine.explain(), it if it.peers.is_empty() && it.holders.is_empty());
        try_wait_until(|| Ok((is_alone(), Usage::trimmed()?)), |it| it.0 && is_flat(&it.1))
            .map(|it| it.1)
    };
    for word in 1..=WARM_UP + restarts {
        let port = old.as_ref().map_or(0, |ticket| ticket.address().port());
        let mut peer = PEER.spawn(&[way as u64, port.into(), word])?;
        let (ticket, lease) = (recv_ticket(&peer.socket)?, memory.lease(half(0), Access::WRITE)?);
        send_ticket(&peer.socket, &lease.ticket())?;
        if let Some(old) = old.replace(ticket.clone()) {
            let error = write(&old).wait().err().context("an old ticket was taken")?;
            ensure!(error.kind() == ErrorKind::Stale, "{error}");
        }
        fill(&memory, &half(1), word)?;
        write(&ticket).wait()?;
        fill(&memory, &half(1), 0)?;
        engine.read(memory.view(half(1)), &ticket).wait()?;
        ensure!(holds(&memory, &half(1), word)?, "the pages have come back changed");
        expect_filled(&lease, &memory, &half(0), word)?;

        let doomed = [(); 8].map(|()| write(&ticket));
        peer.kill()?;
        for error in doomed.iter().filter_map(|transfer| transfer.wait().err()) {
            ensure!(error.kind() == ErrorKind::Unreachable, "{error}");
        }
        if word == WARM_UP {
            first = Some(settled(&|_| true)?);
        }
    }
    let first = first.context("there was no warm-up")?;
    let is_flat = |now: &Usage| {
        now.descriptors <= first.descriptors
            && now.mappings <= first.mappings
            && now.bytes() <= first.bytes() + 2 * MIB
    };
    let last = settled(&is_flat).with_context(|| format!("it was {first:?} at first"))?;
    let [before, after] = [first, last]
        .map(|it| format!("{} KiB and {} descriptors", it.bytes() >> 10, it.descriptors));
    Ok(format!("{way:?}: {before}, and then {after}"))
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let restarts = if plan.is_quick { 10 } else { 100 };
    let [shm, udp] =
        [Way::Pool, Way::Udp].map(|way| survive(way, restarts).with_context(|| format!("{way:?}")));
    Ok(format!("{restarts} restarts; {}; {}", shm?, udp?))
}
