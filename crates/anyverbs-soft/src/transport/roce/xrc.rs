//! An XRC receive QP over UDP, which gets the packets for every SRQ of its domain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;
use anyverbs_proto::packet::Header;
use anyverbs_proto::transport::Refusal;
use anyverbs_sys::*;

use super::relay::{Fragment, Relay};
use crate::host::Peer;
use crate::os::Span;
use crate::qp::{QpConfig, QpCore, ResponderError};
use crate::shm::Record;
use crate::transport::xrc::add_counters;

/// Finds the XRC SRQ of this process that has a number.
pub(super) type FindSrq<'a> = &'a dyn Fn(u32) -> Option<QpConfig>;

#[derive(Default)]
pub(crate) struct XrcResponder {
    /// The SRQ of this process that was used last, and a core with its domain and its CQ.
    local: Option<(u32, Box<QpCore>)>,
    /// The ways to the SRQs of other processes, by number.
    relays: BTreeMap<u32, Relay>,
    last_peer: Option<Arc<Peer>>,
}

impl XrcResponder {
    pub(in crate::transport) fn core(&mut self) -> Option<&mut QpCore> {
        self.local.as_mut().map(|(_, core)| &mut **core)
    }

    /// Has `work` done for `target` by a core of the SRQ `srq_num`, which is this process's.
    pub(super) fn respond<T>(
        &mut self,
        target: &mut QpCore,
        (srq_num, find_srq): (u32, FindSrq),
        work: impl FnOnce(&mut QpCore) -> Result<T, ResponderError>,
    ) -> Result<T, ResponderError> {
        if self.local.as_ref().is_none_or(|(number, _)| *number != srq_num) {
            self.leave_srq(target);
            let srq = find_srq(srq_num).filter(|srq| srq.domain == target.config.domain);
            srq.iter().for_each(|srq| srq.recv_cq.is_networked.store(true, Relaxed));
            let qp_num = target.config.qp_num;
            let core =
                srq.and_then(|srq| QpCore::for_xrc_srq(&srq, qp_num, qp_num, target.attr).ok());
            self.local = core.map(|core| (srq_num, Box::new(core)));
        }
        let core = self.core().ok_or(ResponderError::Violation(Cause::RemoteSrq))?;
        core.attr = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..target.attr };
        let done = work(core);
        if let Err(ResponderError::BadReceive(cause)) = done {
            core.flush_receives(Some(cause));
        }
        target.has_lost_completion |= core.has_lost_completion;
        done
    }

    /// Gives back the receive of a message that will never end.
    pub(super) fn leave_srq(&mut self, target: &mut QpCore) {
        if let Some((_, mut core)) = self.local.take() {
            core.reset();
            add_counters(&mut target.counters, &core.counters);
        }
    }

    /// Stops using an SRQ that is being destroyed.
    pub(crate) fn forget_srq(&mut self, target: &mut QpCore, srq_num: u32) {
        if self.local.as_ref().is_some_and(|(number, _)| *number == srq_num) {
            self.leave_srq(target);
        }
    }

    /// Passes a packet's fragments to the process that has the SRQ `header.srq_num`.
    pub(super) fn relay(
        &mut self,
        target: &QpCore,
        header: &Header,
        fragments: &[Fragment],
        room: Option<Span>,
    ) -> Result<u64, Refusal> {
        for (header, ..) in fragments {
            let allowed = target.check_request(header.opcode(), &Record::default());
            allowed.map_err(|error| Refusal::Fatal(error.nak().unwrap_or(Cause::BadRequest)))?;
        }
        let mut relay = match self.relays.remove(&header.srq_num) {
            Some(relay) if relay.is_useful() => relay,
            _ => {
                self.relays.retain(|_, relay| relay.is_useful());
                Relay::open(&target.config, header.srq_num, &mut self.last_peer)?
            }
        };
        let passed = relay.pass(header.psn, fragments, room);
        if let Ok(_) | Err(Refusal::Busy) = passed {
            self.relays.insert(header.srq_num, relay);
        }
        passed
    }
}
