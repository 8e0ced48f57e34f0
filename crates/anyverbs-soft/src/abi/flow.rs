//! Flows, which steer Ethernet frames to raw-packet queue pairs.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_proto::flow::{Rule, class, flag};
use anyverbs_proto::frame::{Fields, layer};
use anyverbs_sys::*;

use super::boundary::{is_null, pointer, status};
use super::object::{Leftover, Object};
use super::qp::QpObject;
use crate::error::{Error, Result, known_bits};
use crate::host::Host;
use crate::limits::CHECK;
use crate::qp::QpConfig;
use crate::types::QpType;

type FlowObject = Object<ibv_flow, (Arc<Host>, usize)>;

/// Its QP has removed it.
impl Leftover for (Arc<Host>, usize) {}

pub(super) unsafe extern "C" fn create_flow(
    qp: *mut ibv_qp,
    attr: *mut ibv_flow_attr,
) -> *mut ibv_flow {
    // SAFETY: the program passes a live `qp` and a readable `attr`, or null. The specifications
    // follow the attributes. Programs pack them.
    pointer("create a flow", || unsafe {
        let owner = &QpObject::get("qp", qp)?.state;
        let head = (!attr.is_null()).then(|| attr.read_unaligned());
        let head = head.ok_or_else(|| is_null("flow"))?;
        let (mut rule, mut next) =
            (begin(&owner.qp.config, &head)?, attr.add(1).cast::<u8>().cast_const());
        let mut seen = 0;
        for _ in 0..head.num_of_specs {
            let (level, size) = add_spec(&mut rule, next)?;
            if seen & level != 0 {
                return Err(Error::invalid("two specifications are for the same layer or action"));
            }
            (seen, next) = (seen | level, next.add(size));
        }
        if rule.has(flag::EGRESS) && !rule.has(flag::DROPS) {
            return Err(Error::unsupported("egress flows that do not drop"));
        }
        let host = &owner.context.host;
        let handle = host.add_flow(rule)?;
        let flow = ibv_flow { comp_mask: 0, context: (*qp).context, handle: handle as u32 };
        Ok(FlowObject::create_in(&owner.context, flow, (Arc::clone(host), handle)))
    })
}

pub(super) unsafe extern "C" fn destroy_flow(flow: *mut ibv_flow) -> c_int {
    // SAFETY: the program passes a live `flow`, or null.
    status("destroy the flow", || unsafe {
        FlowObject::destroy("flow", flow, |(host, handle)| {
            host.remove_flow(*handle);
            Ok(())
        })
    })
}

/// A rule that has no specification yet.
fn begin(qp: &QpConfig, attr: &ibv_flow_attr) -> Result<Rule> {
    if qp.qp_type != QpType::Raw {
        return Err(Error::unsupported(format_args!("flows to {} queue pair", qp.qp_type.name())));
    }
    known_bits("comp_mask", attr.comp_mask, 0)?;
    known_bits("flags", attr.flags, IBV_FLOW_ATTR_FLAGS_DONT_TRAP | IBV_FLOW_ATTR_FLAGS_EGRESS)?;
    CHECK.within("port", attr.port, 1..=qp.nic.fabric.ports().into())?;
    let when = |is_wanted: bool, flag| if is_wanted { flag } else { 0 };
    let mut rule = Rule::default();
    (rule.qp_num, rule.port, rule.priority) = (qp.qp_num, attr.port, attr.priority);
    rule.flags = when(attr.flags & IBV_FLOW_ATTR_FLAGS_DONT_TRAP != 0, flag::PASSES)
        | when(attr.flags & IBV_FLOW_ATTR_FLAGS_EGRESS != 0, flag::EGRESS)
        | when(qp.strips_vlan, flag::STRIPS);
    rule.class = match attr.type_ {
        IBV_FLOW_ATTR_NORMAL => class::NORMAL,
        _ if attr.flags != 0 => return Err(Error::invalid("only a normal flow takes flags")),
        IBV_FLOW_ATTR_MC_DEFAULT => class::MULTICAST_DEFAULT,
        IBV_FLOW_ATTR_ALL_DEFAULT => class::DEFAULT,
        IBV_FLOW_ATTR_SNIFFER => class::SNIFFER,
        other => return Err(Error::unknown("type", other.0)),
    };
    if rule.class == class::MULTICAST_DEFAULT {
        (rule.value.dst_mac[0], rule.mask.dst_mac[0]) = (1, 1);
    }
    Ok(rule)
}

