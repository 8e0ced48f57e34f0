//! Endpoints: synchronous ids that come with their addresses and their queue pairs.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyverbs_sys::*;
use rustix::io::Errno;

use super::address::{optional, required};
use super::id::{Handle, call, tear_down, usual_type};
use crate::abi::boundary::{input, is_null, minus_one};
use crate::error::{Error, Result};

pub(super) unsafe extern "C" fn create_ep(
    id: *mut *mut rdma_cm_id,
    res: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the program passes a writable `id`, a result of `rdma_getaddrinfo`, a live `pd` and a
    // writable `attr` whose objects are live, or null.
    minus_one("create an endpoint", || unsafe {
        let (id, res) = (id.as_mut().ok_or_else(|| is_null("id"))?, input("res", res)?);
        let ps = rdma_port_space(res.ai_port_space.cast_unsigned());
        let qp_type = match res.ai_qp_type {
            0 => usual_type(ps),
            chosen => ibv_qp_type(chosen.cast_unsigned()),
        };
        let mut attr = attr.as_mut();
        attr.iter_mut().for_each(|attr| attr.qp_type = qp_type);
        let new = Handle::create(null_mut(), null_mut(), ps, qp_type)?;
        prepare(new, res, pd, attr).inspect_err(|_| drop(new.destroy()))?;
        *id = new.c;
        Ok(())
    })
}

unsafe fn prepare(
    id: Handle,
    res: &rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    // SAFETY: `res` has valid addresses, and `pd` and the objects in `attr` are null or live.
    unsafe {
        if res.ai_flags.cast_unsigned() & RAI_PASSIVE == 0 {
            let source = optional("ai_src_addr", res.ai_src_addr)?;
            id.resolve_addr(source, required("ai_dst_addr", res.ai_dst_addr)?)?;
            id.resolve_route()?;
            return attr.map_or(Ok(()), |attr| id.create_qp(pd, attr));
        }
        id.bind(required("ai_src_addr", res.ai_src_addr)?)?;
        id.template.set(attr.copied());
        if !pd.is_null() {
            (*id.c).pd = pd;
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: the program passes a live `id`, or null.
    unsafe {
        tear_down("destroy the endpoint", id, |id| {
            let parts = id.destroy_qp().and_then(|()| id.destroy_srq());
            id.destroy().and(parts)
        })
    };
}

pub(super) unsafe extern "C" fn get_request(
    listen: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    // SAFETY: the program passes a live `listen` and a writable `id`, or null. The new id is nobody
    // else's yet.
    unsafe {
        call("get a connection request", listen, |listener| {
            if !listener.is_sync.get() {
                return Err(Error::invalid(
                    "the id has an event channel; take its requests from there",
                ));
            }
            listener.with(|id| id.check_listening())?;
            // Last, so that a null `id` asks only whether the call would wait.
            let id = id.as_mut().ok_or_else(|| Error::new(Errno::FAULT, "id is null").routine())?;
            // Not by way of `listen->event`, since many threads may wait here.
            let (event, _) = super::event::take((*listen).channel)?;
            if (*event).event != RDMA_CM_EVENT_CONNECT_REQUEST {
                listener.release_event();
                (*listen).event = event;
                return Err(Error::invalid("another event came first, and is in listen->event"));
            }
            let new = Handle::get((*event).id)?;
            (*new.c).event = event;
            if let Some(mut attr) = listener.template.get() {
                new.create_qp((*listen).pd, &mut attr).inspect_err(|_| drop(new.destroy()))?;
            }
            *id = new.c;
            Ok(())
        })
    }
}
