//! XRC over UDP, when the shared receive queue is in another process than the receive queue pair.
//!
//! The packets come to the queue pair's process, which attaches to the SRQ as a
//! sender on this host would, and passes them on one at a time. It waits only briefly for each
//! outcome. If that is not enough, it finds the outcome when the requester sends the packet again.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyverbs_proto::transport::Refusal;
use anyverbs_proto::{Cause, Psn};

use crate::host::Peer;
use crate::os::{Shared, Span};
use crate::qp::QpConfig;
use crate::shm::{AckWord, Extent, Header, Payload, Record, RxSegment};
use crate::transport::shm::Link;
use crate::types::QpType;

/// How long it waits for a packet's outcome.
const TIMEOUT: Duration = Duration::from_micros(500);

const FAILED: Refusal = Refusal::Fatal(Cause::RemoteFailure);

pub(super) struct Relay {
    link: Box<Link>,
    /// Where the SRQ's process puts its acks and responses.
    way_back: Shared<RxSegment>,
    _extent: Extent,
    responses_taken: u32,
    /// The packet that is with the SRQ's process, and whether it may be carried out again.
    pending: Option<(Psn, bool)>,
    /// The latest packet that must not be, and the word that it fetched.
    settled: Option<(Psn, u64)>,
}

/// A fragment for the SRQ's process, and its bytes.
pub(super) type Fragment<'a> = (Header, Record, Span<'a>);

impl Relay {
    pub(super) fn open(
        target: &QpConfig,
        srq_num: u32,
        last_peer: &mut Option<Arc<Peer>>,
    ) -> Result<Self, Refusal> {
        let srq = match Link::to_receiver(target, (srq_num, QpType::XrcSrq), false, last_peer) {
            Ok(srq) if srq.segment.attrs.domain.load(Relaxed) == target.domain => srq,
            Err(Cause::PeerSilent) => return Err(Refusal::Busy),
            _ => return Err(Refusal::Fatal(Cause::RemoteSrq)),
        };
        let extent = target.nic.host.arena.allocate_segment().map_err(|_| FAILED)?;
        let way_back: Shared<RxSegment> = extent.file().map(extent.name).map_err(|_| FAILED)?;
        way_back.attrs.qp_num.store(target.qp_num, Relaxed);
        way_back.attrs.epoch.store(1, Relaxed);
        let link = srq.attach(target, |segment| {
            segment.producer.segment.store(extent.name, Relaxed);
            segment.sender.target.store(target.qp_num, Relaxed);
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
            self.link.notify_requests(true);
            self.pending = Some((psn, room.is_some()));
            self.finish(room)?;
        }
        Ok(self.settled.take_if(|_| room.is_none()).map_or(0, |(_, word)| word))
    }

    fn publish(&mut self, &(header, record, bytes): &Fragment) -> Result<(), Refusal> {
        let (ring, requests) = (&self.link.segment.requests, &mut self.link.requests);
        let Ok(is_sent) = match header.payload() {
            Payload::Bulk => requests.push_bulk(ring, (header, &record, 0), |room| {
                room.copy_from(bytes);
                Ok::<_, Infallible>(())
            }),
            _ => Ok(requests.push_record(ring, header, &record, 0)),
        };
        is_sent.then_some(()).ok_or(FAILED)
    }

    /// Waits for the outcome of the pending packet.
    fn finish(&mut self, room: Option<Span>) -> Result<(), Refusal> {
        let start = Instant::now();
        loop {
            let (is_up, ack) = (self.link.is_up(), AckWord::from_bits(self.way_back.ack()));
            self.link.requests.acknowledge(ack.requests);
            match Cause::from_code(ack.nak.into()) {
                _ if self.link.requests.is_empty() => break,
                Some(Cause::NoReceive) => return Err(Refusal::NotReady),
                Some(cause) => return Err(Refusal::Fatal(cause)),
                None if !is_up => return Err(FAILED),
                None if start.elapsed() < TIMEOUT => thread::yield_now(),
                None => {
                    self.link.wake();
                    return Err(Refusal::Busy);
                }
            }
        }
        let (mut word, ring) = ([0; 8], &self.way_back.responses);
        if let Some((slot, _)) = ring.peek(self.responses_taken) {
            let source = slot.record().and_then(|record| record.bytes(ring));
            room.unwrap_or(Span::of_bytes(&mut word)).copy_from(source.ok_or(FAILED)?);
            self.responses_taken = self.responses_taken.wrapping_add(1);
            let mut ack = AckWord::default();
            ack.responses = self.responses_taken as u16;
            self.link.segment.store_ack(ack);
        }
        if let Some((psn, false)) = self.pending.take() {
            self.settled = Some((psn, u64::from_ne_bytes(word)));
        }
        Ok(())
    }
}