/// # Safety
/// `spec` is readable for the `size` that it states.
unsafe fn read<T>(spec: *const u8, size: u16) -> Result<T> {
    CHECK.within("a specification's size", size, size_of::<T>() as u64..=u64::MAX)?;
    // SAFETY: the caller passes `size` readable bytes, which were just found to hold a `T`.
    Ok(unsafe { spec.cast::<T>().read_unaligned() })
}

/// Adds a specification to `rule`. Returns a bit for its layer or action, and its size.
///
/// # Safety
/// `spec` points to a flow specification.
unsafe fn add_spec(rule: &mut Rule, spec: *const u8) -> Result<(u8, usize)> {
    /// Copies a specification's value and mask alike, with `$copy`.
    macro_rules! filter {
        ($type:ty, $size:ident, $layers:expr, |$to:ident, $from:ident| $copy:expr) => {{
            // SAFETY: a specification is readable for the `size` that it states.
            let spec = unsafe { read::<$type>(spec, $size)? };
            for ($to, $from) in [(&mut rule.value, spec.val), (&mut rule.mask, spec.mask)] {
                let $to: &mut Fields = $to;
                $copy;
                $to.layers |= $layers(&spec);
            }
        }};
    }
    // SAFETY: every specification begins as this one does.
    let ibv_flow_spec_action_drop { type_, size } =
        unsafe { spec.cast::<ibv_flow_spec_action_drop>().read_unaligned() };
    let level = match type_ {
        IBV_FLOW_SPEC_ETH => {
            let vlan = |it: &ibv_flow_spec_eth| if it.mask.vlan_tag == 0 { 0 } else { layer::VLAN };
            filter!(ibv_flow_spec_eth, size, vlan, |to, from| {
                to.dst_mac = std::array::from_fn(|index| to.dst_mac[index] | from.dst_mac[index]);
                (to.src_mac, to.ether_type) = (from.src_mac, from.ether_type.to_ne_bytes());
                to.vlan_tag = from.vlan_tag.to_ne_bytes();
            });
            1
        }
        IBV_FLOW_SPEC_IPV4 => {
            filter!(ibv_flow_spec_ipv4, size, |_| layer::IPV4, |to, from| {
                set_ipv4(to, from.src_ip, from.dst_ip)
            });
            2
        }
        IBV_FLOW_SPEC_IPV4_EXT => {
            filter!(ibv_flow_spec_ipv4_ext, size, |_| layer::IPV4, |to, from| {
                set_ipv4(to, from.src_ip, from.dst_ip);
                (to.protocol, to.traffic_class) = (from.proto, from.tos);
                (to.hop_limit, to.ipv4_flags) = (from.ttl, from.flags);
            });
            2
        }
        IBV_FLOW_SPEC_IPV6 => {
            filter!(ibv_flow_spec_ipv6, size, |_| layer::IPV6, |to, from| {
                (to.src_ip, to.dst_ip) = (from.src_ip, from.dst_ip);
                (to.flow_label, to.protocol) = (from.flow_label.to_ne_bytes(), from.next_hdr);
                (to.traffic_class, to.hop_limit) = (from.traffic_class, from.hop_limit);
            });
            2
        }
        IBV_FLOW_SPEC_TCP | IBV_FLOW_SPEC_UDP => {
            let transport = if type_ == IBV_FLOW_SPEC_TCP { layer::TCP } else { layer::UDP };
            filter!(ibv_flow_spec_tcp_udp, size, |_| transport, |to, from| {
                to.src_port = from.src_port.to_ne_bytes();
                to.dst_port = from.dst_port.to_ne_bytes();
            });
            4
        }
        IBV_FLOW_SPEC_ACTION_TAG => {
            // SAFETY: a specification is readable for the `size` that it states.
            rule.flow_tag = unsafe { read::<ibv_flow_spec_action_tag>(spec, size)? }.tag_id;
            8
        }
        IBV_FLOW_SPEC_ACTION_DROP => {
            // SAFETY: a specification is readable for the `size` that it states.
            unsafe { read::<ibv_flow_spec_action_drop>(spec, size)? };
            rule.flags |= flag::DROPS;
            16
        }
        other => return Err(Error::unsupported(format_args!("the specification {:#x}", other.0))),
    };
    Ok((level, size.into()))
}

fn set_ipv4(fields: &mut Fields, src_ip: u32, dst_ip: u32) {
    fields.src_ip[..4].copy_from_slice(&src_ip.to_ne_bytes());
    fields.dst_ip[..4].copy_from_slice(&dst_ip.to_ne_bytes());
}
