//! Device memory: pages of the library's own, which a program reaches only through verbs.

use std::ffi::{c_int, c_uint, c_void};

use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::param::page_size;

use super::boundary::{input, is_null, pointer, status};
use super::context::{any_context, context_of};
use super::mr::{self, Backing};
use super::object::{Leftover, Object, Usage};
use crate::error::{Error, Result, known_bits};
use crate::host::Share;
use crate::limits::{CHECK, MAX_DM};
use crate::os::{Mapping, Span};

type DmObject = Object<ibv_dm, Dm>;

struct Dm {
    mapping: Mapping,
    usage: Usage,
    _share: Share,
}

impl Leftover for Dm {}

impl Dm {
    fn range(&self, offset: u64, length: usize, errno: Errno) -> Result<Span<'_>> {
        let whole = self.mapping.span();
        whole.get(offset as usize, length).ok_or_else(|| {
            let size = whole.len();
            Error::new(errno, format_args!("{length} bytes at offset {offset} leave its {size}"))
        })
    }

    /// The two sides of a copy. Cards move whole 32-bit words, so nothing else is allowed here.
    unsafe fn sides(
        &self,
        offset: u64,
        host: *mut c_void,
        length: usize,
    ) -> Result<(Span<'_>, Span<'_>)> {
        let own = self.range(offset, length, Errno::FAULT)?;
        if !(offset | length as u64).is_multiple_of(4) {
            return Err(Error::invalid(format_args!(
                "dm_offset is {offset} and length is {length}, but both must be multiples of 4"
            )));
        }
        if host.is_null() {
            return Err(is_null("host_addr"));
        }
        // SAFETY: the caller passes `length` bytes at `host`, which stay mapped during the copy.
        Ok((own, unsafe { Span::new(host.cast(), length) }))
    }
}

pub(super) unsafe extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    pointer("allocate device memory", || {
        // SAFETY: the program passes a live `context` and a readable `attr`, or null.
        let (owner, attr) = unsafe { (any_context(context)?, input("attr", attr)?) };
        known_bits("comp_mask", attr.comp_mask, 0)?;
        CHECK.at_most("log_align_req", attr.log_align_req, page_size().ilog2())?;
        CHECK.within("length", attr.length, 1..=MAX_DM as u64)?;
        let _share = owner.device.device_memory.take(attr.length)?;
        let dm = ibv_dm {
            context,
            memcpy_to_dm: Some(memcpy_to_dm),
            memcpy_from_dm: Some(memcpy_from_dm),
            ..Default::default()
        };
        let state = Dm { mapping: Mapping::blank(attr.length)?, usage: Usage::default(), _share };
        // SAFETY: the program passes a live `context`, or null. A forked child closes no context
        // that it has inherited.
        Ok(match unsafe { context_of(context) } {
            Ok(owner) => DmObject::create_in(owner, dm, state),
            Err(_) => DmObject::create(dm, state),
        })
    })
}

pub(super) unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the program passes a live `dm`, or null.
    status("free device memory", || unsafe {
        DmObject::destroy("dm", dm, |dm| dm.usage.check_unused("regions"))
    })
}

unsafe extern "C" fn memcpy_to_dm(
    dm: *mut ibv_dm,
    offset: u64,
    host: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the program passes a live `dm` and `length` bytes at `host`, which are only read.
    status("copy to device memory", || unsafe {
        DmObject::get("dm", dm)?
            .state
            .sides(offset, host.cast_mut(), length)
            .map(|(own, host)| own.copy_from(host))
    })
}

unsafe extern "C" fn memcpy_from_dm(
    host: *mut c_void,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
) -> c_int {
    // SAFETY: the program passes a live `dm` and `length` writable bytes at `host`.
    status("copy from device memory", || unsafe {
        DmObject::get("dm", dm)?
            .state
            .sides(offset, host, length)
            .map(|(own, host)| host.copy_from(own))
    })
}

pub(super) unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd` and `dm`, or null. The region's hold keeps the pages
    // mapped.
    pointer(mr::REGISTER, || unsafe {
        let dm = &DmObject::get("dm", dm)?.state;
        if access & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) != IBV_ACCESS_ZERO_BASED {
            return Err(Error::invalid(
                "device memory needs zero-based access, and is never on demand",
            ));
        }
        dm.range(offset, length, Errno::INVAL)?;
        let start = dm.mapping.as_ptr().add(offset as usize).cast();
        mr::register(pd, (start, length), 0, access, Backing::Device { _hold: dm.usage.clone() })
    })
}
