//! From names to addresses, by the C library's resolver.

use std::ffi::{CStr, c_char, c_int};
use std::net::SocketAddr;
use std::ptr::null_mut;

use anyverbs_sys::*;
use libc::{sockaddr, socklen_t};
use rustix::io::Errno;

use super::address::{optional, to_c};
use super::id::{call, usual_type};
use crate::abi::boundary::{attempt, is_null};
use crate::cm::{Detail, Event};
use crate::error::{Error, Result};
use crate::os::unpoisoned;

/// What an `rdma_addrinfo` says.
#[derive(Clone, Copy)]
pub(super) struct Info {
    flags: c_int,
    qp_type: c_int,
    port_space: c_int,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
}

/// A failure of the resolver also leaves its `EAI_*` code in `code`.
///
/// # Safety
/// The names are null or C strings, and `hints` is null or valid along with its addresses.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    code: &mut c_int,
) -> Result<Info> {
    let has_names = !node.is_null() || !service.is_null();
    if !has_names && hints.is_null() {
        return Err(Error::invalid("node, service and hints are all null"));
    }
    // SAFETY: each name is null or a C string, and `hints` is null or valid along with its
    // addresses. The resolver's list is read before it is freed.
    unsafe {
        let hints = hints.as_ref().copied().unwrap_or_default();
        let has = |flag| hints.ai_flags.cast_unsigned() & flag != 0;
        if has(RAI_SA) {
            return Err(Error::unsupported("InfiniBand's subnet administration"));
        }
        let hinted =
            |name, address, length| if length == 0 { Ok(None) } else { optional(name, address) };
        let mut source = hinted("ai_src_addr", hints.ai_src_addr, hints.ai_src_len)?;
        let mut destination = hinted("ai_dst_addr", hints.ai_dst_addr, hints.ai_dst_len)?;
        if has_names {
            let (mut request, mut list) = (std::mem::zeroed::<libc::addrinfo>(), null_mut());
            let when = |flag, value| if has(flag) { value } else { 0 };
            request.ai_flags =
                when(RAI_PASSIVE, libc::AI_PASSIVE) | when(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
            request.ai_family =
                if node.is_null() { hints.ai_family } else { when(RAI_FAMILY, hints.ai_family) };
            *code = libc::getaddrinfo(node, service, &request, &mut list);
            if *code != 0 {
                let reason = CStr::from_ptr(libc::gai_strerror(*code)).to_string_lossy();
                return Err(Error::new(Errno::ADDRNOTAVAIL, reason));
            }
            let found = optional("the address", (*list).ai_addr);
            libc::freeaddrinfo(list);
            *(if has(RAI_PASSIVE) { &mut source } else { &mut destination }) = found?;
        }
        let port_space = match hints.ai_port_space.cast_unsigned() {
            0 if hints.ai_qp_type.cast_unsigned() == IBV_QPT_UD.0 => RDMA_PS_UDP,
            0 => RDMA_PS_TCP,
            chosen => rdma_port_space(chosen),
        };
        let qp_type = if hints.ai_qp_type == 0 {
            usual_type(port_space).0 as c_int
        } else {
            hints.ai_qp_type
        };
        Ok(Info {
            flags: hints.ai_flags,
            qp_type,
            port_space: port_space.0 as c_int,
            source,
            destination,
        })
    }
}

/// Programs free and replace a result's parts, so each comes from the C library's allocator.
fn allocate<T>(value: T) -> Result<*mut T> {
    // SAFETY: the block has the size of `T`, and an alignment that suits any C type.
    unsafe {
        let block = std::ptr::NonNull::new(libc::malloc(size_of::<T>()).cast::<T>());
        Ok(block.inspect(|block| block.write(value)).ok_or(Errno::NOMEM)?.as_ptr())
    }
}

impl Info {
    fn into_c(self) -> Result<*mut rdma_addrinfo> {
        let copy = |address: Option<SocketAddr>| -> Result<(*mut sockaddr, socklen_t)> {
            let (storage, length) = to_c(address);
            Ok((if length == 0 { null_mut() } else { allocate(storage)?.cast() }, length))
        };
        let ai_family = to_c(self.destination.or(self.source)).0.ss_family.into();
        let Self { flags: ai_flags, qp_type: ai_qp_type, port_space: ai_port_space, .. } = self;
        let res = allocate(rdma_addrinfo {
            ai_flags,
            ai_family,
            ai_qp_type,
            ai_port_space,
            ..<_>::default()
        })?;
        // SAFETY: it was just made.
        let fill = || unsafe {
            ((*res).ai_src_addr, (*res).ai_src_len) = copy(self.source)?;
            ((*res).ai_dst_addr, (*res).ai_dst_len) = copy(self.destination)?;
            Ok(res)
        };
        // SAFETY: `res` and its parts came from `malloc`, and nobody else has them.
        fill().inspect_err(|_| unsafe { freeaddrinfo(res) })
    }
}

/// Returns 0, the resolver's `EAI_*` code, or -1 for any other failure.
pub(super) unsafe extern "C" fn getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    res: *mut *mut rdma_addrinfo,
) -> c_int {
    let mut code = 0;
    // SAFETY: the program passes C strings, valid `hints` and a writable `res`, or null.
    let result = attempt("look up the address", || unsafe {
        let res = res.as_mut().ok_or_else(|| is_null("res"))?;
        look_up(node, service, hints, &mut code)?.into_c().map(|info| *res = info)
    });
    if result.is_err() && code == 0 { -1 } else { code }
}

pub(super) unsafe extern "C" fn freeaddrinfo(mut res: *mut rdma_addrinfo) {
    // SAFETY: the program gives up the list, each of whose parts is null or came from `malloc`.
    unsafe {
        while let Some(&info) = res.as_ref() {
            let addresses = [info.ai_src_addr, info.ai_dst_addr].map(<*mut _>::cast);
            let names = [info.ai_src_canonname, info.ai_dst_canonname].map(<*mut _>::cast);
            let rest = [info.ai_route, info.ai_connect, res.cast()];
            addresses.into_iter().chain(names).chain(rest).for_each(|part| libc::free(part));
            res = info.ai_next;
        }
    }
}

/// The lookup is over by the time this returns, and its event is waiting.
pub(super) unsafe extern "C" fn resolve_addrinfo(
    id: *mut rdma_cm_id,
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> c_int {
    // SAFETY: the program passes a live `id`, C strings and valid `hints`, or null.
    unsafe {
        call("look up the address", id, |id| {
            let mut code = 0;
            let found = look_up(node, service, hints, &mut code);
            *unpoisoned(id.info.lock()) = found.as_ref().ok().copied();
            let event = Event::new(RDMA_CM_EVENT_ADDRINFO_RESOLVED, Detail::None);
            let event = match found {
                Ok(_) => event,
                Err(error) if code != 0 => event.with_error(RDMA_CM_EVENT_ADDRINFO_ERROR, error),
                Err(error) => return Err(error),
            };
            id.cm(|cm| cm.id(id.key).map(|id| id.events.push(event)))?;
            id.complete()
        })
    }
}

pub(super) unsafe extern "C" fn query_addrinfo(
    id: *mut rdma_cm_id,
    info: *mut *mut rdma_addrinfo,
) -> c_int {
    // SAFETY: the program passes a live `id` and a writable `info`, or null.
    unsafe {
        call("give the address that was looked up", id, |id| {
            let info = info.as_mut().ok_or_else(|| is_null("info"))?;
            let found = unpoisoned(id.info.lock())
                .ok_or_else(|| Error::new(Errno::NOENT, "there is none"))?;
            found.into_c().map(|found| *info = found)
        })
    }
}
