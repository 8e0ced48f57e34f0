//! Memory regions.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::{array, attempt, input, pointer, status};
use super::domain::{Pd, PdObject, check_context};
use super::foreign::register_file;
use super::library::check_buf;
use super::object::{Leftover, Object, Usage};
use crate::device::Context;
use crate::error::{Error, Result, known_bits};
use crate::mr::{MappedFile, Region};
use crate::os::{Registered, unpoisoned};
use crate::types::{AccessError, MrPermissions, Sge};

type MrObject = Object<ibv_mr, Mr>;

struct Mr {
    context: Arc<Context>,
    backing: Backing,
    /// The region, and its hold on its protection domain. Re-registration replaces both.
    current: Mutex<(Arc<Region>, Usage)>,
}

impl Leftover for Mr {}

/// Whose memory a region is.
pub(super) enum Backing {
    Program,
    Nothing,
    Device { _hold: Usage },
    File { _hold: MappedFile },
}

pub(super) const REGISTER: &str = "register memory";

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd` or null, and lets the device access the memory until
    // it is deregistered.
    unsafe { reg_mr_iova(pd, addr, length, addr.addr() as u64, access) }
}

pub(super) unsafe extern "C" fn reg_buf_mr(
    pd: *mut ibv_pd,
    buf: *mut ibv_buf,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd` and `buf`, or null, and lets the device access the
    // memory until it is deregistered.
    pointer(REGISTER, || unsafe {
        check_buf(pd, buf, addr, length)?;
        register(pd, (addr, length), addr.addr() as u64, access.cast_unsigned(), Backing::Program)
    })
}

pub(super) unsafe extern "C" fn reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd` or null, and lets the device access the memory until
    // it is deregistered.
    unsafe { reg_mr_iova2(pd, addr, length, iova, access.cast_unsigned()) }
}

pub(super) unsafe extern "C" fn reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd` or null, and lets the device access the memory until
    // it is deregistered.
    pointer(REGISTER, || unsafe { register(pd, (addr, length), iova, access, Backing::Program) })
}

pub(super) unsafe extern "C" fn reg_mr_ex(
    pd: *mut ibv_pd,
    attr: *mut ibv_mr_init_attr,
) -> *mut ibv_mr {
    // SAFETY: `pd` is null or live, and `attr` is null or readable as far as its mask selects. The
    // program lets the device access the memory until it is deregistered.
    pointer(REGISTER, || unsafe {
        let length = *input("mr_init_attr", attr.cast::<usize>())?;
        let has = |bits: u32| (*attr).comp_mask & u64::from(bits) != 0;
        known_bits("comp_mask", (*attr).comp_mask, u64::from(IBV_REG_MR_MASK_BUF << 1) - 1)?;
        if has(IBV_REG_MR_MASK_ADDR) == has(IBV_REG_MR_MASK_FD) {
            return Err(Error::invalid("comp_mask must select either addr or fd"));
        }
        if has(IBV_REG_MR_MASK_DMAH) {
            return Err(Error::unsupported("DMA handles"));
        }
        let (is_file, access) = (has(IBV_REG_MR_MASK_FD), (*attr).access.cast_unsigned());
        if has(if is_file { IBV_REG_MR_MASK_BUF } else { IBV_REG_MR_MASK_FD_OFFSET }) {
            return Err(Error::invalid("fd_offset goes only with fd, and buf only with addr"));
        }
        if is_file {
            let offset = if has(IBV_REG_MR_MASK_FD_OFFSET) { (*attr).fd_offset } else { 0 };
            let iova = if has(IBV_REG_MR_MASK_IOVA) { (*attr).iova } else { offset };
            return register_file(pd, (*attr).fd, (offset, length), iova, access);
        }
        let addr = (*attr).addr;
        if has(IBV_REG_MR_MASK_BUF) {
            check_buf(pd, (*attr).buf, addr, length)?;
        }
        let iova = if has(IBV_REG_MR_MASK_IOVA) { (*attr).iova } else { addr.addr() as u64 };
        register(pd, (addr, length), iova, access, Backing::Program)
    })
}

pub(super) unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr {
    // SAFETY: the program passes a live `pd`, or null.
    pointer("allocate a null region", || unsafe {
        let pd_id = PdObject::get("pd", pd)?.state.id;
        let permissions = MrPermissions {
            pd: pd_id,
            access: IBV_ACCESS_LOCAL_WRITE,
            len: u64::MAX,
            ..MrPermissions::default()
        };
        create(pd, ptr::null_mut(), (Registered::null()?, permissions), Backing::Nothing)
    })
}

/// # Safety
/// `pd` is null or live, and the memory may be accessed until it is deregistered.
pub(super) unsafe fn register(
    pd: *mut ibv_pd,
    (addr, length): (*mut c_void, usize),
    iova: u64,
    access: ibv_access_flags,
    backing: Backing,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller passes a live `pd` or null, and memory that may be accessed until it is
    // deregistered.
    unsafe {
        let domain = &PdObject::get("pd", pd)?.state;
        let checked = check_registration(domain, (addr, length), iova, access, &backing)?;
        // Device memory has no address that the program could use.
        let addr = if matches!(backing, Backing::Program) { addr } else { ptr::null_mut() };
        create(pd, addr, checked, backing)
    }
}

