//! Changing and reading a queue pair's attributes.

use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyverbs_proto::{Pacer, Psn, transition};
use anyverbs_sys::*;
use rustix::io::Errno;

use super::Qp;
use super::locked::Locked;
use crate::error::{Error, Result, known_bits};
use crate::host::Contact;
use crate::host::handshake::range_of;
use crate::limits::{CHECK, MAX_RATE};
use crate::nic::{Address, Gid, routing};
use crate::shm::to_port;
use crate::transport::{Peering, RoceConn, Transport, switch};
use crate::types::QpType;

/// How long connecting waits for the peer's process. After that, the first request does.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);

/// The attributes that choose a path.
const PATHS: ibv_qp_attr_mask = IBV_QP_AV | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ALT_PATH;

/// How a QP that is being connected will reach its peer.
#[derive(Default)]
struct Reach {
    uses_udp: bool,
    peering: Peering,
}

impl Qp {
    /// Applies the attributes that `mask` selects: all of them or none.
    pub(crate) fn modify(&self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        // The handshake may need our own service thread, so the lock is not held.
        let reach = (mask & IBV_QP_DEST_QPN != 0).then(|| self.find_peer(attr)).transpose();
        self.with_lock(|locked| {
            locked.follow_peer();
            let from = locked.core.attr.qp_state;
            let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { from };
            let attempt = || {
                self.check(from, to, attr, mask)?;
                let wanted = merged(locked.core.attr, attr, mask, to);
                self.check_paths(&locked.core.attr, &wanted, mask)?;
                match (reach?, &mut *locked.transport) {
                    (_, Transport::Roce(roce)) if mask & PATHS != 0 => {
                        roce.reroute(&self.config, &wanted)?
                    }
                    (reach, _) if to == IBV_QPS_RTR => locked.open(&wanted, reach)?,
                    _ => {}
                }
                locked.transition(wanted);
                if let Transport::Roce(roce) = locked.transport {
                    roce.request_switch(locked.core);
                }
                locked.follow_switch_to_udp();
                locked.follow_peer();
                Ok(())
            };
            attempt().map_err(|error: Error| {
                error.during(transition::describe(self.config.qp_num, from, to))
            })
        })?;
        if mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_RESET {
            self.purge_completions();
        }
        Ok(())
    }

    /// Chooses the transport to the peer that `attr` names, and shakes hands if that is on this
    /// host.
    fn find_peer(&self, attr: &ibv_qp_attr) -> Result<Reach> {
        let (nic, host, path) = (&self.config.nic, &*self.config.nic.host, &attr.ah_attr);
        let (gids, dgid) = (nic.gids.current(), path.grh.dgid.into());
        let needs_udp =
            |source: &Gid| nic.needs_udp(&gids, (source.address, dgid), attr.dest_qp_num);
        let is_here = nic.port_at(path) != to_port::ELSEWHERE;
        let asks_for_udp = is_here && nic.wants_packets();
        let uses_udp = asks_for_udp || gids.source(path).is_some_and(needs_udp);
        if let Some(source) = gids.source(path).filter(|_| uses_udp && !is_here) {
            routing::check_route(source, dgid, nic.settings.udp_port)?;
        }
        if !is_here || (uses_udp && !asks_for_udp) {
            return Ok(Reach { uses_udp, ..Reach::default() });
        }
        let contact = host.peers.contact(host, range_of(attr.dest_qp_num));
        let peer =
            contact.clone().and_then(|contact| host.peers.wait(host, &contact, HANDSHAKE_TIMEOUT));
        let (contact, layout_error) =
            (contact.clone().ok(), contact.ok().and_then(|it| it.layout_error()));
        match (peer, layout_error) {
            (Err(Contact::OTHER_LAYOUT), _) if !nic.fabric.is_infiniband => {
                Ok(Reach { uses_udp: true, ..Reach::default() })
            }
            (Err(_), Some(error)) => Err(error),
            // An XRC receive QP asks only to learn the layout.
            (Err(errno @ (Errno::MFILE | Errno::NOMEM)), _)
                if self.config.qp_type != QpType::XrcRecv =>
            {
                Err(errno.into())
            }
            (Err(Contact::PEER_IS_FULL), _) if self.config.qp_type != QpType::XrcRecv => {
                Err(Error::peer_is_full())
            }
            (peer, _) => Ok(Reach { uses_udp, peering: Peering { peer: peer.ok(), contact } }),
        }
    }

    /// Has a UD QP that listens to the network do so on its port's new addresses too.
    pub(crate) fn follow_addresses(&self) {
        self.with_lock(|locked| {
            let ibv_qp_attr { qp_state, port_num, .. } = locked.core.attr;
            if !matches!(qp_state, IBV_QPS_RESET | IBV_QPS_INIT | IBV_QPS_ERR) {
                let is_needed = self.engine.has_met_other_layout.load(SeqCst);
                // An address that is not ready is tried again at the next change.
                let _ = switch::listen_if_wanted(&self.config, port_num, is_needed);
                locked.transport.publish(locked.core);
            }
        });
    }

