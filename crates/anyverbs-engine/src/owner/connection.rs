//! The owner's end of one control connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyverbs::pools::Allocation;
use anyverbs::{Endpoint, QueuePair, RemoteMemory};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::task::coop::consume_budget;

use super::Owner;
use super::ledger::Ledger;
use crate::control::message::{
    Direction, MAX_FIRST_MESSAGE, MAX_MESSAGE, MAX_NOTICE, RailId, Reply, Request, greeting,
};
use crate::control::{Inbox, Wire, handles};
use crate::region::Importer;
use crate::{Error, Result};

/// A holder whose tickets are all refused connects again for the rest.
const MAX_REFUSALS: usize = 256;
/// A holder that leaves more than this unread is disconnected.
const MAX_BACKLOG: usize = 64 << 20;
/// Likewise one that has more links and imports under way.
const MAX_SLOW: usize = 4096;

/// Greets a stranger, and waits for it to show a valid ticket.
pub(super) async fn admit(
    owner: Arc<Owner>,
    mut stream: TcpStream,
    address: SocketAddr,
) -> Result<Connection> {
    stream.write_all(&greeting(owner.id.incarnation)).await.map_err(Error::system)?;
    let (wire, mut inbox) = (Arc::new(Wire::new(stream).map_err(Error::system)?), Inbox::default());
    let Request::Hello(holder) = next(&wire, &mut inbox, MAX_FIRST_MESSAGE).await? else {
        return Err(Error::protocol("it has not said hello"));
    };
    for _ in 0..MAX_REFUSALS {
        let Request::Open(proof) = next(&wire, &mut inbox, MAX_FIRST_MESSAGE).await? else { break };
        let admit = |ledger: &mut Ledger| {
            ledger.admit(holder, proof, &wire, address)?;
            wire.send(&owner.welcome());
            wire.send(&ledger.open(holder, proof));
            Ok(())
        };
        match owner.with(admit) {
            Ok(()) => {
                tracing::debug!(holder = %address, "connected");
                return Ok(Connection {
                    owner,
                    holder,
                    address,
                    wire,
                    inbox,
                    imports: HashMap::new(),
                    slow: JoinSet::new(),
                });
            }
            Err(refusal) => wire.send(&Reply::Refuse(proof, refusal)),
        }
    }
    Err(Error::protocol("it has shown no valid ticket"))
}

async fn next(wire: &Wire, inbox: &mut Inbox, limit: usize) -> Result<Request> {
    // A peer that never pauses must not hold up a revocation's timer.
    consume_budget().await;
    loop {
        if let Some(request) = inbox.next(limit)? {
            return Ok(request);
        }
        if !inbox.receive(wire).map_err(Error::system)? {
            wire.readable().await;
        }
    }
}

/// Dropping it fences the holder.
pub(super) struct Connection {
    owner: Arc<Owner>,
    holder: u64,
    address: SocketAddr,
    wire: Arc<Wire>,
    inbox: Inbox,
    /// The holder's GPU memories, by its numbers for them. Each is absent while it is being imported.
    imports: HashMap<u64, Option<Allocation>>,
    /// What can take seconds, and must not hold up the confirmation of a revocation.
    slow: JoinSet<Finished>,
}

enum Finished {
    Link(RailId, Result<(QueuePair, (Endpoint, RemoteMemory))>),
    Import(u64, Result<Allocation, String>),
}

impl Connection {
    pub(super) async fn serve(mut self) {
        let (wire, address) = (self.wire.clone(), self.address);
        tokio::select! {
            Err(error) = self.answer_all() => tracing::debug!(holder = %address, %error, "disconnected"),
            () = wire.send_backlog() => {}
        }
    }

    async fn answer_all(&mut self) -> Result<()> {
        while self.wire.backlog_len() <= MAX_BACKLOG && self.slow.len() <= MAX_SLOW {
            tokio::select! {
                request = next(&self.wire, &mut self.inbox, MAX_MESSAGE) => self.take(request?)?,
                Some(Ok(finished)) = self.slow.join_next() => self.finish(finished)?,
            }
        }
        Err(Error::protocol("it asks faster than it is answered"))
    }