/// Checks the arguments of a registration.
unsafe fn check_registration(
    domain: &Pd,
    (addr, length): (*mut c_void, usize),
    iova: u64,
    access: ibv_access_flags,
    backing: &Backing,
) -> Result<(Registered, MrPermissions)> {
    let permissions = permissions(domain, length, iova, access)?;
    let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
    let unusable = || {
        let how = if writable { "writable" } else { "readable" };
        Error::new(
            Errno::FAULT,
            format_args!("the {length} bytes at {addr:p} are not all mapped and {how}"),
        )
    };
    let is_ours = !matches!(backing, Backing::Program)
        || domain.context.memory.is_library(addr.addr() as u64, length as u64);
    // SAFETY: the caller passes memory that may be accessed until it is deregistered.
    let memory = unsafe {
        match access & IBV_ACCESS_ON_DEMAND {
            0 if is_ours => Registered::pinned(addr.cast(), length),
            0 => Registered::private(addr.cast(), length, writable).ok_or_else(unusable)?,
            _ => Registered::on_demand(addr.cast(), length),
        }
    };
    Ok((memory, permissions))
}

pub(super) fn permissions(
    domain: &Pd,
    length: usize,
    iova: u64,
    access: ibv_access_flags,
) -> Result<MrPermissions> {
    let iova = if access & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
    Region::check(iova, length, access)?;
    Ok(MrPermissions { pd: domain.id, qp_num: 0, access, iova, len: length as u64 })
}

pub(super) unsafe fn create(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    (memory, permissions): (Registered, MrPermissions),
    backing: Backing,
) -> Result<*mut ibv_mr> {
    // SAFETY: the caller passes a live `pd`, or null.
    let (domain, context) = unsafe { (&PdObject::get("pd", pd)?.state, (*pd).context) };
    let region = domain.context.memory.register(domain.context.id, memory, permissions)?;
    let key = region.key;
    let mr = ibv_mr {
        context,
        pd,
        addr,
        length: permissions.len as usize,
        handle: key,
        lkey: key,
        rkey: key,
    };
    let current = Mutex::new((region, domain.usage.clone()));
    let state = Mr { context: Arc::clone(&domain.context), backing, current };
    Ok(MrObject::create_in(&domain.context, mr, state))
}

/// The keys stay the same. After a failure, so does the rest.
pub(super) unsafe extern "C" fn rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    // SAFETY: the program passes a live `mr` and `pd`, or null, and lets the device access the new
    // memory until it is deregistered.
    let changed = attempt("re-register memory", || unsafe {
        let (state, flags) = (&MrObject::get("mr", mr)?.state, flags.cast_unsigned());
        known_bits("flags", flags, IBV_REREG_MR_FLAGS_SUPPORTED)?;
        if flags == 0 || !matches!(state.backing, Backing::Program) {
            return Err(Error::invalid("flags is 0, or the region is not of the program's memory"));
        }
        let mut current = unpoisoned(state.current.lock());
        let (changes, old) = (|flag| flags & flag != 0, current.0.permissions);
        let pd = if changes(IBV_REREG_MR_CHANGE_PD) { pd } else { (*mr).pd };
        let access =
            if changes(IBV_REREG_MR_CHANGE_ACCESS) { access.cast_unsigned() } else { old.access };
        let (addr, length, iova) = match changes(IBV_REREG_MR_CHANGE_TRANSLATION) {
            true if addr.is_null() || length == 0 => {
                return Err(Error::invalid("addr is null, or length is 0"));
            }
            true => (addr, length, addr.addr() as u64),
            // The key would come to name whatever is mapped there now.
            false if current.0.is_dead() => {
                return Err(Error::new(Errno::FAULT, AccessError::Unmapped.local()));
            }
            false => ((*mr).addr, (*mr).length, old.iova),
        };
        let domain = &PdObject::get("pd", pd)?.state;
        check_context("pd", &domain.context, &state.context)?;
        let (memory, permissions) =
            check_registration(domain, (addr, length), iova, access, &state.backing)?;
        let evict = &state.context.evictor();
        let region = state.context.memory.reregister(&current.0, memory, permissions, evict)?;
        *current = (region, domain.usage.clone());
        ((*mr).pd, (*mr).addr, (*mr).length) = (pd, addr, length);
        Ok(())
    });
    if changed.is_ok() { 0 } else { IBV_REREG_MR_ERR_INPUT.0 }
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the program passes a live `mr`, or null.
    status("deregister memory", || unsafe {
        MrObject::destroy("mr", mr, |mr| {
            mr.context.memory.deregister(&unpoisoned(mr.current.lock()).0, &mr.context.evictor())
        })
    })
}

pub(super) unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: ib_uverbs_advise_mr_advice,
    flags: u32,
    list: *mut ibv_sge,
    num_sge: u32,
) -> c_int {
    status("prefetch memory", || {
        // SAFETY: the program passes a live `pd` and `num_sge` entries, or null. `Sge` is laid out
        // as `ibv_sge`.
        let (domain, list) = unsafe {
            (
                &PdObject::get("pd", pd)?.state,
                array::<Sge>("sg_list", list.cast(), num_sge as usize)?,
            )
        };
        // The one flag asks that the pages be in on return, as they always are.
        known_bits("flags", flags, 1)?;
        let (access, faults) = match advice {
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => (0, true),
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => (IBV_ACCESS_LOCAL_WRITE, true),
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => (0, false),
            _ => return Err(Error::unsupported(format_args!("the advice {}", advice.0))),
        };
        list.iter()
            .try_for_each(|&sge| domain.context.memory.prefetch(domain.id, sge, access, faults))
    })
}
