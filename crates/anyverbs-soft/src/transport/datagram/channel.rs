//! Receiving one sender's datagrams or frames from its ring.

use anyverbs_proto::Grh;

use crate::cq::Sink;
use crate::error::Result;
use crate::os::Span;
use crate::qp::{Failure, MALFORMED, QpCore, ResponderError};
use crate::shm::{Extent, Header, Payload, Record, Ring, SLOT_PAYLOAD, SenderInfo, Slot};
use crate::transport::shm::{BUDGET, RnrWait, Rx, SLOT_COST, SenderChannel};

pub(in crate::transport) struct DatagramChannel {
    rx: Rx,
    rnr: RnrWait,
    last_short: Short,
}

/// The last short datagram, which an eager one repeats with another payload.
struct Short {
    record: Record,
    bytes: [u8; (Grh::LEN + SLOT_PAYLOAD) as usize],
}

impl Short {
    /// The record and the bytes of the datagram in `slot`, unless it is malformed.
    #[inline(always)]
    fn read<'a>(
        &'a mut self,
        slot: &'a Slot,
        header: Header,
        ring: &'a Ring,
    ) -> Option<(Record, Span<'a>)> {
        let kept = Span::of_bytes(&mut self.bytes);
        if header.payload() == Payload::Eager {
            let payload = slot.eager_bytes(header, ring)?;
            kept.get(Grh::LEN as usize, payload.len())?.copy_from(payload);
            return Some((self.record, kept.get(0, self.record.len as usize)?));
        }
        let record = slot.record().filter(|record| record.len == record.total)?;
        let bytes = record.bytes(ring)?;
        if bytes.len() <= kept.len() {
            self.record = record;
            kept.copy_from(bytes);
        }
        Some((record, bytes))
    }
}

impl DatagramChannel {
    pub(super) fn awaits_receive(&self) -> bool {
        self.rnr.is_waiting()
    }
}

impl SenderChannel for DatagramChannel {
    fn accept(core: &mut QpCore, extent: Extent, _: &SenderInfo, sender_bit: u64) -> Result<Self> {
        let last_short = Short { record: Record::default(), bytes: [0; _] };
        Ok(Self { rx: Rx::accept(core, extent, sender_bit)?, rnr: RnrWait::default(), last_short })
    }

    #[inline(always)]
    fn rx(&mut self) -> &mut Rx {
        &mut self.rx
    }

    #[inline(always)]
    fn receive(&mut self, core: &mut QpCore, sink: &mut Sink, _: bool) -> Result<bool, Failure> {
        let Rx { probe, consumed, .. } = &mut self.rx;
        let (segment, ack, mut spent) = (probe.segment(), &mut consumed.ack, 0);
        while spent < BUDGET
            && !sink.is_done_with(&core.config.recv_cq)
            && let Some((slot, _)) = segment.requests.peek(ack.requests)
        {
            let header = slot.header();
            let received = match self.last_short.read(slot, header, &segment.requests) {
                Some((record, bytes)) => {
                    spent += record.len.min(BUDGET);
                    core.receive_datagram(header, &record, bytes)
                }
                None => Err(MALFORMED),
            };
            match received {
                Ok(cqe) => core.complete_receive(cqe, sink),
                Err(ResponderError::BadReceive(cause)) => return Err(Failure::Receive(cause)),
                Err(ResponderError::NoReceive) if self.rnr.holds(core, ack.requests, sink) => break,
                Err(_) => self.rnr.note_drop(core, ack.requests),
            }
            self.rnr.end();
            (ack.requests, spent) = (ack.requests.wrapping_add(1), spent + SLOT_COST);
            core.note_progress();
        }
        probe.set_cursor(ack.requests);
        // There is no way back, so the sender reads this from our segment.
        segment.store_ack(*ack);
        Ok(spent >= BUDGET)
    }

    fn outlasts_sender(&mut self) -> bool {
        true
    }

    fn close(mut self, core: &mut QpCore) {
        self.rx.close(core);
    }
}
