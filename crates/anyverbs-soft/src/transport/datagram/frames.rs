//! Sending from a raw-packet QP: a frame travels as a datagram to each flow that takes it.

use anyverbs_proto::Cause;
use anyverbs_proto::flow::{Rule, flag};
use anyverbs_proto::frame::{self, Fields, layer};

use super::outbound::{Message, Outbound};
use crate::cq::Sink;
use crate::os::Span;
use crate::qp::QpCore;
use crate::shm::Record;

/// Sends the oldest request to those who have yet to get it. Returns whether that was all.
pub(super) fn send(outbound: &mut Outbound, core: &mut QpCore) -> Result<bool, Cause> {
    let wqe = *core.sq.wqe(0);
    if !frame::LENGTHS.contains(&wqe.len) {
        return Err(Cause::FrameLength);
    }
    let head = &mut [0; frame::HEAD][..frame::HEAD.min(wqe.len as usize)];
    core.check_keys(0, 0)?;
    core.gather(0, 0, Span::of_bytes(head))?;
    let (fields, nic, port) = (Fields::of(head), &core.config.nic, core.attr.port_num);
    if !outbound.is_busy() && !nic.faults.is_down(port) {
        nic.host.steer(&fields, core.config.qp_num, port, &mut outbound.recipients);
    }
    while let Some(&Rule { flow_tag, flags, .. }) = outbound.recipients.last() {
        let strips = flags & flag::STRIPS != 0 && fields.layers & layer::VLAN != 0;
        let (cut, cvlan) =
            if strips { (frame::VLAN, u16::from_be_bytes(fields.vlan_tag)) } else { (0..0, 0) };
        let (len, tags) =
            (wqe.len - cut.len() as u32, u64::from(cvlan) << 32 | u64::from(flow_tag));
        let record = Record { remote_addr: tags, total: len, len, ..Record::default() };
        let (header, prefix) = (wqe.header(), &head[..cut.start as usize]);
        if !outbound
            .deliver(core, Message { header, record, prefix, from: cut.end, unicast: None })?
        {
            return Ok(false);
        }
    }
    core.complete_send(&mut Sink::none());
    Ok(true)
}