    pub(crate) fn limit_rate(&self, kilobits: u32, burst: u32) -> Result<()> {
        CHECK.at_most("rate_limit", kilobits, MAX_RATE)?;
        self.with_lock(|locked| match locked.core.attr.qp_state {
            IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE => {
                locked.core.set_rate_limit(kilobits, burst);
                locked.transport.publish(locked.core);
                locked.conclude(Ok(()));
                Ok(())
            }
            state => {
                let state = transition::state_name(state);
                Err(Error::invalid(format_args!("the queue pair is in {state}; connect it first")))
            }
        })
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
        transition::check(self.config.qp_type.to_c(), from, to, mask)?;
        CHECK.qp_attr(attr, mask, &self.config.nic.fabric.limits())?;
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
            Address::new(&self.config.nic, name, path)?;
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

    pub(crate) fn remote_peer(&self) -> Option<IpAddr> {
        self.with_lock(|locked| locked.core.remote_peer())
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        let config = &self.config;
        self.with_lock(|locked| {
            locked.follow_peer();
            let attr = locked.core.attr;
            ibv_qp_attr {
                cur_qp_state: attr.qp_state,
                path_mtu: if config.qp_type == QpType::Ud {
                    config.nic.gids.current().port(attr.port_num).mtu()
                } else {
                    attr.path_mtu
                },
                cap: config.cap,
                rq_psn: Psn::new(locked.transport.rq_psn().unwrap_or(attr.rq_psn)).get(),
                ..attr
            }
        })
    }
}

impl Locked<'_> {
    /// Catches up with changes of state that a peer has asked the service thread for.
    fn follow_peer(&mut self) {
        if self.core.config.qp_type == QpType::XrcRecv {
            let outcome = self.transport.serve(self.core, false);
            self.conclude(outcome);
            self.update_target();
        } else {
            self.transport.follow_peer(self.core);
        }
    }

    /// Gives a QP that moves to RTR its transport. On failure nothing has changed.
    fn open(&mut self, attr: &ibv_qp_attr, reach: Option<Reach>) -> Result<()> {
        let (config, is_connected) = (&self.qp.config, reach.is_some());
        let Reach { uses_udp, peering } = reach.unwrap_or_default();
        if config.qp_type == QpType::Ud {
            switch::listen_if_wanted(
                config,
                attr.port_num,
                self.qp.engine.has_met_other_layout.load(SeqCst),
            )?;
        }
        *self.transport = match uses_udp {
            true => Transport::Roce(RoceConn::open(config, attr, peering.contact)?),
            false => Transport::open(self.core, attr, &self.qp.probe, peering)?,
        };
        if is_connected {
            self.core.counters.peer = Some((attr.ah_attr.grh.dgid.into(), attr.dest_qp_num));
            self.core.counters.uses_udp |= uses_udp;
        }
        Ok(())
    }

    fn transition(&mut self, wanted: ibv_qp_attr) {
        let ibv_qp_attr { qp_state: from, path_mig_state, rate_limit, .. } = self.core.attr;
        match wanted.qp_state {
            IBV_QPS_RESET => self.reset(),
            IBV_QPS_ERR => {
                if !self.core.config.qp_type.is_reliable() {
                    self.deliver_or_drop();
                }
                let remainder = self.transport.remainder(self.core);
                self.enter_error_after_ack(None);
                *self.transport = remainder;
            }
            IBV_QPS_INIT => self.core.attr = wanted,
            to => {
                let core = &mut *self.core;
                let is_draining =
                    to == IBV_QPS_SQD && (from == IBV_QPS_RTS || wanted.sq_draining != 0);
                core.attr = ibv_qp_attr { sq_draining: is_draining.into(), ..wanted };
                if to == IBV_QPS_RTS {
                    core.sq.resume();
                }
                if path_mig_state != IBV_MIG_MIGRATED && wanted.path_mig_state == IBV_MIG_MIGRATED {
                    self.transport.migrate(core);
                }
                if wanted.rate_limit != rate_limit {
                    core.set_rate_limit(wanted.rate_limit, 0);
                } else if to != from {
                    core.pacer.iter_mut().for_each(Pacer::restart);
                }
                self.transport.publish(core);
                self.transport.prepare(core);
                let outcome = match self.transport {
                    Transport::Roce(roce) => {
                        if from == IBV_QPS_RTR {
                            roce.restart(core);
                        }
                        roce.send(core, true)
                    }
                    _ => Ok(()),
                };
                self.conclude(outcome);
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
