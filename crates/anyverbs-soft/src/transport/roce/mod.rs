//! A connection over UDP: the protocol's requester and responder, on this QP's queues.

mod incoming;
mod outgoing;
mod prefetch;
mod relay;
mod route;
pub(crate) mod switch;
mod time_wait;
mod xrc;

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::migration::{self, PeerPath, Step};
use anyverbs_proto::packet::{Extra, Header, Operation, Service, Syndrome};
use anyverbs_proto::transport::{Congestion, Receipts, Requester, Responder, TransportParams};
use anyverbs_proto::{Cause, Psn, timer};
use anyverbs_sys::*;
use incoming::Incoming;
pub(super) use incoming::fragment_header;
use outgoing::Outgoing;
pub(super) use outgoing::extra_of;
use route::Route;
use rustix::io::Errno;
use switch::UdpSwitchRequest;
pub(crate) use time_wait::TimeWait;
use xrc::{FindSrq, XrcResponder};

use super::{LEAST_SILENCE, Occasion, Stopwatch, credit};
use crate::error::Result;
use crate::extensions::Counters;
use crate::host::Contact;
use crate::limits::TICK;
use crate::qp::{Failure, QpConfig, QpCore, now};
use crate::types::{QpType, mtu_bytes};
use crate::udp::Packets;

/// The longest pause between the retries of a QP that never gives up.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct RoceConn {
    route: Route,
    alternate: Option<Route>,
    /// Whether a wrong request to migrate has been reported.
    has_refused_migration: bool,
    switch_request: Option<UdpSwitchRequest>,
    /// Keeps the handshake going that such a request needs.
    _contact: Option<Arc<Contact>>,
    /// That of the primary path.
    pub(crate) congestion: Arc<Congestion>,
    requester: Requester,
    /// The requester's time, which stands still while this process is suspended.
    clock: Stopwatch,
    responder: Responder,
    /// For UC: the packets since the last credit, and whether any of them needed a receive.
    receipts: Receipts,
    has_taken_receives: bool,
    /// Whether the service thread is due to send the next slice of a READ's responses.
    pub(crate) has_alarm: bool,
    /// Whether a request has left since the peer's last message, as in a conversation.
    has_replied: bool,
    /// Whether the latest packet was a whole message, which the program may reply to.
    may_reply: bool,
    /// Set by each RNR NAK that comes.
    pub(super) has_had_rnr: bool,
    /// Why the kernel last refused to send.
    send_error: Option<Errno>,
    pub(crate) xrc: XrcResponder,
}

fn congestion_of(route: &Route, attr: &ibv_qp_attr) -> Arc<Congestion> {
    route.socket.congestion(route.peer, attr.dest_qp_num, mtu_bytes(attr.path_mtu))
}

impl RoceConn {
    /// Connects a QP that has `attr`, or is moving to RTR with them.
    pub(crate) fn open(
        config: &QpConfig,
        attr: &ibv_qp_attr,
        contact: Option<Arc<Contact>>,
    ) -> Result<Box<Self>> {
        let route = Route::open(config, attr)?;
        let congestion = congestion_of(&route, attr);
        Ok(Box::new(Self {
            requester: Requester::new(&congestion, config.qp_num, Psn::new(0)),
            clock: Stopwatch::start(Instant::now()),
            responder: Responder::new(&congestion, Psn::new(attr.rq_psn)),
            congestion,
            receipts: Receipts::default(),
            has_taken_receives: false,
            has_alarm: false,
            route,
            alternate: Route::alternate(config, attr)?,
            has_refused_migration: false,
            switch_request: None,
            _contact: contact,
            has_replied: false,
            may_reply: false,
            has_had_rnr: false,
            send_error: None,
            xrc: XrcResponder::default(),
        }))
    }

