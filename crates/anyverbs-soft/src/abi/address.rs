//! Address handles and multicast groups.

use std::ffi::c_int;
use std::net::Ipv6Addr;

use anyverbs_proto::Grh;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::{input, minus_one, output, pointer, status};
use super::context::any_context;
use super::domain::PdObject;
use super::object::{Leftover, Object, Usage};
use super::qp::QpObject;
use super::query::check_port;
use crate::engine::Qp;
use crate::error::{Error, Result};
use crate::nic::Address;
use crate::types::QpType;

pub(super) type AhObject = Object<ibv_ah, Ah>;

pub(super) struct Ah {
    pub(super) address: Address,
    _pd: Usage,
}

impl Leftover for Ah {}

const CREATE: &str = "create an address handle";

pub(super) unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the program passes a live `pd` and a readable `attr`, or null.
    pointer(CREATE, || unsafe { create(pd, input("attr", attr)?) })
}

pub(super) unsafe extern "C" fn create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port_num: u8,
) -> *mut ibv_ah {
    // SAFETY: the program passes a live `pd` and a readable `wc` and `grh`, or null.
    pointer(CREATE, || unsafe {
        create(pd, &reply_address(input("pd", pd)?.context, port_num, wc, grh)?)
    })
}

unsafe fn create(pd: *mut ibv_pd, attr: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    // SAFETY: the caller passes a live `pd`, or null.
    let (domain, context) = unsafe { (&PdObject::get("pd", pd)?.state, (*pd).context) };
    let address = Address::new(&domain.context, "ah_attr", attr)?;
    let state = Ah { address, _pd: domain.usage.clone() };
    Ok(AhObject::create_in(&domain.context, ibv_ah { context, pd, handle: 0 }, state))
}

pub(super) unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the program passes a live `ah`, or null.
    status("destroy the address handle", || unsafe { AhObject::destroy("ah", ah, |_| Ok(())) })
}

pub(super) unsafe extern "C" fn init_ah_from_wc(
    context: *mut ibv_context,
    port_num: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the program passes a live `context`, a readable `wc` and `grh` and a writable `attr`,
    // or null.
    minus_one("find a datagram's sender", || unsafe {
        output("ah_attr", attr, reply_address(context, port_num, wc, grh)?)
    })
}

/// The address of a received datagram's sender.
unsafe fn reply_address(
    context: *mut ibv_context,
    port_num: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
) -> Result<ibv_ah_attr> {
    // SAFETY: the caller passes a live `context` and a readable `wc`, or null.
    let (context, wc) = unsafe { (any_context(context)?, input("wc", wc)?) };
    check_port(context, port_num)?;
    let attr = ibv_ah_attr {
        dlid: wc.slid,
        sl: wc.sl,
        src_path_bits: wc.dlid_path_bits,
        port_num,
        ..Default::default()
    };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(attr);
    }
    // SAFETY: the caller passes a readable `grh`, or null. The header is read as bytes, since a
    // buffer need not be aligned.
    let route = Grh::decode(unsafe { input("grh", grh.cast())? });
    let route = route.ok_or_else(|| {
        Error::new(
            Errno::PROTONOSUPPORT,
            "grh holds no IP header; pass the start of the receive buffer",
        )
    })?;
    let Grh { source, destination, traffic_class, flow_label, hop_limit } = route;
    let gids = context.gids.current();
    let index_of = |address| gids.port(port_num).find(address).map(|(index, _)| index);
    let sgid_index = match port_num == 1 && !context.fabric.is_infiniband {
        true => gids.answering(destination).and_then(|gid| index_of(gid.address)),
        false => index_of(destination).or(Some(0)),
    };
    let sgid_index = sgid_index.ok_or_else(|| {
        Error::new(Errno::NOENT, format_args!("the port has no GID {destination}"))
    })?;
    let grh =
        ibv_global_route { dgid: source.into(), flow_label, sgid_index, hop_limit, traffic_class };
    Ok(ibv_ah_attr { grh, is_global: 1, ..attr })
}

/// A group is known by its GID alone.
pub(super) unsafe extern "C" fn attach_mcast(
    qp: *mut ibv_qp,
    gid: *const ibv_gid,
    _lid: u16,
) -> c_int {
    status("attach the queue pair to a group", || {
        // SAFETY: the program passes a live `qp` and a readable `gid`, or null.
        let (qp, group) = unsafe { membership(qp, gid)? };
        qp.attach(group)
    })
}

pub(super) unsafe extern "C" fn detach_mcast(
    qp: *mut ibv_qp,
    gid: *const ibv_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: the program passes a live `qp` and a readable `gid`, or null.
    status("detach the queue pair from a group", || unsafe {
        // This is teardown, which in a forked child does nothing.
        if QpObject::own("qp", qp)?.is_none() {
            return Ok(());
        }
        let (qp, group) = membership(qp, gid)?;
        qp.detach(group)
    })
}

unsafe fn membership<'a>(qp: *mut ibv_qp, gid: *const ibv_gid) -> Result<(&'a Qp, Ipv6Addr)> {
    // SAFETY: the caller passes a live `qp` and a readable `gid`, or null.
    let (qp, group) =
        unsafe { (&QpObject::get("qp", qp)?.state.qp, *input("gid", gid.cast::<[u8; 16]>())?) };
    match qp.config.qp_type {
        QpType::Ud => Ok((qp, group.into())),
        kind => Err(Error::invalid(format_args!(
            "it is {} queue pair, and groups are for UD",
            kind.name()
        ))),
    }
}
