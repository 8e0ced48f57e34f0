//! A connection over UDP: the protocol's requester and responder, on this queue pair's queues.

mod datagram;
mod incoming;
mod outgoing;
mod relay;
mod route;
mod shared;
mod summons;

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::packet::Service;
use anyverbs_proto::transport::{Requester, Responder, Terms};
use anyverbs_proto::{Cause, Psn, timer};
use anyverbs_sys::*;
use incoming::Incoming;
use outgoing::Outgoing;
use relay::Relay;
use route::Route;
use rustix::io::Errno;
use summons::Summons;
pub(super) use summons::Way;

use super::stopwatch::Stopwatch;
use super::timer::LEAST_SILENCE;
use super::{Engine, Kind, Qp, State};
use crate::device::Gid;
use crate::error::{Error, Result};
use crate::net::{Inbound, Outbox, Port};

/// The longest pause between the retries of a queue pair that never gives up.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Wire {
    route: Route,
    alternate: Option<Route>,
    /// Whether a wrong request to migrate has been reported.
    has_refused: bool,
    summons: Option<Summons>,
    requester: Requester,
    /// The requester's time, which stands still while this process is suspended.
    clock: Stopwatch,
    responder: Responder,
    /// Whether a request has left since the peer's last message, as in a conversation.
    has_replied: bool,
    /// Whether the latest packet was a whole message, which the program may reply to.
    may_reply: bool,
    /// Why the kernel last refused to send.
    failure: Option<Errno>,
    /// For XRC: what takes the calls of the shared receive queue that was last used.
    front: Option<Arc<Qp>>,
    /// And the ways to those of other processes, by number.
    relays: BTreeMap<u32, Relay>,
}

fn mtu_bytes(mtu: ibv_mtu) -> u32 {
    128 << mtu.0
}

fn terms(kind: Kind, State { attr, pacer, .. }: &State, route: &Route) -> Terms {
    let timeout = timer::ack_timeout(attr.timeout);
    Terms {
        service: match kind {
            Kind::Rc => Service::Rc,
            Kind::Uc => Service::Uc,
            _ => Service::Xrc,
        },
        dest_qp: attr.dest_qp_num,
        pkey: route.pkey,
        is_migrated: attr.path_mig_state == IBV_MIG_MIGRATED,
        is_paced: pacer.is_some(),
        mtu: mtu_bytes(attr.path_mtu),
        max_rd_atomic: attr.max_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        rnr_retry: attr.rnr_retry,
        patience: timeout.map(|each| (each * (u32::from(attr.retry_cnt) + 1)).max(LEAST_SILENCE)),
        timeout: timeout.map_or(LONGEST_PAUSE, |timeout| timeout.max(Qp::TICK * 4)),
    }
}

impl Qp {
    /// Whether the queue pair `qp_num` at `dgid` is reached through UDP. `source` is our GID.
    pub(super) fn needs_wire(&self, source: Ipv6Addr, dgid: Ipv6Addr, qp_num: u32) -> bool {
        match self.context.gids.is_local(dgid) {
            _ if self.context.fabric.is_infiniband => false,
            // Nothing leaves the host from loopback.
            false => !source.to_canonical().is_loopback(),
            // Another user has an address of their own.
            true => {
                self.context.settings.forces_udp
                    || (dgid != source && !self.node.is_neighbour(qp_num))
            }
        }
    }

    /// The socket from which `source` reaches `dgid`.
    fn port_towards(&self, source: &Gid, dgid: Ipv6Addr) -> Result<Arc<Port>> {
        if source.is_ipv4() != dgid.to_ipv4_mapped().is_some() {
            let (source, dgid) = (source.address.to_canonical(), dgid.to_canonical());
            return Err(Error::invalid(format_args!(
                "the source GID {source} cannot reach {dgid}; choose an sgid_index of its IP version"
            )));
        }
        let port = self.context.port(source.address)?;
        if self.kind == Kind::Ud {
            port.serve_datagrams();
        }
        for cq in [&self.send_cq, &self.recv_cq] {
            cq.is_networked.store(true, Relaxed);
        }
        Ok(port)
    }

    /// Takes a packet. Returns false if it is dropped.
    pub(crate) fn hear(&self, packet: Inbound) -> bool {
        self.drive(|engine| {
            let is_taken = if self.kind == Kind::Ud {
                engine.hear_datagram(packet)
            } else {
                engine.hear(packet)
            };
            engine.state.counters.drops += u64::from(!is_taken);
            is_taken
        })
    }

    /// Sends what the packets just heard have made due. With `may_owe`, an acknowledgement that a
    /// reply will probably carry is held back. Returns whether one is.
    pub(crate) fn follow_packets(&self, may_owe: bool) -> bool {
        self.drive(|engine| {
            let Some(wire) = &mut engine.state.wire else { return false };
            let is_message = std::mem::take(&mut wire.may_reply);
            let owes = is_message
                && std::mem::take(&mut wire.has_replied)
                && may_owe
                && wire.responder.owes_ack();
            engine.send_packets(!owes);
            engine.update_awaiting();
            if owes {
                engine.watch();
            }
            owes
        })
    }
}

impl Wire {
    /// Connects a queue pair that is moving to ReadyToReceive with `attr`.
    pub(super) fn open(qp: &Qp, attr: &ibv_qp_attr) -> Result<Box<Self>> {
        let route = Route::open(qp, attr)?;
        Ok(Box::new(Self {
            requester: Requester::new(mtu_bytes(attr.path_mtu), Psn::new(0), route.port.window),
            clock: Stopwatch::start(Instant::now()),
            responder: Responder::new(Psn::new(attr.rq_psn)),
            route,
            alternate: Route::alternate(qp, attr)?,
            has_refused: false,
            summons: None,
            has_replied: false,
            may_reply: false,
            failure: None,
            front: None,
            relays: BTreeMap::new(),
        }))
    }