    fn take(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Link(rail, theirs) => {
                let owner = self.owner.clone();
                self.slow
                    .spawn_blocking(move || Finished::Link(rail, owner.connect(rail, &theirs)));
            }
            Request::Offer(offer) => {
                self.imports.entry(offer.memory).or_default();
                self.slow.spawn(async move {
                    Finished::Import(offer.memory, handles::import(offer).await)
                });
            }
            Request::Forget(memory) => {
                handles::release(&self.owner.runtime, self.imports.remove(&memory))
            }
            request => self.reply(|ledger| self.answer(ledger, request))?,
        }
        Ok(())
    }

    fn finish(&mut self, finished: Finished) -> Result<()> {
        match finished {
            Finished::Link(rail, Ok((qp, ours))) => self.reply(|ledger| {
                ledger
                    .holder(self.holder)
                    .link(rail, qp)
                    .map(|()| Some(Reply::Linked(rail, Ok(ours))))
            })?,
            Finished::Link(rail, Err(error)) => {
                self.wire.send(&Reply::Linked(rail, Err(error.to_string())))
            }
            Finished::Import(memory, result) => {
                let keep = |import| match self.imports.get_mut(&memory) {
                    Some(slot) => *slot = Some(import),
                    None => handles::release(&self.owner.runtime, import),
                };
                self.wire.send(&Reply::Imported(memory, result.map(keep)));
            }
        }
        Ok(())
    }

    /// The reply leaves under the lock, so that it precedes any later `Revoke`.
    fn reply(&self, answer: impl FnOnce(&mut Ledger) -> Result<Option<Reply>>) -> Result<()> {
        self.owner.with(|ledger| match ledger.is_current(self.holder, &self.wire) {
            true => answer(ledger).map(|reply| reply.iter().for_each(|it| self.wire.send(it))),
            false => Err(Error::protocol("the holder has been cut off")),
        })
    }

    fn answer(&self, ledger: &mut Ledger, request: Request) -> Result<Option<Reply>> {
        let holder = self.holder;
        Ok(match request {
            Request::Open(proof) => Some(ledger.open(holder, proof)),
            Request::Release(proof) => {
                ledger.release(holder, proof.lease);
                None
            }
            Request::Unlink(rail) => {
                Some(ledger.holder(holder).unlink(rail).map(|()| Reply::Unlinked(rail))?)
            }
            Request::Report { job, direction, ranges, is_last } => {
                let result = ledger.report(holder, job.proof, direction, ranges);
                is_last.then_some(Reply::Done(job, result))
            }
            Request::Notice(job, notice) if notice.len() <= MAX_NOTICE => {
                Some(Reply::Done(job, ledger.notice(holder, job, notice)))
            }
            // A holder asks only for a lease that it has open, so a refusal follows a `Revoke`.
            Request::Export(proof) => ledger.region(proof, Direction::Read).ok().map(|region| {
                Reply::Offer(region.offer(&self.owner.runtime, &self.wire, Importer::Holder))
            }),
            // The copy ends under the lock, so none is running when a revocation ends.
            Request::Copy { proof, source, pieces } => {
                // A holder that has given up on us may be using the source again.
                if self.wire.has_hung_up() {
                    return Err(Error::protocol("it has left before its copy"));
                }
                let source = self.imports.get(&source).and_then(Option::as_ref);
                let source = source.ok_or_else(|| Error::protocol("it copies from no import"))?;
                let copied = match ledger.region(proof, Direction::Write) {
                    Ok(region) => {
                        region.allocation.copy_from(source, &pieces).map_err(|it| it.to_string())
                    }
                    // The holder has had a `Revoke` by the time it reads this.
                    Err(_) => Ok(()),
                };
                Some(Reply::Copied(copied))
            }
            _ => return Err(Error::protocol("it has sent an unexpected message")),
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.owner.with(|ledger| {
            if ledger.is_current(self.holder, &self.wire) {
                ledger.fence(self.holder);
            }
        });
        if !self.imports.is_empty() {
            handles::release(&self.owner.runtime, std::mem::take(&mut self.imports));
        }
    }
}
