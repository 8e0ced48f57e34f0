//! A UC connection in shared memory. A send completes as soon as it is in the receiver's ring, or
//! in the [backlog](super::backlog) for a receiver that has stopped reading.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;

use super::{Backlog, ShmConn};
use crate::cq::Sink;
use crate::os::Span;
use crate::qp::{Failure, QpCore};
use crate::shm::Record;
use crate::transport::Stall;
use crate::wq::SendWqe;

pub(crate) struct UcConn {
    pub(in crate::transport) conn: ShmConn,
    /// Present once the receiver has held up the send queue.
    backlog: Option<Backlog>,
}

impl UcConn {
    pub(in crate::transport) fn new(conn: ShmConn) -> Self {
        Self { conn, backlog: None }
    }

    pub(in crate::transport) fn start(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        // The ticks wake a receiver that is not polling.
        core.request_ticks();
        core.start_sends(|core| self.start_run(core))
            .inspect_err(|_| self.conn.requester.offset = 0)
    }

    /// Returns false if the next request has to wait.
    fn start_run(&mut self, core: &mut QpCore) -> Result<bool, Cause> {
        self.read_ack(core);
        let is_behind = self.flush_backlog(core);
        if !is_behind && self.conn.start_run(core)? {
            return Ok(true);
        }
        let may_arrive = is_behind || matches!(self.conn.obstacle, None | Some(Cause::PeerSilent));
        let backlog = self.backlog.as_mut().filter(|_| may_arrive);
        if may_arrive && backlog.is_none() {
            return Ok(false);
        }
        let wqe = *core.sq.wqe(0);
        core.check_limits(&wqe)?;
        core.check_keys(0, 0)?;
        if let Some(backlog) = backlog {
            let (SendWqe { remote_addr, rkey, len: total, .. }, offset) =
                (wqe, self.conn.requester.offset);
            let rest =
                Record { remote_addr, rkey, total, offset, len: total - offset, operands: [0; 2] };
            if !backlog.add(wqe.header(), rest, |at, room: Span| core.gather(0, at, room))? {
                return Ok(false);
            }
        }
        self.conn.requester.offset = 0;
        core.advance_psn(wqe.len);
        core.complete_send(&mut Sink::none());
        Ok(true)
    }

    /// Learns how much room the ring has. A UC receiver refuses nothing, so a NAK is ignored.
    fn read_ack(&mut self, core: &mut QpCore) {
        let _ = self.conn.read_ack(core, &mut Sink::none());
    }

    /// Sends the backlog, as far as there is room. Returns whether any of it is left.
    fn flush_backlog(&mut self, core: &mut QpCore) -> bool {
        if self.backlog.is_some() {
            let link = self.conn.reach_peer(core).map(|()| self.conn.link.as_deref_mut());
            link.iter()
                .flatten()
                .for_each(|link| link.segment.psn.store(core.attr.sq_psn, Relaxed));
            Backlog::flush(&mut self.backlog, core, link);
        }
        self.has_backlog()
    }

    pub(in crate::transport) fn has_backlog(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// Sends the backlog, and wakes a receiver that is not polling, since no send waits for an ACK.
    pub(in crate::transport) fn kick(&mut self, core: &mut QpCore) {
        self.read_ack(core);
        self.flush_backlog(core);
        if let Some(link) = &mut self.conn.link {
            Backlog::kick(&mut self.backlog, link);
        }
    }

    pub(in crate::transport) fn stall(&self) -> Stall {
        Backlog::stall(self.backlog.as_ref(), false)
    }

    pub(in crate::transport) fn time_out(&mut self, core: &mut QpCore) {
        self.read_ack(core);
        Backlog::stop_waiting(&mut self.backlog, self.conn.link.as_deref());
    }
}
