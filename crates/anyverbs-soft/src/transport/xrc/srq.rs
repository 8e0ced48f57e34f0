//! An XRC SRQ: a reliable responder for each of its senders.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use crate::cq::Sink;
use crate::error::Result;
use crate::extensions::Counters;
use crate::limits;
use crate::qp::{Failure, QpCore};
use crate::shm::{Extent, SenderInfo};
use crate::transport::Peering;
use crate::transport::shm::{Rx, SenderChannel, Senders, ShmConn};

pub(crate) type XrcSrq = Senders<XrcChannel>;

/// Each has a core of its own, since each has a message in progress and fails by itself.
pub(crate) struct XrcChannel {
    pub(in crate::transport) core: Box<QpCore>,
    pub(in crate::transport) conn: Box<ShmConn>,
}

impl XrcChannel {
    /// Learns which responses the sender has taken.
    pub(in crate::transport) fn read_ack(&mut self) {
        let _ = self.conn.read_ack(&mut self.core, &mut Sink::none());
    }

    fn fail(&mut self, failure: Failure) {
        self.conn.close(&mut self.core);
        match failure {
            Failure::Receive(cause) => return self.core.enter_error(None, Some(cause)),
            Failure::Violation(cause) => self.core.report_violation(cause),
            Failure::Send(_) => {}
        }
        self.core.enter_error(None, None);
    }
}

impl SenderChannel for XrcChannel {
    fn accept(
        srq: &mut QpCore,
        extent: Extent,
        sender: &SenderInfo,
        sender_bit: u64,
    ) -> Result<Self> {
        let attr = ibv_qp_attr {
            dest_qp_num: sender.qp_num.load(Relaxed),
            // The sender applies its receive QP's access flags itself.
            qp_access_flags: IBV_ACCESS_REMOTE_READ
                | IBV_ACCESS_REMOTE_WRITE
                | IBV_ACCESS_REMOTE_ATOMIC,
            max_dest_rd_atomic: limits::QP.max_dest_rd_atomic as u8,
            min_rnr_timer: sender.min_rnr_timer.load(Relaxed) as u8,
            ..Default::default()
        };
        let target = sender.target.load(Relaxed);
        let mut core = Box::new(QpCore::for_xrc_srq(&srq.config, srq.config.qp_num, target, attr)?);
        let rx = Rx::accept(&mut core, extent, sender_bit)?;
        Ok(Self { core, conn: Box::new(ShmConn::new(rx, Peering::default())) })
    }

    fn rx(&mut self) -> &mut Rx {
        &mut self.conn.rx
    }

    #[inline(never)]
    fn receive(
        &mut self,
        srq: &mut QpCore,
        sink: &mut Sink,
        is_woken: bool,
    ) -> Result<bool, Failure> {
        let (before, core) = (self.core.progress, &mut *self.core);
        let outcome = match is_woken {
            true => self.conn.serve(core, true),
            false => self.conn.progress(core, sink, false),
        };
        if core.progress != before {
            srq.note_progress();
        }
        match outcome {
            Ok(has_more) if !std::mem::take(&mut core.has_lost_completion) => return Ok(has_more),
            Ok(_) => {
                self.conn.close(core);
                core.enter_error(None, None);
            }
            Err(failure) => self.fail(failure),
        }
        Ok(false)
    }

    /// A request that has found no receive arrives only by a retry.
    fn outlasts_sender(&mut self) -> bool {
        !self.conn.awaits_receive()
    }

    fn close(mut self, srq: &mut QpCore) {
        self.conn.close(&mut self.core);
        self.core.reset();
        add_counters(&mut srq.counters, &self.core.counters);
    }
}

/// Adds what a responder for an SRQ has counted.
pub(in crate::transport) fn add_counters(total: &mut Counters, part: &Counters) {
    total.received_messages += part.received_messages;
    total.received_bytes += part.received_bytes;
    total.rnrs += part.rnrs;
    total.drops += part.drops;
    total.last_error = if part.last_error == 0 { total.last_error } else { part.last_error };
}
