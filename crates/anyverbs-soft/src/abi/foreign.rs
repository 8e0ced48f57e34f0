//! Regions in memory that has no address in the program: a descriptor's, or a copier's.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::pointer;
use super::domain::PdObject;
use super::mr::{Backing, REGISTER, create, permissions};
use crate::error::{Error, Result};
use crate::extensions::Copier;
use crate::mr::MappedFile;
use crate::os::Registered;

pub(super) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd`, or null.
    pointer(REGISTER, || unsafe {
        register_file(pd, fd, (offset, length), iova, access.cast_unsigned())
    })
}

/// # Safety
/// `pd` is null or live.
pub(super) unsafe fn register_file(
    pd: *mut ibv_pd,
    fd: c_int,
    (offset, length): (u64, usize),
    iova: u64,
    access: ibv_access_flags,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller passes a live `pd`, or null.
    let domain = unsafe { &PdObject::get("pd", pd)?.state };
    if fd < 0 {
        // Programs probe with -1, and take this errno to mean that the verb is there.
        let reason = format_args!("fd is {fd}, which is no descriptor");
        return Err(Error::new(Errno::BADF, reason).routine());
    }
    let permissions = permissions(domain, length, iova, access & !IBV_ACCESS_ON_DEMAND)?;
    let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
    // SAFETY: the descriptor goes only to the kernel, which checks it, and only during this call.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let file = domain.context.memory.map_file(fd, (offset, length), writable)?;
    // SAFETY: the file cannot shrink, and the region's backing keeps it mapped.
    let pinned = |start: *mut u8| unsafe { Registered::pinned(start, length) };
    let memory = match &file {
        MappedFile::Shared(file, start) => pinned(file.as_ptr().wrapping_add(*start)),
        MappedFile::ReadOnly(mapping, start) => pinned(mapping.as_ptr().wrapping_add(*start)),
        // SAFETY: a dma-buf cannot shrink, the range lies in the mapping, and the region's backing
        // keeps that mapped.
        MappedFile::DmaBuf(mapping, start) => unsafe {
            Registered::exported(mapping.as_ptr().add(*start), length)
        },
        MappedFile::Unsealed(file) => {
            Registered::copied(file.clone(), Some(file.address()), length)
        }
    };
    // As in rdma-core, the region's `addr` is the offset.
    let addr = ptr::without_provenance_mut(offset as usize);
    // SAFETY: the caller passes a live `pd`, or null.
    unsafe { create(pd, addr, (memory, permissions), Backing::File { _hold: file }) }
}

pub(super) unsafe fn reg_copied_mr(
    pd: *mut ibv_pd,
    copier: Arc<dyn Copier>,
    length: usize,
    iova: u64,
    access: ibv_access_flags,
) -> *mut ibv_mr {
    // SAFETY: the caller passes a live `pd`, or null.
    pointer(REGISTER, || unsafe {
        let domain = &PdObject::get("pd", pd)?.state;
        let permissions = permissions(domain, length, iova, access & !IBV_ACCESS_ON_DEMAND)?;
        let memory = Registered::copied(copier, None, length);
        let addr = ptr::without_provenance_mut(iova as usize);
        create(pd, addr, (memory, permissions), Backing::Nothing)
    })
}
