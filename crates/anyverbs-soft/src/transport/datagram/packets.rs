//! UD over UDP, where a datagram is one packet.

use anyverbs_proto::packet::{Extra, Header, Operation, Service};
use anyverbs_proto::{Cause, Grh, Psn};
use anyverbs_sys::*;

use super::flows::Flows;
use super::route;
use crate::cq::Sink;
use crate::error::announce;
use crate::host::is_group;
use crate::limits::MTU;
use crate::nic::Address;
use crate::os::Span;
use crate::os::udp::IpFields;
use crate::qp::{Failure, QpCore, ResponderError};
use crate::transport::roce::{extra_of, fragment_header};
use crate::types::mtu_bytes;
use crate::udp::{Packets, TxBatch};

/// Sends the oldest request as a packet, if it `must` or that is the way to go. Returns whether it
/// has.
pub(super) fn send(
    core: &mut QpCore,
    flows: &mut Flows,
    (route, qkey): (&Grh, u32),
    must: bool,
) -> Result<bool, Cause> {
    let (wqe, nic, port) = (*core.sq.wqe(0), &core.config.nic, core.attr.port_num);
    let source = if is_group(route.destination) {
        // Programs leave sgid_index at 0, whatever the group's IP version.
        let is_ipv4 = route.destination.to_ipv4_mapped().is_some();
        core.gids
            .port(port)
            .primary()
            .find(|gid| gid.is_ipv4() == is_ipv4 && nic.settings.netdev().is_some())
    } else {
        let source = core.gids.port(port).find(route.source).map(|(_, gid)| gid);
        let ends = (route.source, route.destination);
        source.filter(|_| must || nic.needs_udp(&core.gids, ends, wqe.destination))
    };
    let Some(source) = source else { return Ok(false) };
    let socket = match core.config.socket_towards(source, route.destination) {
        Ok(socket) => socket,
        Err(error) => {
            announce(format_args!("cannot send a datagram: {}", error.0.reason));
            return Ok(true);
        }
    };
    let header = Header {
        service: Service::Ud,
        is_first: true,
        is_last: true,
        solicited: wqe.has(IBV_SEND_SOLICITED),
        pkey: nic.fabric.pkey(core.attr.pkey_index),
        dest_qp: wqe.destination,
        psn: Psn::new(core.attr.sq_psn),
        qkey,
        src_qp: core.config.qp_num,
        extra: extra_of(&wqe),
        ..Header::default()
    };
    let ip_fields = IpFields { traffic_class: route.traffic_class, hop_limit: route.hop_limit };
    let mut batch = TxBatch::new(&socket, socket.path(route.destination, ip_fields))
        .with_faults(core.tx_faults(port));
    if !is_group(route.destination) {
        let (to, mtu) = ((route.destination, wqe.destination), mtu_bytes(source.path_mtu()));
        flows.note_sent(to, header.psn, mtu, &socket);
    }
    core.counters.uses_udp = true;
    batch.push(&header, wqe.len, |payload| core.gather(0, 0, Span::of_bytes(payload)))?;
    Ok(true)
}

/// Returns false if the packet is dropped. Unlike a datagram in a ring, it never waits.
pub(super) fn receive(
    core: &mut QpCore,
    flows: &mut Flows,
    packet: &mut Packets,
) -> Result<bool, Failure> {
    let Packets { header, ip_fields: IpFields { traffic_class, hop_limit }, .. } = *packet;
    let (len, whole) = (packet.payload().len() as u32, &mut [0; (Grh::LEN + MTU) as usize]);
    if header.operation == Operation::Cnp && header.is_extended() {
        flows.take_credit(packet);
        return Ok(true);
    } else if header.service != Service::Ud || len > MTU {
        return Ok(false);
    }
    flows.note_received(packet);
    core.counters.uses_udp = true;
    let (source, destination) = (packet.from, packet.socket.gid());
    let grh = Grh { source, destination, traffic_class, flow_label: 0, hop_limit };
    let prefix = grh.encode(len as u16 + if header.extra == Extra::None { 0 } else { 4 });
    let whole = Span::of_bytes(&mut whole[..(Grh::LEN + len) as usize]);
    whole.after_prefix(&prefix).inspect(|rest| rest.copy_from(Span::of_bytes(packet.payload())));
    let address = Address::of_packet(&core.config.nic, destination);
    let record = route::record(address.header(header.src_qp, header.pkey), header.qkey, len);
    match core.receive_datagram(fragment_header(header), &record, whole) {
        Ok(cqe) => {
            core.complete_receive(cqe, &mut Sink::none());
            Ok(true)
        }
        Err(ResponderError::BadReceive(cause)) => Err(Failure::Receive(cause)),
        Err(_) => Ok(false),
    }
}
