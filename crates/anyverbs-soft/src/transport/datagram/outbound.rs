//! Sending datagrams and frames, to one receiver or to many.
//!
//! A send completes as soon as it is in each receiver's ring or backlog.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyverbs_proto::flow::Rule;
use anyverbs_proto::{Cause, Grh};
use anyverbs_sys::IBV_WR_SEND;

use super::flows::Flows;
use super::packets;
use super::route::Route;
use crate::cq::Sink;
use crate::host::Peer;
use crate::nic::MULTICAST_QP_NUM;
use crate::os::Span;
use crate::qp::QpCore;
use crate::shm::{Header, Record, SLOT_PAYLOAD, to_port};
use crate::transport::Stall;
use crate::transport::shm::{Backlog, Link, eager_send};
use crate::transport::switch::{self, Way};
use crate::wq::{SendRequest, SendWqe};

#[derive(Default)]
pub(in crate::transport) struct Outbound {
    /// The QPs on this host that it has sent to, by number.
    receivers: BTreeMap<u32, Receiver>,
    /// Who has yet to get the oldest request. For a datagram only the QP's number is set.
    pub(super) recipients: Vec<Rule>,
    /// Why the last of them cannot be reached.
    obstacle: Option<Cause>,
    last_peer: Option<Arc<Peer>>,
    /// Where the fast path has sent to since the last datagram came.
    last_receiver: Option<u32>,
    pub(super) flows: Flows,
}

#[derive(Default)]
struct Receiver {
    link: Option<Box<Link>>,
    /// Present once it has held up the send queue.
    backlog: Option<Backlog>,
    /// The last route that led to its ring, for as long as the fast path may use that.
    route: Option<Route>,
    /// Whether its process has another shared-memory layout.
    needs_udp: bool,
}

/// What a recipient gets: `prefix`, and then the oldest request's data from `from` on.
pub(super) struct Message<'a> {
    pub(super) header: Header,
    pub(super) record: Record,
    pub(super) prefix: &'a [u8],
    pub(super) from: u32,
    /// The route of a datagram to one receiver, which can go as a packet instead.
    pub(super) unicast: Option<&'a Grh>,
}

impl Message<'_> {
    fn fill(&self, core: &mut QpCore, room: Span) -> Result<(), Cause> {
        fill(room, self.prefix, |rest| core.gather(0, self.from, rest))
    }
}

/// Puts `prefix` at the start of `room`, and has `fill_rest` see to the rest.
#[inline(always)]
fn fill(
    room: Span,
    prefix: &[u8],
    fill_rest: impl FnOnce(Span) -> Result<(), Cause>,
) -> Result<(), Cause> {
    fill_rest(room.after_prefix(prefix).ok_or(Cause::LocalBounds)?)
}

/// Puts a message in a receiver's ring. Returns false if that is full.
#[inline(always)]
fn push(
    link: &mut Link,
    (header, record): (Header, &Record),
    fill: impl FnOnce(Span) -> Result<(), Cause>,
) -> Result<bool, Cause> {
    if !link.requests.has_room(record.len) {
        link.read_own_ack();
    }
    let is_sent = link.requests.push_bulk(&link.segment.requests, (header, record, 0), fill)?;
    if is_sent {
        link.notify_requests(false);
    }
    Ok(is_sent)
}

#[inline(never)]
fn push_whole(
    core: &QpCore,
    (link, route): (&mut Link, &mut Route),
    (header, qkey): (Header, u32),
    bytes: Span,
) -> Option<()> {
    let (record, grh) = route.describe(core, (header, bytes.len() as u32, qkey)).ok()?;
    let copy = |rest: Span| {
        rest.copy_from(bytes);
        Ok(())
    };
    push(link, (header, &record), |room| fill(room, grh, copy)).ok()?.then_some(())
}

fn recipient(qp_num: u32) -> Rule {
    let mut rule = Rule::default();
    rule.qp_num = qp_num;
    rule
}

