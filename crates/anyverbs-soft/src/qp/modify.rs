//! Changing and reading a queue pair's attributes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyverbs_proto::{Pacer, Psn, transition};
use anyverbs_sys::*;
use rustix::io::Errno;

use super::wire::Wire;
use super::{Address, Engine, Kind, Qp};
use crate::device::Gid;
use crate::error::{Error, Result, known_bits};
use crate::limits::{CHECK, MAX_RATE};
use crate::node::Contact;
use crate::node::handshake::range_of;
use crate::shm::to_port;

/// How long connecting waits for the peer's process. After that, the first request does.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(500);

/// The attributes that choose a path.
const PATHS: ibv_qp_attr_mask = IBV_QP_AV | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ALT_PATH;

impl Qp {
    /// Applies the attributes that `mask` selects: all of them or none.
    pub(crate) fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let (connects, path) = (mask & IBV_QP_DEST_QPN != 0, &attr.ah_attr);
        let needs_wire =
            |source: &Gid| self.needs_wire(source.address, path.grh.dgid.into(), attr.dest_qp_num);
        let is_here = self.context.port_at(path) != to_port::ELSEWHERE;
        let summons = is_here && self.context.wants_packets();
        let on_wire =
            connects && (summons || self.context.fabric.source(path).is_some_and(needs_wire));
        let is_local = is_here && !on_wire && self.kind != Kind::XrcRecv;
        // The handshake may need our own service thread, so the lock is not held.
        let (node, range) = (&*self.node, range_of(attr.dest_qp_num));
        let contact = (connects && (is_local || summons)).then(|| node.peers.contact(node, range));
        let peer =
            contact.clone().map(|contact| node.peers.wait(node, &*contact?, HANDSHAKE_PATIENCE));
        self.drive(|engine| {
            engine.heed_others();
            let from = engine.state.attr.qp_state;
            let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { from };
            let mut attempt = || {
                self.check(from, to, attr, mask)?;
                let wanted = merged(engine.state.attr, attr, mask, to);
                self.check_paths(&engine.state.attr, &wanted, mask)?;
                match peer {
                    Some(Err(errno @ (Errno::MFILE | Errno::NOMEM))) => return Err(errno.into()),
                    Some(Err(Contact::PEER_IS_FULL)) => return Err(Error::peer_is_full()),
                    _ => {}
                }
                if on_wire {
                    engine.state.wire = Some(Wire::open(self, &wanted)?);
                } else if let Some(wire) = engine.state.wire.as_mut().filter(|_| mask & PATHS != 0)
                {
                    wire.reroute(self, &wanted)?;
                } else if to == IBV_QPS_RTR {
                    if self.kind == Kind::Ud {
                        self.listen_if_wanted(wanted.port_num)?;
                    }
                    engine.open_inbox(&wanted, wanted.rq_psn)?;
                    engine.state.peer = peer.clone().and_then(Result::ok);
                }
                if connects {
                    engine.state.contact = contact.clone().and_then(Result::ok);
                    engine.state.counters.peer = Some((path.grh.dgid.into(), attr.dest_qp_num));
                    engine.state.counters.uses_udp |= on_wire;
                }
                engine.transition(wanted);
                engine.summon_peer();
                engine.heed_summons();
                engine.heed_others();
                Ok(())
            };
            attempt()
                .map_err(|error: Error| error.during(transition::describe(self.qp_num, from, to)))
        })?;
        if mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_RESET {
            self.purge_completions();
        }
        Ok(())
    }

    fn check(
        &self,
        from: ibv_qp_state,
        to: ibv_qp_state,
        attr: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let has = |bits| mask & bits != 0;
        if has(IBV_QP_CAP) {
            let reason = "cap is not allowed, as soft0 lacks IBV_DEVICE_RESIZE_MAX_WR";
            return Err(Error::invalid(reason));
        }
        transition::check(self.kind.qp_type(), from, to, mask)?;
        CHECK.qp_attr(attr, mask, &self.context.fabric.limits())?;
        if has(IBV_QP_CUR_STATE) && attr.cur_qp_state != from {
            let claimed = transition::state_name(attr.cur_qp_state);
            return Err(Error::invalid(format_args!("cur_qp_state is {claimed}")));
        }
        if has(IBV_QP_RATE_LIMIT) {
            CHECK.at_most("rate_limit", attr.rate_limit, MAX_RATE)?;
        }
        if has(IBV_QP_ACCESS_FLAGS) {
            // Programs pass their regions' flags here, and cards ignore those that do not apply.
            let known = ((IBV_ACCESS_FLUSH_PERSISTENT << 1) - 1) | IBV_ACCESS_RELAXED_ORDERING;
            known_bits("qp_access_flags", attr.qp_access_flags, known)?;
        }
        Ok(())
    }

    /// Checks the paths that the queue pair would have.
    fn check_paths(
        &self,
        current: &ibv_qp_attr,
        wanted: &ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> Result<()> {
        let check = |name: &str, path: &ibv_ah_attr, port_name: &str, port: u8| {
            Address::new(&self.context, name, path)?;
            let its = path.port_num;
            let reason = format_args!("{name}.port_num is {its}, but {port_name} is {port}");
            if its == port { Ok(()) } else { Err(Error::invalid(reason)) }
        };
        if mask & IBV_QP_AV != 0 || (mask & IBV_QP_PORT != 0 && current.qp_state == IBV_QPS_SQD) {
            check("ah_attr", &wanted.ah_attr, "port_num", wanted.port_num)?;
        }
        if mask & IBV_QP_ALT_PATH != 0 {
            check("alt_ah_attr", &wanted.alt_ah_attr, "alt_port_num", wanted.alt_port_num)?;
        }
        if wanted.path_mig_state != IBV_MIG_MIGRATED && wanted.alt_port_num == 0 {
            return Err(Error::invalid("path_mig_state would arm it, but it has no alt_ah_attr"));
        }
        Ok(())
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        self.drive(|engine| {
            engine.heed_others();
            let attr = engine.state.attr;
            let rq_psn = if engine.state.extent.is_some() {
                self.inbox.psn.load(Relaxed)
            } else {
                attr.rq_psn
            };
            ibv_qp_attr {
                cur_qp_state: attr.qp_state,
                path_mtu: if self.kind == Kind::Ud {
                    self.context.fabric.mtu(attr.port_num)
                } else {
                    attr.path_mtu
                },
                cap: self.cap,
                rq_psn: Psn::new(rq_psn).get(),
                ..attr
            }
        })
    }
}