    /// How long until a packet is due to be sent, even if nothing else happens.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let now = self.clock.read(Instant::now());
        self.requester.deadline().map(|deadline| deadline.saturating_sub(now))
    }

    /// Whether this process has just been suspended in the wait at whose end it would give up.
    pub(super) fn is_resuming_last_wait(&self) -> bool {
        self.requester.is_in_last_wait() && self.clock.is_late(Instant::now())
    }
}

impl Engine<'_> {
    /// Starts sending afresh from `sq_psn`.
    pub(super) fn restart_wire(&mut self) {
        let State { attr, wire, .. } = self.state;
        if let Some(wire) = wire {
            let (mtu, psn) = (mtu_bytes(attr.path_mtu), Psn::new(attr.sq_psn));
            wire.requester = Requester::new(mtu, psn, wire.route.port.window);
        }
    }

    /// Sends the requests that may go, and then, if `acknowledges` or any went, what we owe.
    pub(super) fn send_packets(&mut self, acknowledges: bool) {
        let Some(mut wire) = self.state.wire.take() else { return };
        let (terms, mut outbox) =
            (terms(self.qp.kind, self.state, &wire.route), wire.route.outbox(self.qp));
        let mut outgoing = Outgoing::new(self, &mut outbox, None);
        let sent = match outgoing.engine.state.send_queue.len() {
            0 => Ok(()),
            _ => wire.requester.send(&terms, &mut outgoing, wire.clock.lap(Instant::now())),
        };
        let has_sent = outgoing.has_sent;
        if (acknowledges || has_sent)
            && let Some(ack) = wire.responder.take_ack(&terms)
        {
            let _ = outbox.push(&ack, 0, |_| Ok::<_, ()>(()));
        }
        let failure = outbox.finish();
        if has_sent {
            (wire.failure, wire.has_replied) = (failure, true);
        }
        self.put_back(wire, sent.err());
    }

    /// Ends a turn of the requester.
    fn put_back(&mut self, wire: Box<Wire>, failure: Option<Cause>) {
        let failure = failure.map(|cause| match (cause, wire.failure) {
            (Cause::NoAnswer, Some(Errno::NETDOWN)) => Cause::PortDown,
            (Cause::NoAnswer, Some(Errno::MSGSIZE)) => Cause::PathTooNarrow,
            (Cause::NoAnswer, Some(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::INVAL)) => {
                Cause::NoRoute
            }
            (Cause::NoAnswer, _)
                if wire.route.peer == wire.route.port.gid()
                    && !self.qp.node.is_neighbour(self.state.attr.dest_qp_num) =>
            {
                Cause::PeerUnreachable
            }
            _ => cause,
        });
        if self.state.attr.qp_state != IBV_QPS_RTR {
            self.state.attr.sq_psn = wire.requester.psn().get();
        }
        self.state.requester.is_on_wire = wire.requester.is_busy();
        self.state.wire = Some(wire);
        if failure.is_some_and(|cause| self.fail_over(cause)) {
            self.send_packets(true);
        } else if let Some(cause) = failure {
            self.fail_send(cause);
        } else if self.state.attr.sq_draining != 0 {
            self.check_drained();
        }
    }

    fn hear(&mut self, packet: Inbound) -> bool {
        let (header, len) = (packet.header, packet.payload.len() as u32);
        let is_admitted = self.admit_packet(&packet);
        let Some(mut wire) = self.state.wire.take_if(|_| is_admitted) else { return false };
        let terms = terms(self.qp.kind, self.state, &wire.route);
        let mut outbox = Outbox::of(self.qp, wire.route.port_num, packet.port, wire.route.path);
        let is_response = header.operation.is_response();
        if header.service != terms.service
            || self.qp.kind == if is_response { Kind::XrcRecv } else { Kind::XrcSend }
        {
            self.state.wire = Some(wire);
            return false;
        }
        if is_response {
            self.state.counters.rnrs += u64::from(header.syndrome.rnr_timer().is_some());
            let mut outgoing = Outgoing::new(self, &mut outbox, Some(packet.payload));
            let now = wire.clock.lap(Instant::now());
            let taken = wire.requester.receive(&terms, &mut outgoing, header, len, now);
            self.put_back(wire, taken.err());
            return taken != Ok(false);
        }

        let mut incoming = Incoming {
            engine: self,
            outbox: &mut outbox,
            packet,
            front: &mut wire.front,
            relays: &mut wire.relays,
            halt: None,
        };
        let taken = wire.responder.receive(&terms, &mut incoming, header, len);
        let halt = incoming.halt;
        drop(outbox);
        wire.may_reply = taken == Ok(true) && header.is_first && header.is_last;
        self.state.attr.rq_psn = wire.responder.psn().get();
        self.state.wire = Some(wire);
        if taken == Ok(true) {
            self.accept_outside_rts();
        }
        self.end_request(taken.err(), halt);
        taken != Ok(false)
    }

    /// Pays what is owed, since the peer's requests did succeed, and lets go of the socket.
    pub(super) fn close_wire(&mut self) {
        let Some(mut wire) = self.state.wire.take() else { return };
        if let Some(ack) = wire.responder.take_ack(&terms(self.qp.kind, self.state, &wire.route)) {
            let _ = wire.route.outbox(self.qp).push(&ack, 0, |_| Ok::<_, ()>(()));
        }
        self.leave_front(wire.front);
    }
}
