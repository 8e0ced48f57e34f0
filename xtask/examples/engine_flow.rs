//! Pages between two transfer engines that have no settings, for `cargo xtask interop`.
//!
//! `engine_flow receive` prints a ticket for `engine_flow send TICKET COUNT`, which makes that many
//! transfers. With a count of 0 it goes on until a rail has failed and is in use again. All that
//! the two say to each other is notices, and the receiver checks every byte.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use anyverbs_engine::pools::{HandleType, Location, Pool};
use anyverbs_engine::{Access, Engine, Layout, Lease, Memory, RailReport, Ticket};

const PAGE: usize = 32 << 10;
const PAGES: usize = 250;
/// Transfers in flight, each with pages of its own.
const DEPTH: usize = 3;

fn pages(transfer: usize) -> Layout {
    Layout::pages(PAGE, (0..PAGES).map(|page| page * 7 % PAGES * DEPTH + transfer % DEPTH))
}

fn contents(transfer: usize, page: usize) -> Vec<u8> {
    ((transfer + 1) << 32 | page).to_le_bytes().repeat(PAGE / 8)
}

fn next_ticket(mailbox: &Lease) -> Result<Ticket> {
    Ok(Ticket::from_bytes(&mailbox.notice().wait()?)?)
}

/// Lends pages for each notice, and checks those that it had lent for the same slot before.
fn receive(engine: &Engine, memory: &Memory, mailbox: &Lease) -> Result<()> {
    println!("{}", mailbox.ticket());
    let (sender, mut leases, mut found) =
        (next_ticket(mailbox)?, VecDeque::<Lease>::new(), vec![0; PAGE]);
    let mut checked = 0;
    loop {
        let wants_more = !mailbox.notice().wait()?.is_empty();
        while leases.len() >= if wants_more { DEPTH } else { 1 }
            && let Some(lease) = leases.pop_front()
        {
            lease.filled().wait()?;
            for (page, range) in pages(checked).ranges().enumerate() {
                memory.allocation().read_at(range.start, &mut found)?;
                ensure!(
                    found == contents(checked, page),
                    "page {page} of transfer {checked} is wrong"
                );
            }
            checked += 1;
        }
        if !wants_more {
            println!("{checked} transfers are intact");
            return Ok(());
        }
        let lease = memory.lease(pages(checked + leases.len()), Access::WRITE)?;
        engine.notify(&sender, lease.ticket().to_bytes()).wait()?;
        leases.push_back(lease);
    }
}

fn send(
    engine: &Engine,
    memory: &Memory,
    mailbox: &Lease,
    receiver: &Ticket,
    count: usize,
) -> Result<()> {
    engine.notify(receiver, mailbox.ticket().to_bytes()).wait()?;
    engine.connect(receiver).wait()?;
    let rails = || engine.explain().peers.into_iter().flat_map(|peer| peer.rails);
    let (first, mut cut) = (Vec::from_iter(rails()), None::<RailReport>);
    let mut has_recovered = || {
        let has_failed = |(now, first): &(RailReport, &RailReport)| {
            first.why_down.is_none() && now.why_down.is_some() && now.failures > first.failures
        };
        if let Some((rail, _)) = rails().zip(&first).find(has_failed) {
            cut.is_none().then(|| println!("lost {rail}"));
            cut = Some(rail);
        }
        cut.as_ref()
            .is_some_and(|cut| rails().any(|now| now.name == cut.name && now.bytes > cut.bytes))
    };
    println!("flowing to {}", engine.explain().peers[0].address.ip());
    let (mut transfers, mut sent, start) = (VecDeque::new(), 0, Instant::now());
    while if count == 0 { !has_recovered() } else { sent < count } {
        engine.notify(receiver, "more").wait()?;
        let ticket = next_ticket(mailbox)?;
        transfers
            .drain(..transfers.len().saturating_sub(DEPTH - 1))
            .try_for_each(|it: anyverbs_engine::Transfer| it.wait())?;
        for (page, range) in pages(sent).ranges().enumerate() {
            memory.allocation().write_at(range.start, &contents(sent, page))?;
        }
        transfers.push_back(engine.write(memory.view(pages(sent)), &ticket));
        sent += 1;
    }
    transfers.iter().try_for_each(|transfer| transfer.wait())?;
    let bits = (8 * sent * PAGES * PAGE) as f64;
    println!("{:.0} Mbit/s\n{}", bits / start.elapsed().as_secs_f64() / 1e6, engine.explain());
    Ok(engine.notify(receiver, "").wait()?)
}

fn main() -> Result<()> {
    let (engine, len) = (Engine::builder().listen("0.0.0.0:0").build()?, DEPTH * PAGES * PAGE);
    let memory = engine.register(Pool::new(Location::Host, len, HandleType::None)?.alloc(len)?)?;
    let (mailbox, arguments) =
        (memory.lease(0..0, Access::empty())?, Vec::from_iter(std::env::args().skip(1)));
    match &arguments[..] {
        [role] if role == "receive" => receive(&engine, &memory, &mailbox),
        [role, ticket, count] if role == "send" => {
            send(&engine, &memory, &mailbox, &ticket.parse()?, count.parse()?)
        }
        _ => bail!("usage: engine_flow receive, or engine_flow send TICKET COUNT"),
    }
}
