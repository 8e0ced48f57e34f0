//! Protection domains, regions and library memory.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use anyverbs_sys::*;

use super::boundary::{is_null, output, pointer, status};
use super::context::context_of;
use super::object::{Object, Usage};
use crate::device::Context;
use crate::error::Error;
use crate::memory::{Allocation, Grant, Region};
use crate::node::Node;
use crate::os::Registered;

pub(super) type PdObject = Object<ibv_pd, Pd>;
type MrObject = Object<ibv_mr, Mr>;
type BufObject = Object<(), Buf>;

pub(super) struct Pd {
    pub(super) context: Arc<Context>,
    pub(super) id: u32,
    pub(super) usage: Usage,
}

struct Mr {
    node: Arc<Node>,
    region: Arc<Region>,
    _pd: Usage,
}

struct Buf {
    node: Arc<Node>,
    allocation: Arc<Allocation>,
}

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer("allocate a protection domain", || {
        // SAFETY: the verb's contract.
        let state = Arc::clone(unsafe { context_of(context)? });
        let id = Context::new_pd_id();
        let pd = Pd { context: state, id, usage: Usage::default() };
        Ok(PdObject::create(ibv_pd { context, handle: id }, pd))
    })
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verb's contract.
    status("free the protection domain", || unsafe {
        PdObject::get("pd", pd)?.state.usage.check_unused("regions or queue pairs")?;
        PdObject::destroy(pd);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the same contract.
    unsafe { reg_mr_iova(pd, addr, length, addr.addr() as u64, access) }
}

pub(super) unsafe extern "C" fn reg_buf_mr(
    pd: *mut ibv_pd,
    _: *mut ibv_buf,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the same contract. Library memory is recognized by its address.
    unsafe { reg_mr(pd, addr, length, access) }
}

pub(super) unsafe extern "C" fn reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the same contract.
    unsafe { reg_mr_iova2(pd, addr, length, iova, access.cast_unsigned()) }
}

pub(super) unsafe extern "C" fn reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    pointer("register memory", || {
        // SAFETY: the verb's contract.
        let (domain, context) = unsafe { (&PdObject::get("pd", pd)?.state, (*pd).context) };
        Region::check(iova, length, access)?;
        let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        // SAFETY: the verb's contract lends the memory until `ibv_dereg_mr`.
        let memory =
            unsafe { Registered::new(addr.cast(), length, writable) }.map_err(|errno| {
                let how = if writable { "writable" } else { "readable" };
                Error::new(
                    errno,
                    format_args!("the {length} bytes at {addr:p} are not all mapped and {how}"),
                )
            })?;
        let node = Arc::clone(&domain.context.node);
        let grant = Grant { pd: domain.id, access, iova, len: length as u64 };
        let region = node.register(domain.context.id, memory, grant)?;
        let key = region.key;
        let mr = ibv_mr { context, pd, addr, length, handle: key, lkey: key, rkey: key };
        Ok(MrObject::create(mr, Mr { node, region, _pd: domain.usage.clone() }))
    })
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the verb's contract.
    status("deregister memory", || unsafe {
        let Mr { node, region, .. } = &MrObject::get("mr", mr)?.state;
        node.deregister(region)?;
        MrObject::destroy(mr);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut ibv_buf,
) -> *mut c_void {
    // SAFETY: the verb's contract.
    pointer("allocate memory", || unsafe {
        let node = Arc::clone(&PdObject::get("pd", pd)?.state.context.node);
        if buf.is_null() {
            return Err(is_null("buf"));
        }
        let allocation = node.allocate(size)?;
        let address = allocation.as_ptr();
        output("buf", buf, BufObject::create((), Buf { node, allocation }).cast())?;
        Ok(address.cast())
    })
}

pub(super) unsafe extern "C" fn free_buf(buf: *mut ibv_buf) {
    // SAFETY: the verb's contract.
    status("free memory", || unsafe {
        let Buf { node, allocation } = &BufObject::get("buf", buf)?.state;
        node.free(allocation);
        BufObject::destroy(buf);
        Ok(())
    });
}
