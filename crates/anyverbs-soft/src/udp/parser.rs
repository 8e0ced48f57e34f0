//! Splitting a datagram into packets, and checking them.

use std::net::Ipv6Addr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::packet::{Envelope, Header, Icrc, Operation, Service};

use super::batch::MAX_PACKETS;
use super::{MAD_QKEY, MAD_QP_NUM, Sockets, Trace, UdpSocket};
use crate::os::udp::{Arrival, IpFields};
use crate::shm::pkeys_match;

/// A packet's headers, and where its payload is in the datagram.
type Parsed = (Header, Range<usize>);

/// Consecutive packets whose ICRCs are right, and which a QP admits or drops alike. A UD packet and
/// a CNP come alone, and only the first may carry an ACK.
pub(crate) struct Packets<'a> {
    /// The first one's.
    pub(crate) header: &'a Header,
    pub(crate) socket: &'a Arc<UdpSocket>,
    pub(crate) from: Ipv6Addr,
    pub(crate) ip_fields: IpFields,
    /// Whether they look like another `soft0`'s. Cards and the kernel send from a port for each
    /// flow.
    pub(crate) is_from_soft0: bool,
    parsed: &'a [Parsed],
    datagram: &'a mut [u8],
}

impl Packets<'_> {
    pub(crate) fn len(&self) -> usize {
        self.parsed.len()
    }

    /// The first one's.
    pub(crate) fn payload(&mut self) -> &mut [u8] {
        &mut self.datagram[self.parsed[0].1.clone()]
    }

    /// Gives each to `take`, and returns for how many that says true.
    #[inline(always)]
    pub(crate) fn take_each<E>(
        &mut self,
        mut take: impl FnMut(&Header, &mut [u8]) -> Result<bool, E>,
    ) -> Result<usize, E> {
        self.parsed.iter().try_fold(0, |taken, (header, payload)| {
            Ok(taken + usize::from(take(header, &mut self.datagram[payload.clone()])?))
        })
    }
}

fn are_alike((a, _): &Parsed, (b, _): &Parsed) -> bool {
    let key =
        |it: &Header| (it.dest_qp, it.service, it.pkey, it.migrated, it.operation.is_response());
    key(a) == key(b)
        && b.detail != Header::ACKNOWLEDGES
        && a.service != Service::Ud
        && ![a, b].iter().any(|it| it.operation == Operation::Cnp)
}

#[derive(Default)]
pub(crate) struct Parser {
    /// The IPv4 identification that the next packet probably has, if it comes by itself.
    next_id: u16,
    /// For the latest sender.
    icrc: Option<Icrc>,
    parsed: Vec<Parsed>,
}

impl Parser {
    /// Gives `deliver` the packets for QPs. It returns how many of them it has not dropped.
    pub(crate) fn parse(
        &mut self,
        (sockets, socket): (&Sockets, &Arc<UdpSocket>),
        arrival: Arrival,
        datagram: &mut [u8],
        mut deliver: impl FnMut(&mut Packets) -> usize,
    ) {
        let is_from_soft0 = arrival.from.port() == socket.local.port();
        let mut dropped = self.check(socket, (arrival, is_from_soft0), datagram);
        // A `soft0` without the extensions sends an ACK behind the reply, but a SEND must complete first.
        if let [(first, _), .., (last, _)] = &self.parsed[..]
            && last.operation.is_response()
            && !first.operation.is_response()
        {
            self.parsed.rotate_right(1);
        }
        let (from, ip_fields) = (super::gid(arrival.from.ip()), arrival.ip_fields);
        for parsed in self.parsed.chunk_by(are_alike) {
            let header = &parsed[0].0;
            let mut packets =
                Packets { header, socket, from, ip_fields, is_from_soft0, parsed, datagram };
            let is_mad = header.dest_qp == MAD_QP_NUM;
            dropped += parsed.len()
                - if is_mad { take_mad(sockets, &mut packets) } else { deliver(&mut packets) };
        }
        if dropped > 0 {
            sockets.dropped.fetch_add(dropped as u64, Relaxed);
        }
    }

    /// Parses the packets that are whole and intact, and returns how many are not.
    fn check(
        &mut self,
        socket: &UdpSocket,
        (arrival, is_from_soft0): (Arrival, bool),
        datagram: &[u8],
    ) -> usize {
        let envelope = Envelope { source: arrival.from, destination: socket.local };
        let icrc = self.icrc.get_or_insert_with(|| Icrc::new(envelope));
        icrc.set_envelope(envelope);
        let (is_batch, segment, trace) =
            (arrival.segment < arrival.len, arrival.segment.max(1), Trace::current());
        let (mut dropped, mut next_id) =
            (usize::from(datagram.is_empty()), if is_batch { 0 } else { self.next_id });
        self.parsed.clear();
        for (packet, start) in datagram.chunks(segment).zip((0..).step_by(segment)) {
            let decoded = Header::decode(packet).ok();
            let id = decoded.as_ref().and_then(|_| icrc.verify(packet, next_id));
            let id = id.filter(|&id| id < MAX_PACKETS || !is_from_soft0);
            if id.is_none() && socket.steering().is_some_and(|steering| steering.take_probe(packet))
            {
                continue;
            }
            trace.inspect(|trace| {
                trace.record(envelope, arrival.ip_fields, id.unwrap_or(0), packet)
            });
            let (Some((header, payload)), Some(id)) = (decoded, id) else {
                dropped += 1;
                continue;
            };
            next_id = id.wrapping_add(1);
            self.parsed.push((header, start + payload.start..start + payload.end));
        }
        // Lone packets all have 0, and so end a run.
        self.next_id = if is_batch || next_id == 1 { 0 } else { next_id };
        dropped
    }
}

/// Returns how many of them the connection manager takes.
fn take_mad(sockets: &Sockets, packets: &mut Packets) -> usize {
    let Packets { header, socket, from, .. } = *packets;
    // The connection manager is a full member of the default partition.
    let is_mad = header.service == Service::Ud
        && pkeys_match(header.pkey, 0xffff)
        && header.qkey == MAD_QKEY
        && !socket.is_group();
    let handler = sockets.on_mad.get().filter(|_| is_mad);
    handler.map(|handler| handler(socket, from, packets.payload())).is_some().into()
}
