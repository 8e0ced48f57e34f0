//! Binding, listening and resolving, and the addresses in an id's C structure.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV6};

use anyverbs_sys::*;
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use rustix::io::Errno;

use super::id::{Handle, call};
use crate::abi::boundary::is_null;
use crate::cm::State;
use crate::error::{Error, Result};

/// Gives nothing for a null pointer and for `AF_UNSPEC`.
///
/// # Safety
/// `address` is null, or as long as its family needs.
pub(super) unsafe fn optional(name: &str, address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller passes null, or an address that is as long as its family needs.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Ok(Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()))
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into()))
            }
            family => {
                let reason = format!("{name} has the family {family}, but must be IPv4 or IPv6");
                Err(Error::new(Errno::AFNOSUPPORT, reason))
            }
        }
    }
}

/// # Safety
/// As for [`optional`].
pub(super) unsafe fn required(name: &str, address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: the caller passes null, or an address that is as long as its family needs.
    unsafe { optional(name, address)? }.ok_or_else(|| match address.is_null() {
        true => is_null(name),
        false => Error::invalid(format_args!("{name} has no family")),
    })
}

/// An address in C's form, and its length there.
pub(super) fn to_c(address: Option<SocketAddr>) -> (sockaddr_storage, socklen_t) {
    // SAFETY: these are plain numbers, and the storage fits any address.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        let length = match address {
            None => 0,
            Some(SocketAddr::V4(address)) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in>();
                (c.sin_family, c.sin_port) = (libc::AF_INET as _, address.port().to_be());
                c.sin_addr.s_addr = address.ip().to_bits().to_be();
                size_of_val(c)
            }
            Some(SocketAddr::V6(address)) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                (c.sin6_family, c.sin6_port) = (libc::AF_INET6 as _, address.port().to_be());
                (c.sin6_addr.s6_addr, c.sin6_scope_id) =
                    (address.ip().octets(), address.scope_id());
                size_of_val(c)
            }
        };
        (storage, length as socklen_t)
    }
}

impl Handle<'_> {
    /// Makes a call that changes the addresses, and shows them before its event can be taken.
    pub(super) fn update(&self, call: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        self.cm(|cm| {
            let result = call(cm);
            let id = cm.id(self.key)?;
            // SAFETY: the id is live, and the program leaves it alone during such a call.
            let c = unsafe { &mut *self.c };
            c.qp_type = id.qp_type;
            c.route.addr.__bindgen_anon_1.src_storage = to_c(id.local).0;
            c.route.addr.__bindgen_anon_2.dst_storage = to_c(id.remote).0;
            let has_moved = self.device.replace(id.device) != id.device;
            if id.is_on_device() && (c.verbs.is_null() || has_moved) {
                (c.verbs, c.pd) = (self.defaults().verbs(), self.defaults().pd());
            }
            if id.is_on_device() {
                c.port_num = id.port();
            }
            let Some(path) = id.chosen_path().or_else(|| id.stub_path()) else { return result };
            let record @ ibv_sa_path_rec { sgid, dgid, pkey, .. } = path.record();
            c.route.addr.addr.ibaddr = rdma_ib_addr { sgid, dgid, pkey };
            if id.has_route() {
                self.path_rec.set(record);
                (c.route.path_rec, c.route.num_paths) = (self.path_rec.as_ptr(), 1);
            }
            result
        })
    }

    pub(super) fn bind(&self, address: SocketAddr) -> Result<()> {
        self.update(|cm| cm.id(self.key)?.bind(address))
    }

    pub(super) fn resolve_addr(&self, source: Option<SocketAddr>, to: SocketAddr) -> Result<()> {
        self.update(|cm| cm.resolve_address(self.key, source, to))?;
        self.complete()
    }

    pub(super) fn resolve_route(&self) -> Result<()> {
        self.update(|cm| cm.id(self.key)?.resolve_route())?;
        self.complete()
    }
}

pub(super) unsafe extern "C" fn bind_addr(id: *mut rdma_cm_id, addr: *mut sockaddr) -> c_int {
    // SAFETY: the program passes a live `id` and a readable `addr`, or null.
    unsafe { call("bind the id", id, |id| id.bind(required("addr", addr)?)) }
}

pub(super) unsafe extern "C" fn listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { call("listen", id, |id| id.update(|cm| cm.listen(id.key, backlog))) }
}

/// Resolving asks no other host, so it needs no timeout.
pub(super) unsafe extern "C" fn resolve_addr(
    id: *mut rdma_cm_id,
    src_addr: *mut sockaddr,
    dst_addr: *mut sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the program passes a live `id` and a readable `src_addr` and `dst_addr`, or null.
    unsafe {
        call("resolve the address", id, |id| {
            id.resolve_addr(optional("src_addr", src_addr)?, required("dst_addr", dst_addr)?)
        })
    }
}

pub(super) unsafe extern "C" fn resolve_route(id: *mut rdma_cm_id, _timeout_ms: c_int) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { call("resolve the route", id, |id| id.resolve_route()) }
}

pub(super) unsafe extern "C" fn get_src_port(id: *mut rdma_cm_id) -> __be16 {
    // SAFETY: the program passes a live `id`, or null. Both families keep the port in the same
    // place.
    unsafe { id.as_ref().map_or(0, |id| id.route.addr.__bindgen_anon_1.src_sin.sin_port) }
}

pub(super) unsafe extern "C" fn get_dst_port(id: *mut rdma_cm_id) -> __be16 {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { id.as_ref().map_or(0, |id| id.route.addr.__bindgen_anon_2.dst_sin.sin_port) }
}
