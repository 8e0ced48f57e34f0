//! The C verbs that the rows use, on `soft0` or on one of rdma-core's devices.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use anyverbs_soft::extensions::Options;
use anyverbs_sys::*;

/// A verbs object, which is destroyed when dropped. Its owner drops it before what it depends on.
pub(crate) struct Object<T> {
    pub(crate) raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Object<T> {
    pub(crate) fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> Result<Self> {
        ensure!(
            !raw.is_null(),
            "no {}: {}",
            std::any::type_name::<T>(),
            io::Error::last_os_error()
        );
        Ok(Self { raw, destroy })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and this is its only handle.
        let status = unsafe { (self.destroy)(self.raw) };
        assert_eq!(status, 0, "cannot destroy {}", std::any::type_name::<T>());
    }
}

/// An open device.
pub(crate) struct Host {
    pub(crate) verbs: Verbs,
    /// The queue pairs are in the first.
    pub(crate) domains: [Object<ibv_pd>; 2],
    pub(crate) context: Object<ibv_context>,
    /// The way to its own port.
    pub(crate) path: ibv_ah_attr,
    pub(crate) mtu: ibv_mtu,
}

impl Host {
    pub(crate) fn soft0(options: &Options) -> Result<Self> {
        let open = anyverbs_soft::EXTENSIONS.open_device_with;
        Self::open(anyverbs_soft::VERBS, "soft0", 0, |_| open(0, options))
    }

    /// Soft-RoCE's second GID is its IPv4 address.
    pub(crate) fn soft_roce(name: &str) -> Result<Self> {
        let verbs = *Verbs::system()?;
        // SAFETY: the device is from a list that is still held.
        Self::open(verbs, name, 1, |device| unsafe { (verbs.ibv_open_device)(device) })
    }

    fn open(
        verbs: Verbs,
        name: &str,
        sgid_index: u8,
        open: impl FnOnce(*mut ibv_device) -> *mut ibv_context,
    ) -> Result<Self> {
        // SAFETY: the list has `count` devices, and every other argument is live or writable.
        unsafe {
            let mut count = 0;
            let list = (verbs.ibv_get_device_list)(&mut count);
            ensure!(!list.is_null(), "there are no devices");
            let is_named = |&device: &_| {
                CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            };
            let context = (0..count as usize).map(|at| *list.add(at)).find(is_named).map(open);
            let context = context.with_context(|| format!("there is no device {name}"));
            let context = context.and_then(|raw| Object::new(raw, verbs.ibv_close_device));
            (verbs.ibv_free_device_list)(list);
            let context = context?;

            let mut path = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
            (path.grh.sgid_index, path.grh.hop_limit) = (sgid_index, 64);
            let mut port = ibv_port_attr::default();
            ensure!(
                (verbs.ibv_query_gid)(context.raw, 1, sgid_index.into(), &mut path.grh.dgid) == 0
            );
            ensure!(ibv_query_port(&verbs, context.raw, 1, &mut port) == 0);
            let domain = || Object::new((verbs.ibv_alloc_pd)(context.raw), verbs.ibv_dealloc_pd);
            Ok(Self { verbs, domains: [domain()?, domain()?], context, path, mtu: port.active_mtu })
        }
    }

    pub(crate) fn create_cq(&self, entries: c_int) -> Result<Object<ibv_cq>> {
        let Verbs { ibv_create_cq, ibv_destroy_cq, .. } = self.verbs;
        // SAFETY: the context is live.
        let cq = unsafe { ibv_create_cq(self.context.raw, entries, null_mut(), null_mut(), 0) };
        Object::new(cq, ibv_destroy_cq)
    }

    /// Returns the depth that was granted, too.
    pub(crate) fn create_srq(&self, max_wr: u32, max_sge: u32) -> Result<(Object<ibv_srq>, u32)> {
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is live.
        let srq = unsafe { (self.verbs.ibv_create_srq)(self.domains[0].raw, &mut init) };
        Ok((Object::new(srq, self.verbs.ibv_destroy_srq)?, init.attr.max_wr))
    }

    pub(crate) fn create_ah(&self) -> Result<Object<ibv_ah>> {
        // SAFETY: the domain is live.
        let ah = unsafe { (self.verbs.ibv_create_ah)(self.domains[0].raw, &mut { self.path }) };
        Object::new(ah, self.verbs.ibv_destroy_ah)
    }

    /// Memory that is never freed, so that no request can outlive it.
    pub(crate) fn allocate(&self, len: usize, from_library: bool) -> Result<Memory> {
        let start: *mut u8 = if from_library {
            // SAFETY: the domain is live.
            unsafe { (self.verbs.ibv_alloc_buf)(self.domains[0].raw, len, &mut null_mut()) }.cast()
        } else {
            vec![0_u64; len.div_ceil(8)].leak().as_mut_ptr().cast()
        };
        ensure!(!start.is_null(), "cannot allocate {len} bytes: {}", io::Error::last_os_error());
        Ok(Memory { start, len })
    }

    pub(crate) fn register(&self, domain: usize, memory: Memory, access: u32) -> Result<Region> {
        let (pd, Memory { start, len }) = (self.domains[domain].raw, memory);
        // SAFETY: the domain is live, and the memory is never freed.
        let raw = unsafe { (self.verbs.ibv_reg_mr)(pd, start.cast(), len, access.cast_signed()) };
        let _object = Object::new(raw, self.verbs.ibv_dereg_mr)?;
        // SAFETY: the region is live.
        Ok(unsafe { Region { lkey: (*raw).lkey, rkey: (*raw).rkey, _object } })
    }
}

impl Object<ibv_cq> {
    pub(crate) fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc]> {
        // SAFETY: the queue is live, and there is room for that many completions.
        let count = unsafe { ibv_poll_cq(self.raw, room.len() as c_int, room.as_mut_ptr()) };
        Ok(&room[..usize::try_from(count).context("cannot poll")?])
    }
}

pub(crate) struct Region {
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    _object: Object<ibv_mr>,
}

/// Bytes that a device may be writing to.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    start: *mut u8,
    len: usize,
}

impl Memory {
    pub(crate) fn part(self, at: usize, len: usize) -> Self {
        assert!(at + len <= self.len, "{len} bytes at {at} are not among {}", self.len);
        Self { start: self.start.wrapping_add(at), len }
    }

    pub(crate) fn address(self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub(crate) fn sge(self, lkey: u32) -> ibv_sge {
        ibv_sge { addr: self.address(), length: self.len as u32, lkey }
    }

    pub(crate) fn write(self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is checked, and no reference to the memory exists.
        unsafe { self.part(at, bytes.len()).start.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub(crate) fn read(self, at: usize, bytes: &mut [u8]) {
        // SAFETY: the range is checked.
        unsafe { self.part(at, bytes.len()).start.copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub(crate) fn starts_with(self, bytes: &[u8]) -> bool {
        let start = self.part(0, bytes.len()).start;
        // SAFETY: the range is checked.
        unsafe { libc::memcmp(start.cast(), bytes.as_ptr().cast(), bytes.len()) == 0 }
    }
}
