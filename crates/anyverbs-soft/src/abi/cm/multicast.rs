//! Joining and leaving groups, and attaching the id's queue pair to them.

use std::ffi::{c_int, c_void};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Mutex;

use anyverbs_sys::*;
use libc::sockaddr;

use super::address::required;
use super::done;
use super::id::{Handle, call, tear_down};
use crate::abi::address::{attach_mcast, detach_mcast};
use crate::abi::boundary::input;
use crate::error::{Error, Result};
use crate::os::unpoisoned;
use crate::udp::gid;

const JOIN: &str = "join the group";

/// The groups that an id's QP is attached to.
#[derive(Default)]
pub(super) struct Attachments(Mutex<Vec<Ipv6Addr>>);

impl Attachments {
    /// Attaches the QP of `id`, if it has one and is to receive from `group`.
    pub(super) fn attach(&self, id: Handle, group: Ipv6Addr) -> Result<()> {
        let mut attached = unpoisoned(self.0.lock());
        let is_wanted = id.with(|id| Ok(id.receives_from(group)))?;
        if let Some(qp) = id.qp().filter(|_| is_wanted) {
            // SAFETY: the id's queue pair is live.
            done(unsafe { attach_mcast(qp, &ibv_gid { raw: group.octets() }, 0) })?;
            attached.push(group);
        }
        Ok(())
    }

    pub(super) fn detach(&self, id: Handle, is_left: impl Fn(Ipv6Addr) -> bool) {
        for group in unpoisoned(self.0.lock()).extract_if(.., |group| is_left(*group)) {
            // SAFETY: the id's queue pair is live.
            id.qp().map(|qp| unsafe { detach_mcast(qp, &ibv_gid { raw: group.octets() }, 0) });
        }
    }
}

fn join(id: Handle, group: SocketAddr, only_sends: bool, context: *mut c_void) -> Result<()> {
    id.with(|id| id.join(group.ip(), only_sends, context.expose_provenance()))?;
    id.complete()
}

pub(super) unsafe extern "C" fn join_multicast(
    id: *mut rdma_cm_id,
    addr: *mut sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes a live `id` and a readable `addr`, or null.
    unsafe { call(JOIN, id, |id| join(id, required("addr", addr)?, false, context)) }
}

pub(super) unsafe extern "C" fn join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes a live `id`, and `attr` with its address, or null.
    unsafe {
        call(JOIN, id, |id| {
            let rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } =
                *input("mc_join_attr", attr)?;
            if comp_mask != RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS {
                return Err(Error::invalid("comp_mask must select addr and join_flags"));
            }
            if join_flags >= RDMA_MC_JOIN_FLAG_RESERVED {
                return Err(Error::unknown("join_flags", join_flags));
            }
            let only_sends = join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
            join(id, required("addr", addr)?, only_sends, context)
        })
    }
}

pub(super) unsafe extern "C" fn leave_multicast(id: *mut rdma_cm_id, addr: *mut sockaddr) -> c_int {
    // SAFETY: the program passes a live `id` and a readable `addr`, or null.
    unsafe {
        tear_down("leave the group", id, |id| {
            let ip = required("addr", addr)?.ip();
            id.with(|id| id.leave(ip))?;
            id.attached.detach(id, |group| group == gid(ip));
            Ok(())
        })
    }
}
