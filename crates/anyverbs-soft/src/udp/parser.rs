//! Splitting a datagram into packets, and checking them.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::packet::{Envelope, Header, Service};

use super::batch::MAX_PACKETS;
use super::{MAD_QKEY, MAD_QP_NUM, Sockets, Trace, UdpSocket};
use crate::os::Span;
use crate::os::udp::{Arrival, IpFields};
use crate::shm::pkeys_match;

/// A packet whose ICRC is right.
#[derive(Clone, Copy)]
pub(crate) struct Packet<'a> {
    pub(crate) header: &'a Header,
    pub(crate) payload: Span<'a>,
    pub(crate) socket: &'a Arc<UdpSocket>,
    pub(crate) from: Ipv6Addr,
    pub(crate) ip_fields: IpFields,
    /// Whether it looks like another `soft0`'s. Cards and the kernel send from a port for each
    /// flow.
    pub(crate) is_from_soft0: bool,
}

#[derive(Default)]
pub(crate) struct Parser {
    /// The IPv4 identification that the next packet probably has, if it comes by itself.
    next_id: u16,
}

impl Parser {
    /// Gives `deliver` the packets for QPs. It returns false for one that it drops.
    pub(crate) fn parse(
        &mut self,
        (sockets, socket): (&Sockets, &Arc<UdpSocket>),
        arrival: Arrival,
        datagram: &mut [u8],
        mut deliver: impl FnMut(Packet) -> bool,
    ) {
        let (mut dropped, is_batch) =
            (u64::from(datagram.is_empty()), arrival.segment < arrival.len);
        let starts_with_request =
            is_batch && !is_response(&datagram[..arrival.segment.min(datagram.len())]);
        let mut packets = datagram.chunks_mut(arrival.segment.max(1));
        let mut take = |this: &mut Self, packet| {
            dropped += u64::from(!this.take((sockets, socket), arrival, packet, &mut deliver));
        };
        let count = packets.len();
        let mut last = packets.next_back();
        if is_batch {
            // A SEND must complete before the reply that it caused, which its ACK follows.
            if let Some(ack) = last.take_if(|last| starts_with_request && is_response(last)) {
                self.next_id = count as u16 - 1;
                take(self, ack);
            }
            self.next_id = 0;
        }
        packets.chain(last).for_each(|packet| take(self, packet));
        if is_batch {
            self.next_id = 0;
        }
        if dropped > 0 {
            sockets.dropped.fetch_add(dropped, Relaxed);
        }
    }

    /// Returns false if the packet is dropped.
    fn take(
        &mut self,
        (sockets, socket): (&Sockets, &Arc<UdpSocket>),
        arrival: Arrival,
        packet: &mut [u8],
        deliver: impl FnOnce(Packet) -> bool,
    ) -> bool {
        let is_from_soft0 = arrival.from.port() == socket.local.port();
        let envelope = Envelope { source: arrival.from, destination: socket.local };
        let decoded = Header::decode(packet).ok();
        let id = decoded.as_ref().and_then(|_| envelope.verify(packet, self.next_id));
        let id = id.filter(|&id| id < MAX_PACKETS || !is_from_soft0);
        if id.is_none() && socket.steering().is_some_and(|steering| steering.take_probe(packet)) {
            return true;
        }
        if let Some(trace) = Trace::current() {
            trace.record(envelope, arrival.ip_fields, id.unwrap_or(0), packet);
        }
        let Some(((header, payload), id)) = decoded.zip(id) else { return false };
        // Lone packets all have 0, and so end a run.
        self.next_id =
            if id == 0 && arrival.segment == arrival.len { 0 } else { id.wrapping_add(1) };
        let (from, payload) = (super::gid(arrival.from.ip()), &mut packet[payload]);
        if header.dest_qp == MAD_QP_NUM {
            // The connection manager is a full member of the default partition.
            let is_mad = header.service == Service::Ud
                && pkeys_match(header.pkey, 0xffff)
                && header.qkey == MAD_QKEY
                && !socket.is_group();
            let handler = sockets.on_mad.get().filter(|_| is_mad);
            return handler.map(|handler| handler(socket, from, payload)).is_some();
        }
        let (header, payload, ip_fields) = (&header, Span::of_bytes(payload), arrival.ip_fields);
        deliver(Packet { header, payload, socket, from, ip_fields, is_from_soft0 })
    }
}

fn is_response(packet: &[u8]) -> bool {
    Header::decode(packet).is_ok_and(|(header, _)| header.operation.is_response())
}
