//! Many engines on two cores, each of which writes pages to every other.

use std::time::Instant;

use anyhow::Result;
use anyverbs_engine::{Access, Layout};
use anyverbs_support::SocketExt;

use super::{PAGE, Way, expect_filled, fill, recv_ticket, send_ticket};
use crate::Plan;
use crate::role::Role;
use crate::usage::Usage;

/// From each engine to each other, in a round.
const PAGES: usize = 4;
const ROUNDS: u64 = 3;

pub(crate) const MEMBER: Role = Role("engine", |socket| {
    let [way, count, own] = socket.recv_array()?.map(|it| it as usize);
    let engine = Way::ALL[way].builder().build()?;
    let [outgoing, incoming] = [(); 2].map(|()| Way::ALL[way].memory(&engine, count * PAGES));
    let (outgoing, incoming, others) =
        (outgoing?, incoming?, (0..count).filter(|&other| other != own));
    let pages = |other: usize| Layout::pages(PAGE, (0..PAGES).map(|page| page * count + other));
    for round in 1..=ROUNDS {
        let word = |from: usize, to: usize| (from << 32 | to << 16) as u64 | round;
        let lend = |other| incoming.lease(pages(other), Access::WRITE);
        let leases = others.clone().map(lend).collect::<Result<Vec<_>, _>>()?;
        leases.iter().try_for_each(|lease| send_ticket(socket, &lease.ticket()))?;
        let write = |other| {
            fill(&outgoing, &pages(other), word(own, other))?;
            Ok(engine.write(outgoing.view(pages(other)), &recv_ticket(socket)?))
        };
        let transfers = others.clone().map(write).collect::<Result<Vec<_>>>()?;
        transfers.iter().try_for_each(|transfer| transfer.wait())?;
        for (other, lease) in others.clone().zip(&leases) {
            expect_filled(lease, &incoming, &pages(other), word(other, own))?;
        }
    }
    socket.send(Usage::now()?.descriptors as u64)?;
    socket.recv().map(drop)
});

fn exchange(way: Way, count: usize) -> Result<String> {
    let spawn = |own: usize| MEMBER.spawn(&[way as u64, count as u64, own as u64]);
    let (members, start) = ((0..count).map(spawn).collect::<Result<Vec<_>>>()?, Instant::now());
    for _ in 0..ROUNDS {
        for (own, member) in members.iter().enumerate() {
            for (_, other) in members.iter().enumerate().filter(|&(other, _)| other != own) {
                send_ticket(&other.socket, &recv_ticket(&member.socket)?)?;
            }
        }
    }
    let descriptors =
        members.iter().try_fold(0, |most, it| it.socket.recv().map(|its| its.max(most)))?;
    Ok(format!("{way:?} in {:.1?} with {descriptors} descriptors each", start.elapsed()))
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let count = if plan.is_quick { 16 } else { 64 };
    let (shm, udp) = (exchange(Way::Pool, count)?, exchange(Way::Udp, count)?);
    Ok(format!("{count} engines, {ROUNDS} rounds; {shm}; {udp}"))
}
