//! XRC domains, and further handles on their receive queue pairs.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use anyverbs_sys::*;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::boundary::{input, pointer, status};
use super::context::context_of;
use super::object::{Leftover, Object, Usage};
use super::qp::QpState;
use crate::cq::Cq;
use crate::device::XrcDomain;
use crate::engine::{Qp, XrcHandle};
use crate::error::{Error, known_bits};
use crate::qp::QpConfig;
use crate::types::QpType;

pub(super) type XrcdObject = Object<ibv_xrcd, Xrcd>;

pub(super) struct Xrcd {
    pub(super) domain: XrcDomain,
    pub(super) usage: Usage,
}

impl Leftover for Xrcd {}

pub(super) unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    pointer("open an XRC domain", || {
        // SAFETY: the program passes a live `context` and a readable `attr`, or null.
        let (owner, attr) = unsafe { (context_of(context)?, input("xrcd_init_attr", attr)?) };
        known_bits("comp_mask", attr.comp_mask, IBV_XRCD_INIT_ATTR_RESERVED - 1)?;
        if attr.comp_mask != IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS {
            return Err(Error::invalid("comp_mask must select fd and oflags"));
        }
        let file = match attr.fd {
            -1 => None,
            // SAFETY: the descriptor is the program's for this call, and the kernel checks it.
            fd @ 0.. => Some(unsafe { BorrowedFd::borrow_raw(fd) }),
            _ => return Err(Errno::BADF.into()),
        };
        let domain = XrcDomain::open(file, OFlags::from_bits_retain(attr.oflags.cast_unsigned()))?;
        let state = Xrcd { domain, usage: Usage::default() };
        Ok(XrcdObject::create_in(owner, ibv_xrcd { context }, state))
    })
}

pub(super) unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the program passes a live `xrcd`, or null.
    status("close the XRC domain", || unsafe {
        XrcdObject::destroy("xrcd", xrcd, |xrcd| {
            xrcd.usage.check_unused("queue pairs or shared receive queues")
        })
    })
}

pub(super) unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the program passes a live `context` and a readable `attr` whose domain is live, or
    // null.
    pointer("open a queue pair", || unsafe {
        let (owner, attr) = (context_of(context)?, input("qp_open_attr", attr)?);
        known_bits("comp_mask", attr.comp_mask, IBV_QP_OPEN_ATTR_RESERVED - 1)?;
        if attr.comp_mask & NEEDED != NEEDED || attr.qp_type != IBV_QPT_XRC_RECV {
            return Err(Error::invalid(
                "comp_mask must select qp_num, xrcd and the type IBV_QPT_XRC_RECV",
            ));
        }
        let xrcd = &XrcdObject::get("xrcd", attr.xrcd)?.state;
        let reference = XrcHandle::open(&owner.host, xrcd.domain.id, attr.qp_num)?;
        // This one stays in Reset and in no domain. It is there to refuse whatever is posted.
        let config = QpConfig::new(QpType::XrcRecv, 0, &Cq::unused(&owner.nic));
        let qp = Qp::new(&owner.device.engine, config, Vec::new(), None)?;
        let has_context = attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0;
        let c = ibv_qp {
            context,
            qp_context: if has_context { attr.qp_context } else { ptr::null_mut() },
            qp_num: attr.qp_num,
            qp_type: attr.qp_type,
            state: reference.qp_state(),
            ..Default::default()
        };
        Ok(QpState {
            qp,
            context: Arc::clone(owner),
            batch: None,
            reference: Some(reference),
            parents: vec![xrcd.usage.clone()],
        }
        .into_c(c))
    })
}
