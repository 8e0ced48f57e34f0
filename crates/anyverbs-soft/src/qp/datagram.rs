//! Sending from a UD queue pair, to one receiver or to a group.
//!
//! A datagram travels as a SEND of its route header and its payload.

use anyverbs_proto::flow::Rule;
use anyverbs_proto::{Cause, Grh, Psn};
use anyverbs_sys::*;

use super::call::Route;
use super::request::gather;
use super::wire::Way;
use super::{Address, Engine, MULTICAST_QP_NUM, SendWqe, State};
use crate::memory::{Denial, RegionCache, Sge};
use crate::os::Span;
use crate::shm::{Carrier, Label, Receipt, Record, to_port};

/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;

/// A queue pair that is to get the oldest request.
#[derive(Clone, Copy, Default)]
pub(super) struct Recipient {
    pub(super) qp_num: u32,
    /// For a frame: its flow's [`Rule::flow_tag`] and [`Rule::flags`].
    pub(super) flow_tag: u32,
    pub(super) flags: u8,
}

impl From<u32> for Recipient {
    fn from(qp_num: u32) -> Self {
        Self { qp_num, ..Self::default() }
    }
}

impl From<&Rule> for Recipient {
    fn from(&Rule { qp_num, flow_tag, flags, .. }: &Rule) -> Self {
        Self { qp_num, flow_tag, flags }
    }
}

/// What a recipient gets: `prefix`, and then the request's data from `from` on.
pub(super) struct Parcel<'a> {
    pub(super) prefix: &'a mut [u8],
    pub(super) from: u32,
    pub(super) record: Record,
    /// The route and the Q_Key of a datagram to one receiver, which can go as a packet instead.
    pub(super) packet: Option<(&'a Grh, u32)>,
}

impl Parcel<'_> {
    /// Copies its bytes to `room`, which has the record's length.
    #[inline]
    fn fill(
        &mut self,
        wqe: &SendWqe,
        data: &mut [Sge],
        regions: &mut RegionCache,
        room: Span,
    ) -> Result<(), Cause> {
        let (part, start) =
            (|at, len| room.get(at, len).ok_or(Cause::LocalBounds), self.prefix.len());
        part(0, start)?.copy_from(Span::of_bytes(self.prefix));
        let rest = part(start, (wqe.len - self.from) as usize)?;
        gather(wqe, data, regions, self.from, rest).map_err(Denial::local)
    }
}

/// The record of a whole datagram with `len` bytes of payload.
pub(super) fn datagram_record(label: Label, qkey: u32, len: u32) -> Record {
    let total = Grh::LEN + len;
    Record { remote_addr: label.to_bits(), rkey: qkey, total, len: total, ..Record::default() }
}

