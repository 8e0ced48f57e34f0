//! Receiving one sender's datagrams or frames from its ring.

use crate::cq::Sink;
use crate::error::Result;
use crate::qp::{Failure, MALFORMED, QpCore, ResponderError};
use crate::shm::{Extent, SenderInfo};
use crate::transport::shm::{BUDGET, RnrWait, Rx, SLOT_COST, SenderChannel};

pub(in crate::transport) struct DatagramChannel {
    rx: Rx,
    rnr: RnrWait,
}

impl DatagramChannel {
    pub(super) fn awaits_receive(&self) -> bool {
        self.rnr.is_waiting()
    }
}

impl SenderChannel for DatagramChannel {
    fn accept(core: &mut QpCore, extent: Extent, _: &SenderInfo, sender_bit: u64) -> Result<Self> {
        Ok(Self { rx: Rx::accept(core, extent, sender_bit)?, rnr: RnrWait::default() })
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
            let received = match slot.record().filter(|record| record.len == record.total) {
                Some(record) => {
                    spent += record.len.min(BUDGET);
                    let bytes = record.bytes(&segment.requests).ok_or(MALFORMED);
                    bytes.and_then(
                        #[inline(always)]
                        |bytes| core.receive_datagram(slot.header(), &record, bytes),
                    )
                }
                _ => Err(MALFORMED),
            };
            match received {
                Ok(cqe) => core.complete_receive(cqe, sink),
                Err(ResponderError::BadReceive(cause)) => return Err(Failure::Receive(cause)),
                Err(ResponderError::NoReceive) if self.rnr.holds(core, ack.requests, sink) => break,
                Err(_) => self.rnr.note_drop(core, ack.requests),
            }
            self.rnr.end();
            segment.requests.read_ahead(ack.requests);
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