    #[inline]
    fn params(&self, QpCore { config, attr, pacer, .. }: &QpCore) -> TransportParams {
        let timeout = timer::ack_timeout(attr.timeout);
        TransportParams {
            service: match config.qp_type {
                QpType::Rc => Service::Rc,
                QpType::Uc => Service::Uc,
                _ => Service::Xrc,
            },
            dest_qp: attr.dest_qp_num,
            pkey: self.route.pkey,
            is_migrated: attr.path_mig_state == IBV_MIG_MIGRATED,
            offers_extensions: self.route.is_soft0 == Some(true),
            is_paced: pacer.is_some(),
            mtu: mtu_bytes(attr.path_mtu),
            max_rd_atomic: attr.max_rd_atomic,
            min_rnr_timer: attr.min_rnr_timer,
            rnr_retry: attr.rnr_retry,
            total_timeout: timeout
                .map(|each| (each * (u32::from(attr.retry_cnt) + 1)).max(LEAST_SILENCE)),
            timeout: timeout.map_or(LONGEST_PAUSE, |timeout| timeout.max(TICK * 4)),
        }
    }

    fn has_had_heavy_loss(&self) -> bool {
        self.requester.has_had_heavy_loss() || self.responder.has_had_heavy_loss()
    }

    /// Starts sending afresh from `sq_psn`.
    pub(crate) fn restart(&mut self, core: &QpCore) {
        let psn = Psn::new(core.attr.sq_psn);
        self.requester = Requester::new(&self.congestion, core.config.qp_num, psn);
    }

    /// Sends the requests that may go. A pending ACK goes before them, or by itself if
    /// `acknowledges`.
    pub(crate) fn send(&mut self, core: &mut QpCore, acknowledges: bool) -> Result<(), Failure> {
        let (params, mut batch) =
            (self.params(core), self.route.batch(core, self.has_had_heavy_loss()));
        let mut outgoing =
            Outgoing::new(core, &mut batch, (&mut self.responder, &params), &mut self.clock);
        let sent = self.requester.send(&params, &mut outgoing);
        let has_sent = outgoing.has_sent;
        if acknowledges && let Some(ack) = self.responder.take_ack(&params) {
            batch.push_whole(&ack.header, &ack.payload);
        }
        let send_error = batch.finish();
        drop(batch);
        if has_sent {
            (self.send_error, self.has_replied) = (send_error, true);
        }
        self.end_turn(core, sent)
    }

    /// Ends a turn of the requester.
    fn end_turn<T>(&self, core: &mut QpCore, outcome: Result<T, Cause>) -> Result<T, Failure> {
        if core.attr.qp_state != IBV_QPS_RTR {
            core.attr.sq_psn = self.requester.psn().get();
        }
        let is_local_qp = || core.config.nic.host.is_local_qp(core.attr.dest_qp_num);
        outcome.map_err(|cause| {
            Failure::Send(match self.send_error {
                _ if !matches!(cause, Cause::NoAnswer | Cause::PeerFellSilent) => cause,
                Some(Errno::NETDOWN) => Cause::PortDown,
                Some(Errno::MSGSIZE) => Cause::PathTooNarrow,
                Some(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::INVAL) => Cause::NoRoute,
                _ if self.route.peer == self.route.socket.gid() && !is_local_qp() => {
                    Cause::PeerUnreachable
                }
                _ => cause,
            })
        })
    }