impl Outbound {
    /// The fast path: sends and completes a datagram that goes the way of an earlier one.
    #[inline(always)]
    pub(super) fn post(&mut self, core: &mut QpCore, request: &impl SendRequest) -> Option<()> {
        let ((header, bytes), to) = (eager_send(core, request)?, request.destination()?);
        let Receiver { link: Some(link), backlog: None, route: Some(route), .. } =
            self.receivers.get_mut(&(to.qp_num & MULTICAST_QP_NUM))?
        else {
            return None;
        };
        if !(route.is_for(&to.address)
            && link.is_up()
            && switch::allows_ring(&core.config.nic, &link.peer, link.qp_num))
        {
            return None;
        }
        let len = bytes.len() as u32;
        let shape = |link: &Link| (link.requests.produced(), header.opcode(), len, to.qkey);
        if route.last_short == Some(shape(link)) && link.push_eager(header, bytes, 0) {
            link.notify_requests(false);
        } else {
            push_whole(core, (link, route), (header, to.qkey), bytes)?;
        }
        route.last_short = (len <= SLOT_PAYLOAD).then(|| shape(link));
        self.last_receiver = Some(link.qp_num);
        core.advance_psn(0);
        let cqe = SendWqe::completion_of(request.wr_id(), IBV_WR_SEND, len);
        core.note_progress();
        core.complete_started(request.flags(), cqe, &mut Sink::none());
        Some(())
    }

    /// A datagram has come, which may be answered as the last one was.
    #[inline(always)]
    pub(super) fn expect_reply(&mut self) {
        if let Some(link) = self.last_receiver.take().and_then(|qp_num| self.link(qp_num)) {
            link.requests.expect_push(&link.segment.requests);
        }
    }

    /// Sends the oldest request to those who have yet to get it. Returns whether that was all.
    pub(super) fn send_datagram(&mut self, core: &mut QpCore) -> Result<bool, Cause> {
        let wqe = *core.sq.wqe(0);
        let (mut route, header) = (Route::new(core, wqe.address())?, wqe.header());
        let (record, &prefix) = route.describe(core, (header, wqe.len, wqe.rkey))?;
        if self.recipients.is_empty() {
            if !self.flows.may_send((route.grh.destination, wqe.destination)) {
                return Ok(false);
            }
            self.find_recipients(core, &route, record.rkey)?;
        }
        let unicast = (route.address.to_port != to_port::ANY).then_some(&route.grh);
        let is_near = unicast.is_some() && !self.recipients.is_empty();
        while self.is_busy() {
            if !self.deliver(core, Message { header, record, prefix: &prefix, from: 0, unicast })? {
                return Ok(false);
            }
        }
        if let Some(receiver) = self.receivers.get_mut(&wqe.destination)
            && is_near
            && core.allows_fast_path()
        {
            receiver.route = Some(route);
        }
        core.advance_psn(0);
        core.complete_send(&mut Sink::none());
        Ok(true)
    }

    /// Sends the datagram to other hosts, and lists those on this one who are to get it.
    fn find_recipients(
        &mut self,
        core: &mut QpCore,
        route: &Route,
        qkey: u32,
    ) -> Result<(), Cause> {
        core.check_keys(0, 0)?;
        let (destination, to_port) = (core.sq.wqe(0).destination, route.address.to_port);
        if core.config.nic.faults.is_down(core.attr.port_num) {
            return Ok(());
        }
        let is_linked = self.link(destination).is_some_and(|link| link.is_up());
        let is_here = !matches!(to_port, to_port::ANY | to_port::NONE | to_port::ELSEWHERE);
        let is_near = is_linked && is_here && !core.config.nic.settings.forces_udp;
        let is_sent = !is_near && packets::send(core, &mut self.flows, (&route.grh, qkey), false)?;
        let config = &core.config;
        if to_port == to_port::ANY && destination == MULTICAST_QP_NUM {
            config.nic.host.find_members(route.grh.destination, |member| {
                if config.loops_multicast || member != config.qp_num {
                    self.recipients.push(recipient(member));
                }
            });
        } else if !is_sent && is_here {
            self.recipients.push(recipient(destination));
        }
        Ok(())
    }

