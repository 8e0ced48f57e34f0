//! Changing and reading a queue pair's attributes.

use std::net::Ipv6Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyverbs_proto::{Psn, transition};
use anyverbs_sys::*;

use super::{Engine, Qp};
use crate::error::{Error, Result, known_bits};
use crate::limits::{self, CHECK};

/// How long connecting waits for the peer's process. After that, the first request does.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(500);

impl Qp {
    /// Applies the attributes that `mask` selects: all of them or none. `dgid` is the destination
    /// in `attr.ah_attr`.
    pub(crate) fn modify(
        &self,
        attr: &ibv_qp_attr,
        dgid: Ipv6Addr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let is_local = self.context.gids.is_local(dgid);
        // The handshake may need our own service thread, so the lock is not held.
        let connects = IBV_QP_AV | IBV_QP_DEST_QPN;
        let peer = (is_local && mask & connects == connects)
            .then(|| self.node.peers.find(&self.node, attr.dest_qp_num, HANDSHAKE_PATIENCE));
        self.drive(|engine| {
            let from = engine.state.attr.qp_state;
            let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { from };
            let mut attempt = || {
                self.check(from, to, attr, mask)?;
                if let Some(Err(errno @ (rustix::io::Errno::MFILE | rustix::io::Errno::NOMEM))) =
                    peer
                {
                    return Err(errno.into());
                }
                let wanted = merged(engine.state.attr, attr, mask, to);
                if to == IBV_QPS_RTR {
                    engine.open_inbox(&wanted, wanted.rq_psn)?;
                    engine.state.is_local = is_local;
                    engine.state.peer = peer.clone().and_then(Result::ok);
                }
                engine.transition(wanted);
                Ok(())
            };
            attempt()
                .map_err(|error: Error| error.during(transition::describe(self.qp_num, from, to)))
        })
    }

    fn check(
        &self,
        from: ibv_qp_state,
        to: ibv_qp_state,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        transition::check(from, to, mask)?;
        CHECK.qp_attr(attr, mask, &limits::QP)?;
        let has = |bits| mask & bits != 0;
        if has(IBV_QP_CUR_STATE) && attr.cur_qp_state != from {
            let claimed = transition::state_name(attr.cur_qp_state);
            return Err(Error::invalid(format_args!("cur_qp_state is {claimed}")));
        }
        if has(IBV_QP_ALT_PATH)
            || (has(IBV_QP_PATH_MIG_STATE) && attr.path_mig_state != IBV_MIG_MIGRATED)
        {
            return Err(Error::unsupported("path migration"));
        }
        if has(IBV_QP_RATE_LIMIT) && attr.rate_limit != 0 {
            return Err(Error::unsupported("rate_limit"));
        }
        if has(IBV_QP_ACCESS_FLAGS) {
            // Programs pass their regions' flags here, and cards ignore those that do not apply.
            let known = ((IBV_ACCESS_FLUSH_PERSISTENT << 1) - 1) | IBV_ACCESS_RELAXED_ORDERING;
            known_bits("qp_access_flags", attr.qp_access_flags, known)?;
        }
        if has(IBV_QP_AV) {
            let route = &attr.ah_attr;
            if route.is_global == 0 {
                return Err(Error::invalid("ah_attr.is_global is 0, but RoCE addresses by GID"));
            }
            CHECK.within("ah_attr.port_num", route.port_num, 1..=limits::QP.ports.into())?;
            let last = self.context.gids.entries().len() as u64 - 1;
            CHECK.at_most("ah_attr.grh.sgid_index", route.grh.sgid_index, last)?;
        }
        Ok(())
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        self.drive(|engine| {
            let attr = engine.state.attr;
            let rq_psn = if engine.state.extent.is_some() {
                self.inbox.psn.load(Relaxed)
            } else {
                attr.rq_psn
            };
            ibv_qp_attr {
                cur_qp_state: attr.qp_state,
                cap: self.cap,
                rq_psn: Psn::new(rq_psn).get(),
                ..attr
            }
        })
    }
}

impl Engine<'_> {
    fn transition(&mut self, wanted: ibv_qp_attr) {
        let from = self.state.attr.qp_state;
        match wanted.qp_state {
            IBV_QPS_RESET => self.reset(),
            IBV_QPS_ERR => {
                // What the peer has acknowledged did succeed, and must not be flushed.
                self.read_receipt();
                self.enter_error(None, None);
            }
            IBV_QPS_INIT => self.state.attr = wanted,
            to => {
                let draining =
                    to == IBV_QPS_SQD && (from == IBV_QPS_RTS || wanted.sq_draining != 0);
                self.state.attr = ibv_qp_attr { sq_draining: draining.into(), ..wanted };
                self.publish_terms();
                if draining {
                    self.check_drained();
                }
                // The first message should not have to pay for this.
                let _ = self.ensure_link();
                self.start_requests();
                self.await_after_post();
            }
        }
    }
}

/// `current` in the state `to`, with the fields of `new` that `mask` selects.
fn merged(
    mut current: ibv_qp_attr,
    new: &ibv_qp_attr,
    mask: ibv_qp_attr_mask,
    to: ibv_qp_state,
) -> ibv_qp_attr {
    macro_rules! merge {
        ($($bit:ident => $field:ident,)*) => {
            $(if mask & $bit != 0 {
                current.$field = new.$field;
            })*
        };
    }
    if current.qp_state != IBV_QPS_SQD {
        current.en_sqd_async_notify = 0;
    }
    merge! {
        IBV_QP_EN_SQD_ASYNC_NOTIFY => en_sqd_async_notify,
        IBV_QP_ACCESS_FLAGS => qp_access_flags,
        IBV_QP_PKEY_INDEX => pkey_index,
        IBV_QP_PORT => port_num,
        IBV_QP_AV => ah_attr,
        IBV_QP_PATH_MTU => path_mtu,
        IBV_QP_TIMEOUT => timeout,
        IBV_QP_RETRY_CNT => retry_cnt,
        IBV_QP_RNR_RETRY => rnr_retry,
        IBV_QP_RQ_PSN => rq_psn,
        IBV_QP_SQ_PSN => sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
        IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER => min_rnr_timer,
        IBV_QP_DEST_QPN => dest_qp_num,
    }
    current.rq_psn = Psn::new(current.rq_psn).get();
    current.sq_psn = Psn::new(current.sq_psn).get();
    current.qp_state = to;
    current
}