    /// Takes packets, and returns how many it has not dropped.
    pub(crate) fn receive(
        &mut self,
        core: &mut QpCore,
        packets: &mut Packets,
        find_srq: FindSrq,
    ) -> Result<usize, Failure> {
        let (header, is_response) = (packets.header, packets.header.operation.is_response());
        // A CNP says nothing of the service, nor of the path's state of migration.
        if header.operation == Operation::Cnp {
            let is_ours = self.route.has_brought(&core.config.nic, packets);
            if is_ours {
                self.requester.take_cnp(header);
                self.responder.take_cnp(now());
            }
            return Ok(is_ours.into());
        } else if !self.admit(core, packets) {
            return Ok(0);
        }
        self.route.is_soft0 = Some(packets.is_from_soft0);
        if !packets.is_from_soft0 {
            self.requester.do_without_credits();
        }
        let params = self.params(core);
        if header.service != params.service
            || core.config.qp_type == if is_response { QpType::XrcRecv } else { QpType::XrcSend }
        {
            return Ok(0);
        }
        let carried_ack = header.carried_ack();
        if is_response || carried_ack.is_some() {
            let mut batch = self.route.batch(core, false);
            let mut outgoing =
                Outgoing::new(core, &mut batch, (&mut self.responder, &params), &mut self.clock);
            let mut take = |header: &Header, payload: &mut [u8]| {
                if !header.syndrome.is_ack() {
                    self.has_had_rnr |= count_nak(&mut outgoing.core.counters, header.syndrome);
                }
                self.requester.receive(&params, &mut outgoing, header, payload)
            };
            let taken = match carried_ack {
                Some(ack) => take(&ack, &mut []).map(usize::from),
                None => packets.take_each(take),
            };
            let taken = self.end_turn(core, taken)?;
            if is_response {
                return Ok(taken);
            }
        } else if params.service == Service::Uc && packets.is_from_soft0 {
            let Ok(_) = packets.take_each(|header, _| {
                self.receipts.note(header);
                self.has_taken_receives |=
                    header.operation == Operation::Send || header.extra != Extra::None;
                Ok::<_, Infallible>(true)
            });
        }
        let mut may_reply = false;
        let taken = self.respond(core, find_srq, |responder, incoming| {
            packets.take_each(|header, payload| {
                if header.psn != responder.psn() && params.service != Service::Uc {
                    count_unexpected(&mut incoming.core.counters, header.psn, responder.psn());
                }
                // UC's responder goes on after a refusal, but a bad receive ends the connection.
                let is_taken = !matches!(incoming.failure, Some(Failure::Receive(_)))
                    && responder.receive(&params, incoming, header, payload)?;
                may_reply = is_taken && header.is_first && header.is_last;
                if is_taken {
                    incoming.core.note_request();
                }
                Ok(is_taken)
            })
        });
        self.may_reply = may_reply;
        taken
    }

    /// Gives the responder a turn.
    #[inline]
    fn respond<T>(
        &mut self,
        core: &mut QpCore,
        find_srq: FindSrq,
        work: impl FnOnce(&mut Responder, &mut Incoming) -> Result<T, Cause>,
    ) -> Result<T, Failure> {
        let (mut batch, xrc) =
            (self.route.batch(core, self.has_had_heavy_loss()), (&mut self.xrc, find_srq));
        let mut incoming = Incoming { core, batch: &mut batch, xrc, failure: None };
        let outcome = work(&mut self.responder, &mut incoming);
        let failure = incoming.failure;
        core.attr.rq_psn = self.responder.psn().get();
        match failure {
            Some(failure @ Failure::Receive(_)) => Err(failure),
            _ => outcome.map_err(Failure::Violation),
        }
    }

    /// Sends what the packets received have made due. An ACK that a reply will probably take along
    /// is held back, and so is a credit that is not allowed yet. Returns whether either is.
    pub(crate) fn answer(
        &mut self,
        core: &mut QpCore,
        occasion: Occasion,
        find_srq: FindSrq,
    ) -> Result<bool, Failure> {
        if self.responder.deadline().is_some() {
            let params = self.params(core);
            self.respond(core, find_srq, |it, incoming| it.resume(&params, incoming))?;
        }
        let is_message = mem::take(&mut self.may_reply);
        let delays = is_message
            && mem::take(&mut self.has_replied)
            && occasion == Occasion::PolledPackets
            && self.responder.ack_pending();
        core.counters.deferred_acks += u64::from(delays);
        if delays && core.sq.len() == 0 {
            return Ok(true);
        }
        self.send(core, !delays)?;
        if self.receipts.is_due()
            && (!self.has_taken_receives || credit::is_allowed(core, occasion))
        {
            let credit = self.receipts.take_credit(
                core.config.qp_num,
                core.attr.dest_qp_num,
                self.route.pkey,
            );
            self.route.batch(core, false).push_bare(&credit);
            self.has_taken_receives = false;
        }
        Ok(delays || self.receipts.is_due())
    }

    /// How long until the next slice of a READ's responses is due, if there is one.
    pub(crate) fn time_to_next_slice(&self) -> Option<Duration> {
        self.responder.deadline().map(|deadline| deadline.saturating_sub(now()))
    }

    /// Whether a packet has come by the primary path, once any migration that it asks for is done.
    #[inline]
    fn admit(&mut self, core: &mut QpCore, packet: &Packets) -> bool {
        if core.attr.path_mig_state != IBV_MIG_MIGRATED {
            self.follow_migration(core, packet);
        }
        let nic = &core.config.nic;
        let is_admitted = self.route.has_brought(nic, packet);
        if !is_admitted && self.route.has_addresses_of(nic, packet) {
            nic.violations(core.attr.port_num).pkey.fetch_add(packet.len() as _, Relaxed);
        }
        is_admitted
    }

