//! XRC over UDP, when the shared receive queue is in another process than the receive queue pair.
//!
//! The packets come to the queue pair's process, which [calls](crate::qp::call) the queue as a
//! sender on this host would, and passes them on one at a time. It waits only briefly for each
//! outcome. If that is not enough, it finds the outcome when the requester sends the packet again.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs_proto::transport::Refusal;
use anyverbs_proto::{Cause, Psn};
use anyverbs_sys::*;

use crate::os::{Shared, Span};
use crate::qp::link::Link;
use crate::qp::{Engine, Kind};
use crate::shm::{Carrier, Extent, Header, Inbox, Receipt, Record};

const PATIENCE: Duration = Duration::from_micros(500);

const FAILED: Refusal = Refusal::Fatal(Cause::RemoteFailure);

pub(super) struct Relay {
    link: Box<Link>,
    /// Where the annex puts its receipts and responses.
    way_back: Shared<Inbox>,
    _extent: Extent,
    responses_taken: u32,
    /// The packet that is with the annex, and whether it may be carried out again.
    pending: Option<(Psn, bool)>,
    /// The latest packet that must not be, and the word that it fetched.
    settled: Option<(Psn, u64)>,
}

/// A fragment for the annex, and its bytes.
pub(super) type Fragment<'a> = (Header, Record, Span<'a>);

impl Relay {
    pub(super) fn open(engine: &mut Engine, srq_num: u32) -> Result<Self, Refusal> {
        let qp = engine.qp;
        let front = match engine.find_front(srq_num, Kind::XrcSrq, false) {
            Ok(front) if front.inbox.terms.domain.load(Relaxed) == qp.domain => front,
            Err(Cause::PeerSilent) => return Err(Refusal::Busy),
            _ => return Err(Refusal::Fatal(Cause::RemoteSrq)),
        };
        let extent = qp.node.arena.allocate_inbox().map_err(|_| FAILED)?;
        let way_back: Shared<Inbox> = extent.file().map(extent.name).map_err(|_| FAILED)?;
        way_back.terms.listener.store(qp.qp_num, Relaxed);
        way_back.terms.open.store(1, Relaxed);
        let link = engine.call(&front, |inbox| {
            inbox.claim.claimant.store(extent.name, Relaxed);
            inbox.call.target.store(qp.qp_num, Relaxed);
        });
        Ok(Self {
            link: link.map_err(|_| FAILED)?,
            way_back,
            _extent: extent,
            responses_taken: 0,
            pending: None,
            settled: None,
        })
    }

    /// Whether it can carry more, or has an outcome yet to be taken.
    pub(super) fn is_useful(&self) -> bool {
        self.link.is_up() || self.pending.is_some() || self.settled.is_some()
    }

    /// Has the fragments of packet `psn` carried out, once. Returns the word that an atomic
    /// fetched; what a READ fetches goes to `room`. After any refusal but `Busy` the relay is
    /// spent.
    pub(super) fn pass(
        &mut self,
        psn: Psn,
        fragments: &[Fragment],
        room: Option<Span>,
    ) -> Result<u64, Refusal> {
        if self.pending.is_some() {
            let is_ours = self.pending == Some((psn, true)) && room.is_some();
            self.finish(room.filter(|_| is_ours))?;
            if is_ours {
                return Ok(0);
            }
        }
        if room.is_some() || self.settled.is_none_or(|(settled, _)| settled != psn) {
            fragments.iter().try_for_each(|fragment| self.publish(fragment))?;
            self.link.announce_requests(true);
            self.pending = Some((psn, room.is_some()));
            self.finish(room)?;
        }
        Ok(self.settled.take_if(|_| room.is_none()).map_or(0, |(_, word)| word))
    }

    fn publish(&mut self, &(header, record, bytes): &Fragment) -> Result<(), Refusal> {
        let (ring, len) = (&self.link.inbox.requests, bytes.len() as u32);
        let (slot, at) = self.link.requests.vacant_with_bulk(ring, len).ok_or(FAILED)?;
        ring.bulk(at, len).ok_or(FAILED)?.copy_from(bytes);
        let operands =
            if header.carrier == Carrier::Bulk { [at.into(), 0] } else { record.operands };
        slot.set_record(&Record { operands, ..record });
        slot.set_header(header);
        self.link.requests.publish(ring, len, 0);
        Ok(())
    }

    /// Waits for the outcome of the pending packet.
    fn finish(&mut self, room: Option<Span>) -> Result<(), Refusal> {
        let start = Instant::now();
        loop {
            let (is_up, receipt) = (self.link.is_up(), Receipt(self.way_back.receipt()));
            self.link.requests.acknowledge(receipt.requests());
            match Cause::from_code(receipt.refusal().into()) {
                _ if self.link.requests.is_empty() => break,
                Some(Cause::NoReceive) => return Err(Refusal::NotReady),
                Some(cause) => return Err(Refusal::Fatal(cause)),
                None if !is_up => return Err(FAILED),
                None if start.elapsed() < PATIENCE => thread::yield_now(),
                None => {
                    self.link.wake();
                    return Err(Refusal::Busy);
                }
            }
        }
        let (mut word, ring) = ([0; 8], &self.way_back.responses);
        if let Some((slot, _)) = ring.peek(self.responses_taken) {
            let source =
                slot.record().and_then(|record| ring.bulk(record.operands[0] as u32, record.len));
            room.unwrap_or(Span::of_bytes(&mut word)).copy_from(source.ok_or(FAILED)?);
            self.responses_taken = self.responses_taken.wrapping_add(1);
            let mut receipt = Receipt::default();
            receipt.set_responses(self.responses_taken as u16);
            self.link.inbox.publish_receipt(receipt);
        }
        if let Some((psn, false)) = self.pending.take() {
            self.settled = Some((psn, u64::from_ne_bytes(word)));
        }
        Ok(())
    }
}

/// The header of a request that brings no bytes.
pub(super) fn bare_header(opcode: ibv_wr_opcode) -> Header {
    Header {
        opcode: opcode.0 as u8,
        carrier: Carrier::None,
        solicited: false,
        short_len: 0,
        imm_data: 0,
    }
}