impl Engine<'_> {
    /// Sends the oldest request to those who have yet to get it. Returns whether that was all.
    pub(super) fn send_datagram(&mut self) -> Result<bool, Cause> {
        let (wqe, fabric) = (*self.state.send_queue.wqe(0), &self.qp.context.fabric);
        let (address, attr) = (wqe.address(), &self.state.attr);
        let route = address.grh(fabric).filter(|_| address.port != 0).ok_or(Cause::NoAddress)?;
        let qkey = if wqe.rkey & OWN_QKEY == 0 { wqe.rkey } else { attr.qkey };
        let label = address.label(self.qp.qp_num, fabric.pkey(attr.pkey_index));
        if self.state.requester.recipients.is_empty() {
            self.find_recipients(&address, &route, qkey)?;
        }
        let len = wqe.len as u16 + if wqe.opcode() == IBV_WR_SEND_WITH_IMM { 4 } else { 0 };
        let mut grh = match (address.is_global(), fabric.is_infiniband) {
            (false, _) => [0; _],
            (true, true) => route.encode_native(len),
            (true, false) => route.encode(len),
        };
        let record = datagram_record(label, qkey, wqe.len);
        let packet = (address.to_port != to_port::ANY).then_some((&route, qkey));
        while let Some(recipient) = self.state.requester.recipients.last() {
            if !self
                .deliver(recipient.qp_num, Parcel { prefix: &mut grh, from: 0, record, packet })?
            {
                return Ok(false);
            }
        }
        self.state.attr.sq_psn = Psn::new(self.state.attr.sq_psn + 1).get();
        self.retire_oldest();
        Ok(true)
    }

    /// Sends the datagram to other hosts, and lists those on this one who are to get it.
    fn find_recipients(&mut self, address: &Address, route: &Grh, qkey: u32) -> Result<(), Cause> {
        let (qp, port) = (self.qp, self.state.attr.port_num);
        let (&mut wqe, data) = self.state.send_queue.get(0);
        if address.port != port {
            return Err(Cause::AddressPort);
        } else if wqe.len > 128 << qp.context.fabric.mtu(port).0 {
            return Err(Cause::DatagramTooLong);
        }
        self.state.regions.check(wqe.list(data), 0).map_err(Denial::local)?;
        if qp.context.faults.is_down(port) {
            return Ok(());
        }
        let is_called =
            self.state.routes.calls.get(&wqe.destination).is_some_and(|route| route.link.is_up());
        let is_here = !matches!(address.to_port, to_port::ANY | to_port::NONE | to_port::ELSEWHERE);
        let is_near = is_called && is_here && !qp.context.settings.forces_udp;
        let is_sent = !is_near && self.send_as_packet(route, qkey, false)?;
        let recipients = &mut self.state.requester.recipients;
        if address.to_port == to_port::ANY && wqe.destination == MULTICAST_QP_NUM {
            qp.node.find_members(route.destination, |member| recipients.push(member.into()));
            recipients.retain(|member| qp.hears_itself || member.qp_num != qp.qp_num);
        } else if !is_sent && is_here {
            recipients.push(wqe.destination.into());
        }
        Ok(())
    }

    /// Makes sure that there is a live call to `qp_num`.
    pub(super) fn call_recipient(&mut self, qp_num: u32) -> Result<(), Cause> {
        if !self.state.routes.calls.get(&qp_num).is_some_and(|route| route.link.is_up()) {
            let State { requester, routes, .. } = &self.state;
            let is_first_try =
                requester.obstacle.is_none() && !routes.backlogs.contains_key(&qp_num);
            let front = self.find_front(qp_num, self.qp.kind, is_first_try)?;
            let link = self.call(&front, |_| ())?;
            self.state.routes.calls.insert(qp_num, Route { link, way_back: None });
        }
        Ok(())
    }

    /// Strikes the last recipient off, unless it may yet take the request but cannot now.
    pub(super) fn deliver(&mut self, qp_num: u32, mut parcel: Parcel) -> Result<bool, Cause> {
        let (qp, weather) = (self.qp, &self.qp.context.weather);
        let is_exposed = weather.is_bad() && parcel.packet.is_none();
        let copies = if is_exposed { weather.copies(&qp.dice) } else { 1 };
        let mut send = || -> Result<bool, Cause> {
            Ok((!self.flush_backlog(qp_num) && self.hand_over(qp_num, &mut parcel)?)
                || self.keep(qp_num, &mut parcel)?)
        };
        let is_over = copies == 0 || send()?;
        if is_over && copies > 1 {
            send()?;
        }
        if is_over {
            self.state.requester.recipients.pop();
            self.state.requester.obstacle = None;
        }
        Ok(is_over)
    }

    /// Leaves the datagram to the receiver's backlog. Returns false if it has to wait.
    #[cold]
    fn keep(&mut self, qp_num: u32, parcel: &mut Parcel) -> Result<bool, Cause> {
        let State { send_queue, regions, routes, .. } = self.state;
        let Some(backlog) = routes.backlogs.get_mut(&qp_num) else { return Ok(false) };
        let (wqe, data) = send_queue.get(0);
        backlog.add(wqe.header(Carrier::Bulk), parcel.record, |_, room| {
            parcel.fill(wqe, data, regions, room)
        })
    }

    fn hand_over(&mut self, qp_num: u32, parcel: &mut Parcel) -> Result<bool, Cause> {
        self.state.requester.obstacle = self.call_recipient(qp_num).err();
        let State { send_queue, regions, requester, routes, .. } = self.state;
        let Some(Route { link, .. }) =
            routes.calls.get_mut(&qp_num).filter(|_| requester.obstacle.is_none())
        else {
            return Ok(requester.obstacle != Some(Cause::PeerSilent));
        };
        let ((wqe, data), ring) = (send_queue.get(0), &link.inbox.requests);
        let Parcel { record, packet, .. } = *parcel;
        if let Some((route, qkey)) = packet.filter(|_| !self.qp.context.fabric.is_infiniband) {
            match self.qp.way_to(&link.peer, qp_num) {
                Way::Ring => {}
                Way::Later => return Ok(false),
                Way::Packet => return self.send_as_packet(route, qkey, true).map(|_| true),
            }
        }
        // Reading the receipt takes its cache line from the receiver, so it is put off.
        if link.requests.vacant_with_bulk(ring, record.len).is_none() {
            link.requests.acknowledge(Receipt(link.inbox.receipt()).requests());
        }
        let Some((slot, at)) = link.requests.vacant_with_bulk(ring, record.len) else {
            return Ok(false);
        };

        parcel.fill(wqe, data, regions, ring.bulk(at, record.len).ok_or(Cause::LocalBounds)?)?;
        slot.set_record(&Record { operands: [at.into(), 0], ..record });
        slot.set_header(wqe.header(Carrier::Bulk));
        link.requests.publish(ring, record.len, 0);
        link.announce_requests(false);
        Ok(true)
    }
}