impl Engine<'_> {
    /// Catches up with changes of state that others have asked the service thread for.
    fn heed_others(&mut self) {
        if self.qp.kind == Kind::XrcRecv {
            return self.tend_target();
        }
        self.heed_annexes();
        self.follow_peer();
    }

    fn transition(&mut self, wanted: ibv_qp_attr) {
        let ibv_qp_attr { qp_state: from, path_mig_state, rate_limit, .. } = self.state.attr;
        match wanted.qp_state {
            IBV_QPS_RESET => self.reset(),
            IBV_QPS_ERR => {
                // What the peer has acknowledged did succeed, and must not be flushed.
                self.read_receipt();
                if !self.qp.kind.is_reliable() {
                    self.settle();
                }
                self.enter_error(None, None);
            }
            IBV_QPS_INIT => self.state.attr = wanted,
            to => {
                let draining =
                    to == IBV_QPS_SQD && (from == IBV_QPS_RTS || wanted.sq_draining != 0);
                self.state.attr = ibv_qp_attr { sq_draining: draining.into(), ..wanted };
                if path_mig_state != IBV_MIG_MIGRATED && wanted.path_mig_state == IBV_MIG_MIGRATED {
                    self.migrate();
                }
                if wanted.rate_limit != rate_limit {
                    self.set_pace(wanted.rate_limit, 0);
                } else if to != from {
                    self.state.pacer.iter_mut().for_each(Pacer::restart);
                }
                self.publish_terms();
                if from == IBV_QPS_RTR {
                    self.restart_wire();
                }
                if draining {
                    self.check_drained();
                }
                // The first message should not have to pay for this.
                let _ = self.ensure_link();
                self.send_packets(true);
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
        IBV_QP_QKEY => qkey,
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
        IBV_QP_ALT_PATH => alt_ah_attr,
        IBV_QP_ALT_PATH => alt_pkey_index,
        IBV_QP_ALT_PATH => alt_port_num,
        IBV_QP_ALT_PATH => alt_timeout,
        IBV_QP_PATH_MIG_STATE => path_mig_state,
        IBV_QP_RATE_LIMIT => rate_limit,
    }
    // While it is drained, either of the two names of its port moves it, as in Linux.
    match mask & (IBV_QP_AV | IBV_QP_PORT) {
        _ if current.qp_state != IBV_QPS_SQD => {}
        IBV_QP_AV => current.port_num = current.ah_attr.port_num,
        IBV_QP_PORT => current.ah_attr.port_num = current.port_num,
        _ => {}
    }
    current.rq_psn = Psn::new(current.rq_psn).get();
    current.sq_psn = Psn::new(current.sq_psn).get();
    current.qp_state = to;
    current
}