    /// Serves the last recipient, and takes it off the list. Returns false if it may yet take the
    /// message, but cannot now.
    pub(super) fn deliver(&mut self, core: &mut QpCore, message: Message) -> Result<bool, Cause> {
        let (qp_num, injector) = (self.awaited(), &core.config.nic.injector);
        // A datagram to one receiver meets these faults as a packet.
        let is_exposed = injector.is_active() && message.unicast.is_none();
        let copies = if is_exposed { injector.copies(&core.rng) } else { 1 };
        let mut send = || -> Result<bool, Cause> {
            Ok((!self.flush_backlog(core, qp_num) && self.send_to(core, qp_num, &message)?)
                || self.keep(core, qp_num, &message)?)
        };
        let is_done = copies == 0 || send()?;
        if is_done && copies > 1 {
            send()?;
        }
        if is_done {
            self.recipients.pop();
            self.obstacle = None;
        }
        Ok(is_done)
    }

    /// Returns false if the message has to wait. One that can never arrive is dropped.
    fn send_to(
        &mut self,
        core: &mut QpCore,
        qp_num: u32,
        message: &Message,
    ) -> Result<bool, Cause> {
        self.obstacle = self.reach(core, qp_num).err();
        let (nic, obstacle) = (&core.config.nic, self.obstacle);
        let link = self.receivers.get_mut(&qp_num).and_then(|it| it.link.as_deref_mut());
        let packet = message.unicast.filter(|_| !nic.fabric.is_infiniband);
        let way = match (&link, obstacle) {
            (_, Some(Cause::PeerOtherLayout)) => Way::Packet,
            (Some(link), None) if packet.is_some() => {
                switch::way_to(&core.config, &link.peer, qp_num)
            }
            (_, None) => Way::Ring,
            _ => return Ok(obstacle != Some(Cause::PeerSilent)),
        };
        match (way, link, packet) {
            (Way::Packet, _, Some(grh)) => {
                packets::send(core, &mut self.flows, (grh, message.record.rkey), true).map(|_| true)
            }
            (Way::Ring, Some(link), _) => {
                push(link, (message.header, &message.record), |room| message.fill(core, room))
            }
            (way, ..) => Ok(way != Way::Later),
        }
    }

    /// Leaves the message to the receiver's backlog. Returns false if it has to wait.
    fn keep(&mut self, core: &mut QpCore, qp_num: u32, message: &Message) -> Result<bool, Cause> {
        match self.receivers.get_mut(&qp_num).and_then(|it| it.backlog.as_mut()) {
            Some(backlog) => {
                backlog.add(message.header, message.record, |_, room| message.fill(core, room))
            }
            None => Ok(false),
        }
    }

    fn link(&self, qp_num: u32) -> Option<&Link> {
        self.receivers.get(&qp_num)?.link.as_deref()
    }

    /// Makes sure that there is a live channel to `qp_num`.
    fn reach(&mut self, core: &QpCore, qp_num: u32) -> Result<(), Cause> {
        let has_backlog = match self.receivers.get(&qp_num) {
            Some(Receiver { link: Some(link), .. }) if link.is_up() => return Ok(()),
            Some(receiver) if receiver.needs_udp => return Err(Cause::PeerOtherLayout),
            receiver => receiver.is_some_and(|it| it.backlog.is_some()),
        };
        self.receivers.retain(|_, it| it.needs_udp || it.is_in_use());
        let (config, may_wait) = (&core.config, self.obstacle.is_none() && !has_backlog);
        let found =
            Link::to_receiver(config, (qp_num, config.qp_type), may_wait, &mut self.last_peer);
        if found.as_ref().is_err_and(|&cause| cause == Cause::PeerOtherLayout) {
            self.receivers.entry(qp_num).or_default().needs_udp = true;
        }
        let link = found?.attach(config, |_| ())?;
        let receiver = self.receivers.entry(qp_num).or_default();
        (receiver.link, receiver.route) = (Some(link), None);
        Ok(())
    }

