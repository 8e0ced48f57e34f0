//! The owner's end of one control connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyverbs::pools::Allocation;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::coop::consume_budget;

use super::Owner;
use super::ledger::Ledger;
use crate::control::message::{
    Direction, MAX_FIRST_MESSAGE, MAX_MESSAGE, MAX_NOTICE, Reply, Request, greeting,
};
use crate::control::{Inbox, Wire, handles};
use crate::region::Importer;
use crate::{Error, Result};

/// A holder whose tickets are all refused connects again for the rest.
const MAX_REFUSALS: usize = 256;
/// A holder that leaves more than this unread is disconnected.
const MAX_BACKLOG: usize = 64 << 20;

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
            ledger
                .admit(holder, proof, &wire, address)
                .map(|()| wire.send(&ledger.open(holder, proof)))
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
    /// The holder's GPU memories, by its numbers for them.
    imports: HashMap<u64, Allocation>,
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
        while self.wire.backlog_len() <= MAX_BACKLOG {
            match next(&self.wire, &mut self.inbox, MAX_MESSAGE).await? {
                Request::Offer(offer) => {
                    let imported = handles::import(offer).await;
                    let imported =
                        imported.map(|memory| drop(self.imports.insert(offer.memory, memory)));
                    self.wire.send(&Reply::Imported(offer.memory, imported));
                }
                Request::Forget(memory) => {
                    handles::release(&self.owner.runtime, self.imports.remove(&memory))
                }
                // The reply leaves under the lock, so that it precedes any later `Revoke`.
                request => self.owner.with(|ledger| {
                    self.answer(ledger, request)
                        .map(|reply| reply.iter().for_each(|it| self.wire.send(it)))
                })?,
            }
        }
        Err(Error::protocol("it does not read its replies"))
    }

    fn answer(&self, ledger: &mut Ledger, request: Request) -> Result<Option<Reply>> {
        let holder = self.holder;
        if !ledger.is_current(holder, &self.wire) {
            return Err(Error::protocol("the holder has been cut off"));
        }
        Ok(match request {
            Request::Open(proof) => Some(ledger.open(holder, proof)),
            Request::Release(proof) => {
                ledger.release(holder, proof.lease);
                None
            }
            Request::Link(rail, endpoint) => {
                let linked = ledger.link(holder, rail, &endpoint);
                Some(Reply::Linked(rail, linked.map_err(|error| error.to_string())))
            }
            Request::Unlink(rail) => {
                Some(ledger.unlink(holder, rail).map(|()| Reply::Unlinked(rail))?)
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
                let source = self
                    .imports
                    .get(&source)
                    .ok_or_else(|| Error::protocol("it copies from no import"))?;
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