    #[cold]
    fn follow_migration(&mut self, core: &mut QpCore, packet: &Packets) {
        let has_brought = |route: &Route| route.has_brought(&core.config.nic, packet);
        let peer_path = PeerPath {
            is_migrated: packet.header.migrated,
            on_primary: has_brought(&self.route),
            on_alternate: self.alternate.as_ref().is_some_and(has_brought),
        };
        match migration::step(core.attr.path_mig_state, peer_path) {
            // Every packet of a stream would raise the event.
            Step::Refuse if mem::replace(&mut self.has_refused_migration, true) => {}
            Step::Follow => {
                core.take_step(Step::Follow);
                self.change_path(core);
            }
            step => core.take_step(step),
        }
    }

    /// Takes the paths of `attr`. On failure nothing has changed.
    pub(crate) fn reroute(&mut self, config: &QpConfig, attr: &ibv_qp_attr) -> Result<()> {
        (self.route, self.alternate) =
            (Route::open(config, attr)?, Route::alternate(config, attr)?);
        self.has_refused_migration = false;
        let congestion = congestion_of(&self.route, attr);
        if !Arc::ptr_eq(&congestion, &self.congestion) {
            self.requester.change_path(&congestion);
            self.congestion = congestion;
        }
        Ok(())
    }

    /// Makes the alternate path the primary one.
    pub(super) fn change_path(&mut self, core: &QpCore) {
        if let Some(route) = self.alternate.take() {
            (self.route, self.send_error) = (route, None);
            self.congestion = congestion_of(&self.route, &core.attr);
            self.requester.change_path(&self.congestion);
            // The peer follows on the first packet, which need not wait for the program.
            if core.config.qp_type.is_reliable() {
                self.responder.schedule_ack();
            }
        }
    }

    /// Asks a peer on this host to use UDP too, if we want packets and have not asked yet.
    pub(crate) fn request_switch(&mut self, core: &QpCore) {
        let nic = &core.config.nic;
        if self.switch_request.is_none()
            && nic.wants_packets()
            && nic.gids.is_local(self.route.peer)
        {
            self.switch_request = UdpSwitchRequest::new(&core.config, core.attr.dest_qp_num);
        }
    }

    /// How long until a packet is due to be sent, even if nothing else happens.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let now = self.clock.read(Instant::now());
        self.requester.deadline().map(|deadline| deadline.saturating_sub(now))
    }

    pub(crate) fn awaits_turn(&self) -> bool {
        self.requester.awaits_turn()
    }

    /// Whether this process has just been suspended in the wait at whose end it would give up.
    pub(crate) fn is_resuming_last_wait(&self) -> bool {
        self.requester.is_in_last_wait() && self.clock.is_late(Instant::now())
    }

    /// Acknowledges all that has been carried out, since the peer's requests did succeed.
    pub(crate) fn send_last_ack(&mut self, core: &QpCore) {
        if let Some(ack) = self.responder.take_last_ack(&self.params(core)) {
            self.route.batch(core, false).push_whole(&ack.header, &ack.payload);
        }
    }

    pub(super) fn time_wait(&self, core: &QpCore) -> TimeWait {
        TimeWait { route: self.route.clone(), ack: self.responder.plain_ack(&self.params(core)) }
    }

    pub(super) fn close(&mut self, core: &mut QpCore) {
        self.send_last_ack(core);
        self.xrc.leave_srq(core);
    }
}

/// Returns whether it is an RNR NAK.
#[cold]
fn count_nak(counters: &mut Counters, syndrome: Syndrome) -> bool {
    let is_rnr = syndrome.rnr_timer().is_some();
    counters.rnrs += u64::from(is_rnr);
    counters.rnrs_received += u64::from(is_rnr);
    counters.sequence_naks += u64::from(syndrome == Syndrome::SEQUENCE);
    is_rnr
}

#[cold]
fn count_unexpected(counters: &mut Counters, psn: Psn, expected: Psn) {
    if psn.since(expected) > Psn::MAX / 2 {
        counters.duplicate_requests += 1
    } else {
        counters.early_requests += 1
    }
}