    /// Sends what is kept for `qp_num`, as far as there is room. Returns whether any is left.
    fn flush_backlog(&mut self, core: &mut QpCore, qp_num: u32) -> bool {
        if self.receivers.get(&qp_num).is_none_or(|it| it.backlog.is_none()) {
            return false;
        }
        let reached = self.reach(core, qp_num);
        let Some(Receiver { link, backlog, .. }) = self.receivers.get_mut(&qp_num) else {
            return false;
        };
        link.iter_mut().for_each(|link| link.read_own_ack());
        Backlog::flush(backlog, core, reached.map(|()| link.as_deref_mut()));
        backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// Sends the backlogs, and wakes the receivers that are not polling, since no send waits for
    /// their ACK.
    pub(in crate::transport) fn kick(&mut self, core: &mut QpCore) {
        let behind = self.receivers.iter().filter(|(_, it)| it.backlog.is_some());
        for qp_num in Vec::from_iter(behind.map(|(&qp_num, _)| qp_num)) {
            self.flush_backlog(core, qp_num);
        }
        for Receiver { link, backlog, .. } in self.receivers.values_mut() {
            let Some(link) = link else { continue };
            if !link.requests.is_empty() {
                link.read_own_ack();
            }
            Backlog::kick(backlog, link);
        }
    }

    /// The receiver that the oldest request is to go to next.
    fn awaited(&self) -> u32 {
        self.recipients.last().map_or(0, |last| last.qp_num)
    }

    pub(in crate::transport) fn is_busy(&self) -> bool {
        !self.recipients.is_empty()
    }

    pub(in crate::transport) fn is_receiver_paused(&self) -> bool {
        match self.obstacle {
            // It has not answered the handshake.
            Some(cause) => cause == Cause::PeerSilent,
            None => self.link(self.awaited()).is_some_and(Link::is_wake_pending),
        }
    }

    /// Credits have a timeout of their own.
    pub(in crate::transport) fn stall(&self, core: &mut QpCore, is_paused: bool) -> Option<Stall> {
        let awaited = self.awaited();
        let blocks_others = is_paused
            && (self.recipients.len() > 1
                || (0..core.sq.len()).any(|at| core.sq.wqe(at).destination != awaited));
        let backlog = self.receivers.get(&awaited).and_then(|it| it.backlog.as_ref());
        (!self.flows.is_waiting).then(|| Backlog::stall(backlog, blocks_others))
    }

    pub(in crate::transport) fn stop_waiting(&mut self) {
        let Receiver { link, backlog, .. } = self.receivers.entry(self.awaited()).or_default();
        Backlog::stop_waiting(backlog, link.as_deref());
    }

    pub(in crate::transport) fn has_backlog(&self) -> bool {
        self.receivers.values().flat_map(|it| &it.backlog).any(|backlog| !backlog.is_empty())
    }

    pub(in crate::transport) fn abandon_send(&mut self) {
        self.recipients.clear();
        self.obstacle = None;
    }

    pub(super) fn forget_routes(&mut self) {
        self.receivers.values_mut().for_each(|receiver| receiver.route = None);
    }

    pub(in crate::transport) fn forget_ended(&mut self) {
        self.receivers.retain(|_, receiver| receiver.is_in_use());
        self.last_peer = None;
    }

    pub(in crate::transport) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.receivers.values_mut().filter_map(|receiver| receiver.link.as_deref_mut())
    }
}

impl Receiver {
    fn is_in_use(&self) -> bool {
        self.backlog.is_some() || self.link.as_ref().is_some_and(|link| link.is_up())
    }
}
