//! Library memory: `ibv_alloc_buf`.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use anyverbs_sys::*;

use super::boundary::{is_null, output, pointer, status};
use super::domain::PdObject;
use super::object::Object;
use crate::error::{Error, Result};
use crate::mr::{Allocation, Memory};

type BufObject = Object<(), Buf>;

/// On a card this is the program's own memory, so it outlives its context.
struct Buf {
    memory: Weak<Memory>,
    pd: u32,
    allocation: Arc<Allocation>,
}

/// Checks that a region of `pd` lies in `buf`.
///
/// # Safety
/// `buf` and `pd` are null or live objects of ours.
pub(super) unsafe fn check_buf(
    pd: *mut ibv_pd,
    buf: *mut ibv_buf,
    addr: *mut c_void,
    length: usize,
) -> Result<()> {
    // SAFETY: the caller passes a live `pd` and `buf`, or null.
    let (domain, buf) =
        unsafe { (&PdObject::get("pd", pd)?.state, &BufObject::get("buf", buf)?.state) };
    match buf.allocation.backing_of(addr.addr() as u64, length as u64) {
        _ if buf.pd != domain.id => Err(Error::invalid("buf belongs to another protection domain")),
        None => {
            Err(Error::invalid(format_args!("the {length} bytes at {addr:p} are not all in buf")))
        }
        Some(_) => Ok(()),
    }
}

pub(super) unsafe extern "C" fn alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    buf: *mut *mut ibv_buf,
) -> *mut c_void {
    // SAFETY: the program passes a live `pd` and a writable `buf`, or null.
    pointer("allocate memory", || unsafe {
        let domain = &PdObject::get("pd", pd)?.state;
        let memory = &domain.context.memory;
        if buf.is_null() {
            return Err(is_null("buf"));
        }
        let allocation = memory.allocate(size)?;
        let address = allocation.as_ptr();
        let state = Buf { memory: Arc::downgrade(memory), pd: domain.id, allocation };
        output("buf", buf, BufObject::create((), state).cast())?;
        Ok(address.cast())
    })
}

pub(super) unsafe extern "C" fn free_buf(buf: *mut ibv_buf) {
    // SAFETY: the program passes a live `buf`, or null.
    status("free memory", || unsafe {
        BufObject::destroy("buf", buf, |Buf { memory, allocation, .. }| {
            memory.upgrade().inspect(|memory| memory.free(allocation));
            Ok(())
        })
    });
}
